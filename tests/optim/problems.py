"""Seeded parameters and gradients, stepped whole or in shards. Shards are cut with `torch.chunk` alone."""

import functools
import zlib
from dataclasses import dataclass, field

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel._torch_compat import StridedShard, local_tensor
from hyper_parallel.optim import MatrixView, Muon, QKClip
from tests.legs import leg_platform

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
# With this, a CPU's products are fast whichever instructions it has.
FP32 = torch.float32


@dataclass(frozen=True)
class Spec:
    name: str
    shape: tuple
    placements: tuple | None = None
    """None is a plain tensor."""
    view: MatrixView = field(default_factory=MatrixView)
    use_muon: bool = True
    dtype: torch.dtype = torch.float32
    axes: tuple | None = None
    """The names of the sub-mesh that it lives on."""
    sinkhorn: bool = False


@functools.lru_cache(maxsize=256)
def data(name, shape, step):
    """Step -1 is the initial weight."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    return 0.1 * torch.randn(shape, generator=generator)


def chunk_of(whole, placements, sizes, coordinate):
    """As FSDP2 cuts over tensor parallelism: a strided axis chunks what the others left."""
    order = sorted(range(len(placements)), key=lambda axis: isinstance(placements[axis], StridedShard))
    for axis in order:
        if not placements[axis].is_replicate():
            dim, chunks = placements[axis].dim, whole.chunk(sizes[axis], placements[axis].dim)
            whole = chunks[coordinate[axis]] if coordinate[axis] < len(chunks) else whole.narrow(dim, 0, 0)
    return whole


def shard(whole, mesh, placements):
    local = chunk_of(whole, placements, mesh.shape, mesh.get_coordinate())
    local = local.to(leg_platform().device, copy=True).contiguous()
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


class Problem:
    """Without a mesh, everything is a plain, whole tensor."""

    def __init__(self, specs, mesh=None, optimizer=Muon, qk=None, **options):
        self.specs, self.mesh, self.steps = specs, mesh, 0
        self.params = {spec.name: torch.nn.Parameter(self.tensor(spec, -1)) for spec in specs}
        groups = {}
        for spec in specs:
            rule = {"sinkhorn": True} if spec.sinkhorn else {"use_muon": spec.use_muon}
            group = groups.setdefault((*rule.items(), spec.view), {**rule, "params": []})
            group["params"].append((spec.name, self.params[spec.name]))
            group["view"] = spec.view
        if qk:
            options["qk_clip"] = {
                layer: QKClip(**{k: self.params[v] if isinstance(v, str) else v for k, v in given.items()})
                for layer, given in qk.items()
            }
        self.optimizer = optimizer(list(groups.values()), **{"lr": 0.02, **options})

    def mesh_of(self, spec):
        if self.mesh is None or spec.placements is None:
            return None
        return self.mesh[spec.axes] if spec.axes else self.mesh

    def tensor(self, spec, step):
        whole, mesh = data(spec.name, spec.shape, step).to(spec.dtype), self.mesh_of(spec)
        return shard(whole, mesh, spec.placements) if mesh else whole.to(leg_platform().device, copy=True)

    def set_gradients(self, without=()):
        for spec in self.specs:
            self.params[spec.name].grad = None if spec.name in without else self.tensor(spec, self.steps)

    def step(self, count=1, without=(), **arguments):
        for _ in range(count):
            self.set_gradients(without)
            self.optimizer.step(**arguments)
            self.steps += 1
        return self

    def weights(self):
        return {
            name: local_tensor(param).detach().to("cpu", copy=True) for name, param in self.params.items()
        }

    def snapshot(self):
        """Everything that a step may change, as lists."""
        state = [local_tensor(value).tolist() for s in self.optimizer.state.values() for value in s.values()]
        return [weight.tolist() for weight in self.weights().values()], state

    def assert_equals(self, whole_weights, context="", **tolerance):
        for spec, ours in zip(self.specs, self.weights().values(), strict=True):
            expected, mesh = whole_weights[spec.name], self.mesh_of(spec)
            if mesh:
                expected = chunk_of(expected, spec.placements, mesh.shape, mesh.get_coordinate())
            if tolerance:
                torch.testing.assert_close(ours, expected, **tolerance)
            else:
                assert torch.equal(ours, expected), f"{spec.name} differs from one process's: {context}"


def assert_same_bits(specs, mesh, variants=({},), steps=2, **options):
    """Each variant holds options that must not change the result."""
    expected = Problem(specs, **options).step(steps).weights()
    assert all(not torch.equal(expected[s.name], data(s.name, s.shape, -1).to(s.dtype)) for s in specs)
    for variant in variants:
        Problem(specs, mesh, **options, **variant).step(steps).assert_equals(expected, variant)


def transformer(tensor, big=False):
    """A block under HSDP and tensor parallelism, on a (replicate, shard, tensor) mesh."""
    column = (R, StridedShard(0, split_factor=tensor) if tensor > 1 else S0, S0)
    row = (R, S0, S1)
    return [
        Spec("embedding", (50, 48), (R, S0, R), use_muon=False),
        Spec("norm", (48,), (R, S0), use_muon=False, axes=("replicate", "shard")),
        Spec("wq", (72, 48), column),
        Spec("wk", (24, 48), column),
        Spec("wv", (24, 48), column),
        Spec("wo", (48, 72), row),
        Spec("gate", (136, 48), column),
        Spec("up", (136, 48), column),
        Spec("down", (576, 1536) if big else (48, 136), row),
    ]
