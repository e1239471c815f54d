"""The reference for HSDP: one unsharded process that runs every rank's batch."""

import contextlib
import copy
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from hyper_parallel import fully_shard
from hyper_parallel.distributed.agreement import Agreement
from tests.legs import is_looped_over_gloo, leg_platform
from tests.ranks import cached_mesh

MESHES = [(4,), (2, 2)]


def mesh_of(shape):
    return cached_mesh(1, shape[0])["shard"] if len(shape) == 1 else cached_mesh(*shape)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(10, 7), nn.Linear(7, 10)

    def forward(self, x):
        return x + self.up(torch.tanh(self.down(x)))


class Net(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.stem = nn.Linear(10, 10)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def shard_blocks(model, mesh, shard=fully_shard, **options):
    for block in model.blocks:
        shard(block, mesh=mesh, **options)
    return shard(model, mesh=mesh, **options)


def pair(make=Net):
    """Two equal models."""
    torch.manual_seed(0)
    model = make().to(leg_platform().device)
    return model, copy.deepcopy(model)


def batch(*key, rank=None, dtype=torch.float32):
    seed = zlib.crc32(repr((key, dist.get_rank() if rank is None else rank)).encode())
    values = torch.randn(4, 10, generator=torch.Generator().manual_seed(seed))
    return values.to(leg_platform().device, dtype)


def square_loss(model, x, rank):
    return model(x).square().mean()


def backward_both(model, reference, key=0, loss=square_loss, dtype=torch.float32):
    loss(model, batch(key, dtype=dtype), dist.get_rank()).backward()
    backward_reference(reference, key, loss, dtype)


def backward_reference(reference, key=0, loss=square_loss, dtype=torch.float32):
    for rank in range(dist.get_world_size()):
        value = loss(reference, batch(key, rank=rank, dtype=dtype), rank)
        if value.requires_grad:
            (value / dist.get_world_size()).backward()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=0.1, momentum=0.9)


def train_both(
    model, reference, loss=square_loss, *, steps=3, before_step=None, optimizer=sgd, dtype=torch.float32
):
    """Compare gradients at each step, and weights at the end."""
    optimizers = [optimizer(model), optimizer(reference)]
    for step in range(steps):
        backward_both(model, reference, step, loss, dtype)
        if before_step:
            before_step(step)
        assert_same_grads(model, reference)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, reference)


def assert_same_grads(model, reference, **tolerance):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), f"{name}: {ours.grad} against {theirs.grad}"
        if ours.grad is not None:
            assert_same(ours.grad, theirs.grad, f"{name}.grad", **tolerance)


def assert_same_weights(model, reference, **tolerance):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs, name, **tolerance)


def assert_same(ours, whole, name="", **tolerance):
    """Compare this rank's part of `ours` with that part of `whole`."""
    ours, whole = ours.detach(), whole.detach()
    whole = whole.to_dense() if whole.is_sparse else whole
    assert ours.shape == whole.shape, name
    if isinstance(ours, DTensor) and all(type(p) in (Shard, Replicate) for p in ours.placements):
        for axis, placement in enumerate(ours.placements):
            if isinstance(placement, Shard):
                chunks = [*whole.chunk(ours.device_mesh.size(axis), placement.dim)]
                chunks += [whole.narrow(placement.dim, 0, 0)] * ours.device_mesh.size(axis)
                whole = chunks[ours.device_mesh.get_local_rank(axis)]
        ours = ours.to_local()
    elif isinstance(ours, DTensor):
        ours = ours.full_tensor()
    torch.testing.assert_close(ours.cpu(), whole.cpu(), msg=lambda text: f"{name}: {text}", **tolerance)


class Fails(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 1 / 0)


def failing_backward(layer, ranks):
    """A context in whose forwards `layer` gets a backward that raises on `ranks`."""
    return layer.register_forward_hook(lambda _, args, y: Fails.apply(y) if dist.get_rank() in ranks else y)


def is_gathered(module):
    """Whether the unit's unsharded parameters take up memory."""
    buffers = fully_shard.state(module).group.all_gather.buffers
    return any(buffer.storage.nbytes() or buffer.staging for buffer in buffers)


@contextlib.contextmanager
def recorded_collectives():
    """The name and the output's element count of each launch of the platform."""
    collectives, calls = leg_platform().collectives, []

    def recording(name):
        original = getattr(collectives, name)

        def record(first, *args, **kwargs):
            buffers, before = first if isinstance(first, list) else [first], len(calls)
            calls.append(
                (name.removeprefix("start_").removesuffix("_coalesced"), sum(map(torch.numel, buffers)))
            )
            handle = original(first, *args, **kwargs)
            if is_looped_over_gloo(buffers[0]):
                del calls[before + 1 :]
            return handle

        return record

    names = [name for name in dir(collectives) if name.startswith("start_")]
    with mock.patch.multiple(collectives, **{name: recording(name) for name in names}):
        yield calls


@contextlib.contextmanager
def recorded_meetings():
    """The place of each meeting on the host."""
    places, meet = [], Agreement.meet

    def record(self, place, *args, **kwargs):
        places.append(place)
        return meet(self, place, *args, **kwargs)

    with mock.patch.object(Agreement, "meet", record):
        yield places


def count(calls, name):
    return sum(each == name for each, _ in calls)
