"""Print the report of `hyper-parallel plan` as text and tables."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table

from hyper_parallel.train.forecast.devices import PRESETS
from hyper_parallel.train.forecast.ranking import Advice, Candidate, Ranking
from hyper_parallel.train.forecast.report import MuonWork, Report

_MOST_ROWS = 12
_RECOMPUTATION = {False: "none", "selective": "selective", True: "full"}


def print_report(report: Report) -> None:
    width = None if sys.stdout.isatty() else 140
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for part in _parts(report):
        console.print(part, soft_wrap=isinstance(part, str))


def _parts(report: Report) -> Iterator[str | Table]:
    mesh = ", ".join(f"{axis} {size}" for axis, size in report.mesh.items())
    levels = "; sharded over the replicas too" * report.shard_over_replicas
    yield f"Model   {report.model}, {report.parameter_count:,} parameters, {report.compute_dtype}"
    yield f"Ranks   {report.world_size} on {report.platform}: {mesh}{levels}"
    yield (
        f"Batch   {report.global_batch_size} sequences of {report.seq_len} tokens; "
        f"on each rank {report.micro_batches} micro-batch(es) of {report.micro_batch_size}"
    )
    yield from _run(report)
    yield from (f"Warning: {warning}" for warning in report.warnings)
    yield "\nMemory of rank 0, which holds the most"
    yield _memory(report)
    yield "\nHost memory of rank 0, apart from the device's"
    yield _host_memory(report)
    yield "\nCollectives of rank 0 in one step" + ("" if report.traffic else ": none")
    if report.traffic:
        yield _traffic(report)
        meetings = report.host_meetings
        yield (
            f"\nMeetings on the host in one step: {meetings.hsdp} for HSDP, {meetings.optimizer} for the "
            f"optimizer and {meetings.trainer} for the trainer, of up to {meetings.rounds} rounds each"
        )
    if report.muon:
        yield "\nMuon"
        yield _muon(report.muon, report.world_size)
    if report.ranking:
        yield from _ranking(report.ranking)
    else:
        yield f"\nTo see which meshes fit, their speed and the days, add --device {' | '.join(PRESETS)}."


def _run(report: Report) -> Iterator[str]:
    run, saved = report.run, report.checkpoint
    length = f"{run.steps:,} steps, {run.tokens:,} tokens" if run.steps else "train.epochs, of unknown length"
    if len(run.stages) > 1:
        length += "; global batches of " + ", then ".join(
            str(stage.global_batch_size) for stage in run.stages
        )
    yield f"Run     {length}"
    if report.ranking:
        own = report.ranking.planned
        days = f", {_days(own)} days" if run.steps else ""
        fit = "" if own.fits else ", if it fitted"
        yield f"Speed   about {own.tokens_per_second_estimate:,.0f} tokens/s{days}{fit}"
    yield (
        f"Disk    about {_bytes(saved.bytes_estimate)} for a checkpoint, and "
        f"{_bytes(saved.disk_bytes_estimate)} for the {saved.most_on_disk} that the run has at most"
    )


def _host_memory(report: Report) -> Table:
    host = report.host_memory_bytes
    rows = [
        ("process", host.process_estimate, "estimate, without the device's runtime"),
        ("offloaded state", host.offloaded, ""),
        ("initial weights", host.initial_weights_estimate, "estimate, before the first step"),
        ("copy for a checkpoint", host.checkpoint_copy_estimate, "estimate, with checkpoint.background"),
        ("metadata of a save", host.saving_metadata_estimate, "estimate, on rank 0 only"),
        ("metadata to resume", host.loading_metadata_estimate, "estimate"),
        ("peak of the rank", host.peak_estimate, "estimate"),
        (f"peak of a host of {host.ranks_per_host}", host.peak_per_host_estimate, "estimate"),
    ]
    return _table("<><", (), [(what, _bytes(size), note) for what, size, note in rows if size])


def _memory(report: Report) -> Table:
    memory = report.memory_bytes
    home = "in host memory" if memory.offloaded else ""
    rows = [
        ("parameters", memory.parameters, home),
        ("gradients", memory.gradients, home),
        ("optimizer state", memory.optimizer_state, home),
        *[("working copy", memory.working_copy, home)] * bool(memory.working_copy),
        *[("held gradients", memory.held_gradients, "between micro-batches")] * bool(memory.held_gradients),
        ("model's buffers", memory.model_buffers, ""),
        ("gathered units", memory.gathered_units, "in forward and backward"),
        ("Muon's scratch", memory.muon_scratch, "at most, in the optimizer's step"),
        ("communication buffers", memory.communication_buffers_estimate, "estimate"),
        ("activations", memory.activations_estimate, "estimate"),
        ("peak on the device", memory.peak_estimate, "estimate"),
    ]
    return _table("<><", (), [(what, _bytes(size), note) for what, size, note in rows])


def _traffic(report: Report) -> Table:
    rows = []
    for axis in dict.fromkeys(one.axis for one in report.traffic):
        parts = [one for one in report.traffic if one.axis == axis]
        for purpose, some in [*((one.purpose, [one]) for one in parts), ("all", parts)]:
            count, sent = sum(one.collectives for one in some), sum(one.bytes_sent for one in some)
            note = "estimate" if any(one.estimated for one in some) else ""
            rows.append((axis, purpose, f"{count:,}", _bytes(sent), note))
    return _table("<<>><", ("axis", "for", "collectives", "sent", ""), rows)


def _muon(muon: MuonWork, world_size: int) -> Table:
    work = [owner.flops / 1e12 for owner in muon.owners] or [0.0]
    schedule = "serial" if muon.serial else "overlapped"
    if muon.serial_for_budget:
        budget = _bytes(muon.memory_budget_bytes)
        schedule = f"serial, forced by optimizer.pipeline.memory_budget_bytes ({budget})"
    rows = [
        ("owners", f"{len(muon.owners):,}"),
        ("TFLOP per owner", f"{min(work):.3g} to {max(work):.3g}, mean {sum(work) / len(work):.3g}"),
        ("imbalance", f"{muon.imbalance:.2f} (the busiest rank over the mean of all)"),
        ("idle ranks", f"{muon.idle_ranks:,} of {world_size:,}"),
        ("buckets", f"{muon.buckets:,}"),
        ("schedule", schedule),
    ]
    return _table("<<", (), rows)


def _ranking(ranking: Ranking) -> Iterator[str | Table]:
    own, device = ranking.planned, ranking.device
    shown = list(dict.fromkeys([*ranking.choices[:_MOST_ROWS], own]))
    extra = [axis for axis in ("expert", "context") if any(vars(mesh)[axis] > 1 for mesh in shown)]
    axes = ["replicate", "shard", *extra]

    def row(mesh: Candidate) -> list[str]:
        time, over = mesh.step_seconds_estimate, mesh.peak_bytes_estimate - ranking.usable_bytes
        notes = [f"{_bytes(over)} too much"] * (over > 0) + ["this plan"] * (mesh == own)
        return [
            *(str(vars(mesh)[axis]) for axis in axes),
            _RECOMPUTATION[mesh.activation_checkpointing],
            _bytes(mesh.peak_bytes_estimate),
            *(f"{part:.3f}" for part in (time.total, time.waiting, time.muon)),
            f"{mesh.tokens_per_second_estimate:,.0f}",
            _days(mesh),
            "; ".join(notes),
        ]

    yield (
        f"\nMeshes on {device.name}: {device.memory_gib:g} GiB ({_bytes(ranking.usable_bytes)} usable), "
        f"{device.tflops:g} TFLOP/s, {device.link_gb_per_s:g} GB/s within a node of "
        f"{device.devices_per_node}, {device.network_gb_per_s:g} GB/s beyond. All are estimates."
    )
    headers = *axes, "recompute", "peak", "step (s)", "waiting", "Muon", "tokens/s", "days", ""
    yield _table(">" * (len(headers) - 1) + "<", headers, map(row, shown))
    if others := len(set(ranking.choices) - set(shown)):
        yield f"  --json lists {others} more."
    if ranking.advice:
        yield from _advice(ranking.advice, shlex.join(ranking.meshes[0].overrides))
    if ranking.choices[0].fits:
        yield f"\nThe fastest that fits: {shlex.join(ranking.choices[0].overrides)}"
    yield "\nAssumptions"
    yield from (f"  - {line}" for line in ranking.assumptions)
    if device.sources:
        yield f"\nSources for {device.name}"
        yield from (f"  - {line}" for line in device.sources)


def _advice(advice: Advice, mesh: str) -> Iterator[str | Table]:
    yield (
        f"\nNo mesh fits with this config's recomputation. The nearest, {mesh}, "
        f"needs {_bytes(advice.short_by_bytes)} more on each device."
    )
    if advice.changes:
        yield "These changes together " + ("make it fit:" if advice.changes_suffice else "are not enough:")
        rows = [(change.override, _bytes(change.peak_bytes_estimate)) for change in advice.changes]
        yield _table("<>", ("change", "peak so far"), rows)
    if not advice.changes_suffice:
        yield "Lower data.seq_len, raise parallel.tensor or parallel.context, or take a larger device."
    if ranks := advice.world_size_that_fits:
        yield f"With none of these changes, the same micro-batch fits on {ranks} ranks in one replica."


def _table(alignments: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, show_header=bool(headers), padding=(0, 0, 0, 2))
    for alignment, header in zip(alignments, headers or [""] * len(alignments), strict=True):
        table.add_column(header, justify="right" if alignment == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _days(candidate: Candidate) -> str:
    days = candidate.days_estimate
    return "" if days is None else f"{days:,.0f}" if days >= 100 else f"{days:.3g}"


def _bytes(size: int) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} B"
