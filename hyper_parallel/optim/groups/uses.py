"""Tells what a parameter is from its module, its name and its shape."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from hyper_parallel.optim.matrices import MatrixView

FUSED_QKV = {"c_attn", "qkv", "qkv_proj", "wqkv", "to_qkv", "w_pack", "in_proj_weight"}
FUSED_GATE_UP = {"gate_up_proj", "gate_up", "w13"}
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "c_proj", "proj", "wo")
WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_TABLES = re.compile(r"emb|token|^wpe$|^wte$|^pos|^A_log$", re.IGNORECASE)
HEADS = re.compile("lm_head|head|output|classifier|score|embed_out|unembed|output_layer|qa_outputs")


@dataclass(frozen=True)
class Use:
    """One place in the model where a parameter is registered. A tied weight has several."""

    name: str
    param: torch.Tensor
    path: tuple[nn.Module, ...]
    """The modules from the model down to the one that holds it."""

    @property
    def module(self) -> nn.Module:
        return self.path[-1]

    @property
    def parent(self) -> nn.Module:
        """The module that holds this layer, such as the attention module of a `q_proj`."""
        return self.path[-2] if self.name.endswith(".weight") and len(self.path) > 1 else self.module

    @property
    def layer(self) -> str:
        """The last part of the name before any ".weight", in lower case."""
        return self.name.removesuffix(".weight").rpartition(".")[2].lower()

    def is_vector(self) -> bool:
        is_flat = sum(size > 1 for size in self.param.shape) < 2
        return is_flat or self.is_of_a_norm() or self.layer.endswith("bias")

    def is_of_a_norm(self) -> bool:
        return any("Norm" in kind.__name__ for kind in type(self.module).__mro__)

    def is_transposed(self, module: nn.Module) -> bool:
        # transformers' Conv1D is a Linear with (in, out) storage.
        return is_a(module, "Conv1D")

    def is_table(self) -> bool:
        if isinstance(self.module, nn.Embedding | nn.EmbeddingBag):
            return True
        return not self.name.endswith("weight") and _TABLES.search(self.layer) is not None

    def view(self) -> MatrixView:
        if self.param.dim() < 2:
            return MatrixView()
        if isinstance(self.module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            return MatrixView(convolution=True, transposed=True)
        if isinstance(self.module, nn.Conv1d):
            return MatrixView(convolution=True)
        transposed = self.is_transposed(self.module)
        return MatrixView(split=self._split(self.param.size(-1 if transposed else -2)), transposed=transposed)

    def _split(self, rows: int) -> tuple[int, ...]:
        siblings = dict(self.parent.named_children())
        if self.layer in FUSED_GATE_UP and self.param.dim() == 3:
            down = dict(self.module.named_parameters(recurse=False)).get("down_proj")
            return (rows // 2,) * 2 if down is not None and rows == 2 * down.size(-1) else ()
        if self.param.dim() != 2:
            return ()
        # GPT-2's cross-attention fuses only keys and values.
        if self.layer in FUSED_GATE_UP or (self.layer == "c_attn" and "q_attn" in siblings):
            return () if rows % 2 else (rows // 2,) * 2
        if self.layer not in FUSED_QKV:
            return ()
        outputs = [siblings[name] for name in _ATTENTION_OUTPUTS if name in siblings]
        inputs = [
            p.size(0 if self.is_transposed(m) else 1) for m in outputs for p in m.parameters() if p.dim() == 2
        ]
        query = inputs[0] if inputs else rows // 3 * (rows % 3 == 0)
        return (query, *[(rows - query) // 2] * 2) if 0 < query < rows and (rows - query) % 2 == 0 else ()


def uses_of(model: nn.Module, kind: type[Use] = Use) -> dict[int, list[Use]]:
    """Map each parameter's `id` to all the places in `model` where it is registered."""
    paths: dict[str, tuple[nn.Module, ...]] = {}
    uses: dict[int, list[Use]] = {}
    for at, module in model.named_modules(remove_duplicate=False):
        paths[at] = (*paths.get(at.rpartition(".")[0], ()), module)
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            uses.setdefault(id(param), []).append(kind(clean_name(f"{at}.{name}"), param, paths[at]))
    return uses


def declared_heads(model: nn.Module) -> set[int]:
    """Return the ids of the parameters of a Hugging Face model's `get_output_embeddings()`."""
    heads = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            heads |= set(map(id, head.parameters())) if isinstance(head, nn.Module) else set()
    return heads


def output_heads(uses: Mapping[int, list[Use]], declared: set[int]) -> set[int]:
    """Return the ids of the output heads' parameters.

    They are those `declared`, and those with a head's usual name outside the blocks. If there are none, the
    last matrix is a head if it has an embedding's shape.
    """
    everywhere = [use for places in uses.values() for use in places]
    heads = declared | {
        id(use.param)
        for use in everywhere
        if HEADS.fullmatch(use.layer) and not re.search(r"\.\d+\.", use.name)
    }
    tables = {use.param.shape for use in everywhere if isinstance(use.module, nn.Embedding)}
    last = next((use for use in reversed(everywhere) if use.param.dim() == 2), None)
    if not heads and last and isinstance(last.module, nn.Linear) and last.param.shape in tables:
        heads.add(id(last.param))
    return heads


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in WRAPPERS)


def is_a(module: nn.Module, *class_names: str) -> bool:
    """Test `isinstance` by class name, so that the class's package need not be installed."""
    return any(kind.__name__ in class_names for kind in type(module).__mro__)
