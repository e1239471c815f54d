import contextlib
import functools
import json
import os
import pickle
import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from hyper_parallel.train.checkpoint.manifest import Manifest
from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.checkpoint.tensors import TensorReader
from hyper_parallel.train.checkpoint.writer import ShardWriter
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.export import export
from hyper_parallel.train.files.writing import checksum
from hyper_parallel.train.run.trainer import Trainer
from tests.train.runs import Workspace

EVERY_TWO = "checkpoint.every=2"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """`run` has checkpoints at steps 2 and 4. `unbroken` is the same, on to step 6."""
    work = Workspace(tmp_path_factory.mktemp("finished"))
    work.train(EVERY_TWO, ranks=2)
    work.train("train.steps=6", name="unbroken", ranks=2)
    return work


@pytest.fixture
def work(work, finished):
    shutil.copytree(finished.path / "run", work.path / "run")
    return work


def newest(work):
    return work.path / "run/checkpoints/step-00000004"


def test_more_steps_go_on_exactly(work, finished):
    assert "Resuming from step 4" in work.train("train.steps=6", EVERY_TWO, "checkpoint.keep=2", ranks=2)
    for key in ("step", "loss", "grad_norm", "lr", "tokens", "val_loss"):
        assert work.column(key) == finished.column(key, "unbroken")
    assert work.checkpoints() == ["step-00000004", "step-00000006"]


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, []), (4, ["parallel.replicate=2"]), (4, ["parallel.tensor=2"])]
)
def test_resuming_on_another_layout(work, finished, ranks, layout):
    work.train("train.steps=5", *layout, ranks=ranks)
    work.train("train.steps=6", ranks=2)
    assert work.column("loss") == pytest.approx(finished.column("loss", "unbroken"), abs=1e-5)


def test_dion3_and_sinkhorn_resume_on_other_layouts(work):
    rules = [
        "optimizer.dion2=true",
        "optimizer.normuon=true",
        "optimizer.sinkhorn=[embed*,lm_head*]",
    ]
    work.train(*rules, "train.steps=6", name="unbroken")
    for steps, layout in (2, "parallel.replicate=2"), (4, "parallel.tensor=2"):
        work.train(*rules, f"train.steps={steps}", layout, name="b", ranks=4)
    assert "Resuming from step 4" in work.train(*rules, "train.steps=6", name="b", ranks=2)
    assert work.column("loss", "b") == pytest.approx(work.column("loss", "unbroken"), abs=1e-5)
    saved = TensorReader(work.path / "b/checkpoints/step-00000006").shapes
    kept = {name.rpartition(".")[2] for name in saved if name.startswith("optimizer.") and "embed" in name}
    assert kept == {"momentum_buffer"} and any(name.endswith("row_second_moment") for name in saved)


@contextlib.contextmanager
def signalled_at_step_three(number):
    step = Trainer.step

    def signalling_step(trainer):
        if trainer.progress.step == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), number)
        return step(trainer)

    with mock.patch.object(Trainer, "step", signalling_step):
        yield


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_to_one_rank_saves_and_resumes_with_schedule_and_dropout(work, number):
    settings = ["model.factory=tests.train.own_models:Toy", "model.args.dropout=0.5", "train.steps=6"]
    settings += ["schedule.name=cosine", "optimizer.normuon=true"]
    work.train(*settings, name="unbroken", ranks=2)
    output = work.train(
        *settings, name="b", ranks=2, within=functools.partial(signalled_at_step_three, number)
    )
    assert "Stopped and saved at step 3" in output
    assert work.checkpoints("b") == ["step-00000003"]
    work.train(*settings, name="b", ranks=2)
    assert work.column("loss", "b") == work.column("loss", "unbroken")


def test_what_a_kill_leaves_behind_is_cleared(work, finished):
    newest(work).rename(newest(work).with_name(".unfinished"))
    with open(work.path / "run/metrics.jsonl", "a") as metrics:
        metrics.write('{"step": 5, "lo')
    assert "Resuming from step 2" in work.train("train.steps=6", ranks=2)
    assert work.column("loss") == finished.column("loss", "unbroken")
    assert work.checkpoints() == ["step-00000002", "step-00000006"]
    assert len((work.path / "run/metrics.discarded").read_text().splitlines()) == 3


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("__1_0.distcp", flip_a_bit),
        ("__0_0.distcp", Path.unlink),
        (".metadata", lambda file: file.write_bytes(b"")),
        ("manifest.json", lambda file: file.write_text(file.read_text().replace('"step": 4', '"step": 3'))),
        ("manifest.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(work, finished, file, damage):
    damage(newest(work) / file)
    output = work.train("train.steps=6", EVERY_TWO, ranks=2)
    assert f"step-00000004 is damaged: {file}" in output and "Resuming from step 2" in output
    assert work.column("loss") == finished.column("loss", "unbroken")
    assert "step-00000004.damaged" in work.checkpoints()


def test_a_finished_run_is_left_as_it_is(work):
    before = work.contents()
    assert "already at step 4" in work.train(ranks=2)
    assert "already at step 4" in work.train("train.steps=3")
    assert work.contents() == before


def test_a_new_learning_rate_applies_from_the_next_step(work):
    assert "optimizer.lr was 0.01 and is now 0.5" in work.train("train.steps=5", "optimizer.lr=0.5")
    assert work.column("lr")[-2:] == [0.01, 0.5]


def refused(work, words, *overrides, **options):
    before = work.contents()
    with pytest.raises(TrainError, match=words):
        work.train("train.steps=6", *overrides, ranks=2, **options)
    assert work.contents() == before


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.dim=64"], "model.dim was 32 and is now 64"),
        (["model.rope_theta=5"], "model.rope_theta was"),
        (["seed=1"], "seed was 0"),
        (["optimizer.name=adamw"], "optimizer.name was"),
        (["optimizer.adamw_params=*.o_proj.*"], "another model or optimizer"),
        (["data.path="], "training data differs.*data.path was"),
        (["data.validation_fraction=0.5"], "training data differs"),
        (["train.steps=4", "optimizer.lr=1"], "already at step 4, but optimizer.lr was"),
    ],
)
def test_another_runs_config_is_refused_and_destroys_nothing(work, overrides, words):
    refused(work, words, *overrides)


def test_edited_data_is_refused(work):
    (work.path / "text.txt").write_text((work.path / "text.txt").read_text("utf-8").swapcase(), "utf-8")
    refused(work, "training data differs")


def test_a_second_run_in_the_folder_is_refused(work):
    with RunFolder(work.path / "run").claimed():
        refused(work, f"Another run is using .*process {os.getpid()}")


def test_a_folder_of_someone_elses_is_refused(work):
    (work.path / "run/run.json").unlink()
    refused(work, "not from a run of hyper-parallel")


def test_with_every_checkpoint_damaged_it_does_not_start_again(work):
    for file in work.path.glob("run/checkpoints/*/__0_0.distcp"):
        flip_a_bit(file)
    refused(work, "Every checkpoint")


def test_a_newer_format_is_not_taken_for_damage(work):
    manifest = newest(work) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    refused(work, "format version 2")


@contextlib.contextmanager
def full_disk_on_rank_one():
    """Only while it writes: the limit holds for the transport's shared memory too."""
    limits, write = resource.getrlimit(resource.RLIMIT_FSIZE), ShardWriter.write

    def limited_write(*arguments):
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            return write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(ShardWriter, "write", limited_write):
        yield


def test_a_full_disk_leaves_the_earlier_checkpoints(work, finished):
    work.train(ranks=2)
    with pytest.raises(TrainError, match="Cannot write .*step-00000006.*intact"):
        work.train("train.steps=6", "checkpoint.keep=1", ranks=2, within=full_disk_on_rank_one)
    assert work.checkpoints() == ["step-00000002", "step-00000004"]
    work.train("train.steps=6", ranks=2)
    assert work.column("loss") == finished.column("loss", "unbroken")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optimizer.lr=1e30", "checkpoint.every=0"], "is (nan|inf) at step 6"),
        (
            ["optimizer.lr=1e30", "optimizer.weight_decay=1e30", "checkpoint.every=1"],
            "not finite after step 5",
        ),
    ],
)
def test_nothing_that_is_not_finite_reaches_a_checkpoint(work, overrides, words):
    with pytest.raises(TrainError, match=words):
        work.train("train.steps=8", "validation.every=0", *overrides, ranks=2)
    assert work.checkpoints() == ["step-00000002", "step-00000004"]
    assert work.column("step") == [1, 2, 3, 4, 5]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def in_the_metadata(folder, payload):
    (folder / ".metadata").write_bytes(pickle.dumps(payload))


def as_an_entry(folder, payload):
    reader = TensorReader(folder)
    state = {name: torch.zeros(shape) for name, shape in reader.shapes.items()}
    for file in folder.glob("*"):
        if file.name != "manifest.json":
            file.unlink()
    dcp.save(state | {"model.norm.weight": payload}, checkpoint_id=folder, no_dist=True)


def in_place_of_a_tensor(folder, payload):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    torch.save(payload, folder / "__0_0.distcp")
    for place in metadata.storage_data.values():
        place.relative_path, place.offset = "__0_0.distcp", 0
        place.length = (folder / "__0_0.distcp").stat().st_size
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("plant", [in_the_metadata, as_an_entry, in_place_of_a_tensor])
def test_loading_runs_no_code_even_with_matching_checksums(work, plant):
    folder, evidence = newest(work), work.path / "it ran"
    shutil.rmtree(folder.with_name("step-00000002"))
    manifest = Manifest.read(folder)
    plant(folder, MakesAFolder(evidence))
    checksums = {file.name: checksum(file) for file in folder.iterdir() if file.name != "manifest.json"}
    replace(manifest, checksums=checksums).write(folder)
    refused(work, "damaged|other than tensors")
    with pytest.raises(TrainError, match="damaged|other than tensors"):
        export(work.path / "run", work.path / "out", None, print)
    assert not evidence.exists() and not (work.path / "out").exists()
