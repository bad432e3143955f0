"""Runs the GPU lowering's programs through OpenCL, CUDA or HIP."""
