"""Kernels as workgroups, printed as OpenCL C, CUDA or HIP."""
