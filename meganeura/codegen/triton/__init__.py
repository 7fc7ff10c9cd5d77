"""Kernels in Triton, for NVIDIA's cards. Nothing here imports Triton."""
