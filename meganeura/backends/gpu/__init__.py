"""Any GPU, through wgpu: generated WGSL, recorded and submitted once a call."""

from .backend import Gpu, default_gpu, has_hardware

__all__ = ["Gpu", "default_gpu", "has_hardware"]
