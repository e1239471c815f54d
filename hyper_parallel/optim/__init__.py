"""Muon and AdamW for plain tensors and DTensors. Any sharding gives the same bits as one process."""

from __future__ import annotations

from hyper_parallel.optim.adamw import AdamW
from hyper_parallel.optim.groups.assign import muon_param_groups
from hyper_parallel.optim.matrices import MatrixView
from hyper_parallel.optim.muon.dion2 import Dion2
from hyper_parallel.optim.muon.factory import MuonFactory
from hyper_parallel.optim.muon.hooks import MuonHooks
from hyper_parallel.optim.muon.newton_schulz import NewtonSchulz
from hyper_parallel.optim.muon.normuon import NorMuon
from hyper_parallel.optim.muon.optimizer import Muon
from hyper_parallel.optim.muon.qk_clip import QKClip
from hyper_parallel.optim.muon.rule import Rule
from hyper_parallel.optim.redistribute import Pipeline

__all__ = [
    "AdamW",
    "Dion2",
    "MatrixView",
    "Muon",
    "MuonFactory",
    "MuonHooks",
    "NewtonSchulz",
    "NorMuon",
    "Pipeline",
    "QKClip",
    "Rule",
    "get_optimizer",
    "muon_param_groups",
]


def get_optimizer(name: str) -> type[Muon] | type[AdamW]:
    """Return the optimizer class called `name`: "muon" or "adamw"."""
    optimizers: dict[str, type[Muon] | type[AdamW]] = {"adamw": AdamW, "muon": Muon}
    if (optimizer := optimizers.get(str(name).strip().lower())) is None:
        raise ValueError(f"There is no optimizer {name!r}. Choose from: {', '.join(optimizers)}.")
    return optimizer
