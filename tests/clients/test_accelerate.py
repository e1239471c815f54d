"""A sharded model in a loop of accelerate, against the same loop under DDP."""

import accelerate
import pytest
import torch
from safetensors.torch import load_file

from hyper_parallel import load_whole_weights
from tests.clients.manual import run_recipe
from tests.hsdp.reference import mesh_of, pair, shard_blocks
from tests.ranks import run_ranks


def _train(accelerator, model, sharded):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = torch.randn(16, 10, generator=torch.Generator().manual_seed(0))
    loader = torch.utils.data.DataLoader(rows, batch_size=2)
    if sharded:
        names = run_recipe(
            "accelerate", 0, accelerator=accelerator, model=model, optimizer=optimizer, loader=loader
        )
        model, optimizer, loader = names["model"], names["optimizer"], names["loader"]
    else:
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()


def _loop(folder):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, reference = pair()
    shard_blocks(model, mesh_of((2,)))
    with pytest.raises(ValueError, match=r"prepare_model\(model, evaluation_mode=True\)"):
        accelerator.prepare(model)
    with pytest.raises(RuntimeError, match="save_model of accelerate needs whole weights.*whole_weights"):
        accelerator.save_model(model, folder)

    for _ in range(2):
        _train(accelerator, model, sharded=True)
        run_recipe("accelerate", 1, accelerator=accelerator, model=model, folder=folder)
        accelerator.wait_for_everyone()
        saved = load_file(folder / "model.safetensors")
        # The second round goes on from the file, in a new model.
        model = shard_blocks(pair()[0], mesh_of((2,)))
        load_whole_weights(model, saved.items())
    _train(accelerator, reference, sharded=False)
    twice = pair()[0]
    twice.load_state_dict(reference.state_dict())
    _train(accelerator, twice, sharded=False)
    torch.testing.assert_close(saved, twice.state_dict(), rtol=0, atol=1e-6)
    assert not torch.allclose(twice.head.weight, reference.head.weight, rtol=0, atol=1e-4)


def _in_a_new_state(folder):
    # accelerate keeps its settings in the process, which other tests share.
    _forget_settings()
    try:
        _loop(folder)
    finally:
        _forget_settings()


def _forget_settings():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def test_the_recipes_train_save_and_resume_as_ddp_does(tmp_path):
    run_ranks(2, _in_a_new_state, tmp_path)
