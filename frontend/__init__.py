"""Internal: the HTTP process."""
