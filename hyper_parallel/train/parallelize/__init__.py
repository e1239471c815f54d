"""This package shards a model over the mesh, recomputes and compiles its blocks, and balances experts."""
