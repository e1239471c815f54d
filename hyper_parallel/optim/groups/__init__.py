"""Which parameters of a model go to Muon, and how each is to be read as matrices."""
