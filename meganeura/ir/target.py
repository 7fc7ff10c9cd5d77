"""What the optimizer and the scheduler know of a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    # Cost constants. They are shipped, not measured at run time, so the same graph always gets the same plan.
    launch_seconds: float
    bytes_per_second: float
    ops_per_second: float  # simple elementwise instructions
    matmul_flops: float
    small_seconds: float  # kernels that take less may share a dispatch
    # Limits.
    max_buffers: int  # tensors that one kernel reads and writes
    max_bytes: int  # of one tensor, and of one chunk of memory
    alignment: int
    # A reduction or product with fewer results than this is cut into parts that run side by side.
    parallel_results: int
