"""A unit's buffers and collectives. `plan.py` lays the buffers out, and the rest fill and send them."""
