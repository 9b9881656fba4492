"""Builds and checks the kernels before any weight is loaded. Start at `readiness`."""
