import contextlib
import functools
import shutil
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from hyper_parallel.train.checkpoint import writer
from hyper_parallel.train.checkpoint.manifest import find_damage
from hyper_parallel.train.checkpoint.writer import ShardWriter, Written
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.run.trainer import Trainer
from tests.ranks import cached_mesh, run_ranks

SAVES = "train.steps=9", "checkpoint.every=3", "validation.every=0"


@contextlib.contextmanager
def slow_disk():
    """A write in the background ends only once two more steps have changed the weights."""
    write, step, steps = ShardWriter.write, Trainer.step, threading.Semaphore(0)

    def counted_step(trainer):
        metrics = step(trainer)
        if trainer.progress.step in (5, 8):
            steps.release()
        return metrics

    def late_write(*arguments):
        assert threading.current_thread() is threading.main_thread() or steps.acquire(timeout=60)
        return write(*arguments)

    with (
        mock.patch.object(Trainer, "step", counted_step),
        mock.patch.object(ShardWriter, "write", late_write),
    ):
        yield


def data_files(work, name):
    return {
        file.relative_to(work.path / name): data
        for file, data in work.contents(name).items()
        if "__" in file.name
    }


@pytest.mark.every_platform
def test_training_goes_on_meanwhile_and_the_checkpoint_is_that_of_its_step(work):
    work.train(*SAVES, ranks=2, within=slow_disk)
    work.train(*SAVES, "checkpoint.background=false", name="waiting", ranks=2)
    assert work.checkpoints() == ["step-00000003", "step-00000006", "step-00000009"]
    assert data_files(work, "run") == data_files(work, "waiting") and len(data_files(work, "run")) == 6
    shutil.rmtree(work.path / "run/checkpoints/step-00000009")
    assert "Resuming from step 6" in work.train(*SAVES, ranks=2)
    assert work.column("loss") == work.column("loss", "waiting")


@contextlib.contextmanager
def full_disk_on_rank_one():
    write = ShardWriter.write

    def write_to_full_device(self, shards, folder, cancelled):
        if dist.get_rank() == 1:
            (folder / "__1_0.distcp").symlink_to("/dev/full")
        return write(self, shards, folder, cancelled)

    with mock.patch.object(ShardWriter, "write", write_to_full_device):
        yield


def test_a_failed_write_stops_the_run_with_its_cause(work):
    work.train(*SAVES, "train.steps=1", ranks=2)
    with pytest.raises(TrainError, match="on rank 1: Cannot write .*step-00000003.*intact"):
        work.train(*SAVES, "train.steps=100", ranks=2, within=full_disk_on_rank_one)
    assert work.checkpoints() == ["step-00000001"] and len(work.metrics()) <= 6


@contextlib.contextmanager
def diverging_at_step_four():
    step = Trainer.step

    def diverging_step(trainer):
        if trainer.progress.step == 3:
            with torch.no_grad():
                trainer.model.norm.weight.fill_(torch.nan)
        return step(trainer)

    with mock.patch.object(Trainer, "step", diverging_step):
        yield


def test_a_run_that_diverges_first_finishes_its_save(work):
    with pytest.raises(TrainError, match="nan at step 4"):
        work.train(*SAVES, ranks=2, within=diverging_at_step_four)
    assert work.checkpoints() == ["step-00000003"]
    assert find_damage(work.path / "run/checkpoints/step-00000003") is None


@contextlib.contextmanager
def counting_plans(file):
    with (
        mock.patch.object(writer, "join_parts", wraps=writer.join_parts) as joins,
        mock.patch.object(writer, "_own_share", wraps=writer._own_share) as plans,
    ):
        yield
    if dist.get_rank() == 0:
        file.write_text(f"{plans.call_count} {joins.call_count}")


def test_a_run_plans_its_saves_once(work):
    work.train(*SAVES, ranks=2, within=functools.partial(counting_plans, work.path / "counts"))
    assert (work.path / "counts").read_text() == "1 1"


def wholes():
    shapes = {"even": (8, 3), "ragged": (5, 7), "one row": (1, 4), "empty": (0, 3), "second": (8, 3)}
    return {
        name: torch.randn(shape, generator=torch.Generator().manual_seed(len(name)))
        for name, shape in shapes.items()
    }


def _write_shards(folder, placements, lost_rank):
    mesh = cached_mesh(2, 2)
    state = {n: distribute_tensor(t, mesh, placements, src_data_rank=None) for n, t in wholes().items()}
    state["plain"] = torch.tensor(7.0)
    _write({} if dist.get_rank() == lost_rank else state, folder)


def _write(state, folder):
    shards, written = ShardWriter(state, dist.get_rank()), [Written({}, "")] * dist.get_world_size()
    dist.all_gather_object(written, shards.write(shards.shards(state), folder, threading.Event()))
    if dist.get_rank() == 0:
        shards.join_metadata(folder, written)


@pytest.mark.parametrize(
    "placements", [[Replicate(), Shard(0)], [Shard(1), Shard(0)], [Shard(0), Shard(0)], [Replicate()] * 2]
)
def test_torch_reads_the_checkpoint_and_finds_each_element_once(tmp_path, placements):
    run_ranks(4, _write_shards, tmp_path, placements, None)
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "whole.pt"), wholes() | {"plain": torch.tensor(7.0)}, atol=0, rtol=0
    )
    places = dcp.FileSystemReader(tmp_path).read_metadata().storage_data.values()
    assert len({place.relative_path for place in places}) == 4


def test_the_spliced_metadata_equals_torchs_own(tmp_path):
    run_ranks(4, _write_beside_torch, tmp_path)
    ours, theirs = (dcp.FileSystemReader(tmp_path / name).read_metadata() for name in ("ours", "theirs"))
    assert vars(ours).keys() == vars(theirs).keys() and ours.version == theirs.version
    assert ours.state_dict_metadata.keys() == theirs.state_dict_metadata.keys()
    for name, entry in theirs.state_dict_metadata.items():
        # torch also stores the pieces that are empty.
        entry.chunks = [chunk for chunk in entry.chunks if chunk.sizes.numel()]
        assert ours.state_dict_metadata[name] == entry
    assert ours.storage_data.keys() < theirs.storage_data.keys()


def _write_beside_torch(folder):
    mesh, placements = cached_mesh(2, 2), [Shard(0), Shard(0)]
    state = {n: distribute_tensor(t.bfloat16(), mesh, placements) for n, t in wholes().items() if t.numel()}
    dcp.save(state, checkpoint_id=folder / "theirs")
    _write(state, folder / "ours")


def _write_misplaced(folder):
    wrong = DTensor.from_local(torch.ones(3), cached_mesh(1, 2)["shard"], [Shard(0)], shape=(8,), stride=(1,))
    with pytest.raises(RuntimeError, match=r"shape \(3,\), but its placements give it \(4,\)"):
        _write({"wrong": wrong}, folder)


def test_a_shard_that_could_not_be_loaded_is_refused(tmp_path):
    run_ranks(2, _write_misplaced, tmp_path)


def test_a_missing_shard_is_never_committed(tmp_path):
    with pytest.raises(AssertionError, match="do not make up the whole tensor"):
        run_ranks(4, _write_shards, tmp_path, [Shard(1), Shard(0)], 3, fresh=True)
    assert not (tmp_path / ".metadata").exists()
