"""Model architectures, written against `layers.Layers`."""
