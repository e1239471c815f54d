"""The trainers of sentence-transformers under `sharded_trainer`, against DDP or one process."""

import peft
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer import evaluation, losses
from sentence_transformers.sentence_transformer.modules import Pooling

from hyper_parallel import FSDPModule
from tests.clients.trainer_runs import arguments, assert_same, dataset, finish, saved_tensors, trainer_class
from tests.ranks import preload, run_ranks
from tests.train.tiny_hf import tiny_tokenizer

preload("sentence_transformers")

_COLUMNS = ["query", "chosen", "rejected"]
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SAVING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "eval_on_start": True}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=320, initializer_range=0.2, num_labels=1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>").save_pretrained(folder)
    return str(folder)


def _trainer(bert, kind, folder, sharded, **args):
    transformers.set_seed(0)
    rows = dataset("DPO", range(24)).rename_column("prompt", "query").select_columns(_COLUMNS)
    if kind == "cross encoder":
        model = st.CrossEncoder(bert, device="cpu", config_kwargs=_NO_DROPOUT)
        plain_class, config_class, given = st.CrossEncoderTrainer, st.CrossEncoderTrainingArguments, {}
        rows = rows.remove_columns("rejected").add_column("label", [0.0, 1.0] * 12)
    else:
        model = st.SentenceTransformer(modules=[Transformer(bert), Pooling(16), Dense(16, 6)], device="cpu")
        if kind == "LoRA":
            model.add_adapter(peft.LoraConfig(r=3, target_modules=["value"]))
        plain_class, config_class = st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments
        loss = losses.MultipleNegativesRankingLoss(model)
        if kind == "cached loss, AdamW":
            loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1)
        elif kind == "loss with weights":
            loss = losses.SoftmaxLoss(model, 6, 2)
            rows = rows.remove_columns("rejected").add_column("label", [0, 1] * 12)
        # Dealt out to two ranks, five texts would be two batches on one, and one on the other.
        columns = dataset("DPO", range(5)).to_dict().values()
        given = {"loss": loss, "evaluator": evaluation.TripletEvaluator(*columns, batch_size=2)}
    args = SAVING | {"ddp_find_unused_parameters": True} | args
    return trainer_class(plain_class, sharded, muon="AdamW" not in kind)(
        model,
        args=arguments(folder, config_class=config_class, **args),
        train_dataset=rows,
        eval_dataset=rows.select(range(4)),
        **given,
    )


def _train(bert, kind, folder, sharded, checkpoint=None):
    trainer = _trainer(bert, kind, folder, sharded)
    layers = [each for each in trainer.model.modules() if type(each).__name__ == "BertLayer"]
    assert [isinstance(layer, FSDPModule) for layer in layers] == [sharded] * 2
    trainer.train(checkpoint)
    result = finish(trainer)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    for line in trainer.state.log_history:
        result.log |= {(line["step"], key): line[key] for key in line if key.endswith("accuracy")}
    return result


def _files(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if "rng_state" not in file.name}


@pytest.mark.parametrize("kind", ["full", "LoRA", "cached loss, AdamW", "cross encoder"])
def test_training_saving_and_resuming_equal_the_plain_trainer(bert, tmp_path, kind):
    def on_ranks(name, *args):
        return run_ranks(2, _train, bert, kind, tmp_path / name, *args)[0]

    # A bi-encoder takes its negatives from each rank's own batch, so its reference is DDP.
    is_split_free = kind == "cross encoder"
    expected = _train(bert, kind, tmp_path / "plain", False) if is_split_free else on_ranks("plain", False)
    assert_same(on_ranks("first", True), expected)
    assert _files(tmp_path / "first") == _files(tmp_path / "plain")
    # The card shows what the model gives for some texts.
    assert "# tensor([" in (tmp_path / "first/final/README.md").read_text() or is_split_free
    resumed = on_ranks("second", True, str(tmp_path / "first" / "checkpoint-2"))
    assert_same(resumed, expected)


def _ending_with_the_best(bert, folder):
    first_is_best = {"metric_for_best_model": "youth", "eval_steps": 1, "save_steps": 1}
    trainer = _trainer(bert, "full", folder, True, load_best_model_at_end=True, **first_is_best)
    trainer.evaluator = lambda model, steps, **_: {"youth": -steps}
    trainer.train()
    return finish(trainer).saved


def test_the_best_model_is_loaded_at_the_end(bert, tmp_path):
    saved = run_ranks(2, _ending_with_the_best, bert, tmp_path)[0]
    torch.testing.assert_close(saved, saved_tensors(tmp_path / "checkpoint-1"), rtol=0, atol=0)


def _refusals(bert, folder):
    with pytest.raises(ValueError, match="learning_rate_mapping: .*muon=False"):
        _trainer(bert, "full", folder, True, learning_rate_mapping={"linear": 0.1})
    trainer = _trainer(bert, "loss with weights", folder, True)
    with pytest.raises(ValueError, match="SoftmaxLoss trains weights outside the model"):
        trainer.train()
    with pytest.raises(RuntimeError, match="needs whole weights.*save_model of its sharded_trainer"):
        trainer.model.save_pretrained(str(folder))


def test_what_cannot_work_on_shards_is_refused(bert, tmp_path):
    run_ranks(2, _refusals, bert, tmp_path)
