"""This package reports on a run: metrics, terminal output, curves, loggers, traces and a text sample."""
