"""Joining a job, its meshes, the host channel, and the one way in which ranks agree."""
