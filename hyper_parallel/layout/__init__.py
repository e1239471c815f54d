"""Which rank holds which elements of a tensor. Nothing here communicates, and nothing is public."""

from hyper_parallel.layout.blocks import Block, divisors, unflatten
from hyper_parallel.layout.copies import StridedCopy, merge_copies
from hyper_parallel.layout.parts import own_part, sharded_like
from hyper_parallel.layout.sharding import Layout, Split, chunk_length, chunk_run, shard_placement

__all__ = [
    "Block",
    "Layout",
    "Split",
    "StridedCopy",
    "chunk_length",
    "chunk_run",
    "divisors",
    "merge_copies",
    "own_part",
    "shard_placement",
    "sharded_like",
    "unflatten",
]
