"""Internal: the `stoker` command."""
