"""Recognises weights that are not what their shape and name suggest. Version 1 of the groups does not."""

from __future__ import annotations

import re

from torch import nn

from hyper_parallel.optim.groups.uses import FUSED_QKV, Use, is_a
from hyper_parallel.optim.matrices import MatrixView

_GAINS = {"scale", "d"}
_TABLES = re.compile(r"rel_pos|relative_pos|rel_logits|\.query$")
GATE_AND_UP = {"input_linear": "output_linear", "wi": "Wo", "fc1": "fc2"}
# These are listed by name, since only their forward shows that they interleave Q, K and V.
_INTERLEAVE_QKV = ("CodeGenAttention", "MiniMaxLightningAttention", "InternLM2Attention")


class UnusualUse(Use):
    """Also classifies depthwise convolutions, transposed experts and interleaved QKV weights (version 2)."""

    def is_vector(self) -> bool:
        return super().is_vector() or (self.is_bare() and self.layer in _GAINS)

    def is_table(self) -> bool:
        # A depthwise convolution is a small filter for each channel, and mixes none of them.
        is_depthwise = 1 < vars(self.module).get("groups", 0) == vars(self.module).get("in_channels")
        is_positional = self.is_bare() and _TABLES.search(self.name) is not None
        return super().is_table() or is_depthwise or is_positional

    def view(self) -> MatrixView:
        shape, module = self.param.shape, self.module
        if len(shape) == 3 and self.is_bare():
            return self._stack_view()
        if is_a(module, "DbrxExpertGLU"):
            experts = vars(module)["moe_num_experts"]
            return MatrixView(split=(shape[0] // experts,) * experts)
        if self.interleaves_qkv():
            return MatrixView()
        down = dict(self.parent.named_children()).get(GATE_AND_UP.get(self.layer, ""))
        if isinstance(down, nn.Linear) and shape == (2 * down.in_features, down.out_features):
            return MatrixView(split=(down.in_features,) * 2)
        return super().view()

    def interleaves_qkv(self) -> bool:
        """Whether the weight holds Q, K and V head by head, and not all of Q first."""
        by_head = is_a(self.parent, *_INTERLEAVE_QKV) or vars(self.parent).get("multi_query") is False
        return self.layer == "query_key_value" or (self.layer in FUSED_QKV and by_head)

    def is_bare(self) -> bool:
        """Whether the parameter has a name of its own, and is not a layer's `weight`."""
        return not self.name.endswith(".weight") and self.name != "weight"

    def _stack_view(self) -> MatrixView:
        if is_a(self.module, "XLNetRelativeAttention"):
            return MatrixView(convolution=True)  # one square matrix: (model, heads, head)
        stacks, told = dict(self.module.named_parameters(recurse=False)), vars(self.module)
        gate_up, down = stacks.get("gate_up_proj"), stacks.get("down_proj")
        fit_transposed = (
            gate_up is not None
            and down is not None
            and gate_up.shape[1:] == (down.size(-1), 2 * down.size(1))
        )
        transposed = told.get("is_transposed", fit_transposed or is_a(self.module, "RecurrentGemmaRglru"))
        rows = self.param.size(2 if transposed else 1)
        if not told.get("is_concatenated", True):
            return MatrixView(transposed=transposed)  # gate and up take turns, row by row
        if transposed:
            return MatrixView(split=(rows // 2,) * 2 if self.param is gate_up else (), transposed=True)
        return super().view()
