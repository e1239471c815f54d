"""A run: its start, its steps and its end. Read `loop.py` first, then `trainer.py`."""
