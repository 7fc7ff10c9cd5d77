"""From kernels to a plan: their order, what to recompute, their device, their packs, and every tensor's address."""

from .memory import Region
from .phases import host_kernels
from .plan import Launch, Location, Phase, Plan, Schedule, TypedRegion
from .scheduler import schedule
