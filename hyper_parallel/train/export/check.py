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
from hyper_parallel.train.models.build import open_model
from hyper_parallel.train.models.config import ModelConfig
from hyper_parallel.train.models.hub import import_transformers, loading
from hyper_parallel.train.models.loss import log_probabilities

_FP32_ROUNDING = 2e-4
"""The mean difference of log-probabilities that another order of sums, or another device, may cause."""
_TIMES_THE_ROUNDING = 3
"""In half precision, an export may differ by this many times its own difference from itself in fp32."""
_TOKENS_WITHOUT_PROBE = 16


@dataclass(frozen=True)
class WrittenExport:
    folder: Path
    manifest: Manifest
    is_adapter: bool
    has_grown: bool
    """It is an adapter with more tokens than its base model."""
    dtypes: set[str]
    """The names of those in which the run's tensors were written."""


def check_export(export: WrittenExport, say: Callable[[str], None]) -> None:
    """Raise unless the export loads whole, and gives the trained model's results within rounding."""
    probe, facts = export.manifest.probe, export.manifest.run
    dtype = getattr(torch, facts.compute_dtype or "float32")
    if probe is None:
        count = min(_TOKENS_WITHOUT_PROBE, facts.config["data"]["seq_len"])
        if not _scores(export, dtype, torch.arange(count + 1) % 2 + 1).isfinite().all():
            raise TrainError(f"{export.folder} loads, but its logits are not finite.")
        say(
            "Checked: the export loads and runs. It could not be compared with the trained model, since an "
            "earlier release wrote this checkpoint without a probe. Resuming for one more step writes one."
        )
        return
    tokens, trained = torch.tensor(probe.tokens), torch.tensor(probe.log_probabilities)
    found = _scores(export, dtype, tokens)
    difference, allowed = float((found - trained).abs().mean()), _FP32_ROUNDING
    halves = sorted(export.dtypes & {"bfloat16", "float16"})
    if not difference <= allowed and (halves or dtype != torch.float32):
        other = getattr(torch, halves[0]) if dtype == torch.float32 else torch.float32
        allowed += _TIMES_THE_ROUNDING * float((found - _scores(export, other, tokens)).abs().mean())
    result = (
        f"on {len(trained)} tokens, its log-probabilities differ from the trained model's by "
        f"{difference:.2g} on average, and rounding explains up to {allowed:.2g}"
    )
    if not difference <= allowed:
        if halves:
            fix = "Export with --dtype fp32."
        elif export.is_adapter:
            fix = "Its base model may have changed since the run. Leave out --adapter."
        else:
            fix = "Check with the versions of the packages that the run had."
        raise TrainError(f"{export.folder} was written, but is not the trained model: {result}. {fix}")
    say(f"Checked the export: {result}.")


@torch.no_grad()
def _scores(export: WrittenExport, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    config = ModelConfig(**export.manifest.run.config["model"])
    with loading("model", str(export.folder)):
        model = (
            _load_own(export, config, dtype) if config.factory else _load_pretrained(export, config, dtype)
        )
        if export.is_adapter:
            import peft

            model = peft.PeftModel.from_pretrained(model, export.folder).get_base_model()
        if config.factory:
            logits = open_model(config).output(model.eval(), tokens[None, :-1])
        else:
            logits = model.eval()(input_ids=tokens[None, :-1], use_cache=False).logits
    return log_probabilities(logits[0], tokens[1:])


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
