"""The GPU back end: FlashInfer attention, cuBLAS, a few Triton kernels and CUDA graphs."""
