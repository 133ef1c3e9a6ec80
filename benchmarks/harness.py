"""What every benchmark shares: fair timing, and one way to state a result."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

REAL_DATA = Path(os.environ.get("WALKFOLD_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


@dataclass(frozen=True)
class Figure:
    """One row of the table: our figure beside a peer's from the same run."""

    work: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    unit: str = "s"
    """"s" is shown in a fitting unit, with the ratio theirs / ours. Others are shown as given."""
    target: str = ""

    def cells(self) -> list[str]:
        times = float(f"{(self.theirs or 0) / self.ours:.3g}") if self.unit == "s" else 0
        ratio = f"{times:,g}x" if times else ""
        theirs = "" if self.theirs is None else self._show(self.theirs)
        return [self.work, self._show(self.ours), self.peer, theirs, ratio, self.target]

    def _show(self, value: float) -> str:
        if self.unit != "s":
            return f"{value:.4g} {self.unit}".strip()
        scales = (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))
        unit, scale = next((pair for pair in scales if value >= pair[1]), scales[-1])
        return f"{value / scale:,.0f} {unit}" if value >= 100 else f"{value / scale:.3g} {unit}"


def race(contestants: dict[str, Callable[[], object]], repeats: int = 5) -> dict[str, float]:
    """Each contestant's best time in seconds, after one warm-up call.

    Repeats are interleaved, so that a slow spell of the machine hits all alike. They go back and
    forth, so that no one always runs while another's memory is being handed back.
    """
    for contestant in contestants.values():
        contestant()
    best = dict.fromkeys(contestants, float("inf"))
    for repeat in range(repeats):
        for name, contestant in list(contestants.items())[:: -1 if repeat % 2 else 1]:
            start = time.perf_counter()
            contestant()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def show(figures: Iterable[Figure]) -> None:
    for figure in figures:
        print("| " + " | ".join(figure.cells()) + " |", flush=True)
