"""Internal: benchmarks that ship with the package."""
