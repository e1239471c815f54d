"""The built-in decoder: RMSNorm, rotary positions, grouped-query attention and SwiGLU.

Its names and arithmetic are Llama's, so that an export loads as a `LlamaForCausalLM`.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyper_parallel.parallel.sequence_split import SequenceSplit
from hyper_parallel.platform.attention.documents import Documents
from hyper_parallel.platform.attention.operator import causal_attention

if TYPE_CHECKING:
    from hyper_parallel.train.models.config import ModelConfig

_INIT_STD = 0.02


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.dim // config.heads
        self.split: SequenceSplit | None = None
        kv_dim = (config.kv_heads or config.heads) * self.head_dim
        self.q_proj = nn.Linear(config.dim, config.dim, bias=False)
        self.k_proj = nn.Linear(config.dim, kv_dim, bias=False)
        self.v_proj = nn.Linear(config.dim, kv_dim, bias=False)
        self.o_proj = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, documents: Documents | None) -> Tensor:
        # The number of heads is left open, since tensor parallelism gives each rank a share.
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        attend = partial(causal_attention, documents=documents)
        mixed = self.split.around(attend, q, k, v) if self.split else attend(q, k, v)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.dim, ffn_dim(config), bias=False)
        self.up_proj = nn.Linear(config.dim, ffn_dim(config), bias=False)
        self.down_proj = nn.Linear(ffn_dim(config), config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.dim, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.dim, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, documents: Documents | None = None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, documents)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    """Maps token ids of shape (batch, length) to logits of shape (batch, length, vocabulary)."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.head_dim, self.rope_theta = config.dim // config.heads, config.rope_theta
        self.split: SequenceSplit | None = None
        self.embed_tokens = nn.Embedding(vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.lm_head = nn.Linear(config.dim, vocab_size, bias=False)
        if config.tie_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        for weight in self.parameters():
            if weight.dim() == 2 and not weight.is_meta:
                nn.init.normal_(weight, std=_INIT_STD)

    def forward(
        self, tokens: Tensor, position_ids: Tensor | None = None, documents: Documents | None = None
    ) -> Tensor:
        """Attend within each document. Without `documents`, one starts wherever `position_ids` restart."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        if position_ids is not None:
            positions = position_ids[:, None]
            documents = documents or Documents.of_positions(position_ids.expand_as(tokens), tokens.device)
        if self.split:
            tokens, positions = self.split.stretch(tokens, -1), self.split.stretch(positions, -1)
        x = self.embed_tokens(tokens)
        exponents = torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim
        angles = positions[..., None] / self.rope_theta**exponents
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin, documents)
        return self.lm_head(self.norm(x))


def ffn_dim(config: ModelConfig) -> int:
    return config.ffn_dim or 3 * config.dim


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
