"""The GPU back end: FlashInfer attention, cuBLAS, a few Triton kernels and CUDA graphs.

Start at `backend.load` for start-up, and at `runner.CudaRunner.launch` for a step.
"""
