"""The planned size of a checkpoint, and the planned host memory, are those of real runs."""

from math import prod
from unittest import mock

import pytest

from hyper_parallel.train.checkpoint.manifest import checkpoint_name
from hyper_parallel.train.checkpoint.retention import Retention
from hyper_parallel.train.checkpoint.tensors import Damaged, read_metadata
from hyper_parallel.train.forecast.report import make_report
from hyper_parallel.train.models import initial
from hyper_parallel.train.models.build import open_model
from tests.train.runs import Workspace

AWKWARD = "model.factory=tests.plan.models:Awkward"


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (2, "parallel.replicate=2 parallel.shard_over_replicas=false optimizer.name=adamw"),
        (2, f"{AWKWARD} optimizer.normuon=true precision.param=bf16"),
        (4, "parallel.replicate=2 parallel.tensor=2 model.vocab_size=260 optimizer.sinkhorn=lm_head.*"),
        (4, "parallel.replicate=2 parallel.expert=2 model.hf={moe}"),
    ],
)
def test_a_run_writes_what_was_planned(tmp_path, ranks, overrides):
    if "{moe}" in overrides:
        pytest.importorskip("transformers")
        from tests.train.tiny_hf import save_tiny_model

        overrides = overrides.format(moe=save_tiny_model(tmp_path / "model", "qwen3_moe"))
    workspace = Workspace(tmp_path)
    words = f"{overrides} train.steps=3 checkpoint.every=2 validation.every=0 sample.tokens=0".split()
    workspace.train(*words, ranks=ranks)
    report = make_report(workspace.config(*words, ranks=ranks), ranks)

    folder = tmp_path / "run/checkpoints" / workspace.checkpoints()[0]
    metadata = read_metadata(folder / ".metadata")
    pieces = [
        (metadata.storage_data[index].relative_path, prod(chunk.sizes) * tensor.properties.dtype.itemsize)
        for index in metadata.storage_data
        for tensor in [metadata.state_dict_metadata[index.fqn]]
        for chunk in tensor.chunks
        if chunk.offsets == index.offset
    ]
    planned = report.checkpoint
    assert planned.tensor_bytes == sum(size for _, size in pieces)
    assert planned.pieces_estimate == pytest.approx(len(pieces), rel=0.02)
    assert planned.most_on_disk == len(workspace.checkpoints())
    # The manifest, which is not counted, holds the config: a few kilobytes.
    on_disk = sum(file.stat().st_size for file in folder.iterdir() if file.name != "manifest.json")
    assert planned.bytes_estimate == pytest.approx(on_disk, rel=0.03)
    # A background save copies to the host just what the rank then writes.
    of_rank_0 = sum(size for file, size in pieces if file == "__0_0.distcp")
    assert report.host_memory_bytes.checkpoint_copy_estimate == pytest.approx(of_rank_0, rel=0.05)


@pytest.mark.parametrize(
    ("every", "keep_every", "keep"), [(0, 0, 3), (10, 0, 3), (10, 25, 2), (0, 30, 1), (7, 1, 5)]
)
def test_the_disk_holds_the_most_checkpoints_that_the_run_keeps(tmp_path, every, keep_every, keep):
    words = (
        f"checkpoint.every={every} checkpoint.keep_every={keep_every} checkpoint.keep={keep} train.steps=95"
    )
    config, names, most = Workspace(tmp_path).config(*words.split()), [], 0
    retention = Retention(keep, keep_every, mock.Mock(side_effect=Damaged))
    for step in (step for step in range(1, 96) if step == 95 or config.checkpoint.saves_after(step)):
        names.insert(0, checkpoint_name(step))
        most, expired = max(most, len(names)), retention.expired(names)
        names = [name for name in names if name not in expired]
    assert make_report(config, 1).checkpoint.most_on_disk == most


def test_the_initial_weights_are_the_largest_share_that_a_rank_draws(tmp_path):
    config = Workspace(tmp_path).config("model.layers=5", "train.global_batch_size=64", ranks=64)
    construct = open_model(config.model).construct
    with mock.patch.object(initial, "_PASS_ELEMENTS", 20_000):
        host, shares = make_report(config, 64).host_memory_bytes, initial.list_shares(construct)
    drawn = [initial.draw_share(construct, 0, number, share) for number, share in enumerate(shares)]
    assert len(drawn) > 2
    assert host.initial_weights_estimate == max(sum(w.nbytes for w in each.values()) for each in drawn)


def test_host_memory_follows_offload_and_background_saves(tmp_path):
    def host(*words):
        report = make_report(
            Workspace(tmp_path).config("model.dim=512", "train.steps=500", *words, ranks=2), 2
        )
        return report.host_memory_bytes, report.memory_bytes

    (plain, memory), (offloading, _) = host(), host("parallel.offload=true")
    state = memory.parameters + memory.gradients + memory.optimizer_state
    assert offloading.peak_estimate - plain.peak_estimate == state
    assert offloading.peak_per_host_estimate - plain.peak_per_host_estimate == 2 * state
    for words in ("checkpoint.background=false", "checkpoint.every=0", "checkpoint.every=500"):
        assert host(words)[0].checkpoint_copy_estimate == 0 < plain.checkpoint_copy_estimate
