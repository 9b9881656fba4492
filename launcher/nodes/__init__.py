"""One server on several machines."""
