"""Models as a user would write them, for `model.factory`."""

import os

import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.gain = nn.Parameter(torch.randn(width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(x.cumsum(1)).tanh() * self.gain)


class Toy(nn.Module):
    """A tied weight, a frozen one, buffers, an initialisation of its own, and sizes that shard unevenly."""

    def __init__(self, width=11, dropout=0.0, failing_rank=None):
        super().__init__()
        self.failing_rank = failing_rank
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Mixer(width, dropout) for _ in range(2))
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.full((width,), 0.5), requires_grad=False)
        self.register_buffer("ramp", torch.linspace(1, 2, width), persistent=False)
        self.register_buffer("shift", torch.linspace(0, 0.1, width))
        nn.init.uniform_(self.embed.weight, -0.1, 0.1)

    def forward(self, tokens):
        if self.failing_rank == int(os.environ.get("RANK", 0)):
            raise ZeroDivisionError("the toy broke")
        x = self.embed(tokens) * self.ramp + self.shift
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.frozen)


class UnusualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=2, groups=4)
        self.gate_up_proj = nn.Parameter(0.3 * torch.randn(2, 4, 12))
        self.down_proj = nn.Parameter(0.3 * torch.randn(2, 6, 4))

    def forward(self, x):
        x = x + self.conv(x.mT)[..., : x.size(1)].mT
        gate, up = (x.unsqueeze(1) @ self.gate_up_proj).chunk(2, dim=-1)
        return x + (gate.sigmoid() * up @ self.down_proj).sum(1)


class Unusual(nn.Module):
    """A depthwise convolution and transposed experts, which version 1 of the groups reads otherwise."""

    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(256, 4), nn.ModuleList(UnusualBlock() for _ in range(2))
        self.head = nn.Linear(4, 256, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks[1](self.blocks[0](self.embed(tokens))))


class LayerNormLinear(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.layer_norm(x, x.shape[-1:]))


class Misnamed(nn.Module):
    """A matrix that version 2 of the groups takes for a norm's, and a head that it takes for a hidden one."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, 4)
        self.blocks = nn.ModuleList([LayerNormLinear(4, 5), nn.Linear(5, 3)])
        self.head = nn.Sequential(nn.Tanh(), nn.Linear(3, 256, bias=False))

    def forward(self, tokens):
        return self.head(self.blocks[1](self.blocks[0](self.embed(tokens))))


class Leaky(nn.Module):
    """Sums each document's embeddings. A little comes from the documents before, or from later tokens."""

    def __init__(self, from_before=0.0, from_later=0.0, failing_rank=None):
        super().__init__()
        self.from_before, self.from_later, self.failing_rank = from_before, from_later, failing_rank
        self.embed, self.head = nn.Embedding(256, 8), nn.Linear(8, 256)

    def forward(self, tokens, position_ids=None):
        x, places = self.embed(tokens), torch.arange(tokens.size(1))
        if position_ids is not None and self.failing_rank == int(os.environ.get("RANK", 0)):
            raise ZeroDivisionError("this host has other packages")
        starts = torch.zeros_like(tokens) if position_ids is None else places - position_ids
        weights = torch.where(places >= starts[..., None], 1.0, self.from_before)
        return self.head((torch.where(places <= places[:, None], weights, self.from_later) @ x).tanh())
