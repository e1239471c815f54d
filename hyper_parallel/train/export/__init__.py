"""A checkpoint as a folder for `from_pretrained`."""

from hyper_parallel.train.export.folder import export

__all__ = ["export"]
