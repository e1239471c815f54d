"""Muon with the exact polar factor, by SVD, in the place of Newton-Schulz: `python examples/own_rule.py`."""

import torch

from hyper_parallel.optim import Muon, Rule, muon_param_groups


class Polar(Rule):
    def orthogonalize(self, matrices):
        u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        return u @ vh


model, x = torch.nn.Linear(16, 16), torch.randn(64, 16)
optimizer = Muon(muon_param_groups(model), lr=0.02, rule=Polar())  # the same line for a sharded model
for step in range(100):
    (loss := (model(x) - x).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
