"""Watching a run: metrics, the terminal, the curves, TensorBoard, the profiler and a sample."""
