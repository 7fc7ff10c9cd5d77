"""Kernels as SIMD C."""
