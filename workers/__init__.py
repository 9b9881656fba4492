"""Internal: the processes behind the frontend."""
