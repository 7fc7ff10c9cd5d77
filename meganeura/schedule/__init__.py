"""From kernels to a plan: their order, updates in place, and an address for every tensor."""

from .plan import Launch, Plan, Region, schedule

__all__ = ["Launch", "Plan", "Region", "schedule"]
