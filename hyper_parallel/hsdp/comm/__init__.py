"""The buffers and collectives of a unit: plans first, then what runs them."""
