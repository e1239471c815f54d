"""`checkpoint.remote`, against a real S3 server."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

from hyper_parallel.train.checkpoint.run_folder import RunFolder
from hyper_parallel.train.checkpoint.tensors import Damaged
from hyper_parallel.train.errors import ConfigError, TrainError
from hyper_parallel.train.run.trainer import Trainer
from tests.train import object_store
from tests.train.runs import ROOT, Workspace
from tests.train.test_checkpoints import flip_a_bit
from tests.train.test_export_check import said_by_export
from tests.train.test_long_runs import steps_kept

EIGHT = "train.steps=8", "schedule.name=cosine", "checkpoint.every=2", "validation.every=0", "sample.tokens=0"


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(object_store.Store()) as store:
        yield store


@pytest.fixture
def store(server):
    server.new_bucket()
    return server


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("unbroken"))
    work.train(*EIGHT, ranks=2)
    return work.column("loss")


@pytest.fixture
def train(work, store):
    def train(*overrides, patience=600, **options):
        within = functools.partial(object_store.reaching, store.endpoint, patience)
        return work.train(*EIGHT, f"checkpoint.remote={store.url}", *overrides, within=within, **options)

    return train


def test_a_machine_that_has_nothing_resumes_on_another_mesh(work, store, train, unbroken):
    kept = "checkpoint.keep=1", "checkpoint.keep_every=3"
    said = train(*kept, "train.stop_at=5", ranks=2)
    assert store.steps() == store.steps("") == steps_kept(work) == [3, 5]
    files = {path: store.read(path) for path in store.contents()}
    assert all(content == (work.path / "run" / path).read_bytes() for path, content in files.items())
    written = said.encode() + b"".join(work.contents().values())
    assert object_store.SECRET.encode() not in written and object_store.KEY_ID.encode() not in written

    assert "Resuming from step 5" in train("checkpoint.keep=1", name="elsewhere")
    assert work.column("loss", "elsewhere") == pytest.approx(unbroken, abs=1e-5)
    assert store.steps("") == [3, 8] and steps_kept(work, "elsewhere") == [8]
    assert "Checked the export" in said_by_export(work, "elsewhere", check=True)
    assert "already at step 8" in train(*kept, ranks=2), "The first machine catches up."
    assert work.metrics() == work.metrics("elsewhere")


def test_a_store_that_is_down_for_a_time_loses_nothing(work, store, train, unbroken):
    on_disk = []

    def down_until_the_run_has_ended(method, path):
        if "checkpoints/" in path and method == "PUT" and len(on_disk) < 2:
            on_disk.extend(
                [steps_kept(work)] if (work.path / "run/checkpoints/step-00000008").exists() else []
            )
            return f"Down, for {object_store.KEY_ID}"

    store.intercept = down_until_the_run_has_ended
    said = train("checkpoint.keep=1", "checkpoint.keep_every=4", ranks=2)
    assert "stays on disk, and its upload is tried again" in said and "Down, for ***" in said
    assert on_disk[:2] == [[2, 4, 6, 8]] * 2 and work.column("loss") == unbroken
    assert store.steps() == store.steps("") == steps_kept(work) == [4, 8]


def test_a_partial_upload_is_no_checkpoint_and_the_same_command_completes_it(work, store, train, unbroken):
    train("train.stop_at=2", ranks=2)
    store.intercept = lambda method, path: "Down" if path.endswith("4/__1_0.distcp") else None
    with pytest.raises(TrainError, match="step-00000004 is saved in .* but could not be uploaded"):
        train("train.stop_at=4", "checkpoint.keep=1", ranks=2, patience=0)
    assert (store.steps(), store.steps(".distcp"), steps_kept(work)) == ([2], [2, 4], [2, 4])
    store.intercept = lambda method, path: None
    assert "already at step 2" in train("train.stop_at=2", name="elsewhere")
    assert "Uploaded step-00000004" in train("train.stop_at=4")
    assert "Resuming from step 4" in train(name="third", ranks=2)
    assert work.column("loss", "third") == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("file", ["__1_0.distcp", "manifest.json"])
def test_a_damaged_checkpoint_in_the_store_is_passed_over_and_replaced(work, store, train, unbroken, file):
    train("train.stop_at=4", ranks=2)
    store.write(f"checkpoints/step-00000004/{file}", b"rot")
    said = train("train.stop_at=4", name="elsewhere")
    assert f"step-00000004 is damaged: {file}" in said and "Resuming from step 2" in said
    assert "checkpoints/step-00000004/__1_0.distcp" not in store.contents()
    assert "Resuming from step 4" in train(name="third", ranks=2)
    assert work.column("loss", "third") == pytest.approx(unbroken, abs=1e-5)
    for step in store.steps():
        store.write(f"checkpoints/step-{step:08d}/{file.replace('1', '0')}", b"rot")
    with pytest.raises(TrainError, match="Every checkpoint in s3://"):
        train(name="fourth")


def test_a_checkpoint_that_is_damaged_on_disk_comes_back_from_the_store(work, store, train, unbroken):
    train("train.stop_at=4")
    flip_a_bit(work.path / "run/checkpoints/step-00000004/__0_0.distcp")
    assert "already at step 4" in train("train.stop_at=2", ranks=2) and store.steps() == [2, 4]
    assert "step-00000004.damaged" in work.checkpoints()
    said = train()
    assert "Resuming from step 4" in said and "Downloading" not in said
    assert work.column("loss") == pytest.approx(unbroken, abs=1e-5)


def test_a_run_that_gets_a_remote_later_uploads_its_whole_checkpoints(work, store, train):
    work.train(*EIGHT, "train.stop_at=6")
    flip_a_bit(work.path / "run/checkpoints/step-00000004/__0_0.distcp")
    assert "step-00000004 is not uploaded, since it is damaged" in train("train.stop_at=6")
    assert store.steps() == [2, 6]


def test_nothing_of_another_run_is_overwritten(work, store, train):
    train("train.stop_at=2")
    work.train(*EIGHT, "train.stop_at=4", name="twin")
    shutil.copytree(work.path / "run", work.path / "copy")
    before = store.contents()
    for name, change, words in [
        ("twin", "seed=0", "holds another run than"),
        ("new", "seed=1", "holds another run: seed was 0"),
        ("new", "optimizer.lr=0.5", "holds the run of .*optimizer.lr was"),
        ("copy", "optimizer.lr=0.5", "holds the run of .*optimizer.lr was"),
        ("other-data", "data.validation_fraction=0.5", "training data differs"),
        ("new", f"checkpoint.remote={store.url.removesuffix('/run')}", "holds run, which no run put there"),
    ]:
        with pytest.raises(TrainError, match=words):
            train(change, name=name)
    assert store.contents() == before and not RunFolder(work.path / "new").checkpoints.exists()


def test_a_job_stops_writing_once_another_has_taken_over(work, store, train):
    train("train.stop_at=2")
    claim = store.read("remote.json")

    def taking_over(method, path):
        if path.endswith("4/__0_0.distcp"):
            store.write("remote.json", claim)

    store.intercept = taking_over
    with pytest.raises(TrainError, match="Another job has taken over"):
        train("train.stop_at=4", ranks=2)
    assert store.steps() == [2] and steps_kept(work) == [2, 4]


def test_a_store_out_of_reach_or_a_mistyped_bucket_stops_the_run_before_its_first_step(work, store, train):
    with pytest.raises(TrainError, match="A request for s3://no-such-bucket/run/remote.json failed"):
        train("checkpoint.remote=s3://no-such-bucket/run", ranks=2)
    assert "no-such-bucket" not in str(store.client.list_buckets()) and not work.metrics()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        within = functools.partial(object_store.reaching, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(TrainError, match="Check the URL, the credentials and the network"):
            work.train(f"checkpoint.remote={store.url}", within=within, ranks=2)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://id:se/cret@bucket/run", "must not hold credentials"),
        ("s3://cret@bucket/run", "must not hold credentials"),
        ("az://container/run?sig=cret", "must not hold credentials"),
        ("s3://bucket/run*", "must not hold a space"),
        ("/mnt/backup", "must be a URL"),
        ("s3://", "must be a URL"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_credentials(work, url, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        work.config(f"checkpoint.remote={url}")
    assert "cret" not in str(refusal.value)


@contextlib.contextmanager
def waiting_for_the_upload_of_step_three(manifest):
    """Steps take their time until the checkpoint is in the store, which only steps can bring about."""
    step = Trainer.step

    def slow_step(trainer):
        time.sleep(0.1 * (trainer.progress.step >= 3 and not manifest.exists()))
        assert trainer.progress.step < 39 or manifest.exists()
        return step(trainer)

    with mock.patch.object(Trainer, "step", slow_step):
        yield


@pytest.mark.slow
def test_another_disk_is_a_store_too_and_uploads_end_between_steps(work):
    settings = f"checkpoint.remote=file://{work.path}/backup", "train.steps=40", "checkpoint.keep_every=3"
    manifest = work.path / "backup/checkpoints/step-00000003/manifest.json"
    within = functools.partial(waiting_for_the_upload_of_step_three, manifest)
    work.train(*settings, ranks=2, name="first", within=within)
    assert "already at step 40" in work.train(*settings)
    assert "Checked the export" in said_by_export(work, "backup", check=True)


@pytest.mark.slow
def test_a_store_that_is_the_runs_own_folder_is_refused(work):
    remote = f"checkpoint.remote=file://{work.path}/store"
    work.train(remote, "train.stop_at=1")
    before = work.contents("store")
    with pytest.raises(TrainError, match="is output_dir itself"):
        work.train(remote, name="store")
    assert work.contents("store") == before


def test_a_run_that_started_again_does_not_take_over_its_predecessors_store(work):
    remote = f"checkpoint.remote=file://{work.path}/store"
    work.train(remote, "train.stop_at=1")
    shutil.rmtree(work.path / "run/checkpoints")
    work.train("train.stop_at=2", "optimizer.lr=0.1")
    with pytest.raises(TrainError, match="holds another run"):
        work.train(remote, "optimizer.lr=0.1")
    assert steps_kept(work, "store") == [1]


def test_a_run_whose_last_checkpoint_cannot_be_uploaded_for_damage_fails(work):
    work.train("train.steps=1")
    remote = f"checkpoint.remote=file://{work.path}/store"
    with pytest.raises(TrainError, match="The last checkpoint, step-00000002, is damaged"):
        work.train(remote, "train.steps=2", within=damaging_uploads)


def damaging_uploads():
    return mock.patch("hyper_parallel.train.checkpoint.upload.check_file", side_effect=Damaged("it changed"))


def test_the_first_releases_run_keeps_its_rules_and_date_through_a_store(work):
    old = work.path / "old"
    shutil.unpack_archive(ROOT / "tests/promises/releases/3e864bd_chats.tar.gz", old, filter="data")
    work.file, settings = old / "config.yaml", [f"data.path={old}/data", f"model.tokenizer={old}/tokenizer"]
    settings += [f"checkpoint.remote=file://{work.path}/backup", "train.steps=5"]
    work.train(*settings, "train.stop_at=2", name="old/run")
    shutil.rmtree(work.path / "cache")
    assert "Resuming from step 2" in work.train(*settings)
    # That release's own, had it not stopped.
    assert work.column("loss")[2:] == pytest.approx([5.647629, 5.606649, 5.250413], abs=2e-5)


@pytest.mark.slow
def test_no_rank_times_out_while_another_transfers(work, store, train):
    store.intercept = lambda method, path: time.sleep(6) if path.endswith("2/__1_0.distcp") else None
    settings = "train.stop_at=2", "parallel.timeout=4"
    # Ranks that have yet to import the client would be late by themselves.
    train("train.stop_at=1", ranks=2)
    assert "Uploaded step-00000002" in train(*settings, ranks=2)
    store.intercept = lambda method, path: (
        time.sleep(6) if method == "GET" and path.endswith("2/__1_0.distcp") else None
    )
    assert "already at step 2" in train(*settings, name="elsewhere", ranks=2)


@pytest.mark.slow
def test_killed_in_mid_upload_it_resumes_from_the_checkpoint_before(work, store, train, unbroken):
    train("train.stop_at=2", ranks=2)
    reached, killed = threading.Event(), threading.Event()

    def stalling(method, path):
        if path.endswith("4/__1_0.distcp"):
            reached.set()
            return killed.wait(200) and "The client has gone."

    store.intercept = stalling
    words = work.overrides(*EIGHT, f"checkpoint.remote={store.url}", "train.stop_at=4")
    command = [sys.executable, "-m", "hyper_parallel", "train", work.file, "--nproc=2", *words]
    variables = object_store.environment(store.endpoint) | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/platforms"
    }
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        deadline = time.monotonic() + 200
        while not (reached.is_set() and store.steps(".distcp") == [2, 4]):
            if process.poll() is not None or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        process.kill()
        process.communicate(timeout=20)
    killed.set()
    store.intercept = lambda method, path: None
    assert (store.steps(), store.steps(".distcp")) == ([2], [2, 4])
    shutil.rmtree(work.path / "run")
    assert "Resuming from step 2" in train("checkpoint.every=0", "parallel.replicate=2", ranks=4)
    assert work.column("loss") == pytest.approx(unbroken, abs=1e-5)
    assert store.steps("") == [2, 8]
