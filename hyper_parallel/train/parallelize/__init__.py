"""Laying a model out over the mesh, and keeping the loads of its experts even."""
