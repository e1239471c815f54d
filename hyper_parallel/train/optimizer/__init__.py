"""The optimizer of a config, its learning rate, and the logits that QK-clip needs."""
