"""Which rank holds which elements of a tensor. Pure arithmetic, no communication. Not a public interface."""

from hyper_parallel.layout.blocks import Block, divisors, unflatten
from hyper_parallel.layout.copies import StridedCopy, merge_copies
from hyper_parallel.layout.sharding import Layout, Split

__all__ = ["Block", "Layout", "Split", "StridedCopy", "divisors", "merge_copies", "unflatten"]
