"""Builds and checks FlashInfer's kernels before any weight is loaded. Start at `readiness`."""
