"""Reading text as people save it, and writing so that a crash loses nothing."""
