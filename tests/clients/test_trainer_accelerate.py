"""Our Muon under the plain Trainer with `fsdp=True`: accelerate shards the model, with torch's FSDP2.

On a CPU accelerate drops its FSDP plug-in. These tests put it back into accelerate's state, and change
nothing else. So all of accelerate's code for FSDP2 runs, but over gloo.
"""

import os
from unittest import mock

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

import hyper_parallel
from hyper_parallel.optim import MuonFactory
from tests.clients.trainer_runs import EXACT, Run, arguments, assert_same, dataset, finish, padded
from tests.ranks import run_ranks

_SAVING = {"save_strategy": "steps", "save_steps": 2}
_TABLE = "model.embed_tokens.weight"


class _WithThePlugIn(transformers.Trainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
        self.accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.is_fsdp_enabled = True


@mock.patch.dict(os.environ)  # accelerate notes there that FSDP is on
def _under_fsdp2(path, folder, checkpoint):
    args = arguments(folder, **_SAVING, fsdp=True, fsdp_config={"version": 2})
    muon = {"lr": args.learning_rate, "weight_decay": args.weight_decay, "newton_schulz": EXACT}
    adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    trainer = _WithThePlugIn(
        transformers.AutoModelForCausalLM.from_pretrained(path),
        args,
        padded,
        dataset("Trainer", range(24)),
        dataset("Trainer", range(100, 104)),
        optimizer_cls_and_kwargs=(MuonFactory, muon | adamw),
    )
    trainer.train(checkpoint)
    block = trainer.model.model.layers[0]
    assert isinstance(block, torch.distributed.fsdp.FSDPModule)
    assert not isinstance(block, hyper_parallel.FSDPModule)
    result = finish(trainer)
    torch.distributed.barrier()
    return result


def test_muon_trains_and_resumes_under_accelerates_fsdp2(models, tmp_path):
    expected = Run(models("llama")).but(**_SAVING).plain(tmp_path / "plain")
    # accelerate saves a tied weight under both names.
    expected.saved["model.safetensors", "lm_head.weight"] = expected.saved["model.safetensors", _TABLE]
    assert_same(run_ranks(2, _under_fsdp2, models("llama"), tmp_path / "first", None)[0], expected)
    checkpoint = str(tmp_path / "first" / "checkpoint-2")
    assert_same(run_ranks(4, _under_fsdp2, models("llama"), tmp_path / "second", checkpoint)[0], expected)
