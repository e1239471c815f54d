"""`sharded_trainer` trains as the plain trainer does in one process."""

import dataclasses

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel import MixedPrecisionPolicy, fully_shard
from hyper_parallel.optim import NorMuon
from tests.clients.trainer_runs import (
    Run,
    arguments,
    assert_same,
    dataset,
    finish,
    padded,
    rank,
    saved_tensors,
    token_lists,
    trainer_class,
)
from tests.ranks import cached_mesh, run_ranks


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["Trainer", "SFT", "DPO"])
def test_muon_on_two_ranks(models, tmp_path, kind, lora):
    run = Run(models("llama"), kind, lora)
    expected = run.plain(tmp_path / "plain")
    assert_same(run.on_ranks(2, tmp_path / "sharded"), expected)
    assert all(value > 0.02 for (_, key), value in expected.log.items() if key == "grad_norm"), "no clipping"
    assert all(tensor.any() for tensor in expected.saved.values()), "an adapter has not learnt"


@pytest.mark.parametrize(
    ("kind", "lora", "family"), [("Trainer", None, "gpt2"), ("SFT", {}, "qwen3"), ("DPO", None, "llama")]
)
def test_the_trainers_own_optimizer_on_two_replicas_of_two_shards(models, tmp_path, kind, lora, family):
    run = Run(models(family), kind, lora, muon=False, mesh={"replicate": 2})
    assert_same(run.on_ranks(4, tmp_path / "sharded"), run.plain(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("kind", "lora", "muon", "args"),
    [("SFT", {}, True, {}), ("DPO", None, False, {"sync_ref_model": True, "ref_model_sync_steps": 2})],
)
def test_sharding_over_the_replicas_too(models, tmp_path, kind, lora, muon, args):
    run = Run(
        models("llama"), kind, lora, muon, mesh={"replicate": 2, "shard_over_replicas": True}, args=args
    )
    assert_same(run.on_ranks(4, tmp_path / "sharded"), run.plain(tmp_path / "plain"))


_SETTINGS = {
    "sgd, no clipping": {"muon": False, "args": {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}},
    "adagrad": {"muon": False, "args": {"optim": "adagrad", "optim_args": "eps=1e-5"}},
    "rmsprop": {"muon": False, "args": {"optim": "rmsprop", "optim_args": "eps=1e-4"}},
    "Muon's options": {"muon_options": {"momentum": 0.5, "normuon": NorMuon(), "cautious_decay": True}},
    "checkpointing": {"args": {"activation_checkpointing": True, "eval_on_start": True}},
    "reentrant checkpointing": {
        "lora": {},
        "args": {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"use_reentrant": True},
        },
    },
    "smoothing, buckets": {"args": {"label_smoothing_factor": 0.1, "ddp_bucket_cap_mb": 0}},
    "a schedule that reads the evaluation": {
        "args": {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
            "eval_steps": 1,
        }
    },
    "replicas only": {"mesh": {"shard": 1}},
    "packing": {
        "kind": "SFT",
        "args": {"packing": True, "max_length": 16, "dataloader_drop_last": True, "eval_strategy": "no"},
    },
    "precomputed reference": {"kind": "DPO", "args": {"precompute_ref_log_probs": True}},
    "moving reference": {"kind": "DPO", "args": {"sync_ref_model": True, "ref_model_sync_steps": 2}},
}


@pytest.mark.parametrize("setting", _SETTINGS)
def test_arguments_are_obeyed(models, tmp_path, setting):
    run = Run(models("llama"), **_SETTINGS[setting])
    assert_same(run.on_ranks(2, tmp_path / "sharded"), run.plain(tmp_path / "plain"))


def test_a_compiled_model_trains_as_one_that_is_not(models, tmp_path):
    # One example, so that there is one shape to compile for.
    run = Run(models("llama"), rows=(0,) * 8).but(max_steps=2, eval_strategy="no")
    compiled = run.but(torch_compile_backend="eager").on_ranks(2, tmp_path / "sharded")
    assert_same(compiled, run.plain(tmp_path / "plain"))


def _has_gradients_within_a_step(run, folder):
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            seen.append(model.lm_head.weight.grad is not None)

    trainer = run.trainer(folder, sharded=True)
    trainer.add_callback(Watch)
    trainer.train()
    return seen


@pytest.mark.parametrize("each_batch", [False, True])
def test_replicas_sum_once_for_each_step_unless_told_otherwise(models, tmp_path, each_batch):
    config = {"gradient_accumulation_kwargs": {"sync_each_batch": each_batch}}
    run = Run(models("llama"), mesh={"replicate": 2}).but(max_steps=2, accelerator_config=config)
    assert run_ranks(2, _has_gradients_within_a_step, run, tmp_path)[0] == [each_batch] * 2


def test_a_short_last_batch_is_filled_from_the_epochs_first_examples(models, tmp_path):
    """That is accelerate's rule, under DDP too. The last step also has one micro-batch, not two."""
    run = Run(models("llama"), rows=tuple(range(17)), mesh={"replicate": 2})
    run = run.but(max_steps=-1, num_train_epochs=2, train_sampling_strategy="sequential")
    filled = dataclasses.replace(run, rows=(*range(17), 0, 1, 2))
    assert_same(run.on_ranks(4, tmp_path / "sharded"), filled.plain(tmp_path / "plain"))


def test_a_short_last_batch_is_dropped_on_request(models, tmp_path):
    run = Run(models("llama"), "SFT", rows=tuple(range(23)))
    run = run.but(max_steps=-1, num_train_epochs=2, dataloader_drop_last=True)
    assert_same(run.on_ranks(2, tmp_path / "sharded"), run.plain(tmp_path / "plain"))


def _predictions(run, folder, sharded):
    trainer = run.trainer(folder, sharded)
    output = trainer.predict(dataset("Trainer", range(5)))
    return torch.from_numpy(output.predictions[output.label_ids >= 0])


def test_predictions_before_any_training_have_no_repeats(models, tmp_path):
    run = Run(models("llama"))
    for predictions in run_ranks(4, _predictions, run, tmp_path, True):
        torch.testing.assert_close(predictions, _predictions(run, tmp_path, False))


def _in_bf16(run, folder, sharded):
    trainer, dtypes = run.trainer(folder, sharded), set()
    trainer.model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda layer, _, output: dtypes.add((layer.weight.dtype, output.dtype))
    )
    trainer.train()
    return finish(trainer), dtypes


@pytest.mark.parametrize("gathered", [torch.float32, torch.bfloat16])
def test_bf16_computes_in_bf16_and_keeps_fp32_weights(models, tmp_path, gathered):
    mesh = {"mp_policy": MixedPrecisionPolicy()} if gathered == torch.float32 else {}
    run = Run(models("llama"), "SFT", muon=False, mesh=mesh).but(bf16=True, optim="sgd", learning_rate=1.0)
    result, dtypes = run_ranks(2, _in_bf16, run, tmp_path / "sharded", True)[0]
    expected, _ = _in_bf16(run, tmp_path / "plain", False)
    assert dtypes == {(gathered, torch.bfloat16)}
    assert result.log == pytest.approx(expected.log, rel=2**-8)
    for key, before in saved_tensors(run.model).items():
        assert result.saved[key].dtype == torch.float32
        assert (result.saved[key] - expected.saved[key]).norm() < 0.03 * (expected.saved[key] - before).norm()


def _dtypes_under_bf16(run, folder):
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(run.model), {}
    model._keep_in_fp32_modules_strict = {"layers.*.input_layernorm"}
    block = model.model.layers[1]
    block.mlp.act_fn = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(48), nn.Unflatten(0, (2, -1)))
    block.register_forward_hook(lambda *_: seen.update({n: p.dtype for n, p in block.named_parameters()}))
    args = arguments(folder, bf16=True, max_steps=1, eval_strategy="no")
    trainer_class(transformers.Trainer, True)(model, args, padded, dataset("Trainer", range(8))).train()
    return {name for name, dtype in seen.items() if dtype != torch.bfloat16}


def test_bf16_leaves_what_transformers_keeps_in_fp32_and_batch_norms(models, tmp_path):
    in_fp32 = {"input_layernorm.weight", "mlp.act_fn.1.weight", "mlp.act_fn.1.bias"}
    assert run_ranks(2, _dtypes_under_bf16, Run(models("llama")), tmp_path)[0] == in_fp32


def _generated(folder, sharded):
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=1)
    )
    # Each input has an answer of another length, so that ranks finish at different times.
    rows = [
        {"input_ids": [2 + n] * 4, "labels": [*range(2 + n, 1, -1), 1] + [-100] * (3 - n)} for n in range(4)
    ]
    args = transformers.Seq2SeqTrainingArguments(
        str(folder), use_cpu=True, predict_with_generate=True, per_device_eval_batch_size=1, disable_tqdm=True
    )
    optimizer = torch.optim.Adam(model.eval().parameters(), lr=0.03)
    for _ in range(60):
        optimizer.zero_grad()
        model(**transformers.default_data_collator(rows)).loss.backward()
        optimizer.step()
    trainer = trainer_class(transformers.Seq2SeqTrainer, sharded)(model, args=args)
    return [[token for token in row if token > 0] for row in trainer.predict(rows).predictions.tolist()]


def test_evaluation_generates_answers_of_unequal_lengths(tmp_path):
    expected = _generated(tmp_path, False)
    assert len(set(map(len, expected))) == 4
    assert run_ranks(2, _generated, tmp_path, True) == [expected] * 2


class _Classifier(nn.Module):
    """Not of transformers, and with statistics that follow each rank's own batches."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(320, 6)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in range(2))
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, input_ids, labels):
        x = self.table(input_ids).mean(1)
        for layer in self.layers:
            x = layer(x)
        return {"loss": nn.functional.cross_entropy(x * self.scale, labels)}


_CLASSES = [{"input_ids": tokens[:3], "labels": tokens[0] % 6} for tokens in token_lists(64, seed=0)]


def _with_buffers(folder, sharded):
    torch.manual_seed(rank())
    args = arguments(folder, per_device_train_batch_size=4, optim="sgd", learning_rate=0.5, eval_steps=4)
    trainer = trainer_class(transformers.Trainer, sharded, muon=False)(
        _Classifier(), args=args, train_dataset=_CLASSES, eval_dataset=_CLASSES
    )
    trainer.train()
    result = finish(trainer)
    torch.distributed.barrier()
    return result


def test_a_plain_module_with_buffers_trains_as_under_ddp(tmp_path):
    """Batch statistics depend on how a batch is split, so here the reference has two ranks too."""
    result = run_ranks(2, _with_buffers, tmp_path / "sharded", True)[0]
    expected = run_ranks(2, _with_buffers, tmp_path / "plain", False)[0]
    # Under DDP each rank evaluates with its own statistics. Here all do with those that are saved.
    saved = _Classifier().eval()
    saved.load_state_dict({name: tensor for (_, name), tensor in expected.saved.items()})
    expected.log[4, "eval_loss"] = saved(**transformers.default_data_collator(_CLASSES))["loss"].item()
    assert_same(result, expected)


def _given_otherwise(path, folder, how):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(path)

    given = {"model_init": load} if how == "model_init" else {"model": load()}
    if how == "sharded before":
        for module in [*given["model"].model.layers, given["model"]]:
            fully_shard(module, mesh=cached_mesh(), reshard_after_forward=False)
    sharded = how != "plain"
    mesh = {"shard": 2} if how == "model_init" else {}
    trainer = trainer_class(transformers.Trainer, sharded, mesh=mesh)(
        args=arguments(folder, save_strategy="steps", save_steps=2, load_best_model_at_end=True),
        train_dataset=dataset("Trainer", range(24)),
        eval_dataset=dataset("Trainer", range(4)),
        data_collator=padded,
        **given,
    )
    trainer.evaluate()
    trainer.train()
    assert all(isinstance(param, DTensor) == sharded for param in trainer.model.parameters())
    return finish(trainer)


@pytest.mark.parametrize("how", ["model_init", "sharded before"])
def test_other_ways_to_give_the_model(models, tmp_path, how):
    result = run_ranks(2, _given_otherwise, models("llama"), tmp_path / "sharded", how)[0]
    assert_same(result, _given_otherwise(models("llama"), tmp_path / "plain", "plain"))
