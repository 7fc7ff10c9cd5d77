"""Any GPU, through wgpu: generated WGSL, recorded and submitted once a call."""

from .backend import Gpu, numbered_gpu, shared_gpu
from .driver import adapters, has_hardware
