"""From kernels to a plan: their order, what to recompute, their device, their packs, and a place for every tensor."""

from .memory import Region
from .placement import host_kernels
from .plan import Launch, Location, Plan, Schedule, Transfer
from .scheduler import schedule

__all__ = ["Launch", "Location", "Plan", "Region", "Schedule", "Transfer", "host_kernels", "schedule"]
