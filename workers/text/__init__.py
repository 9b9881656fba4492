"""Internal: the work on text, either side of the model."""
