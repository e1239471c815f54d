"""Exporting a checkpoint as a folder that `from_pretrained` loads."""

from hyper_parallel.train.export.folder import export

__all__ = ["export"]
