"""Internal: what the processes say to each other."""
