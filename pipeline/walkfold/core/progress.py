"""Progress on stderr: a bar with the remaining time on a terminal, log lines otherwise."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS = 10

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_info(message: str) -> None:
    console.print(message)


@contextmanager
def track_progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a callback that advances the progress by a given amount."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    is_interactive = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not is_interactive) as bar:
        task = bar.add_task(label, total=total)
        last_log_time = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal last_log_time
            bar.advance(task, amount)
            if not is_interactive and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                state = bar.tasks[0]
                remaining = f", {state.time_remaining:.0f} s left" if state.time_remaining else ""
                log_info(f"{label}: {state.percentage:.0f}%{remaining}")

        yield advance
