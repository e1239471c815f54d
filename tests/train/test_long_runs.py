"""Milestones, `train.stop_at`, `hyper-parallel eval` and `export --average`."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from hyper_parallel.cli import main
from hyper_parallel.optim import state as optimizer_state
from hyper_parallel.train.checkpoint.retention import Retention
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.errors import BadData, ConfigError, TrainError
from hyper_parallel.train.export import folder as exporting
from hyper_parallel.train.export.tensors import ExportedTensors
from hyper_parallel.train.run import evaluate
from hyper_parallel.train.run.trainer import Trainer
from tests.ranks import run_ranks
from tests.train.reference import held_out_loss
from tests.train.runs import ROOT, TEXT, Workspace, reusing_meshes
from tests.train.test_checkpoints import flip_a_bit
from tests.train.test_export_check import LORA, said_by_export
from tests.train.test_fine_tuning import base, chats
from tests.train.test_models import pretrained
from tests.train.tiny_hf import CHAT_TEMPLATE, tiny_tokenizer

SIX = "train.steps=6", "schedule.name=cosine", "checkpoint.every=2"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """`run` has checkpoints at steps 2, 4 and 6."""
    work = Workspace(tmp_path_factory.mktemp("finished"))
    work.train(*SIX, ranks=2)
    return work


def steps_kept(work, name="run"):
    return [int(each.removeprefix("step-")) for each in work.checkpoints(name)]


def test_milestones_are_written_and_outlast_a_forgotten_setting(work):
    often = "checkpoint.every=2", "checkpoint.keep=2", "validation.every=0"
    work.train(*often, "train.steps=10", "checkpoint.keep_every=3", ranks=2)
    assert steps_kept(work) == [3, 6, 9, 10]
    work.train(*often, "train.steps=16")
    assert steps_kept(work) == [3, 6, 9, 14, 16]


def test_stopping_at_a_step_changes_no_step(work, finished):
    said = work.train(*SIX, "train.stop_at=3", ranks=2)
    assert "Stopped and saved at step 3 of 6" in said and steps_kept(work) == [2, 3]
    before = work.contents()
    assert "nothing to train. Raise train.stop_at" in work.train(*SIX, "train.stop_at=2", ranks=2)
    with pytest.raises(TrainError, match="optimizer.lr was .* raise train.stop_at"):
        work.train(*SIX, "train.stop_at=3", "optimizer.lr=1", ranks=2)
    assert work.contents() == before
    assert "Resuming from step 3.\n" in work.train(*SIX, "train.stop_at=5", ranks=2)
    assert "Stopped" not in work.train(*SIX, ranks=2)
    for key in ("step", "loss", "lr", "val_loss"):
        assert work.column(key) == finished.column(key)


def test_a_stop_after_the_last_step_is_refused(work):
    with pytest.raises(ConfigError, match="after the last step, 4"):
        work.config("train.stop_at=5")
    with pytest.raises(TrainError, match="after the last step, 2"):
        work.train("train.steps=", "train.epochs=0.01", "train.stop_at=3")


def failing_validation():
    return mock.patch.object(Trainer, "validation_losses", side_effect=BadData("a bad token"))


def test_a_step_whose_validation_meets_a_bad_token_is_saved_with_its_row(work):
    with pytest.raises(TrainError, match="a bad token"):
        work.train("checkpoint.every=2", within=failing_validation)
    assert steps_kept(work) == [2] and work.column("step") == [1, 2]


def _command(words, home):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(home)),
        mock.patch("hyper_parallel.cli.report_failure", lambda error: print(error) or 1),
        reusing_meshes(),
    ):
        return main(words), output.getvalue()


def evaluated(work, *words, path="run", ranks=1):
    results = run_ranks(ranks, _command, ["eval", str(work.path / path), "--json", *words], work.path)
    if results[0][0]:
        assert all(code for code, _ in results)
        raise TrainError(results[0][1])
    assert results[1:] == [(0, "")] * (ranks - 1)
    return json.loads(results[0][1])


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, ["train.micro_batch_size=3"]),
        pytest.param(2, ["parallel.context=2"], marks=pytest.mark.every_platform),
        pytest.param(4, ["parallel.tensor=2", "parallel.replicate=2"], marks=pytest.mark.slow),
    ],
)
def test_eval_gives_the_runs_validation_loss_on_any_mesh(finished, ranks, words):
    found = evaluated(finished, *words, ranks=ranks)
    assert (found["step"], found["val_loss"]) == (6, pytest.approx(finished.column("val_loss")[2], abs=1e-5))


def _states_made_by_eval(run, home):
    with mock.patch.object(optimizer_state, "initial_state", wraps=optimizer_state.initial_state) as made:
        code, _ = _command(["eval", str(run), "--json"], home)
    return code, made.call_count


def test_eval_allocates_no_optimizer_state(finished):
    assert run_ranks(1, _states_made_by_eval, finished.path / "run", finished.path) == [(0, 0)]


def _eval_while_the_run_prunes(run, home):
    def read_while_pruning(*arguments, read=evaluate.corpus_begun_with):
        (run / "newer").rename(run / "checkpoints/step-00000006")
        shutil.rmtree(run / "checkpoints/step-00000002")
        return read(*arguments)

    with mock.patch.object(evaluate, "corpus_begun_with", read_while_pruning):
        return json.loads(_command(["eval", str(run), "--json"], home)[1])["step"]


def test_eval_takes_the_checkpoint_that_is_newest_once_its_data_is_read(work, finished):
    run = shutil.copytree(finished.path / "run", work.path / "run")
    (run / "checkpoints/step-00000006").rename(run / "newer")
    shutil.rmtree(run / "checkpoints/step-00000004")
    assert run_ranks(1, _eval_while_the_run_prunes, run, work.path) == [6]


def test_eval_of_an_earlier_checkpoint_touches_nothing_in_a_run_that_holds_its_cache(work):
    work.train(f"data.cache_dir={work.path / 'run/cache'}", "checkpoint.every=2")

    def times():
        return {path: path.stat().st_ctime_ns for path in (work.path / "run", *work.path.glob("run/**/*"))}

    before, found = times(), evaluated(work, path="run/checkpoints/step-00000002")
    assert (found["step"], found["val_loss"]) == (2, work.column("val_loss")[0]) and times() == before


def test_eval_on_other_data_needs_no_training_data_and_agrees_with_transformers(work):
    (other := work.path / "other.txt").write_text(TEXT[::-1], "utf-8")
    settings = base(work)[1], *LORA
    work.train(*settings)
    said_by_export(work, dtype=torch.float32)
    wanted = held_out_loss(
        pretrained(work.path / "out"), work.config(*settings, f"data.validation_path={other}")
    )
    (work.path / "text.txt").write_text(TEXT.upper(), "utf-8")
    with pytest.raises(TrainError, match="has changed since it was trained"):
        evaluated(work)
    (work.path / "text.txt").unlink()
    found = evaluated(work, f"data.validation_path={other}", ranks=2)
    assert found["val_loss_by_source"] == {str(other): pytest.approx(wanted, abs=1e-5)}


def test_eval_gives_each_source_of_a_mix(work):
    (work.path / "other.txt").write_text(TEXT[::-1], "utf-8")
    mix = f"[{{path: {work.path}/text.txt}}, {{path: {work.path}/other.txt, weight: {{0: 1, 2: 3}}}}]"
    work.train("data.path=", f"data.mix={mix}")
    found, row = evaluated(work), work.metrics()[-1]
    assert (found["val_loss"], found["val_loss_by_source"]) == (row["val_loss"], row["val_loss_by_source"])
    other = f"data.validation_path={work.path}/other.txt"
    assert list(evaluated(work, other)["val_loss_by_source"]) == [f"{work.path}/other.txt"]


@pytest.mark.slow
def test_eval_of_a_model_whose_vocabulary_grew_on_data_without_the_new_token(work):
    tokenizer = tiny_tokenizer.__wrapped__(CHAT_TEMPLATE.replace("<|end|>", "<|over|>"))
    tokenizer.add_tokens(["<|over|>"], special_tokens=True)
    tokenizer.save_pretrained(work.path / "tokenizer")
    settings = base(work)[1], f"model.tokenizer={work.path / 'tokenizer'}", "train.steps=1", "sample.tokens=0"
    assert "its embedding grows" in work.train(*settings, *chats(work))
    assert evaluated(work)["val_loss"] == work.column("val_loss")[0]
    assert evaluated(work, f"data.validation_path={work.path}/text.txt")["val_loss"] > 0
    work.train(*settings, name="plain")
    with pytest.raises(TrainError, match="tokens beyond the 320"):
        evaluated(work, *chats(work), path="plain")


def test_eval_of_the_first_releases_run(work):
    shutil.unpack_archive(ROOT / "tests/promises/releases/3e864bd_chats.tar.gz", work.path, filter="data")
    moved = f"data.path={work.path}/data", f"model.tokenizer={work.path}/tokenizer", "data.cache_dir="
    assert evaluated(work, *moved)["val_loss"] == pytest.approx(work.column("val_loss")[-1], abs=2e-5)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("optimizer.lr=1", "has no use for it"),
        ("model.dim=8", "has no use for it"),
        ("model.tokenizer=gpt2", "of another model"),
        ("data.validation_fraction=0", "no validation data"),
    ],
)
def test_eval_refuses_what_it_would_not_obey(finished, word, message):
    with pytest.raises(TrainError, match=message):
        evaluated(finished, word)


@pytest.mark.slow
def test_eval_starts_its_ranks_and_prints_json_alone(finished):
    command = [
        sys.executable,
        "-m",
        "hyper_parallel",
        "eval",
        "--nproc",
        "2",
        finished.path / "run",
        "--json",
    ]
    paths = {"PYTHONPATH": f"{ROOT}:{ROOT / 'platforms'}"}
    printed = subprocess.check_output(command, env=os.environ | paths, timeout=200)
    assert json.loads(printed)["val_loss"] == pytest.approx(finished.column("val_loss")[-1], abs=1e-6)


def exported(work, name, file="model.safetensors", **flags):
    said_by_export(work, name, **flags)
    return {key: tensor.clone() for key, tensor in load_file(work.path / "out" / file).items()}


def mean_of(work, *steps, **flags):
    each = [exported(work, f"run/checkpoints/step-{step:08d}", **flags) for step in steps]
    return {key: torch.stack([one[key].double() for one in each]).mean(0).float() for key in each[0]}


def test_an_average_is_the_mean_of_the_newest_whole_checkpoints(work, finished):
    shutil.copytree(finished.path / "run", work.path / "run")
    assert main(["export", str(work.path / "run"), str(work.path / "mean"), "--average", "3"]) == 0
    torch.testing.assert_close(load_file(work.path / "mean/model.safetensors"), mean_of(work, 2, 4, 6))
    torch.testing.assert_close(
        exported(work, "run/checkpoints/step-00000004", average=2), mean_of(work, 2, 4)
    )
    flip_a_bit(work.path / "run/checkpoints/step-00000004/__0_0.distcp")
    assert "damaged" in (said := said_by_export(work, average=2)) and "the mean of steps 2, 6" in said
    with pytest.raises(TrainError, match="needs 3 whole checkpoints.* there are 2"):
        said_by_export(work, average=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_passes_an_average_and_fails_other_weights(finished, monkeypatch, dtype):
    assert "loads as the mean weights" in said_by_export(finished, dtype=dtype, average=2, check=True)
    newest = exported(finished, "run", dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "save_safetensors", lambda _, file: save_file(newest, file))
        with pytest.raises(TrainError, match="does not load as the mean"):
            said_by_export(finished, dtype=dtype, average=2, check=True)
    of_model = ExportedTensors.of_model
    monkeypatch.setattr(ExportedTensors, "of_model", lambda *arguments: of_model(*arguments).flip(0))
    with pytest.raises(TrainError, match="is not the trained model"):
        said_by_export(finished, dtype=dtype, average=2, check=True)


def test_an_average_of_adapters_is_the_mean_of_the_merged_models(work):
    folder, model = base(work)
    work.train(model, *LORA, "train.steps=3", "checkpoint.every=1", "optimizer.lr=0.1")
    wanted, found = mean_of(work, 1, 2, 3), exported(work, "run", average=3, check=True)
    torch.testing.assert_close(found, wanted)
    frozen = "model.embed_tokens.weight"
    assert torch.equal(found[frozen], load_file(folder / "model.safetensors")[frozen])
    said_by_export(work, average=3, adapter=True, check=True)
    merged = peft.PeftModel.from_pretrained(pretrained(folder), work.path / "out").merge_and_unload()
    torch.testing.assert_close({key: merged.state_dict()[key] for key in wanted}, wanted)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(320, 8), torch.nn.Linear(8, 320)
        self.register_buffer("calls", torch.tensor(2**40))

    def forward(self, tokens):
        self.calls += self.training
        return self.head(self.embed(tokens))


def test_an_average_has_the_newest_integers(work):
    work.train(f"model.factory={__name__}:Counting", "optimizer.name=adamw", "checkpoint.every=1")
    assert exported(work, "run", average=3, check=True)["calls"] == 2**40 + 4


@pytest.mark.parametrize(
    "key",
    [
        "output_dir",
        "checkpoint.init_from",
        "data.path",
        "data.validation_path",
        "data.cache_dir",
        "data.hf",
        "model.hf",
        "model.tokenizer",
        "model.factory",
        "data.mix",
    ],
)
def test_a_url_in_place_of_a_local_path_is_refused(work, key):
    url = "s3://user:secret@bucket/run.py:Model"
    with pytest.raises(ConfigError, match=f"{key}(.path)? cannot be a URL") as refusal:
        work.config("data.path=", f"{key}=[{{path: '{url}'}}]" if key == "data.mix" else f"{key}={url}")
    assert "secret" not in str(refusal.value)
    assert ("checkpoint.remote" in str(refusal.value)) == (key == "output_dir")


@pytest.mark.parametrize(
    "line", ["train URL", "eval URL", "export URL out", "export run URL", "check --report=URL"]
)
def test_a_url_on_the_command_line_is_refused(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    assert main(line.replace("URL", "s3://bucket/run").split()) == 2
    assert "needs a local path" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("cause", "expired"), [(OSError(5, "I/O error"), []), (FileNotFoundError(), ["step-1"])]
)
def test_a_checkpoint_stays_while_the_disk_cannot_say_whether_it_is_a_milestone(cause, expired):
    def manifest_of(name):
        raise Damaged("manifest.json is missing or cannot be read") from cause

    assert Retention(1, 0, manifest_of).expired(["step-2", "step-1"]) == expired
