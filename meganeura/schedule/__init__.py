"""From kernels to a plan: their order, their device, updates in place, and an address for every tensor."""

from .plan import Launch, Plan, Region, Schedule, schedule

__all__ = ["Launch", "Plan", "Region", "Schedule", "schedule"]
