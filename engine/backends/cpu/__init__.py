"""The CPU back end: a forward pass is recorded once (`layers`), and the C++ kernels in `csrc/`
replay it for each step. Start at `backend.load`.
"""
