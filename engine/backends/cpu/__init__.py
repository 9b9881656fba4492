"""Our C++ kernels."""
