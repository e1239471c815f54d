"""This package builds a config's optimizer and learning-rate schedule, and measures logits for QK-clip."""
