"""Each benchmark measures us beside our peers in the same run. Run `python -m benchmarks.NAME`."""
