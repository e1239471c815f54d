"""HSDP and Muon under transformers' `Trainer`. Start reading at `api.py`, and then `trainer.py`."""
