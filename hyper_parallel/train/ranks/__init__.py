"""This package keeps the ranks together when one fails or is told to stop, and seeds their generators."""
