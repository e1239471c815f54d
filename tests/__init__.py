import os

# OpenMP's idle threads would spin on cores that the ranks need. It reads this once, when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
