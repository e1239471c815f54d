"""Causal attention within documents: their bounds, the operator, and the trial of a device's kernel."""
