"""The models that stored runs name in `model.factory`. A change here would change those runs' losses."""

import torch
from torch import nn


class Folded(nn.Module):
    """A model whose vocabulary holds any uint16, and whose checkpoint is small: ids share 61 rows."""

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(61, 4), nn.Embedding(16, 4)
        self.blocks = nn.ModuleList([nn.Linear(4, 4)])
        self.head = nn.Linear(4, 61)

    def forward(self, tokens, position_ids=None):
        if position_ids is None:
            position_ids = torch.arange(tokens.size(1), device=tokens.device)
        hidden = self.blocks[0](self.table(tokens % 61) + self.places(position_ids))
        return self.head(hidden.tanh())[..., torch.arange(2**16, device=tokens.device) % 61]
