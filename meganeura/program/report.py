"""The figures of a compiled program."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Report:
    device: str
    ops: int  # after differentiation, without views and constants
    dispatches: int  # kernels run in one call
    kernels: int  # different ones among them
    peak_bytes: int  # all tensors, variables and scratch
    optimize_seconds: float  # egglog and extraction
    rules_fired: dict[str, int]  # matches of each rule

    def __repr__(self) -> str:
        rows = [
            ("device", self.device),
            ("ops", f"{self.ops:,}"),
            ("dispatches", f"{self.dispatches:,}"),
            ("different kernels", f"{self.kernels:,}"),
            ("peak memory", f"{self.peak_bytes / 2**20:,.2f} MiB"),
            ("optimized in", f"{self.optimize_seconds:.2f} s"),
            ("rule matches", f"{sum(self.rules_fired.values()):,}"),
            *((f"  {name}", f"{count:,}") for name, count in self.rules_fired.items()),
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)
