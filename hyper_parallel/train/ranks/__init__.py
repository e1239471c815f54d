"""What all ranks do as one: fail, draw random numbers, and stop."""
