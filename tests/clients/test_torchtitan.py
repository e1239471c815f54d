"""torchtitan's models, parallelised by its own functions, with its import of `fully_shard` changed."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor
from torch.nn.utils import clip_grad_norm_

import hyper_parallel
from hyper_parallel.optim import Muon, NewtonSchulz, muon_param_groups
from tests.hsdp.reference import assert_same, assert_same_grads, assert_same_weights
from tests.ranks import preload, run_ranks

preload("torchtitan.models.llama3", "torchtitan.models.qwen3", "torchtitan.components.loss")

VOCABULARY, WIDTH = 64, 32


def _config(family, tied=False):
    """Its debug models, made smaller, with an attention that has a backward on a CPU."""
    from torchtitan.models import common, llama3, qwen3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    shared = {"n_layers": 2, "dim": WIDTH, "n_heads": 4, "attn_backend": "flex"}
    if family == "llama3":
        config = llama3.llama3_configs["debugmodel"]("flex")
        rope = common.ComplexRoPE.Config(dim=8, max_seq_len=16)
        config.layers = llama3._build_llama3_layers(hidden_dim=48, rope=rope, **shared)
    else:
        config = qwen3.qwen3_configs["debugmodel_moe"]("flex")
        config.layers = qwen3._build_qwen3_moe_layers(
            n_kv_heads=2,
            head_dim=8,
            moe_hidden_dim=16,
            num_experts=int(family.removeprefix("experts ")),
            top_k=2,
            moe_comm_backend="standard",
            rope=common.CosSinRoPE.Config(dim=8, max_seq_len=16),
            **shared,
        )
    config.dim = config.norm.normalized_shape = WIDTH
    config.tok_embeddings.embedding_dim = config.lm_head.in_features = WIDTH
    config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = VOCABULARY
    config.enable_weight_tying = tied
    for layer in config.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return config


@functools.cache
def _dims(backend, replicate, tensor, experts, pipeline):
    from torchtitan.distributed import parallel_dims

    shard = 4 // replicate // tensor // pipeline
    dims = parallel_dims.ParallelDims(replicate, shard, 1, tensor, pipeline, experts, 4, backend)
    # Without an accelerator it would take "cuda".
    with mock.patch.object(parallel_dims, "device_type", "cpu"):
        dims.build_mesh()
    return dims


def _parallelised(family, dims, tied, reference):
    from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
    from torchtitan.distributed import fsdp
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.llama3.sharding import set_llama3_sharding_config
    from torchtitan.models.qwen3.sharding import set_qwen3_sharding_config

    config = _config(family, tied)
    if family == "llama3":
        set_llama3_sharding_config(config, enable_sp=True)
    else:
        set_qwen3_sharding_config(config, enable_sp=True, enable_ep=dims.ep > 1)
    with torch.device("meta"):
        model = config.build()
    with mock.patch.object(fsdp, "fully_shard", hyper_parallel.fully_shard):
        (llama3.parallelize_llama if family == "llama3" else qwen3.parallelize_qwen3)(
            model,
            parallel_dims=dims,
            training=TrainingConfig(mixed_precision_param="float32"),
            parallelism=ParallelismConfig(spmd_backend=dims.spmd_backend),
            compile_config=CompileConfig(),
            ac_config=None,
            dump_folder="",
        )
    assert isinstance(model, hyper_parallel.FSDPModule)
    model.to_empty(device="cpu")
    with torch.no_grad():
        model.init_weights(buffer_device=None)
        for param, whole in zip(model.parameters(), reference.parameters(), strict=True):
            param.copy_(distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None))
    return model


def _tokens(step, rank):
    tokens = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(10 * step + rank))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


@contextlib.contextmanager
def _backend(name):
    from torchtitan.distributed.utils import set_spmd_backend

    set_spmd_backend(name)
    yield
    set_spmd_backend("partial_dtensor")


def _train(family, backend, replicate=1, tensor=1, experts=1, tied=False, chunks=0, muon=False):
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.distributed.full_dtensor import parallelize_inputs
    from torchtitan.distributed.utils import get_spmd_context, set_spmd_backend

    set_spmd_backend("partial_dtensor")
    torch.manual_seed(0)
    reference, dims = _config(family, tied).build(), _dims(backend, replicate, tensor, experts, 1)
    with torch.no_grad():
        reference.init_weights(buffer_device=None)
    with _backend(backend):
        model = _parallelised(family, dims, tied, reference)
    loss_config = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    loss_of = (
        ChunkedLossWrapper.Config(num_chunks=chunks, loss_fn=loss_config) if chunks else loss_config
    ).build()
    if chunks:
        loss_of.set_lm_head(model.lm_head)
        model._skip_lm_head = True
    optimizers = [
        Muon(muon_param_groups(each), lr=1e-3, newton_schulz=NewtonSchulz(dtype=torch.float32))
        if muon
        else torch.optim.SGD(each.parameters(), lr=0.1)
        for each in (model, reference)
    ]
    batches = 4 // tensor
    for step in range(2):
        inputs, labels = _tokens(step, dist.get_rank() // tensor)
        if backend == "full_dtensor":
            inputs, labels, _ = parallelize_inputs(dims, inputs, labels, {})
        with _backend(backend), get_spmd_context(parallel_dims=dims)():
            loss_of(model(inputs), labels, 16.0 * batches)[0].backward()
        inputs, labels = map(torch.cat, zip(*(_tokens(step, rank) for rank in range(batches)), strict=True))
        torch.nn.functional.cross_entropy(reference(inputs).flatten(0, 1), labels.flatten()).backward()
        assert_same_grads(model, reference)
        norms = (
            hyper_parallel.clip_grad_norm_(model.parameters(), 1),
            clip_grad_norm_(reference.parameters(), 1),
        )
        assert_same(*norms, rtol=1e-5, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)


def _uneven_all_to_all(outputs, inputs, group):
    """gloo's form for lists takes equal sizes only."""
    sizes, received = [[len(each) for each in side] for side in (outputs, inputs)], torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), *sizes, group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def _run(family, backend, options):
    with mock.patch.object(dist, "all_to_all", _uneven_all_to_all):
        _train(family, backend, **options)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("spmd_types", {"replicate": 2, "chunks": 2}),
        ("spmd_types", {"tensor": 2, "tied": True, "muon": True}),
        ("full_dtensor", {"tensor": 2}),
        ("partial_dtensor", {"tied": True, "chunks": 2}),
        ("partial_dtensor", {"tensor": 2}),
    ],
    ids=str,
)
def test_llama_trains_as_one_process(backend, options):
    run_ranks(4, _run, "llama3", backend, options)


@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        ("experts 4", "spmd_types", {"experts": 2, "chunks": 2}),
        ("experts 4", "spmd_types", {"experts": 2, "tensor": 2}),
        ("experts 4", "full_dtensor", {"experts": 2}),
        ("experts 4", "partial_dtensor", {"experts": 2, "replicate": 2}),
        ("experts 2", "partial_dtensor", {"experts": 2}),
    ],
    ids=str,
)
def test_expert_parallel_qwen_trains_as_one_process(family, backend, options):
    run_ranks(4, _run, family, backend, options)
