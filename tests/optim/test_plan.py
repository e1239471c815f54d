"""Plans, without processes: all ranks' plans are played on numbered elements."""

import itertools
import random
from collections import Counter
from math import prod

import pytest
import torch

from hyper_parallel._torch_compat import StridedShard
from hyper_parallel.layout import Layout
from hyper_parallel.optim import Dion2, MatrixView, NewtonSchulz, Pipeline
from hyper_parallel.optim.matrices import Matrices, padded
from hyper_parallel.optim.muon.coefficients import Iteration
from hyper_parallel.optim.muon.newton_schulz import Orthogonalizer
from hyper_parallel.optim.muon.rule import Rule, RuleWork
from hyper_parallel.optim.redistribute import ParamSpec, Settings, make_plan, summarize_plan
from hyper_parallel.platform import Kernels
from tests.optim.problems import S0, S1, S2, R, chunk_of

ORTHOGONALIZER = Orthogonalizer(NewtonSchulz(), torch.bfloat16, Kernels())
DEFAULTS, MUON = ORTHOGONALIZER.settings(Pipeline()), RuleWork(Rule(), Iteration(), ORTHOGONALIZER)


def random_param(rng, sizes):
    shape = tuple(rng.choice([1, 2, 3, 5, 8, 16, 19]) for _ in range(rng.choice([2, 2, 3])))
    transposed, convolution = rng.random() < 0.3, rng.random() < 0.3
    rows = shape[(len(shape) == 3 and not convolution) + transposed]
    cut = rng.randrange(rows)
    flat = rng.random() < 0.15
    view = MatrixView(
        split=(cut, rows - cut) if cut and rng.random() < 0.3 else (),
        transposed=transposed,
        convolution=convolution,
        flat_shape=shape if flat else None,
    )
    stored = (prod(shape) + rng.randrange(3),) if flat else shape
    placements = [rng.choice([R, *[S0, S1, S2][: len(stored)]]) for _ in sizes]
    if len(sizes) > 1 and placements[-2:] == [S0, S0] and S0 not in placements[:-2] and sizes[-1] > 1:
        placements[-2] = StridedShard(0, split_factor=sizes[-1])
    return stored, placements, view


def matrices_of(whole, view):
    """The test's own reading of a view."""
    if view.flat_shape:
        whole = whole[: prod(view.flat_shape)].view(view.flat_shape)
    for one in whole if whole.dim() == 3 and not view.convolution else [whole]:
        matrix = (one.transpose(0, 1) if view.transposed else one).flatten(1)
        yield from matrix.split(list(view.split) or len(matrix))


class Rank:
    """Plays one rank's plan, as a generator that yields at each collective."""

    def __init__(self, coordinate, plan, shards, seen):
        self.coordinate, self.plan, self.shards, self.seen = coordinate, plan, shards, seen
        self.results = [torch.zeros_like(shard) for shard in shards]

    def play(self):
        for schedule in filter(None, (*self.plan.schedules, self.plan.filler)):
            for bucket in schedule.buckets:
                self.regions = [
                    torch.zeros(schedule.assignment.region_elements, dtype=torch.int64) for _ in "ab"
                ]
                for one in bucket.passes:
                    for piece in one.pieces if one.sent else ():
                        self.wire(piece).copy_(piece.block.of(self.shards[piece.param]))
                # With fewer hops than its peers, a rank would start its collectives in another order.
                assert len(bucket.gather) == len(schedule.submesh.split_axes)
                assert len(bucket.scatter) == len(schedule.submesh.axes)
                yield from self.travel(bucket.gather)
                for batch in bucket.batches if bucket.assemble.copies else ():
                    self.span(batch.span).zero_()
                self.move(bucket.assemble)
                for batch in bucket.batches:
                    task = batch.tasks[0]
                    for matrix in self.span(batch.span).view(-1, padded(task.rows), padded(task.columns)):
                        self.seen[str(matrix[: task.rows, : task.columns].tolist())] += 1
                    self.span(batch.span).neg_()
                self.move(bucket.assemble.reversed())
                yield from self.travel(bucket.scatter)
                for piece in (piece for one in bucket.passes for piece in one.pieces):
                    piece.block.of(self.results[piece.param]).add_(self.wire(piece))

    def travel(self, hops):
        for hop in hops:
            self.move(hop.before)
            yield from hop.calls
            for move in hop.after:
                self.move(move)

    def span(self, span):
        return self.regions[span.region].narrow(0, span.offset, span.length)

    def wire(self, piece):
        return self.regions[0].narrow(0, piece.offset, piece.block.numel).view(piece.block.size)

    def move(self, move):
        for c in move.copies:
            source = self.regions[move.source].as_strided(c.size, c.source_strides, c.source_offset)
            self.regions[1 - move.source].as_strided(c.size, c.target_strides, c.target_offset).copy_(source)


def collective(members, calls):
    assert len({(call.kind, call.source) for call in calls}) == 1
    inputs = [rank.span(call.input or call.output).clone() for rank, call in zip(members, calls, strict=True)]
    for me, (rank, call) in enumerate(zip(members, calls, strict=True)):
        if call.kind == "all_to_all":
            parts = [sent.split(theirs.input_splits)[me] for sent, theirs in zip(inputs, calls, strict=True)]
            assert tuple(map(len, parts)) == call.output_splits
        else:
            assert len({len(sent) for sent in inputs}) == 1
            parts = inputs if call.kind == "all_gather" else [inputs[call.source]]
        assert call.output.length == sum(map(len, parts))
        rank.span(call.output).copy_(torch.cat(parts))


def play(ranks, sizes):
    """Returns, for each axis, the elements that all-to-alls were given."""
    games = {at: rank.play() for at, rank in ranks.items()}
    waiting, sent = {at: next(game, None) for at, game in games.items()}, Counter()
    while any(waiting.values()):
        for at, call in waiting.items():
            line = (
                [(*at[: call.axis], i, *at[call.axis + 1 :]) for i in range(sizes[call.axis])] if call else []
            )
            if line and all(waiting[peer] and waiting[peer].axis == call.axis for peer in line):
                break
        else:
            raise AssertionError("deadlock")
        collective([ranks[peer] for peer in line], [waiting[peer] for peer in line])
        sent[call.axis] += sum(sum(waiting[peer].input_splits) for peer in line)
        waiting.update({peer: next(games[peer], None) for peer in line})
    return sent


@pytest.mark.parametrize("seed", range(120))
def test_each_element_goes_to_one_owner_and_comes_back(seed):
    rng = random.Random(seed)
    sizes = rng.choice([(2,), (5,), (2, 2), (3, 2), (1, 4), (2, 3), (2, 2, 2)])
    kernels = Kernels()
    kernels.pass_elements, kernels.min_bucket_bytes = rng.choice([37, 2**20]), rng.choice([1, 2**20])
    pipeline = Pipeline(
        transport=rng.choice(["all_to_all", "gather_broadcast"]),
        memory_budget_bytes=rng.choice([1, 100_000, 2**30]),
        max_bucket_matrices=rng.choice([None, None, 3]),
    )
    settings = Settings(pipeline, torch.float32, kernels)
    params = [
        param for _ in range(rng.randint(1, 3)) for param in [random_param(rng, sizes)] * rng.randint(1, 4)
    ]
    wholes = [
        10_000 * (i + 1) + torch.arange(prod(shape)).view(shape) for i, (shape, _, _) in enumerate(params)
    ]
    for whole, (_, _, view) in zip(wholes, params, strict=True):
        whole.view(-1)[prod(view.flat_shape or whole.shape) :] = 0
    geometry = [Matrices(Layout.from_placements(shape, sizes, where), view) for shape, where, view in params]

    ranks, seen = {}, Counter()
    for at in itertools.product(*map(range, sizes)):
        plan = make_plan({i: ParamSpec(matrices, MUON, at) for i, matrices in enumerate(geometry)}, settings)
        shards = [
            chunk_of(whole, p[1], sizes, at).contiguous() for whole, p in zip(wholes, params, strict=True)
        ]
        ranks[at] = Rank(at, plan, shards, seen)
    sent = play(ranks, sizes)

    assert seen == Counter(
        str(m.tolist()) for w, p in zip(wholes, params, strict=True) for m in matrices_of(w, p[2])
    )
    for rank in ranks.values():
        assert all(
            torch.equal(result, -shard) for result, shard in zip(rank.results, rank.shards, strict=True)
        )
    for axis in range(len(sizes)) if pipeline.transport == "all_to_all" else ():
        crossing = [m for m in geometry if axis in ParamSpec(m, MUON).submesh.split_axes]
        assert sent[axis] == 2 * sum(prod(m.shape) for m in crossing), "once there and once back"


def llama(width=4096, hidden=14336, kv=1024, layers=32):
    shapes = [
        (width, width),
        (kv, width),
        (kv, width),
        (width, width),
        (hidden, width),
        (hidden, width),
        (width, hidden),
    ]
    return [(shape, {"replicate": R, "shard": S0}, MatrixView()) for shape in shapes * layers]


def test_replicas_share_the_work_evenly():
    params = llama(576, 1536, 192, 4)
    (whole,) = summarize_plan(params, {"replicate": 1, "shard": 1}, DEFAULTS, MUON).flops_by_rank
    summary = summarize_plan(params, {"replicate": 2, "shard": 2}, DEFAULTS, MUON)
    assert summary.flops_by_rank == (whole // 4,) * 4
    assert (summary.imbalance, summary.idle_ranks) == (1.0, 0)


@pytest.mark.parametrize("mesh", [(1, 1024), (8, 128)], ids=str)
def test_an_8b_model_on_a_thousand_ranks_has_few_buckets_and_copies(mesh):
    summary = summarize_plan(llama(), dict(zip(("replicate", "shard"), mesh, strict=True)), DEFAULTS, MUON)
    assert summary.idle_ranks == 1024 - 224
    assert summary.scratch_bytes <= Pipeline().memory_budget_bytes
    assert summary.buckets <= 2
    specs = [Matrices(Layout.from_placements(shape, mesh, [R, S0]), view) for shape, _, view in llama()]
    (schedule,) = make_plan({i: ParamSpec(m, MUON, (0, 3)) for i, m in enumerate(specs)}, DEFAULTS).schedules
    assert all(len(bucket.assemble.copies) <= 1 for bucket in schedule.buckets)


def test_whole_experts_need_no_communication():
    summary = summarize_plan([((8, 64, 32), {"expert": S0}, MatrixView())], {"expert": 4}, DEFAULTS, MUON)
    assert summary.traffic["expert"].collectives == 0
    assert summary.imbalance == 1.0 and summary.idle_ranks == 0


def test_whole_heads_need_no_communication():
    def collectives(heads):
        params = [((heads * 16, 64), {"shard": S0}, MatrixView(split=(16,) * heads))]
        return summarize_plan(params, {"shard": 4}, DEFAULTS, MUON).traffic["shard"].collectives

    assert (collectives(8), collectives(6)) == (0, 2)


def test_dion2_sends_back_the_chosen_rows_alone():
    def sent(rule, **mesh):
        work = RuleWork(rule, Iteration(), ORTHOGONALIZER)
        ranks = [summarize_plan(llama(1024, 4096, 256, 4), mesh, DEFAULTS, work, rank) for rank in range(4)]
        return {axis: sum(rank.traffic[axis].bytes_sent for rank in ranks) for axis in mesh}

    muon, dion2 = (sent(rule, replicate=2, shard=2) for rule in (Rule(), Dion2(fraction=0.125)))
    assert dion2["replicate"] < 0.13 * muon["replicate"]
    # Whole matrices go to their owners. A chosen row may be any rank's, so each is sent them all.
    assert dion2["shard"] < (1 + 2 * 2 * 0.125) / 2 * muon["shard"]


def test_the_default_budget_grows_to_overlap_the_largest_matrices():
    def summary(**options):
        settings = ORTHOGONALIZER.settings(Pipeline(**options))
        return summarize_plan(llama(), {"replicate": 1, "shard": 8}, settings, MUON)

    default, given = summary(), summary(memory_budget_bytes=512 * 2**20)
    assert not default.serial and default.scratch_bytes <= default.budget_bytes < 2**30
    assert given.serial_for_budget and given.scratch_bytes <= given.budget_bytes == 512 * 2**20


def test_the_budget_and_the_caps_shape_the_pipeline():
    def summary(**options):
        settings = ORTHOGONALIZER.settings(Pipeline(**options))
        return summarize_plan(llama(1024, 4096, 256, 8), {"replicate": 1, "shard": 4}, settings, MUON)

    assert not summary().serial
    assert summary(overlap=False).serial and not summary(overlap=False).serial_for_budget
    assert summary(lookahead=0).serial
    assert summary(memory_budget_bytes=40 * 2**20).serial_for_budget
    assert summary(max_bucket_matrices=2).buckets == 28
    floor = summary(memory_budget_bytes=1).scratch_bytes
    for budget in range(floor * 5 // 4, 8 * floor, floor // 3):
        assert summary(memory_budget_bytes=budget).scratch_bytes <= budget
