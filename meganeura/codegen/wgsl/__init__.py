"""Kernels as WGSL."""
