"""Callbacks that read the model's weights, and need them whole."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hyper_parallel.hsdp.whole import whole_weights


@contextmanager
def on_whole_weights(callbacks: list[Any]) -> Iterator[None]:
    """Give each of TRL's `BEMACallback`s in `callbacks` a plain copy of the model in place of the shards."""
    _refuse_saving_on_one_rank(callbacks)
    found = _of_class("BEMACallback", callbacks)
    if any(getattr(each, "update_ref_model", False) for each in found):
        raise ValueError(
            "BEMACallback's update_ref_model would load whole weights into shards. Use sync_ref_model."
        )
    callbacks[:] = [_WholeBEMA(each) if each in found else each for each in callbacks]
    try:
        yield
    finally:
        callbacks[:] = [each.callback if isinstance(each, _WholeBEMA) else each for each in callbacks]


def _of_class(name: str, callbacks: list[Any]) -> list[Any]:
    return [each for each in callbacks if name in [kind.__name__ for kind in type(each).__mro__]]


def _refuse_saving_on_one_rank(callbacks: list[Any]) -> None:
    """Raise if a logger would save the model from the first rank alone when training ends."""
    loggers = [*_of_class("WandbCallback", callbacks), *_of_class("DVCLiveCallback", callbacks)]
    for logger in loggers:
        setting = getattr(logger, "_log_model", None)
        if setting is True or getattr(setting, "is_enabled", False):
            raise ValueError(
                f"{type(logger).__name__} would save the model on the first rank alone, which has only "
                "shards. Unset WANDB_LOG_MODEL or HF_DVCLIVE_LOG_MODEL, and upload what save_model writes."
            )


class _WholeBEMA:
    """Wraps a `BEMACallback`, and gives it an unsharded CPU copy of the model, which is updated in place."""

    def __init__(self, callback: Any) -> None:
        self.callback = callback

    def __getattr__(self, event: str) -> Any:
        return getattr(self.callback, event)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> Any:
        model = getattr(model, "_orig_mod", model)
        with torch.device("meta"):
            self._plain = type(model)(model.config)
        self._plain.to_empty(device="cpu").tie_weights()
        for name, param in self._plain.named_parameters():
            param.requires_grad = model.get_parameter(name).requires_grad
        self._refresh(model)
        return self.callback.on_train_begin(args, state, control, model=self._plain, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> Any:
        since = state.global_step - self.callback.update_after
        if since >= 0 and since % self.callback.update_freq == 0:
            self._refresh(getattr(model, "_orig_mod", model))
        return self.callback.on_step_end(args, state, control, model=self._plain, **kwargs)

    def _refresh(self, model: nn.Module) -> None:
        own = self._plain.state_dict(keep_vars=True)
        for name, whole in whole_weights(model):
            own[name].data = whole.cpu()
