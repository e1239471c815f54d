"""What drives a unit: its forward, autograd and the optimizer. They reach it through `HSDPState` alone."""
