"""Any GPU, through wgpu: generated WGSL, recorded and submitted for each call."""

from .backend import Gpu, numbered_gpu, shared_gpu
from .driver import adapters, has_hardware
