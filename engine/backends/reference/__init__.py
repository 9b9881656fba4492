"""Plain torch on any device: the oracle in tests and the fallback."""
