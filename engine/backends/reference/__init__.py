"""The back end in plain torch, for any device: the tests' oracle, and the fallback for GPUs that
the cuda back end cannot use. Start at `backend.load`.
"""
