"""Which collectives a pass launches, in which order: recorded once, then replayed on every rank.

Units are known here by id alone. Nothing in this package touches a tensor or a process group.
"""
