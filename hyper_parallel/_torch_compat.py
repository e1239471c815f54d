"""The private names of torch that `hyper_parallel` imports or calls, so that an upgrade touches one file."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload as Operator
from torch.distributed import fsdp
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY, RegistryItem
from torch.distributed._composable_state import _insert_module_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "DTensorSpec",
    "Operator",
    "StridedShard",
    "TorchDispatchMode",
    "is_wrapper_subclass",
    "tree_leaves",
    "tree_map_only",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN = (torch.Tensor, nn.Parameter)

chunk_cat = torch._chunk_cat
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sign = torch._foreach_sign
foreach_sign_ = torch._foreach_sign_
foreach_sqrt = torch._foreach_sqrt
fused_adamw_ = torch._fused_adamw_
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# Unlike torch.compiler.disable, this does not import the compiler until the function is called.
disable_compiler: Callable[..., Any] = torch._disable_dynamo
version: Callable[[torch.Tensor], int] = attrgetter("_version")
"""Returns a tensor's version counter, which counts its in-place changes."""
keeping_version = torch.autograd._unsafe_preserve_version_counter
concatenate_meshes = DeviceMesh._concatenate
next_node_number = torch._C._autograd._get_sequence_nr
backward_id = torch._C._current_graph_task_id
"""Returns the id of the autograd call that this thread is in, or -1 outside one."""
current_node = torch._C._current_autograd_node
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
backward_fills_grads = torch.autograd._is_checkpoint_valid
"""Returns False within `autograd.grad` and `backward(inputs=...)`, which do not fill every `.grad`."""
is_transforming = torch._C._are_functorch_transforms_active
"""Returns True within a function that `torch.func` transforms."""
outside_transforms: Callable[[], AbstractContextManager[Any]] = temporarily_clear_interpreter_stack
is_profiling = torch.autograd._profiler_enabled
call_when_backward_ends: Callable[..., None] = torch.autograd.Variable._execution_engine.queue_callback
saved_tensor_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
current_saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
post_accumulate_grad_hooks = attrgetter("_post_accumulate_grad_hooks")
"""Returns a tensor's dict of post-accumulate-grad hooks, or None."""
own_parameters = attrgetter("_parameters")
"""Returns a module's own dict of parameters. Writing to it skips `__setattr__`, which is slow."""
own_modules = attrgetter("_modules")
view_base = attrgetter("_base")
_storage_address = torch._C._storage_address  # type: ignore[attr-defined]


def never_compiled(function: _Function, recursive: bool = True, may_inline: bool = False) -> _Function:
    """Keep `torch.compile` out of `function`, and with `recursive` out of all that it calls.

    This marks the code itself. `torch.compiler.disable` would cost microseconds for each call, and import the
    compiler. With `may_inline`, a compiled caller may still trace through the function.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(skip, skip if recursive else default)
    )
    if not may_inline:
        vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_recursive=recursive)
    return function


def dtype_name(dtype: torch.dtype | None) -> str:
    """Return the name that `dtype` has in torch, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's local tensor without `to_local`'s autograd node, or else `tensor` itself."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """List the plain tensors that a wrapper subclass is made of. Any other tensor gives `[tensor]`."""
    if not is_wrapper_subclass(tensor):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [plain for part in parts if isinstance(part, torch.Tensor) for plain in plain_tensors(part)]


def flattened(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    """Flatten the axes `names` of `mesh` into one, named as FSDP2 does.

    The first call may make a process group.
    """
    return mesh[names[0]] if len(names) == 1 else mesh[names]._flatten("_".join(names))


def is_placement_result(value: object) -> bool:
    """Whether `value` is FSDP2's `ShardPlacementResult`, a class that older releases of torch lack."""
    return isinstance(value, getattr(_fsdp_common, "ShardPlacementResult", ()))


def named_axes(mesh_info: object) -> tuple[DeviceMesh | None, Any]:
    """Return the full mesh and the `dp_mesh_dims` behind FSDP2's `mesh_info`. Each may be None."""
    return getattr(mesh_info, "spmd_mesh", None), getattr(mesh_info, "dp_mesh_dims", None)


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout of `group`, or torch's default if its backend does not tell."""
    for device in group._device_types:
        try:
            return group._get_backend(device).options._timeout
        except (AttributeError, RuntimeError):
            continue
    return dist.default_pg_timeout


def storage_address(tensor: torch.Tensor) -> int:
    """Return an id of the tensor's storage, or 0 if it has no dense one. A wrapper subclass gives its first.

    Unlike `untyped_storage()`, this makes no Python object.
    """
    if type(tensor) not in _PLAIN and type(tensor := local_tensor(tensor)) not in _PLAIN:
        tensor = next(iter(plain_tensors(tensor)), tensor)
        if type(tensor) not in _PLAIN:
            return 0
    try:
        return _storage_address(tensor)
    except RuntimeError:
        return 0


def registered_store(group: dist.ProcessGroup | None) -> dist.Store | None:
    """Return the store that torch keeps for `group`, or None once the group has been destroyed."""
    entry = dist.distributed_c10d._world.pg_map.get(group)  # type: ignore[arg-type]
    return entry[1] if entry else None


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str:
    return group._get_backend(device).name()


FUNCTIONAL_COLLECTIVES = "_c10d_functional"
"""The namespace of the operators through which DTensor communicates."""
dispatch_key: Callable[[str], str] = torch._C._dispatch_key_for_device


def group_named(group: Any) -> dist.ProcessGroup:
    """Return the process group named `group`, or `group` itself if it is not a string."""
    resolve: Any = dist.distributed_c10d._resolve_process_group
    return resolve(group) if isinstance(group, str) else group


def replace_unscale_handler(handler: Callable[..., None]) -> Callable[..., None]:
    """Make `handler` run the operator with which `GradScaler` unscales DTensors. Return the one before."""
    handlers: dict[Operator, Any] = DTensor._op_dispatcher._custom_op_handlers
    operator = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    before, handlers[operator] = handlers[operator], handler
    return before


def set_local_tensor(tensor: DTensor, local: torch.Tensor) -> None:
    tensor._local_tensor = local


def dtensor_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, dtype: torch.dtype
) -> DTensorSpec:
    """Build the spec of a contiguous DTensor, for `wrap_local`."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return DTensorSpec(mesh, tuple(placements), TensorMeta(shape, tuple(strides), dtype))


def wrap_local(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    """Do as `DTensor.from_local`, but add no autograd node, and leave `local` on its device."""
    # DTensor's `__init__` is skipped, since it does nothing and is slow.
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def node_number(node: torch.autograd.graph.Node) -> int:
    """Return a node's sequence number. Autograd numbers its nodes in the order in which it makes them."""
    return node._sequence_nr()


def set_parameter_table(module: nn.Module, kind: type[dict[str, Any]]) -> None:
    """Make `module` keep its parameters in the dict subclass `kind`, unless it uses another subclass."""
    if type(module._parameters) is dict:
        vars(module)["_parameters"] = kind(module._parameters)


def constant_when_compiled(function: Callable[..., bool]) -> Callable[..., bool]:
    """Do as `torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def autograd_within_operator() -> Iterator[None]:
    """Record a graph within a custom operator's kernel, where the dispatcher has switched autograd off."""
    keys: Any = torch._C.DispatchKey
    with ExitStack() as stack, torch.enable_grad():
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        if current_saved_tensor_hooks():
            # A checkpoint around the operator would take this graph's tensors for its own.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved))
        yield


def many_recompiles() -> AbstractContextManager[Any]:
    """Raise the limit on recompilations in this context. After 8 shapes, compiling would quietly stop."""
    return torch._dynamo.config.patch(recompile_limit=256)


def compiled_graphs() -> int:
    """Count the graphs that `torch.compile` has made in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def joint_graph_pass(change: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Apply `change` to each joint graph of forward and backward that is compiled in this context.

    The cache of such graphs is off, since its key leaves the pass out. The cache of kernels stays on.
    """
    return torch._functorch.config.patch(joint_custom_pass=change, enable_autograd_cache=False)


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Make `torch.compile` treat this dim as dynamic from the first call, and not specialise on its size."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def storage_info_class() -> type:
    """Return the class that locates a shard in a checkpoint's files. Its package is slow to import."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo


def schema(operator: Operator) -> Any:
    return operator._schema


# What other libraries look for in a unit of FSDP2.


_FSDP2_GLOBALS = fsdp.register_fsdp_forward_method.__globals__


class TorchFSDPModule(fsdp.FSDPModule):
    """The base class that makes a unit an instance of torch's `FSDPModule`, without that class's state."""

    _as_forward: Callable[[Callable[..., Any]], Callable[..., Any]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._orig_cls_mro_index = cls.__mro__.index(fsdp.FSDPModule) + 1

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's `register_fsdp_forward_method` sets a wrapper that would leave a pass open if it raised.
        if isinstance(value, MethodType) and getattr(value, "__globals__", None) is _FSDP2_GLOBALS:
            value = self._as_forward(getattr(value, "__wrapped__", value))
        super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return super(fsdp.FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]


class _Served:
    """Stands in for a private object of FSDP2, and has only the attributes that it is made with."""

    def __init__(self, **served: Any) -> None:
        vars(self).update(served)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__") and name not in vars(self):
            _refuse_private(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_private(name)


class _ServedState(_Served, FSDPState):
    pass


class _ServedGroup(_Served):
    """Stands in for FSDP2's parameter group.

    Its `_all_reduce_hook` can be set, as torchtitan does for torchft.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_all_reduce_hook":
            _refuse_private(name)
        self.set_hook(value)


def _refuse_private(name: str) -> NoReturn:
    # Not an AttributeError, which `getattr` with a default would swallow.
    raise NotImplementedError(
        f"{name} is private to torch's FSDP2, but this module was sharded by hyper_parallel. Use the "
        "module's public methods, and take fully_shard from hyper_parallel for every unit of the model."
    )


def register_as_fsdp(
    modules: Sequence[nn.Module], post_backward: Callable[[], None], set_hook: Callable[[Any], None]
) -> None:
    """Enter one unit's `modules` in torch's composable registry, with the state that pipelining uses.

    That state shows the unit and all within it as one parameter group, so that one pass reduces them.
    The group's all-reduce hook is this unit's alone, and goes to `set_hook`.
    """
    group = _ServedGroup(post_backward=post_backward, set_hook=set_hook)
    state = _ServedState(
        _fsdp_param_groups=[group], _fsdp_param_group=group, _root_post_backward_final_callback=post_backward
    )
    vars(state)["_state_ctx"] = _Served(all_states=[state])
    item = RegistryItem()
    for module in modules:
        vars(module).setdefault(STATE_KEY, {})[fsdp.fully_shard.__wrapped__] = state  # type: ignore[attr-defined]
        vars(module).setdefault(REGISTRY_KEY, {})["fully_shard"] = item
        _insert_module_state(module, state)


def mark_as_fsdp_managed(module: nn.Module, flag: object) -> None:
    """Mark `module` as managed by FSDP. While `flag` is true, transformers' `generate` keeps ranks in step.

    `torch.compile` requires `_fsdp_use_orig_params` on any module that has this mark.
    """
    vars(module).update(_is_fsdp_managed_module=flag, _fsdp_use_orig_params=True)


def is_splitting_backward(thread: int) -> bool:
    """Whether `thread` is in the input half of a zero-bubble backward. Only its call stack shows that."""
    frame = sys._current_frames().get(thread)
    while frame and frame.f_code.co_name != "stage_backward_input":
        frame = frame.f_back
    return frame is not None


def data_parallel_api(module: nn.Module) -> str | None:
    """Return "fully_shard" or "replicate" if that API already reduces this module's gradients, or None."""
    return next(
        (name for name in ("fully_shard", "replicate") if name in vars(module).get(REGISTRY_KEY, ())), None
    )


def with_members(
    module: nn.Module, children: Mapping[str, nn.Module], params: Mapping[str, torch.Tensor]
) -> nn.Module:
    """Return a shallow copy of `module` with other children and parameters. Inspect it, but never call it."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=dict(children), _parameters=dict(params))
    return copy
