"""Times a command from outside, with the memory of all the processes that it starts."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    """The peak of resident memory, summed over processes and sampled ten times a second."""


def python(*arguments: object, cache: Path) -> Cost:
    """Runs Python with its data cache in `cache`."""
    command, peak = [sys.executable, *map(str, arguments)], 0
    start = time.perf_counter()
    environment = os.environ | {"WALKFOLD_CACHE": str(cache)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        watched = psutil.Process(process.pid)
        while process.returncode is None:
            with suppress(psutil.NoSuchProcess):
                family = [watched, *watched.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - start, peak / 1e9)


def walkfold(*arguments: object, cache: Path) -> Cost:
    return python("-m", "walkfold", *arguments, cache=cache)
