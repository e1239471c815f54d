"""Muon: the optimizer, Newton-Schulz, and a file for each update rule."""
