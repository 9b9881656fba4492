"""Internal: everything between token ids going in and token ids coming out."""
