"""What a real training step holds and sends, seen from outside the planners."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from hyper_parallel import fully_shard
from hyper_parallel._torch_compat import local_tensor
from tests.hsdp.reference import recorded_meetings
from tests.legs import is_looped_over_gloo, leg_platform


@dataclass
class Measured:
    """`collectives` and `bytes_sent` are by axis. torch's own are under "activations"."""

    collectives: Counter = field(default_factory=Counter)
    bytes_sent: Counter = field(default_factory=Counter)
    memory: dict = field(default_factory=dict)
    meetings: Counter = field(default_factory=Counter)


def measure_step(trainer):
    """The second step: the first also makes the replicas equal, and learns what to prefetch."""
    measured, model, mesh = Measured(), trainer.model, trainer.job.mesh
    # By ranks, since DTensor's cache may hand back an equal mesh that an earlier test made.
    axes = {_ranks(mesh.get_group(axis)): axis for axis in mesh.mesh_dim_names if mesh[axis].size() > 1}
    axes = {_ranks(group): "shard" for group in _other_groups(trainer.job)} | axes
    sharded, unsharded, gathered = set(model.parameters()), set(), [0]

    def working_copies():
        states = filter(None, map(fully_shard.state, model.modules()))
        return [flat for state in states for flat in state.group.all_gather.working_copy.flats]

    def note_weights(*_):
        unsharded.update(
            local_tensor(weight).untyped_storage() for weight in set(model.parameters()) - sharded
        )
        note_gathered()

    def note_gathered():
        # A weight that needs no gather lies in its shard, which counts among the parameters.
        shards = {local_tensor(weight).untyped_storage() for weight in (*sharded, *working_copies())}
        gathered.append(sum(storage.nbytes() for storage in unsharded - shards))

    def note_collective(axis, sent):
        measured.collectives[axis] += 1
        measured.bytes_sent[axis] += sent
        note_gathered()

    def note_state(optimizer, *_):
        state = [value for each in optimizer.state.values() for key, value in each.items() if key != "step"]
        measured.memory = {
            "parameters": _bytes(model.parameters()),
            "gradients": _bytes(p.grad for p in model.parameters() if p.grad is not None),
            "optimizer_state": _bytes(state),
            "model_buffers": _bytes(model.buffers()),
        }

    with ExitStack() as hooks:
        for leaf in (module for module in model.modules() if not list(module.children())):
            hooks.enter_context(leaf.register_forward_pre_hook(note_weights))
        hooks.enter_context(trainer.optimizer.register_step_pre_hook(note_state))
        # From the start, since Muon keeps the methods that it finds at its first step.
        hooks.enter_context(_counting(trainer.job.platform.collectives, axes, note_collective))
        trainer.step()
        measured.collectives.clear()
        measured.bytes_sent.clear()
        if mesh["tensor"].size() > 1:
            hooks.enter_context(_TorchsCollectives(mesh["tensor"].size(), note_collective))
        places = hooks.enter_context(recorded_meetings())
        trainer.step()
    if mesh["replicate", "shard"].size() == 1:
        # HSDP's meetings of a rank with itself cost nothing.
        places = [place for place in places if "optimizer" in place]
    measured.meetings.update("optimizer" if "optimizer" in place else "hsdp" for place in places)
    measured.memory["gathered_units"] = max(gathered)
    measured.memory["working_copy"] = _bytes(working_copies())
    return measured


def differences(report, measured):
    """By name, (planned, measured) of each figure that `plan` calls exact, or counts, and has wrong."""
    planned = Measured(memory={name: vars(report.memory_bytes)[name] for name in measured.memory})
    planned.meetings.update(hsdp=report.host_meetings.hsdp, optimizer=report.host_meetings.optimizer)
    for traffic in report.traffic:
        key = "activations" if traffic.estimated else traffic.axis
        planned.collectives[key] += traffic.collectives
        planned.bytes_sent[key] += traffic.bytes_sent
    return {
        f"{kind} {name}": (ours[name], vars(measured)[kind][name])
        for kind, ours in vars(planned).items()
        for name in {*ours, *vars(measured)[kind]}
        if ours[name] != vars(measured)[kind][name]
    }


@contextmanager
def _counting(collectives, axes, note):
    def all_to_all(output, input, output_splits, input_splits, group):
        return input.nbytes - input_splits[group.rank()] * input.element_size()

    sent_by = {
        "all_gather": lambda output, input, group: output.nbytes - input.nbytes,
        "reduce_scatter": lambda output, input, group: input.nbytes - output.nbytes,
        "all_reduce": lambda tensor, group, op="sum": 2 * tensor.nbytes * (group.size() - 1) // group.size(),
        "broadcast": lambda tensor, source, group: (
            tensor.nbytes * (group.size() - 1) * (source == group.rank())
        ),
        "all_to_all": all_to_all,
        "all_gather_coalesced": lambda outputs, inputs, group: _total(outputs) - _total(inputs),
        "reduce_scatter_coalesced": lambda outputs, inputs, group: _total(inputs) - _total(outputs),
    }

    originals = {f"start_{name}": getattr(collectives, f"start_{name}") for name in sent_by}

    def counted(name):
        real = getattr(collectives, f"start_{name}")

        def call(*args):
            (group,) = (arg for arg in args if isinstance(arg, dist.ProcessGroup))
            note(axes[_ranks(group)], sent_by[name](*args))
            if name.endswith("coalesced") and is_looped_over_gloo(args[0][0]):
                with mock.patch.multiple(collectives, **originals):
                    return real(*args)
            if name.endswith("coalesced") and leg_platform().name.endswith("ascend"):
                # HCCL launches a collective for each buffer.
                for _ in args[0][1:]:
                    note(axes[_ranks(group)], 0)
            return real(*args)

        return call

    with mock.patch.multiple(collectives, **{f"start_{name}": counted(name) for name in sent_by}):
        yield


class _TorchsCollectives(TorchDispatchMode):
    def __init__(self, ranks, note):
        super().__init__()
        self.ranks, self.note = ranks, note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if (
            func.namespace == "_c10d_functional"
            and "wait" not in func.__name__
            and "wrap" not in func.__name__
        ):
            sent = args[0].nbytes * (self.ranks - 1)
            is_sum = func is torch.ops._c10d_functional.all_reduce.default
            self.note("activations", 2 * sent // self.ranks if is_sum else sent)
        return func(*args, **(kwargs or {}))


def _other_groups(job):
    meshes = filter(None, (job.expert_mesh, job.context_mesh))
    return [group for mesh in meshes for group in mesh.get_all_groups()]


def _total(buffers):
    return sum(buffer.nbytes for buffer in buffers)


def _ranks(group):
    return tuple(dist.get_process_group_ranks(group))


def _bytes(tensors):
    return sum(storage.nbytes() for storage in {local_tensor(tensor).untyped_storage() for tensor in tensors})
