"""Runs benchmarks and rewrites their tables in docs/benchmarks.md.

python -m benchmarks                            all of them, which takes two to three hours
python -m benchmarks trees tick                 only these
python -m benchmarks competitions --tasks hull  with options, which keeps the table's other rows
"""

import re
import subprocess
import sys
from itertools import groupby, takewhile
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
TABLE = re.compile(r"(<!-- (\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
HEADER = "| Work | walkfold | Peer | Peer's figure | Ratio | Target |\n|---|--:|---|--:|--:|---|\n"


def run_benchmark(name: str, options: list[str]) -> list[str]:
    """Return its rows, from a new process that inherits no memory or threads."""
    command, rows = [sys.executable, "-m", f"benchmarks.{name}", *options], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            rows += [line] if line.startswith("| ") else []
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return rows


def merge_rows(old_rows: list[str], new_rows: list[str]) -> list[str]:
    """Replace each group of old rows with the new rows that have the same first cell."""
    groups = {
        first_cell: list(group)
        for rows in (old_rows, new_rows)
        for first_cell, group in groupby(rows, lambda row: row.split("|")[1])
    }
    return [row for group in groups.values() for row in group]


def write_table(name: str, rows: list[str], is_partial: bool) -> None:
    def fill_table(match: re.Match[str]) -> str:
        if match[2] != name:
            return match[0]
        lines = (match[3] or HEADER).splitlines(keepends=True)
        body = merge_rows(lines[2:], rows) if is_partial else rows
        return "".join([match[1], *lines[:2], *body, match[4]])

    PAGE.write_text(TABLE.sub(fill_table, PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    names = list(takewhile(lambda argument: not argument.startswith("-"), sys.argv[1:]))
    options = sys.argv[1 + len(names) :]
    for name in names or [match[2] for match in TABLE.finditer(PAGE.read_text("utf-8"))]:
        write_table(name, run_benchmark(name, options), is_partial=bool(options))
