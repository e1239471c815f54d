"""One description of a run, for the plain trainer in one process and for the sharded one on any ranks."""

import dataclasses
import gc
import os
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from hyper_parallel.integrations import sharded_trainer
from hyper_parallel.optim import Muon, NewtonSchulz, muon_param_groups
from tests.ranks import run_ranks
from tests.train.tiny_hf import tiny_tokenizer

# Each train() collects garbage, and would spend most of its time on the libraries' own objects.
gc.freeze()

MICRO_BATCH = 4
"""Over all ranks."""
EXACT = NewtonSchulz(dtype=torch.float32)
KINDS = {
    "Trainer": (transformers.Trainer, transformers.TrainingArguments),
    "SFT": (trl.SFTTrainer, trl.SFTConfig),
    "DPO": (trl.DPOTrainer, trl.DPOConfig),
}
_ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-3,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "weight_decay": 0.1,
    "max_grad_norm": 0.02,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    # With less, AdamW makes whole steps of gradients that are only rounding errors.
    "adam_epsilon": 1e-5,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "ddp_timeout": 120,
}
_ADAPTED = ".*(v_proj|down_proj|c_attn)"
_LOGGED = ("loss", "grad_norm", "learning_rate", "eval_loss", "rewards/margins", "eval_rewards/margins")


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def rank():
    return int(os.environ.get("RANK", 0))


def token_lists(count, seed):
    """Of unequal lengths, so that a mean over ranks is not the mean over tokens."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 14, (count,), generator=generator)
    return [torch.randint(3, 320, (int(length),), generator=generator).tolist() for length in lengths]


def dataset(kind, rows):
    tokens = [token_lists(3, seed=row) for row in rows]
    if kind != "DPO":
        return datasets.Dataset.from_dict({"input_ids": [first for first, _, _ in tokens]})
    words = [["".join(chr(97 + token % 26) for token in part) + "." for part in row] for row in tokens]
    return datasets.Dataset.from_list(
        [{"prompt": a, "chosen": f" {b}", "rejected": f" {c}"} for a, b, c in words]
    )


def _on_disk(rows, folder):
    if rank() == 0:
        rows.save_to_disk(folder)
    if world_size() > 1:
        torch.distributed.barrier()
    return datasets.load_from_disk(folder)


def padded(rows):
    lists = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(lists, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def arguments(folder, kind="Trainer", config_class=None, **changes):
    sizes = {
        "per_device_train_batch_size": MICRO_BATCH // world_size(),
        # TRL's evaluation takes a mean within each rank's batch, and Trainer's one over all ranks.
        "per_device_eval_batch_size": MICRO_BATCH // world_size() if kind == "Trainer" else 1,
    }
    of_trl = {} if kind == "Trainer" else {"pad_to_multiple_of": None}
    return (config_class or KINDS[kind][1])(str(folder), **(_ARGUMENTS | sizes | of_trl | changes))


def with_muon(trainer_class, **options):
    """The reference: no sharding, and Muon as the manual makes it."""

    class WithMuon(trainer_class):
        def create_optimizer(self, model=None):
            sorting = {key: options[key] for key in ("sinkhorn", "version") if key in options}
            self.optimizer = Muon(
                muon_param_groups(self.model, **sorting),
                lr=self.args.learning_rate,
                weight_decay=self.args.weight_decay,
                adamw_betas=(self.args.adam_beta1, self.args.adam_beta2),
                adamw_eps=self.args.adam_epsilon,
                newton_schulz=EXACT,
                **{key: value for key, value in options.items() if key not in sorting},
            )
            return self.optimizer

    return WithMuon


def trainer_class(plain_class, sharded, muon=True, mesh=None, **muon_options):
    if not sharded:
        return with_muon(plain_class, **muon_options) if muon else plain_class
    options = {"newton_schulz": EXACT, **muon_options} if muon else {}
    return sharded_trainer(plain_class, muon=muon, **(mesh or {}), **options)


@dataclass(frozen=True)
class Run:
    model: Path
    kind: str = "Trainer"
    lora: dict | None = None
    muon: bool = True
    muon_options: dict = field(default_factory=dict)
    mesh: dict = field(default_factory=dict)
    args: dict = field(default_factory=dict)
    rows: tuple = tuple(range(24))
    wrapped_before: bool = False
    """TRL gets a model that has its adapter. DPO then adds a second, as the reference."""
    injected: bool = False
    """The layers get their adapters in place, and the model no wrapper."""
    vocabulary: int | None = None

    def but(self, **args):
        return dataclasses.replace(self, args=self.args | args)

    def trainer(self, folder, sharded):
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model)
        if self.vocabulary:
            torch.manual_seed(0)
            model.resize_token_embeddings(self.vocabulary, mean_resizing=False)
        given = (
            {"data_collator": padded} if self.kind == "Trainer" else {"processing_class": tiny_tokenizer()}
        )
        if self.lora is not None:
            # Rank 3 leaves the last of 4 ranks an empty shard.
            config = peft.LoraConfig(r=3, target_modules=_ADAPTED, task_type="CAUSAL_LM", **self.lora)
            if self.kind == "Trainer" or self.wrapped_before:
                # As in a script that sets no seed, each rank draws other adapters.
                torch.manual_seed(rank())
                wrapped = peft.get_peft_model(model, config)
                model = model if self.injected else wrapped
            else:
                given["peft_config"] = config
        train, held_out = dataset(self.kind, self.rows), dataset(self.kind, range(100, 104))
        if self.args.get("precompute_ref_log_probs"):
            # TRL passes them between ranks in a file beside the dataset's.
            train, held_out = _on_disk(train, folder / "train"), _on_disk(held_out, folder / "held_out")
        return trainer_class(KINDS[self.kind][0], sharded, self.muon, self.mesh, **self.muon_options)(
            model,
            args=arguments(folder, self.kind, **self.args),
            train_dataset=train,
            eval_dataset=held_out,
            **given,
        )

    def plain(self, folder):
        return _train(self, folder, False)

    def on_ranks(self, count, folder):
        first, *others = run_ranks(count, _train, self, folder, True)
        assert all(other.log == first.log for other in others)
        return first


@dataclass
class Result:
    log: dict
    """By step and metric."""
    saved: dict
    """The tensors that `save_model` wrote, by file and name."""


def _train(run, folder, sharded):
    trainer = run.trainer(folder, sharded)
    models = filter(None, [trainer.model, getattr(trainer, "ref_model", None)])
    assert all(isinstance(param, DTensor) == sharded for model in models for param in model.parameters())
    if sharded and run.mesh.get("shard_over_replicas"):
        assert not any(p.placements[0].is_replicate() for p in trainer.model.parameters() if p.requires_grad)
    trainer.train(None if sharded else trainer.args.resume_from_checkpoint)
    assert hasattr(trainer.model_wrapped, "_orig_mod") == trainer.args.torch_compile
    return finish(trainer)


def finish(trainer):
    folder = Path(trainer.args.output_dir, "final")
    trainer.save_model(str(folder))
    history = trainer.state.log_history
    log = {(line["step"], key): line[key] for line in history for key in _LOGGED if key in line}
    return Result(log, saved_tensors(folder))


def saved_tensors(folder):
    files = folder.rglob("*.safetensors")
    return {(str(f.relative_to(folder)), name): t.clone() for f in files for name, t in load_file(f).items()}


def assert_same(result, expected, tolerance=1e-5):
    """A step moves a weight by about 1e-3. Optimizers ignore a gradient's scale, but grad_norm shows it."""
    assert expected.log and expected.saved
    assert result.log == pytest.approx(expected.log, rel=tolerance, abs=tolerance)
    torch.testing.assert_close(result.saved, expected.saved, rtol=0, atol=tolerance)
