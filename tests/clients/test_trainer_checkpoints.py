"""Checkpoints are the plain trainer's, so a run goes on with any number of ranks, sharded or not."""

import dataclasses
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from hyper_parallel import load_whole_weights, whole_weights
from hyper_parallel.integrations.huggingface.checkpoint import weights_to_save
from hyper_parallel.optim import Dion2, NorMuon
from tests.clients.trainer_runs import Run, arguments, assert_same, dataset, padded, rank, saved_tensors
from tests.ranks import run_ranks

# An epoch has 3 steps, so step 4 lies within the second.
_SAVING = {"save_strategy": "steps", "save_steps": 4, "max_steps": 6, "eval_steps": 6}
_RUNS = {
    "Trainer": ("llama", {}),
    "Trainer, LoRA": ("gpt2", {"lora": {"bias": "all", "modules_to_save": ["ln_f"]}, "muon": False}),
    "Trainer, injected LoRA": ("llama", {"lora": {}, "injected": True}),
    # Experts are saved under other names, and in other shapes, than the model has.
    "SFT, experts": ("mixtral", {"kind": "SFT", "args": {"router_aux_loss_coef": 0.0}}),
    "SFT, LoRA": ("llama", {"kind": "SFT", "lora": {"use_dora": True}}),
    "Dion3, Sinkhorn": (
        "llama",
        {"muon_options": {"dion2": Dion2(), "normuon": NorMuon(), "sinkhorn": ["*embed*", "lm_head.*"]}},
    ),
    # peft then saves the tied embedding, under both its names.
    "SFT, LoRA, more tokens": ("llama", {"kind": "SFT", "lora": {}, "vocabulary": 331}),
    "DPO": ("qwen3", {"kind": "DPO", "muon": False}),
    "DPO, LoRA": ("llama", {"kind": "DPO", "lora": {}, "wrapped_before": True}),
}


def _resuming(run, folder):
    return run.but(resume_from_checkpoint=str(folder / "checkpoint-4"))


def _files(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if "rng_state" not in file.name}


@pytest.mark.parametrize("name", _RUNS)
def test_a_run_of_two_ranks_goes_on_with_four(models, tmp_path, name):
    family, settings = _RUNS[name]
    run = Run(models(family), **settings, rows=tuple(range(12))).but(**_SAVING, gradient_accumulation_steps=1)
    expected = run.plain(tmp_path / "plain")
    assert_same(run.on_ranks(2, tmp_path / "first"), expected)
    assert _files(tmp_path / "first") == _files(tmp_path / "plain")
    # A run that began again from the start would end with the same weights, but would save step 4.
    assert_same(_resuming(run, tmp_path / "first").on_ranks(4, tmp_path / "second"), expected)
    assert not (tmp_path / "second" / "checkpoint-4").exists()


def _one_model_in_two_trainers(run, folder):
    first, dtypes = run.trainer(folder, True), set()
    first.train()
    layer = first.model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    rows = first.train_dataset
    second = type(first)(first.model, arguments(folder, **run.args, bf16=True), padded, rows, rows)
    second.train()
    assert dtypes == {torch.bfloat16}
    second.model = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    second.save_model(str(folder / "replaced"))


def test_a_second_trainer_obeys_its_own_arguments_and_saves_the_model_that_it_has(models, tmp_path):
    run_ranks(2, _one_model_in_two_trainers, Run(models("llama")).but(max_steps=1), tmp_path)
    torch.testing.assert_close(saved_tensors(tmp_path / "replaced"), saved_tensors(models("llama")))


def test_a_run_goes_on_in_the_groups_of_its_release(models, tmp_path):
    """Version 2 gives these rows of the embedding to Muon, and so has one group fewer."""
    run = Run(models("qwen3"), lora={"trainable_token_indices": list(range(3, 99))}).but(**_SAVING)
    expected = dataclasses.replace(run, muon_options={"version": 2}).on_ranks(2, tmp_path / "first")
    assert len(torch.load(tmp_path / "first/checkpoint-4/optimizer.pt")["param_groups"]) == 1
    assert_same(_resuming(run, tmp_path / "first").on_ranks(2, tmp_path / "second"), expected, tolerance=0)


@pytest.mark.parametrize("two_levels", [False, True])
def test_checkpoints_move_to_and_from_the_plain_trainer(models, tmp_path, two_levels):
    run = Run(models("qwen3"), mesh={"replicate": 2, "shard_over_replicas": two_levels}).but(**_SAVING)
    expected = run.plain(tmp_path / "plain")
    run.on_ranks(4, tmp_path / "sharded")
    assert_same(_resuming(run, tmp_path / "sharded").plain(tmp_path / "to"), expected)
    # A large model's weights lie in several files.
    saved = tmp_path / "plain" / "checkpoint-4"
    transformers.AutoModelForCausalLM.from_pretrained(saved).save_pretrained(saved, max_shard_size="50KB")
    (saved / "model.safetensors").unlink()
    assert_same(_resuming(run, tmp_path / "plain").on_ranks(4, tmp_path / "from"), expected)


def test_adapters_resume_on_two_levels(models, tmp_path):
    run = Run(models("llama"), "SFT", {"use_dora": True}, vocabulary=331).but(**_SAVING)
    expected = run.plain(tmp_path / "plain")
    run = dataclasses.replace(run, mesh={"replicate": 2, "shard_over_replicas": True})
    assert_same(_resuming(run, tmp_path / "plain").on_ranks(4, tmp_path / "sharded"), expected)


def _save_and_load(run, folder, sharded, limit):
    """With no `from_pretrained`, which would hold the model whole."""
    trainer, model = run.trainer(folder, sharded), transformers.PreTrainedModel
    defaults = [limit if value == "50GB" else value for value in model.save_pretrained.__defaults__]
    with mock.patch.object(model.save_pretrained, "__defaults__", tuple(defaults)):
        trainer.save_model()
    if sharded:
        before = dict(whole_weights(trainer.model))
        load_whole_weights(trainer.model, {name: torch.zeros_like(each) for name, each in before.items()})
        with mock.patch.object(model, "from_pretrained", side_effect=AssertionError):
            trainer._load_from_checkpoint(str(folder))
        torch.testing.assert_close(dict(whole_weights(trainer.model)), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "limit"), [("llama", "50GB"), ("mixtral", "50GB"), ("gemma3", "50GB"), ("gpt_neox", "40KB")]
)
def test_files_that_go_unit_by_unit_are_the_plain_trainers_byte_for_byte(models, tmp_path, family, limit):
    _save_and_load(Run(models(family)), tmp_path / "plain", False, limit)
    run_ranks(2, _save_and_load, Run(models(family)), tmp_path / "sharded", True, limit)
    assert _files(tmp_path / "sharded") == _files(tmp_path / "plain")
    files = list((tmp_path / "plain").glob("model*"))
    assert (len(files) > 2) == (limit == "40KB")
    assert all(file.read_bytes() == (tmp_path / "sharded" / file.name).read_bytes() for file in files)


def test_a_run_with_noise_goes_on_bit_for_bit(models, tmp_path):
    run = Run(models("llama"), lora={"lora_dropout": 0.3}).but(**_SAVING, neftune_noise_alpha=5.0)
    expected = run.on_ranks(2, tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-6")
    assert_same(run.but(resume_from_checkpoint=True).on_ranks(2, tmp_path), expected, tolerance=0)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_the_best_model_is_loaded_at_the_end(models, tmp_path, lora):
    run = Run(models("llama"), "SFT", lora).but(save_strategy="steps", save_steps=2, save_only_model=True)
    first_is_best = {"metric_for_best_model": "num_tokens", "greater_is_better": False}
    result = run.but(load_best_model_at_end=True, **first_is_best).on_ranks(2, tmp_path)
    torch.testing.assert_close(result.saved, saved_tensors(tmp_path / "checkpoint-2"), rtol=0, atol=0)


def test_lora_gathers_no_frozen_layer(models, tmp_path):
    model = Run(models("llama"), lora={}).trainer(tmp_path, sharded=False).model
    left_out = model.state_dict().keys() - weights_to_save(model).keys()
    assert left_out == {name for name in model.state_dict() if "_proj." in name and "lora_" not in name}


def _logits_after_saving(run, folder):
    trainer = run.trainer(folder, sharded=True)
    trainer.train()
    trainer.save_model()
    batch = padded(dataset("Trainer", range(3)))
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [type(loaded).__name__]
    with torch.no_grad():
        torch.testing.assert_close(loaded(**batch).logits, trainer.model(**batch).logits)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_rank_can_load_the_model_as_soon_as_it_is_saved(models, tmp_path, family):
    run_ranks(2, _logits_after_saving, Run(models(family)).but(max_steps=2, eval_strategy="no"), tmp_path)


def _bad_resumptions(run, other_model, folder):
    run.trainer(folder, sharded=True).train()
    saved = str(folder / "checkpoint-4")

    def resume(run, checkpoint=saved):
        run.but(save_strategy="no").trainer(folder, sharded=True).train(checkpoint)

    with pytest.raises(ValueError, match="state of another optimizer. Resume with the same `muon`"):
        resume(dataclasses.replace(run, muon=False))
    with pytest.raises(ValueError, match="checkpoint of another model: they differ in lm_head.weight"):
        resume(dataclasses.replace(run, model=other_model))
    with pytest.raises((ValueError, RuntimeError), match="nowhere has no model.safetensors"):
        resume(run, "nowhere" if rank() else saved)
    with pytest.warns(UserWarning, match="ended at epoch 1.33, but training goes on from epoch 0.667"):
        resume(run.but(gradient_accumulation_steps=1))
    if rank() == 0:
        Path(saved, "optimizer.pt").unlink()
    torch.distributed.barrier()
    with pytest.warns(UserWarning, match="the optimizer and the schedule start anew"):
        resume(run)


def test_a_checkpoint_that_does_not_fit_is_reported_on_every_rank(models, tmp_path):
    run = Run(models("llama")).but(**_SAVING).but(max_steps=4, eval_strategy="no")
    run_ranks(2, _bad_resumptions, run, models("qwen3"), tmp_path)


def _saving_into_a_file(run, folder):
    trainer = run.trainer(folder, sharded=True)
    with pytest.raises(OSError if rank() == 0 else RuntimeError, match="Not a directory"):
        trainer.save_model(str(run.model / "config.json" / "model"))
    trainer.save_model()


def test_a_failure_to_write_is_raised_on_every_rank(models, tmp_path):
    run_ranks(2, _saving_into_a_file, Run(models("llama")), tmp_path)
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(models("llama")), rtol=0, atol=0)
