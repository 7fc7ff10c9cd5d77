"""Any GPU, through wgpu: generated WGSL, recorded and submitted once a call."""

from .backend import Gpu, adapters, has_hardware, shared_gpu

__all__ = ["Gpu", "adapters", "has_hardware", "shared_gpu"]
