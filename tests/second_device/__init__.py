"""A second device type for torch, in host memory, with an accelerator's rules. `make test-second-device`.

The simulator computes on CPU tensors, so it sees neither a tensor on the wrong device nor a wait of the host.
"""
