"""`export --check`: loading an export as its user would, and comparing it with the checkpoint's probe."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from hyper_parallel.hsdp.init import find_blocks
from hyper_parallel.hsdp.inputs import cast, map_tensors
from hyper_parallel.train.checkpoint.manifest import Manifest
from hyper_parallel.train.errors import TrainError
from hyper_parallel.train.export.tensors import ExportedTensors
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hub import import_transformers, loading
from hyper_parallel.train.models.loss import log_probabilities
from hyper_parallel.train.models.tuning import base_name

_FP32_ROUNDING = 2e-4
"""The mean difference of log-probabilities that another order of sums, or another device, may cause."""
_TIMES_THE_ROUNDING = 3
"""In half precision, an export may differ by this many times its own difference from itself in fp32."""
_TOKENS_WITHOUT_PROBE = 16
_HALVES = torch.bfloat16, torch.float16


@dataclass(frozen=True)
class WrittenExport:
    folder: Path
    manifest: Manifest
    is_adapter: bool
    has_grown: bool
    """Whether the export is an adapter with more tokens than its base model."""
    trained: ExportedTensors
    newest: ExportedTensors | None = None
    """The tensors of the newest checkpoint alone, which has the probe. None unless this is an average."""


def check_export(export: WrittenExport, say: Callable[[str], None]) -> None:
    """Raise unless the export loads whole, and gives the trained model's results within rounding."""
    probe, facts = export.manifest.probe, export.manifest.run
    config, dtype = ModelConfig(**facts.config["model"]), getattr(torch, facts.compute_dtype or "float32")
    if probe is None:
        tokens = torch.arange(min(_TOKENS_WITHOUT_PROBE, facts.config["data"]["seq_len"]) + 1) % 2 + 1
        if not _scores(_load(export, config, dtype), config, tokens).isfinite().all():
            raise TrainError(
                f"{export.folder} loads, but its logits are not finite. Do not use this export. "
                "Try --dtype fp32, or an earlier checkpoint."
            )
        say(
            "Checked: the export loads and runs. It could not be compared with the trained model, since this "
            "checkpoint has no probe: an earlier release saved it, or a run that met a fault in its data. "
            "Resuming for one more step writes one."
        )
        return
    tokens, trained = torch.tensor(probe.tokens), torch.tensor(probe.log_probabilities)
    found = _scores(_load_newest(export, config, dtype), config, tokens)
    difference, allowed = _distance(found, trained), _FP32_ROUNDING
    if not difference <= allowed:
        model = _load_newest(export, config, torch.float32)
        in_fp32 = _scores(model, config, tokens)
        if export.newest is None:
            _undo_rounding(model, export)
        allowed += _TIMES_THE_ROUNDING * _distance(found, in_fp32)
        allowed += _distance(in_fp32, _scores(model, config, tokens))
    result = (
        f"on {len(trained)} tokens, its log-probabilities differ from the trained model's by "
        f"{difference:.2g} on average, and rounding explains up to {allowed:.2g}"
    )
    if export.newest is not None:
        result = f"it loads as the mean weights. With the newest step's in their place, {result}"
    if not difference <= allowed:
        fix = "Check with the versions of the packages that the run had."
        if export.is_adapter:
            fix = "Its base model may have changed since the run. Leave out --adapter."
        raise TrainError(f"{export.folder} was written, but is not the trained model: {result}. {fix}")
    say(f"Checked the export: {result}.")


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())


@torch.no_grad()
def _scores(model: nn.Module, config: ModelConfig, tokens: Tensor) -> Tensor:
    if config.factory:
        logits = open_model(config).output(model.eval(), tokens[None, :-1])
    else:
        logits = model.eval()(input_ids=tokens[None, :-1], use_cache=False).logits
    return log_probabilities(logits[0], tokens[1:])


def _undo_rounding(model: nn.Module, export: WrittenExport) -> None:
    """Restore the trained values of each tensor that differs from them only by rounding."""
    for name, loaded in model.state_dict().items():
        exact = export.trained.unrounded(base_name(name), merges=not export.is_adapter)
        if exact is not None and _is_rounding(loaded, exact):
            loaded.copy_(exact)


def _is_rounding(loaded: Tensor, exact: Tensor) -> bool:
    return any(torch.equal(exact.to(dtype).to(loaded), loaded) for dtype in (exact.dtype, *_HALVES))


def _load_newest(export: WrittenExport, config: ModelConfig, dtype: torch.dtype) -> nn.Module:
    """Load the export, with the newest checkpoint's values if it is an average of several.

    The stored log-probabilities are the newest one's. So each tensor is checked to be the mean, and replaced.
    """
    model, merges = _load(export, config, dtype), not export.is_adapter
    if export.newest is None:
        return model
    for name, loaded in model.state_dict().items():
        mean, newest = (each.unrounded(base_name(name), merges) for each in (export.trained, export.newest))
        if mean is not None and newest is not None and not torch.equal(mean, newest):
            if not _is_rounding(loaded, mean):
                raise TrainError(
                    f"{export.folder} was written, but {name} does not load as the mean of the checkpoints "
                    "that --average chose. Do not use this export."
                )
            loaded.copy_(newest)
    return model


def _load(export: WrittenExport, config: ModelConfig, dtype: torch.dtype) -> nn.Module:
    with loading("model", str(export.folder)):
        model = (_load_own if config.factory else _load_pretrained)(export, config, dtype)
        if not export.is_adapter:
            return model
        import peft

        return peft.PeftModel.from_pretrained(model, export.folder).get_base_model()


def _load_pretrained(export: WrittenExport, config: ModelConfig, dtype: torch.dtype) -> Any:
    transformers, trust = import_transformers(), {"trust_remote_code": config.trust_remote_code}
    if (export.folder / "tokenizer_config.json").exists():
        with loading("tokenizer", str(export.folder)):
            transformers.AutoTokenizer.from_pretrained(export.folder, **trust)
    name, revision = (config.hf or "", config.revision) if export.is_adapter else (str(export.folder), None)
    with loading("base model" if export.is_adapter else "model", name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=dtype, output_loading_info=True, **trust
        )
    _refuse_missing(sorted(report["missing_keys"]), name)
    if export.has_grown:
        model.resize_token_embeddings(export.manifest.run.vocab_size)
    return model


def _load_own(export: WrittenExport, config: ModelConfig, dtype: torch.dtype) -> nn.Module:
    model = open_model(config).construct().float()
    if not export.is_adapter:
        weights = {k: t for file in export.folder.glob("*.safetensors") for k, t in load_file(file).items()}
        model.load_state_dict(weights, strict=False)
        _refuse_missing([name for name, _ in model.named_parameters() if name not in weights], export.folder)
    if dtype != torch.float32:
        # As in the run, buffers keep their dtype, and each block's inputs get that of its weights.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        for block in find_blocks(model, config.blocks):
            block.register_forward_pre_hook(
                lambda _, *inputs: map_tensors(partial(cast, dtype), inputs), with_kwargs=True
            )
    return model


def _refuse_missing(names: list[str], origin: object) -> None:
    if names:
        raise TrainError(f"{origin} gives no values for {len(names)} weight(s), such as {names[0]}.")
