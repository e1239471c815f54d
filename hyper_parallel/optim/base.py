"""What Muon and AdamW share: groups, state, and the checks that come before a step changes anything."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import ParamsT

from hyper_parallel._torch_compat import local_tensor
from hyper_parallel.optim import state as stored
from hyper_parallel.optim.elementwise import arithmetic_dtype, pass_elements
from hyper_parallel.optim.gradients import all_finite, clip_each
from hyper_parallel.optim.groups.watch import ModelParams, ModelWatch
from hyper_parallel.optim.hyperparameters import Hyperparameters
from hyper_parallel.optim.matrices import MatrixView
from hyper_parallel.optim.params import UNNAMED, Param, Ranks, settle_gradient
from hyper_parallel.optim.redistribute import Pipeline
from hyper_parallel.optim.redistribute.options import has_default_budget
from hyper_parallel.optim.step_check import StepCheck
from hyper_parallel.platform.lookup import platform_for


@dataclass(frozen=True)
class Options:
    master_weights: bool
    skip_nonfinite: bool
    pipeline: Pipeline


class ShardedOptimizer(torch.optim.Optimizer):
    """The base of Muon and AdamW.

    A step first validates. If anything is wrong on any rank, all ranks raise, and nothing has changed.
    """

    last_step_skipped: bool = False
    """Whether the last step was skipped, because `skip_nonfinite` found a NaN or inf."""

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], options: Options, group: dist.ProcessGroup | None
    ) -> None:
        if isinstance(params, torch.nn.Module):
            raise TypeError("An optimizer takes parameters, not a module. Pass muon_param_groups(model).")
        self._options, self._process_group = options, group
        self._forget()
        if isinstance(params, ModelParams):
            self._watches.add(params.watch)
        super().__init__(params, defaults | {"format_version": stored.FORMAT_VERSION})

    def _hyperparameters(self, group: dict[str, Any]) -> Hyperparameters:
        raise NotImplementedError

    def _moment_keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        raise NotImplementedError

    def _row_keys(self, group: dict[str, Any]) -> tuple[str, ...]:
        """Return the keys of per-row state, such as NorMuon's second moments. A checkpoint may lack these."""
        return ()

    def _check_param(self, param: Param, group: dict[str, Any]) -> None:
        """Raise `ValueError` if `group` cannot step `param`. The caller adds the parameter's name."""

    def _settings(self, device: torch.device) -> dict[str, str]:
        """Return the settings that must be equal on all ranks, as text by name."""
        settings = {key: repr(value) for key, value in vars(self._options).items()}
        return settings | {
            "pipeline's budget": "default" if has_default_budget(self._options.pipeline) else "given"
        }

    def _lacks_kernel(self) -> bool:
        """Whether this rank lacks an optional kernel that its step would use."""
        return False

    def _forget(self) -> None:
        self._params: list[Param] = []
        self._has_stepped = False
        self._watches: set[ModelWatch] = set()
        self._meshes: dict[DeviceMesh | None, Ranks] = {None: Ranks.of_group(self._process_group)}
        self._params_changed()

    def _params_changed(self) -> None:
        self._step_check = StepCheck(self._params, self._settings)

    def _params_replaced(self, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
        pass

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict) or isinstance(param_group.get("params"), set):
            return super().add_param_group(param_group)  # torch says what is wrong
        given, index = param_group["params"], len(self.param_groups)
        items = [given] if isinstance(given, torch.Tensor) else list(given)
        tensors = [item[1] if isinstance(item, tuple) else item for item in items]
        names = [item[0] for item in items if isinstance(item, tuple)] or param_group.get("param_names")
        self._hyperparameters(self.defaults | param_group)
        params = self._describe(
            self.defaults | param_group | {"params": tensors, "param_names": names}, index
        )
        seen: dict[int, Param] = {}
        for param in self._params + params:
            if (other := seen.setdefault(id(param.tensor), param)) is not param:
                raise ValueError(
                    f"{param} is listed twice, first as {other.name!r}. List a tied weight once."
                )

        param_group["params"] = tensors
        # torch wants names in all groups or in none.
        if names or any("param_names" in group for group in self.param_groups):
            for at, group in enumerate([*self.param_groups, param_group]):
                group["param_names"] = [param.name for param in self._params + params if param.group == at]
        super().add_param_group(param_group)
        self._params += params
        self._params_changed()
        if isinstance(given, ModelParams):
            self._watches.add(given.watch)
        # Without state, a checkpoint loader would make some by taking a step.
        self._fill_state(param for param in params if param.tensor.requires_grad)

    def _describe(self, group: dict[str, Any], index: int) -> list[Param]:
        tensors, view = group["params"], group.get("view") or MatrixView()
        names = group.get("param_names") or [f"{UNNAMED}{index}][{at}]" for at in range(len(tensors))]
        if len(names) != len(tensors) or not isinstance(view, MatrixView):
            raise ValueError(
                f"Parameter group {index} needs one entry in 'param_names' for each parameter, or no names. "
                "Its 'view', if it has one, must be a MatrixView."
            )
        params = []
        for name, tensor in zip(names, tensors, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"An optimizer takes tensors, but {name!r} is a {type(tensor).__name__}.")
            try:
                params.append(Param(tensor, name, index, view, self._meshes))
                self._check_param(params[-1], group)
            except ValueError as error:
                raise ValueError(f"Parameter {name!r} cannot be optimized: {error}.") from None
        return params

    def _describe_again(self) -> None:
        self._params = [
            p for index, group in enumerate(self.param_groups) for p in self._describe(group, index)
        ]
        self._params_changed()

    def _follow_from_meta(self) -> None:
        """Recreate the state of parameters that were added on the meta device and are now materialised."""
        moved = [
            p.tensor for p in self._params if p.device.type == "meta" and not local_tensor(p.tensor).is_meta
        ]
        if moved:
            self._describe_again()
            for tensor in moved:
                self.state.pop(tensor, None)
            self._fill_state(param for param in self._params if param.tensor.requires_grad)

    def _follow_replacements(self, in_model: bool = False) -> None:
        """Adopt parameters that were replaced before the first step, as a framework does when it shards.

        Replacements are looked for in `param_groups`, and with `in_model` also in the model.
        """
        listed = [tensor for group in self.param_groups for tensor in group["params"]]
        if self._has_stepped or [t.shape for t in listed] != [param.shape for param in self._params]:
            return
        successors = {old: new for w in self._watches if in_model for old, new in w.successors().items()}
        self._watches = {watch.after(successors) for watch in self._watches}
        now = [successors.get(tensor, tensor) for tensor in listed]
        replacements = {
            p.tensor: new for p, new in zip(self._params, now, strict=True) if new is not p.tensor
        }
        if not replacements:
            return
        for group in self.param_groups:
            group["params"][:] = [successors.get(tensor, tensor) for tensor in group["params"]]
        self._params_replaced(replacements)
        self._describe_again()
        # A framework may have moved the state to the new keys itself.
        states = {
            new: self.state.pop(old, None) or self.state.pop(new, {}) for old, new in replacements.items()
        }
        for param in self._params:
            if state := states.pop(param.tensor, None):
                self.state.pop(param.tensor, None)
                self._fill_state([param])
                stored.carry_over(param, state, self.state[param.tensor])

    def _follow_before_state_moves(self) -> None:
        """Catch up with replaced parameters before the state is saved or loaded.

        Those of the model can wait for the first step, except on the meta device, where state has no values.
        """
        self._follow_replacements(in_model=any(param.device.type == "meta" for param in self._params))
        self._follow_from_meta()

    def _state_keys(self, param: Param) -> tuple[str, ...]:
        master = self._options.master_weights and param.dtype.itemsize < 4
        group = self.param_groups[param.group]
        return self._moment_keys(group) + self._row_keys(group) + ((stored.MASTER,) if master else ())

    def _fill_state(self, params: Iterable[Param]) -> None:
        for param in params:
            state = self.state[param.tensor]
            for key in self._state_keys(param):
                if key not in state and key in self._row_keys(self.param_groups[param.group]):
                    state[key] = stored.row_zeros(param)
                elif key not in state:
                    state[key] = stored.initial_state(param, key, arithmetic_dtype(param.dtype))

    def _begin_step(
        self, arguments: Callable[[], Mapping[Ranks, list[str]]] = dict
    ) -> tuple[list[Hyperparameters], dict[int, Param]]:
        """Validate the step on all ranks, then reduce and clip the gradients.

        Return each group's hyperparameters, and the parameters to step, by index. The callback `arguments`
        validates `step`'s arguments, and describes them for each mesh as text that its ranks compare.
        """
        hypers: list[Hyperparameters] = []
        checked: Mapping[Ranks, list[str]] = {}
        problem = None
        try:
            self._follow_replacements(in_model=True)
            self._follow_from_meta()
            hypers = [self._hyperparameters(group) for group in self.param_groups]
            self._check_params()
            checked = arguments()
        except ValueError as error:
            problem = str(error)
        except Exception as error:
            # Whatever fails here, the other ranks must hear of it, or they would wait.
            problem = f"The step's settings or arguments are invalid: {type(error).__name__}: {error}"
        self._step_check.confirm(hypers, checked, problem, not problem and self._lacks_kernel())
        self._has_stepped = True

        active = {i: p for i, p in enumerate(self._params) if p.here and p.tensor.grad is not None}
        for param in active.values():
            settle_gradient(param.tensor)
        if self._options.skip_nonfinite:
            self.last_step_skipped = self._step_check.anywhere(
                not all_finite(active.values(), self._pass_elements)
            )
            if self.last_step_skipped:
                return hypers, {}
        self._fill_state(active.values())
        if any(hyper.clip_value or hyper.clip_norm for hyper in hypers):
            clip_each(active.values(), hypers, self._pass_elements)
        # The step writes to local shards, which would not raise their DTensors' version counters.
        torch.autograd.graph.increment_version([param.tensor for param in active.values()])
        return hypers, active

    def _check_params(self) -> None:
        listed = [
            (index, id(tensor)) for index, group in enumerate(self.param_groups) for tensor in group["params"]
        ]
        for at, param in enumerate(self._params):
            if at >= len(listed) or listed[at] != (param.group, id(param.tensor)):
                raise ValueError(f"{param} was replaced or removed in param_groups. Build a new optimizer.")
            group = self.param_groups[param.group]
            if group.get("view") not in (None, param.view):
                raise ValueError(f"{param} has another view than it was added with. Build a new optimizer.")
            param.check()
            for key, value in self.state.get(param.tensor, {}).items():
                is_like_param = key == stored.MASTER or (key in self._moment_keys(group) and key != "step")
                if is_like_param and (wrong := param.mismatch(value, arithmetic_dtype(param.dtype))):
                    raise ValueError(f"{param} has a {key} that {wrong}. Set state with load_state_dict.")
        if len(listed) > len(self._params):
            raise ValueError(
                f"A parameter was appended to param_groups[{listed[-1][0]}]. Use add_param_group."
            )
        for watch in self._watches:
            watch.check(known={tensor for _, tensor in listed})

    def _pass_elements(self, device: torch.device) -> int:
        return pass_elements(self._options.pipeline.memory_budget_bytes, platform_for(device).kernels)

    def state_dict(self) -> dict[str, Any]:
        self._follow_before_state_moves()
        state_dict = super().state_dict()
        for group in state_dict["param_groups"]:
            if "view" in group:
                group["view"] = repr(group["view"])  # As text, it loads with weights_only=True.
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `state_dict` by copying it into this optimizer's own tensors.

        torch's method would round the fp32 state to the weights' dtype.
        """
        self._follow_before_state_moves()
        loaded: dict[torch.Tensor, dict[str, torch.Tensor]] = {}

        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            with self._grouped_as_saved(given["param_groups"]):
                groups = self._load(given)
            loaded.update(self.state)
            return {"state": {}, "param_groups": groups}

        # Ours are the last pre-hook and the first post-hook, so the user's hooks see what they would in
        # torch.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    @contextmanager
    def _grouped_as_saved(self, saved: list[dict[str, Any]]) -> Iterator[None]:
        """Regroup the parameters as `saved` has them, if an earlier `muon_param_groups` made those groups.

        If loading then fails, the groups are put back.
        """
        before = self.param_groups, self.state
        if groups := stored.earlier_groups(self.param_groups, saved, self._watches):
            self.param_groups, self.state = groups, defaultdict(dict)
            self._describe_again()
            self._fill_state(param for param in self._params if param.tensor.requires_grad)
        try:
            yield
        except ValueError:
            if groups:
                self.param_groups, self.state = before
                self._describe_again()
            raise

    @torch.no_grad()
    def _load(self, state_dict: Mapping[str, Any]) -> list[dict[str, Any]]:
        saved_groups = state_dict["param_groups"]
        if len(saved_groups) != len(self.param_groups):
            raise ValueError(
                f"This optimizer has {len(self.param_groups)} groups, but {len(saved_groups)} were saved. "
                "Build the optimizer with the parameter groups that the checkpoint was saved with."
            )
        groups = [stored.merged_group(self.param_groups[i], saved, i) for i, saved in enumerate(saved_groups)]
        for group in groups:
            self._hyperparameters(group)
        saved = [state_dict["state"].get(key, {}) for group in saved_groups for key in group["params"]]
        self._fill_state(param for param, values in zip(self._params, saved, strict=True) if values)
        for param, values in zip(self._params, saved, strict=True):
            for key in self._state_keys(param) if values else ():
                if key in values:
                    stored.check_loadable(param, key, self.state[param.tensor][key], values[key])
                elif key not in (stored.MASTER, *self._row_keys(self.param_groups[param.group])):
                    raise ValueError(
                        f"{param} needs the state {key!r}, but {sorted(values)} were saved. Load a state "
                        "that the same kind of optimizer saved for this parameter."
                    )
        for param, values in zip(self._params, saved, strict=True):
            for key, ours in self.state.get(param.tensor, {}).items():
                if key in values:
                    stored.load_into(ours, values[key])
                elif key == stored.MASTER:
                    stored.load_into(ours, param.tensor)
                elif key in self._state_keys(param):
                    local_tensor(ours).zero_()
        return groups

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_options": self._options, "_process_group": self._process_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # torch's load_state_dict calls this too. Only unpickling and copying pass the options.
        if "_options" in state:
            self._forget()
            self._describe_again()
