"""A diffusion transformer with a moving average, against one process."""

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.training_utils import EMAModel

from hyper_parallel import fully_shard
from tests.clients.manual import run_recipe
from tests.hsdp.reference import assert_same_weights, mesh_of
from tests.ranks import preload, run_ranks

preload("diffusers.training_utils", "diffusers.models.transformers.dit_transformer_2d")


def _model():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "sample_size": 4}
    # In training mode it drops labels at random.
    return diffusers.DiTTransformer2DModel(**sizes, in_channels=3, num_embeds_ada_norm=5).eval()


def _sharded(model, **options):
    # The model calls its first block's embedding itself, so that block stays in the root.
    for module in [*model.transformer_blocks[1:], model]:
        fully_shard(module, mesh=mesh_of((2,)), **options)
    return model


def _loss(model, step, rank):
    clean, noise = torch.randn(2, 2, 3, 4, 4, generator=torch.Generator().manual_seed(2 * step + rank))
    times, labels = torch.tensor([10 + step, 500 + rank]), torch.tensor([rank, 4])
    noisy = diffusers.DDPMScheduler().add_noise(clean, noise, times)
    return (model(noisy, times, labels).sample - noise).square().mean()


def _train(model, steps, ranks, ema=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        for rank in ranks:
            (_loss(model, step, rank) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            ema.step(model.parameters())


def _saving_and_resuming(folder):
    model, reference = _sharded(_model()), _model()
    _train(model, range(2), [dist.get_rank()])
    for safe in (True, False):
        with pytest.raises(RuntimeError, match="save_pretrained of diffusers needs whole.*whole_weights"):
            model.save_pretrained(folder / "refused", safe_serialization=safe)
    run_recipe("diffusers", 0, model=model, folder=folder)
    dist.barrier()
    model = _sharded(diffusers.DiTTransformer2DModel.from_pretrained(folder))
    _train(model, range(2, 4), [dist.get_rank()])
    _train(reference, range(4), [0, 1])
    assert_same_weights(model, reference)


def test_the_recipe_saves_a_model_that_trains_on(tmp_path):
    run_ranks(2, _saving_and_resuming, tmp_path)


def _averaging():
    losses = []
    for model, ranks in [
        (_sharded(_model(), reshard_after_forward=False), [dist.get_rank()]),
        (_model(), [0, 1]),
    ]:
        ema = EMAModel(model.parameters())
        _train(model, range(4), ranks, ema)
        with torch.no_grad():
            latest = _loss(model, 9, 0)
            run_recipe("diffusers", 1, model=model, ema=ema)
            losses.append([latest, _loss(model, 9, 0)])
    torch.testing.assert_close(*losses)
    assert not torch.allclose(*losses[1], rtol=1e-4)


def test_the_recipe_brings_the_average_to_units_that_keep_their_weights():
    run_ranks(2, _averaging)
