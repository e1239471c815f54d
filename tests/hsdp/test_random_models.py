"""Seeded random models, control flow, meshes and step schedules, against one unsharded process."""

import contextlib
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from hyper_parallel import CPUOffloadPolicy, FSDPModule, fully_shard
from tests.hsdp.reference import Fails, assert_same_grads, assert_same_weights, batch, mesh_of, pair, sgd
from tests.ranks import run_ranks


class Node(nn.Module):
    """Runs its children as `flow` says, and its own layers as `choices` says, which differs by rank."""

    has_other_hooks = False
    """Whether children and side losses run under other people's saved-tensor hooks."""

    def __init__(self, rng, depth):
        super().__init__()
        widths = [rng.randint(1, 9) for _ in range(rng.randint(0, 3))]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(10, width, bias=rng.random() < 0.5), nn.Tanh(), nn.Linear(width, 10))
            for width in widths
        )
        self.gain = nn.Parameter(torch.tensor(0.9)) if rng.random() < 0.3 else 0.9
        self.inner = nn.ModuleList(Node(rng, depth - 1) for _ in range(rng.randint(1, 3) if depth else 0))

    def forward(self, x, flow, choices, side):
        shared, own = random.Random(flow), random.Random(f"{flow} {choices}")
        x = self._own_layer(x, own, side)
        for _ in range(shared.randint(1, 3) if self.inner else 0):
            child, style, seed = shared.choice(self.inner), shared.random(), shared.random()
            if style < 0.15:
                y = checkpoint(child, x, seed, choices, None, use_reentrant=False)
            elif style < 0.3 and torch.is_grad_enabled() and side is not None:
                x_tracked = x + torch.zeros((), device=x.device, requires_grad=True)
                y = checkpoint(_with_skip, child, x_tracked, seed, choices, use_reentrant=True)
            elif style < 0.35:
                with torch.no_grad():
                    y = child(x, seed, choices, None).clone()
            else:
                with self.other_hooks(shared):
                    y = child(x, seed, choices, side)
            x = own.choice([y, y, 0.5 * (x + y), x, y.detach() * x])
            x = self._own_layer(x, own, side)
        return x * self.gain if own.random() < 0.7 else x

    def _own_layer(self, x, own, side):
        if not self.layers or own.random() < 0.3:
            return x
        y = own.choice(self.layers)(x)
        if own.random() < 0.2 and side is not None:
            side.append(own.choice(self.layers)(y).mean())
        if self.has_other_hooks and side is not None and (style := own.random()) < 0.5:
            layer = own.choice(self.layers)
            with self.other_hooks(own):
                hidden = checkpoint(layer, input=y, use_reentrant=False) if style < 0.25 else layer(y)
            side.append(hidden.mean())
        return torch.tanh(x + y)

    def other_hooks(self, rng):
        as_they_are = saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        copying = saved_tensors_hooks(lambda tensor: [tensor.detach().clone()], lambda packed: packed[0])
        choices = [contextlib.nullcontext(), as_they_are, copying, save_on_cpu()]
        return rng.choice(choices) if self.has_other_hooks else choices[0]


def _with_skip(child, x, flow, choices):
    return child(x, flow, choices, None) + 0.1 * x


def _make(seed):
    rng = random.Random(seed)
    model = Node(rng, rng.randint(1, 2))
    outputs = [layer[2] for node in _nodes(model) for layer in node.layers]
    for _ in range(rng.randint(0, 2) if outputs else 0):
        rng.choice(outputs).bias = rng.choice(outputs).bias
    model.always = nn.Parameter(torch.ones(3))
    return model


def _nodes(model):
    return [module for module in model.modules() if isinstance(module, Node)]


def _shard(model, rng, two_levels=False):
    shape = rng.choice([(2, 2), (2, 2), (4, 1)] if two_levels else [(4,), (4,), (2, 2), (2, 2), (4, 1)])
    salt = rng.randrange(3)
    options = {
        "mesh": mesh_of(shape),
        "shard_placement_fn": lambda param: Shard((param.numel() + salt) % param.dim()),
        "replicate_params": [param for param in model.parameters() if param.numel() % 7 == salt],
        "shard_over_replicas": two_levels,
    }
    if rng.random() < 0.2:
        options["offload_policy"] = CPUOffloadPolicy()
    for node in reversed(_nodes(model)):
        if node is model or rng.random() < 0.8:
            reshard = rng.choice([None, None, True, False, 2 if shape == (4,) else True])
            fully_shard(
                node, reshard_after_forward=reshard, bucket_bytes=rng.choice([None, 0, 300]), **options
            )
    model.set_schedule_replay(rng.random() < 0.85)
    units = [node for node in _nodes(model) if isinstance(node, FSDPModule)]
    for unit in units:
        if rng.random() < 0.15:
            unit.set_modules_to_forward_prefetch(rng.choices(units, k=2))
        if rng.random() < 0.15:
            unit.set_modules_to_backward_prefetch(rng.choices(units, k=2))
        if rng.random() < 0.1 and not unit.inner:
            unit.set_unshard_in_backward(False)
        unit.set_reduce_scatter_max_input_buffers(rng.choice([1, 1, 3]), recurse=False)


def _loss(model, key, flow, rank):
    side = []
    x = batch(key, rank=rank).requires_grad_()
    # A tuple names the ranks that leave the common flow, each for one of its own.
    if isinstance(flow, tuple):
        flow = f"{flow} {rank}" if rank in flow else 0
    output = model(x, flow, (key, rank), side)
    return output.square().mean() + sum(side) + x.mean()


def _strays(rng):
    return [tuple(rng.sample(range(4), rng.randint(1, 4))) for _ in range(2)]


def _step(model, reference, rng, step, ranks_stray):
    count = rng.randint(1, 3)
    flows = [rng.choice([0, 0, rng.random(), *_strays(rng) * ranks_stray]) for _ in range(count)]
    # All forwards first, as a pipeline schedule runs them, or each before its backward.
    early = [_loss(model, (step, at), flows[at], dist.get_rank()) for at in range(count * rng.randint(0, 1))]
    for at in range(count):
        last = at == count - 1
        model.set_requires_gradient_sync(last or rng.random() < 0.5)
        model.set_requires_all_reduce(last or rng.random() < 0.3)
        model.set_reshard_after_backward(rng.random() < 0.7)
        model.set_is_last_backward(rng.random() < 0.5)
        (early[at] if early else _loss(model, (step, at), flows[at], dist.get_rank())).backward()
        for rank in range(4):
            (_loss(reference, (step, at), flows[at], rank) / 4).backward()
        if rng.random() < 0.2:
            with torch.set_grad_enabled(rng.random() < 0.5):
                _loss(model, "eval", rng.random(), 0)


def _evaluate_and_write_without_a_trace(model, reference, rng):
    with torch.no_grad():
        _loss(model, "eval", rng.random(), 0)
    for unit in [node for node in _nodes(model) if isinstance(node, FSDPModule)]:
        if fully_shard.state(unit).group.settings.reshard_after_forward is False:
            unit.reshard()
    for param in (*model.parameters(), *reference.parameters()):
        param.data.mul_(0.9)


def check_seeds(seeds, ranks_stray=False, two_levels=False):
    for seed in seeds:
        rng = random.Random(seed)
        model, reference = pair(lambda seed=seed: _make(seed))
        for param in model.parameters() if two_levels else ():
            # Those that are frozen now stay on one level, beside the others.
            param.requires_grad = rng.random() < 0.85
        _shard(model, rng, two_levels)
        optimizers = [sgd(model), sgd(reference)]
        try:
            for step in range(5 if ranks_stray else 3):
                # Other parameters make another schedule, so runs that are to leave one mostly keep theirs.
                pairs = zip(model.parameters(), reference.parameters(), strict=True)
                for ours, theirs in pairs if not ranks_stray or step % 4 == 0 else ():
                    ours.requires_grad = theirs.requires_grad = rng.random() < 0.85
                _step(model, reference, rng, step, ranks_stray)
                assert_same_grads(model, reference)
                keep = rng.random() < 0.3
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=not keep)
                if two_levels:
                    _evaluate_and_write_without_a_trace(model, reference, rng)
            assert_same_weights(model, reference)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


def _with_always(model, args, output):
    """Tie the output to the input and to a weight, so that every rank's backward goes through the model."""
    return 0.5 * (output + args[0] * model.always.mean())


def _joint_loss(models, used, key, rank, failing=None):
    """Run the `used` models one after the other. Backward raises at the input of the `failing` one."""
    side, x = [], batch(key, rank=rank).requires_grad_()
    for at in used:
        with models[at].other_hooks(random.Random(f"{key} {at}")):
            x = models[at](Fails.apply(x) if at == failing else x, 0, (key, rank), side)
    return x.square().mean() + sum(side)


def _fail(models, references, used, rng, key):
    """One rank raises in one model. After a backward the `used` ones start again, and any other goes on."""
    rank, culprit, in_forward = rng.randrange(4), rng.choice(used), rng.random() < 0.3
    is_odd = dist.get_rank() == rank
    with (
        warnings.catch_warnings(record=True),
        models[culprit].register_forward_pre_hook(lambda *_: 1 / 0 if in_forward and is_odd else None),
        pytest.raises(ZeroDivisionError if is_odd else RuntimeError, match=None if is_odd else "failed"),
    ):
        _joint_loss(models, used, key, dist.get_rank(), culprit if is_odd else None).backward()
    for at in () if in_forward else used:
        models[at].zero_grad()
        references[at].zero_grad()


def check_two_models(seeds, two_levels=False):
    for seed in seeds:
        rng = random.Random(seed)
        models, references = pair(lambda seed=seed: nn.ModuleList([_make(seed), _make(1000 + seed)]))
        for node in (*_nodes(models), *_nodes(references)):
            node.has_other_hooks = True
        for model in (*models, *references):
            model.register_forward_hook(_with_always)
        for model in models:
            _shard(model, rng, two_levels)
        optimizers = [sgd(models), sgd(references)]
        try:
            for step in range(2):
                plan = [rng.choice([[0], [1], [0], [1], [0, 1], [1, 0]]) for _ in range(4)]
                for at, used in enumerate([*plan, rng.choice([[0, 1], [1, 0]])]):
                    for model in models:
                        model.set_requires_gradient_sync(at == 4 or rng.random() < 0.4)
                        model.set_requires_all_reduce(at == 4 or rng.random() < 0.3)
                        model.set_is_last_backward(rng.random() < 0.5)
                    if 0 < at < 4 and rng.random() < 0.5:
                        _fail(models, references, used, rng, (step, at))
                        continue
                    _joint_loss(models, used, (step, at), dist.get_rank()).backward()
                    for rank in range(4):
                        (_joint_loss(references, used, (step, at), rank) / 4).backward()
                assert_same_grads(models, references)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            assert_same_weights(models, references)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


def _seeds(first, first_slow, end):
    """Parametrise a test by `seeds`. The quick tests take the first few, and the slow ones the rest."""
    starts = range(first_slow, end, 10)
    slow = (pytest.param(range(start, min(start + 10, end)), marks=pytest.mark.slow) for start in starts)
    return pytest.mark.parametrize("seeds", [range(first, first_slow), *slow], ids=str)


@_seeds(400, 402, 405)
def test_two_random_models_with_failures_and_other_saved_tensor_hooks(seeds):
    run_ranks(4, check_two_models, seeds)


@pytest.mark.every_platform
def test_two_random_models_on_every_platform():
    run_ranks(4, check_two_models, [500])


@_seeds(0, 10, 40)
def test_random_models(seeds):
    run_ranks(4, check_seeds, seeds)


@_seeds(200, 206, 220)
def test_random_models_whose_ranks_leave_the_schedule(seeds):
    run_ranks(4, check_seeds, seeds, True)


@_seeds(600, 604, 612)
def test_random_models_on_two_levels(seeds):
    run_ranks(4, check_seeds, seeds, False, True)


@_seeds(700, 702, 706)
def test_random_models_on_two_levels_whose_ranks_leave_the_schedule(seeds):
    run_ranks(4, check_seeds, seeds, True, True)


@_seeds(800, 801, 803)
def test_two_random_models_on_two_levels(seeds):
    run_ranks(4, check_two_models, seeds, True)


@pytest.mark.every_platform
def test_random_models_on_two_levels_on_every_platform():
    run_ranks(4, check_seeds, [900], False, True)
    run_ranks(4, check_seeds, [901], True, True)


@pytest.mark.every_platform
def test_random_models_on_every_platform():
    run_ranks(4, check_seeds, range(100, 102))
    run_ranks(4, check_seeds, range(300, 302), True)
