"""HSDP and Muon under other people's trainers. Their packages are imported only when they are used."""

from hyper_parallel.integrations.huggingface.api import sharded_trainer

__all__ = ["sharded_trainer"]
