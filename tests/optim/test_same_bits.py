"""Every layout, transport and budget gives exactly the bits of one process."""

import functools
import itertools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from hyper_parallel._torch_compat import StridedShard
from hyper_parallel.optim import AdamW, Dion2, MatrixView, Muon, NewtonSchulz, NorMuon, Pipeline
from hyper_parallel_cpu.kernels import CompiledKernels
from tests.legs import leg_platform
from tests.optim.problems import S0, S1, S2, Problem, R, Spec, assert_same_bits, data, transformer
from tests.ranks import cached_mesh, run_ranks

TRANSPORTS = ("all_to_all", "gather_broadcast")
# A cap on the matrices in a bucket makes these small models fill the pipeline.
PIPELINES = [
    {"pipeline": Pipeline(transport=transport, **options)}
    for transport in TRANSPORTS
    for options in ({}, {"max_bucket_matrices": 2}, {"memory_budget_bytes": 1})
]
QK = {"block": {"query": "wq", "key": "wk", "heads": 6, "kv_heads": 2, "threshold": 10.0}}


def exact(dtype=None):
    """A real accelerator's kernels may depend on the batch size."""
    return NewtonSchulz(dtype=dtype, batched=leg_platform().device.type == "cpu")


def _logits(rank):
    """Rank 5 alone sees the largest logit of the first group of heads. The second group needs no clip."""
    logits = torch.tensor([3.0, 12.0, 40.0 if rank == 5 else -1.0, 1.0, -2.0, 9.0])
    return {"block": logits.to(leg_platform().device)}


@functools.cache
def _transformer_alone(qk_clip):
    problem = Problem(transformer(1, big=True), qk=qk_clip and QK)
    return problem.step(3, qk_logits=_logits(5) if qk_clip else None).weights()


def _transformer_on(sizes, expected):
    mesh = cached_mesh(*sizes)
    for qk_clip, transport, overlap, budget in itertools.product(
        (False, True), TRANSPORTS, (True, False), (4096, Pipeline().memory_budget_bytes)
    ):
        pipeline = Pipeline(transport=transport, overlap=overlap, memory_budget_bytes=budget)
        problem = Problem(transformer(sizes[2], big=True), mesh, qk=qk_clip and QK, pipeline=pipeline)
        problem.step(3, qk_logits=_logits(dist.get_rank()) if qk_clip else None)
        problem.assert_equals(expected[qk_clip], (qk_clip, pipeline))


_ON_ONE_AXIS = [pytest.param(sizes, marks=pytest.mark.slow) for sizes in [(8, 1, 1), (1, 8, 1), (1, 1, 8)]]


@pytest.mark.parametrize("sizes", [(2, 4, 1), (2, 2, 2), (1, 2, 4), *_ON_ONE_AXIS], ids=str)
def test_a_transformer_on_eight_ranks(sizes):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    expected = {qk_clip: _transformer_alone(qk_clip) for qk_clip in (False, True)}
    torch.set_num_threads(threads)
    assert not torch.equal(expected[False]["wq"], expected[True]["wq"])
    run_ranks(8, _transformer_on, sizes, expected)


def _latent_and_interleaved():
    specs = [Spec("q", (30, 8), (R, S0)), Spec("kv", (35, 8), (S0, S0)), Spec("qkv", (40, 8), (S1, S0))]
    qk = {
        "latent": {"query": "q", "key": "kv", "heads": 5, "rotary": 2, "value": 3},
        "fused": {"query": "qkv", "key": "qkv", "heads": 6, "kv_heads": 2, "interleaved": True},
    }
    logits = {"latent": torch.linspace(50, 300, 5), "fused": torch.linspace(50, 300, 6)}
    whole, sharded = (
        Problem(specs, mesh, qk=qk).step(qk_logits=logits) for mesh in (None, cached_mesh(2, 2))
    )
    sharded.assert_equals(whole.weights())


def test_qk_clip_of_latent_and_interleaved_heads():
    run_ranks(4, _latent_and_interleaved)


def _uneven():
    shapes = [(18, 40), (4, 64), (33, 64), (19, 64), (11, 64), (9, 9), (1, 7), (64, 3), (9, 9)]
    specs = [Spec(f"w{i}", shape, (R, S0)) for i, shape in enumerate(shapes)]
    for dtype in (torch.float32, torch.bfloat16):
        assert_same_bits(specs, cached_mesh(), PIPELINES, newton_schulz=NewtonSchulz(dtype=dtype))
    assert_same_bits(specs, cached_mesh(), PIPELINES[1::3], dion2=Dion2(fraction=0.1))


def test_uneven_and_empty_shards():
    run_ranks(8, _uneven)


def _seventy_two_rows():
    assert_same_bits([Spec("w", (72, 20), (R, S0))], cached_mesh(), PIPELINES[::3])


def test_72_rows_on_16_ranks():
    run_ranks(16, _seventy_two_rows, fresh=True)


def zoo():
    """Every kind of matrix and layout in one optimizer, for a (2, 2) mesh."""
    strided = StridedShard(0, split_factor=2)
    return [
        Spec("dim0", (21, 40), (R, S0)),
        Spec("dim1", (21, 41), (R, S1)),
        Spec("both", (19, 33), (S0, S1)),
        Spec("twice", (13, 17), (S0, S0)),
        Spec("strided", (13, 35), (strided, S0)),
        Spec("replicated", (32, 16), (R, R)),
        Spec("replicated2", (32, 16), (R, R)),
        Spec("outer", (30, 12), (S0,), axes=("replicate",)),
        Spec("inner", (12, 30), (S1,), axes=("shard",)),
        Spec("plain", (17, 23)),
        Spec("experts", (5, 12, 20), (R, S0)),
        Spec("whole_experts", (6, 16, 32), (strided, S0)),
        Spec("cut_experts", (19, 10, 6), (S0, S2)),
        Spec("fused_experts", (3, 14, 20), (R, S1), MatrixView(split=(8, 12), transposed=True)),
        Spec("conv", (10, 5, 3, 3), (S0, S1)),
        Spec("conv_by_kernel", (10, 5, 3, 3), (R, S2)),
        Spec("conv1d", (9, 4, 3), (R, S0), MatrixView(convolution=True)),
        Spec("qkv", (44, 18), (R, S0), MatrixView(split=(28, 8, 8))),
        Spec("c_attn", (14, 42), (S1, S0), MatrixView(split=(14, 14, 14), transposed=True)),
        Spec("whole_heads", (64, 20), (R, S0), MatrixView(split=(16,) * 4)),
        Spec("strided_heads", (48, 20), (strided, S0), MatrixView(split=(6,) * 8)),
        Spec("cut_heads", (48, 20), (S0, S0), MatrixView(split=(8,) * 6)),
        Spec("heads_by_columns", (20, 64), (S0, S1), MatrixView(split=(16,) * 4, transposed=True)),
        Spec("flat", (92,), (S0, S0), MatrixView(flat_shape=(7, 13))),
        Spec("flat_fused", (91,), (R, S0), MatrixView(flat_shape=(7, 13), split=(6, 7), transposed=True)),
        Spec("bf16", (25, 37), (R, S0), dtype=torch.bfloat16),
        Spec("fp16", (25, 37), (R, S1), dtype=torch.float16),
        Spec("bias", (37,), (R, S0), use_muon=False),
        Spec("bf16_table", (11, 37), (S1, S0), use_muon=False, dtype=torch.bfloat16),
        Spec("scalar", (), (R, R), use_muon=False),
    ]


def _zoo(variants, dtype, options):
    assert_same_bits(zoo(), cached_mesh(2, 2), variants, newton_schulz=exact(dtype), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"master_weights": True, "normuon": NorMuon(), "nesterov": False, "clip_value": 0.1},
        {"dion2": Dion2(), "cautious_decay": True, "ns_coefficients": "cubic5"},
        {
            "dion2": Dion2(fraction=0.7),
            "master_weights": True,
            "ns_coefficients": "deepseek_v4",
            "ns_steps": 10,
        },
    ],
    ids=["default", "masters-normuon", "dion2-cautious-cubic5", "dion2-deepseek"],
)
def test_every_layout_and_view_in_one_optimizer(dtype, options):
    run_ranks(
        4, _zoo, [*PIPELINES, {"pipeline": Pipeline(max_bucket_matrices=1, lookahead=3)}], dtype, options
    )


@pytest.mark.every_platform
def test_every_layout_on_this_platform():
    run_ranks(4, _zoo, PIPELINES[1::3], None, {"master_weights": True, "normuon": NorMuon()})
    run_ranks(4, _zoo, PIPELINES[1::3], None, {"dion2": Dion2(), "cautious_decay": True})


def _three_axes():
    specs = [
        Spec(f"w{i}", (13 + i % 3, 18, 10) if i % 2 else (7, 6, 5, 4), placements)
        for i, placements in enumerate([(S0, S1, S2), (S1, S2, S1), (R, R, S1), (R, R, R), (R, S1, R)] * 2)
    ]
    assert_same_bits(specs, cached_mesh(2, 2, 2), PIPELINES[:2] + PIPELINES[3:5], normuon=NorMuon())
    assert_same_bits(specs, cached_mesh(2, 2, 2), PIPELINES[1::3], dion2=Dion2())


def test_three_axes_that_all_cut_or_all_replicate():
    run_ranks(8, _three_axes)


def _large(dtype):
    # Large enough for block rows, in both orientations and in batches of one and of two.
    shapes = [(528, 528), (1088, 512), (256, 272), (256, 272), (256, 272)]
    specs = [Spec(f"w{i}", shape, (R, (S0, S1)[i % 2])) for i, shape in enumerate(shapes)]
    assert_same_bits(specs, cached_mesh(), steps=1, ns_steps=3, newton_schulz=NewtonSchulz(dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_symmetric_products_in_blocks(dtype):
    run_ranks(2, _large, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inner", [16, 32])
def test_a_product_does_not_depend_on_its_batch(dtype, inner):
    torch.manual_seed(0)
    left, right = torch.randn(2, 2000, 16, inner).to(dtype)
    addend, together, alone = torch.randn(3, 2000, 16, 16).to(dtype)
    for factors in ((0.0, 1.0), (1.7, 1.3)):
        leg_platform().kernels.product(together, left, right.mT, addend, *factors)
        for one in zip(*(each.split(1) for each in (alone, left, right.mT, addend)), strict=True):
            leg_platform().kernels.product(*one, *factors)
        assert torch.equal(alone, together)


def _stages():
    mesh = init_device_mesh(
        leg_platform().device.type, (2, 2, 2), mesh_dim_names=("stage", "replicate", "shard")
    )
    stage = mesh.get_local_rank("stage")
    specs = [Spec(f"stage{stage}.w{i}", (20 + 9 * stage, 16 + 8 * i), (R, S0)) for i in range(3 + 2 * stage)]
    # The second stage starts only once the first has finished, so they can share no collective.
    if stage == 1:
        dist.recv(torch.zeros(1), dist.get_rank() - 4)
        time.sleep(0.05 * mesh.get_local_rank("replicate"))
    assert_same_bits(specs, mesh["replicate", "shard"], PIPELINES[1::3], steps=2 + stage, skip_nonfinite=True)
    if stage == 0:
        dist.send(torch.zeros(1), dist.get_rank() + 4)


def test_pipeline_stages_step_at_different_times():
    run_ranks(8, _stages)


def _ddp():
    group, rank = cached_mesh().get_group("shard"), dist.get_rank()
    specs = [Spec(f"w{i}", (16, 24 + i)) for i in range(5)]
    assert_same_bits(specs, None, [{"process_group": group, **pipeline} for pipeline in PIPELINES])

    # A plain flat shard: ceil(91 / 4) elements on each rank.
    def flat(step, fill):
        whole = torch.nn.functional.pad(data("w", (7, 13), step).flatten(), (0, 1), value=fill)
        return whole.chunk(4)[rank].clone()

    param = torch.nn.Parameter(flat(-1, 0.0))
    groups = [{"params": [param], "view": MatrixView(flat_shape=(7, 13))}]
    optimizer = Muon(groups, lr=0.02, process_group=group, skip_nonfinite=True, clip_norm=100.0)
    for step in range(2):
        param.grad = flat(step, torch.nan)
        optimizer.step()
    expected = Problem([Spec("w", (7, 13))]).step(2).weights()["w"]
    assert torch.equal(param, torch.nn.functional.pad(expected.flatten(), (0, 1)).chunk(4)[rank])


def test_plain_tensors_share_work_over_a_process_group():
    run_ranks(4, _ddp)


def _changing_gradients():
    specs = [Spec(f"w{i}", (10 + i, 24), (R, S0)) for i in range(4)]
    whole, sharded = Problem(specs), Problem(specs, cached_mesh(2, 2))
    for without in [(), ("w1",), ("w0", "w3"), ("w0", "w1", "w2", "w3"), ("w1",), ()]:
        sharded.step(without=without).assert_equals(whole.step(without=without).weights())


def test_the_set_of_gradients_may_change():
    run_ranks(4, _changing_gradients)


def _adamw():
    specs = [spec for spec in zoo() if not spec.view.flat_shape]
    assert_same_bits(specs, cached_mesh(2, 2), optimizer=AdamW, master_weights=True, steps=3)


@pytest.mark.every_platform
def test_adamw():
    run_ranks(4, _adamw)


def _compiled(dtype):
    specs = [Spec("wide", (32, 96), (R, S0, S1)), Spec("wide2", (32, 96), (R, S0, S1))]
    # Inductor compiles torch's products, which sum in another order than the CPU's own kernel.
    with mock.patch.object(CompiledKernels, "_multiplied", return_value=False):
        expected = Problem(specs, newton_schulz=NewtonSchulz(dtype=dtype)).step(3).weights()
    problem = Problem(specs, cached_mesh(2, 2, 2), newton_schulz=NewtonSchulz(dtype=dtype, compile=True))
    problem.step(3).assert_equals(expected, atol=1e-5, rtol=1e-2)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled(dtype):
    assert sum(run_ranks(8, _compiled, dtype)) >= 2
