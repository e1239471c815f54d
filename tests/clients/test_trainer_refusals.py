"""What `sharded_trainer` cannot obey it refuses by name, on every rank, with the model as it was."""

import dataclasses
import os
from unittest import mock

import peft
import pytest
import torch
import transformers
import trl
from accelerate import ParallelismConfig
from transformers.integrations import WandbCallback

from hyper_parallel import fully_shard
from hyper_parallel.integrations import sharded_trainer
from tests.clients.trainer_runs import arguments, dataset, padded, rank
from tests.ranks import cached_mesh, run_ranks

_REFUSED = {
    "fsdp": True,
    "fsdp_config": {"version": 2},
    "deepspeed": "zero3.json",
    "parallelism_config": ParallelismConfig(),
    "fp16": True,
    "fp16_full_eval": True,
    "bf16_full_eval": True,
    "auto_find_batch_size": True,
    "enable_jit_checkpoint": True,
    "save_on_each_node": True,
    "ddp_static_graph": True,
    "use_liger_kernel": True,
    "activation_offloading": True,
    "accelerator_config": transformers.trainer_pt_utils.AcceleratorConfig(even_batches=False),
    "debug": ["underflow_overflow"],
    "optim": "sgd",
    "optim_args": "momentum=0.9",
    "optim_target_modules": ["mlp"],
}


@pytest.mark.parametrize("name", _REFUSED)
def test_an_argument_is_refused_before_the_model_or_the_data_are_read(tmp_path, name):
    args = arguments(tmp_path, "SFT")
    assert name in {field.name for field in dataclasses.fields(args)}
    # Set afterwards, since transformers takes some of them only with a GPU or another package.
    setattr(args, name, _REFUSED[name])
    with pytest.raises(ValueError, match=rf"cannot obey these arguments.\n{name}\b[^\n]*$"):
        sharded_trainer(trl.SFTTrainer)("no such model", args)


def test_vllm_within_the_ranks_is_refused(tmp_path):
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, use_vllm=True)
    with pytest.raises(ValueError, match="use_vllm.*vllm_mode='server'"):
        sharded_trainer(trl.GRPOTrainer)("no such model", args=args)


def test_an_optimizer_that_takes_no_shards_is_refused(tmp_path):
    with pytest.raises(ValueError, match="optim: only these take shards"):
        sharded_trainer(transformers.Trainer, muon=False)(None, arguments(tmp_path, optim="adafactor"))


@pytest.mark.parametrize("setting", ["ACCELERATE_USE_FSDP=true", "ACCELERATE_MIXED_PRECISION=fp16"])
def test_settings_of_accelerates_launcher_are_refused(tmp_path, monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        sharded_trainer(transformers.Trainer)(None, arguments(tmp_path))


@pytest.mark.parametrize(
    ("given", "keywords", "message"),
    [
        (dict, {}, "takes transformers' Trainer or a subclass"),
        (sharded_trainer(trl.SFTTrainer), {}, "SFTTrainer is sharded already"),
        (transformers.Trainer, {"muon": "*.weight"}, "True or False"),
        (transformers.Trainer, {"shards": 2}, "shards is no keyword"),
        (transformers.Trainer, {"lr": 0.1}, "Set learning_rate"),
        (transformers.Trainer, {"qk_clip": {}}, "no attention logits"),
        (transformers.Trainer, {"muon": False, "momentum": 0.9}, "momentum is an option of Muon"),
    ],
)
def test_wrong_keywords_are_refused(given, keywords, message):
    with pytest.raises(TypeError, match=message):
        sharded_trainer(given, **keywords)


def test_a_transformers_without_the_methods_that_we_override_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm")
    with pytest.raises(ImportError, match="needs Trainer._clip_grad_norm"):
        sharded_trainer(transformers.Trainer)


def test_the_result_is_a_subclass_and_the_classes_given_are_unchanged():
    before = [dict(vars(base)) for base in trl.DPOTrainer.__mro__]
    assert issubclass(sharded_trainer(trl.DPOTrainer), trl.DPOTrainer)
    assert [dict(vars(base)) for base in trl.DPOTrainer.__mro__] == before


def _refusals_on_ranks(path, folder):
    def load(**changes):
        return transformers.AutoModelForCausalLM.from_pretrained(path, **changes)

    def refuses(message, model, keywords=(), args=(), **given):
        before = list(model.parameters())
        with pytest.raises(ValueError, match=message):
            sharded_trainer(transformers.Trainer, **dict(keywords))(
                model, arguments(folder, eval_strategy="no", **dict(args)), **given
            )
        assert all(now is then for now, then in zip(model.parameters(), before, strict=True))

    model = load()
    optimizer = torch.optim.SGD(model.parameters())
    refuses("use_cpu: without it", model, args={"use_cpu": False})
    refuses("replicate=3 does not fit 2", model, {"replicate": 3})
    refuses("optimizers would take Muon's place", model, optimizers=(optimizer, None))
    refuses("optimizer_cls_and_kwargs would take", model, optimizer_cls_and_kwargs=(torch.optim.SGD, {}))
    refuses(
        "holds the parameters that sharding replaces", model, {"muon": False}, optimizers=(optimizer, None)
    )
    refuses("on the meta device", load().to("meta") if rank() else model)
    refuses("Ranks disagree on the LlamaForCausalLM", load(num_hidden_layers=1 + rank()))
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    refuses("prompt learning", peft.get_peft_model(load(), prompts))
    with mock.patch.object(model, "hf_device_map", {"model": "cpu", "lm_head": "disk"}, create=True):
        refuses("device_map=None", model)
    fully_shard(model.model.layers[0], mesh=cached_mesh())
    refuses("call our fully_shard on the whole model too", model)
    fully_shard(model, mesh=cached_mesh())
    refuses("sharded already. Remove replicate", model, {"replicate": 2})
    refuses("sharded already.*shard_over_replicas", model, {"shard_over_replicas": True})
    refuses("sharded already.*ddp_bucket_cap_mb", model, args={"ddp_bucket_cap_mb": 0})
    refuses("with no ignored_params", fully_shard(m := load(), ignored_params=[m.model.norm.weight]))

    class WithSGD(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    rows = dataset("Trainer", range(8))
    trainer = sharded_trainer(WithSGD)(load(), arguments(folder), padded, rows, rows)
    with pytest.raises(ValueError, match="WithSGD makes an optimizer of its own"):
        trainer.train()
    with pytest.raises(NotImplementedError, match="hyperparameter_search"):
        trainer.hyperparameter_search()

    with mock.patch.dict(os.environ, WANDB_LOG_MODEL="end", WANDB_MODE="disabled"):
        trainer.add_callback(WandbCallback)
    with pytest.raises(ValueError, match="WandbCallback would save the model on the first rank alone"):
        trainer.train()

    adapted = peft.get_peft_model(load(), peft.LoraConfig(target_modules=["v_proj"]))
    trainer = sharded_trainer(transformers.Trainer)(adapted, arguments(folder), padded, rows, rows)
    trainer.model = adapted.merge_and_unload()
    with pytest.raises(ValueError, match="trainer.model was replaced"):
        trainer.save_model()


def test_models_and_optimizers_are_refused_on_every_rank(models, tmp_path):
    run_ranks(2, _refusals_on_ranks, models("llama"), tmp_path)
