"""Random tables in random file formats, with optional corruption."""

import gzip
import random
from dataclasses import dataclass
from datetime import datetime, timedelta

EPOCH = datetime(1970, 1, 1)
DATE_FORMATS = [
    "%Y-%m-%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%y",
    "%Y.%m.%d",
    "%d %b %Y",
    "%b %d, %Y",
    "%Y%m%d",
]
TIME_FORMATS = [
    " %H:%M:%S",
    " %H:%M",
    "T%H:%M:%S.000Z",
    " %I:%M %p",
    " %H%M%S",
    " %H%M",
    " %H:%M UTC",
]
ASSETS = [["A", "NA", "Ørsted"], ["X, Y", 'O"B', "a;b"], [3, 12, 140], ["007", "120", "600"]]
NOTES = ["up", "down, a bit", 'said "no"', "two\nlines", "NA", "é"]
CORRUPTIONS = ["cut", "short", "long", "quote", "word", "zeros", "joined", "split", "byte"]


@dataclass
class MessyTable:
    names: list[str]
    rows: list[tuple]
    """The expected rows, sorted by time and asset."""
    lines: dict[str, list[str]]
    """Each file's formatted rows."""
    preamble: str
    separator: str
    line_end: str
    encoding: str

    def encode_files(self) -> dict[str, bytes]:
        contents = {}
        for name, lines in self.lines.items():
            text = self.preamble + "".join(line + self.line_end for line in lines)
            data = text.encode(self.encoding, "replace")
            contents[name] = gzip.compress(data, 1) if name.endswith(".gz") else data
        return contents

    def corrupt_line(self, rng: random.Random) -> tuple[str, int]:
        """Corrupt one line. Return the type of corruption and the number of rows removed."""
        lines, corruption = rng.choice(list(self.lines.values())), rng.choice(CORRUPTIONS)
        index = rng.choice([0, len(lines) - 1, rng.randrange(len(lines))])
        line, offset = lines[index], rng.randrange(1, len(lines[index]))
        if corruption == "cut":
            lost_count, lines[index:] = len(lines) - index - 1, [line[:offset]]
            return corruption, lost_count
        if corruption == "joined" and index:
            lines[index - 1 : index + 1] = [lines[index - 1] + line]
            return corruption, 0
        fields = line.split(self.separator)
        field = rng.randrange(len(fields))
        insertion = {"quote": '"', "zeros": "\0\0\0", "split": self.line_end}.get(
            corruption, "\x7f"
        )
        lines[index] = self.separator.join(
            {
                "short": fields[:field] + fields[field + 1 :],
                "long": [*fields[:field], "5", *fields[field:]],
                "word": [*fields[:field], "#REF!", *fields[field + 1 :]],
                "quote": [*fields[:field], insertion + fields[field], *fields[field + 1 :]],
            }.get(corruption, [line[:offset] + insertion + line[offset:]])
        )
        return corruption, 0


def generate_messy_table(rng: random.Random) -> MessyTable:
    def draw_boolean(probability: float = 0.2) -> bool:
        return rng.random() < probability

    step = rng.choice([timedelta(days=1), timedelta(minutes=435)])
    times = [datetime(2021, 1, 9) + step * i for i in range(rng.choice([2, 16, 30]))]
    assets, is_epoch = rng.choice(ASSETS), draw_boolean()
    per_file = assets[0] == "A" and draw_boolean(0.7)
    generators = {
        "Close": lambda: round(rng.uniform(900, 1100), 2),
        "Change": lambda: None if draw_boolean() else round(rng.uniform(-1, 1), 4),
        "Volume": lambda: None if draw_boolean(0.1) else rng.randrange(10**7),
        "Note": lambda: rng.choice(NOTES),
    }
    values = ["Close", *rng.sample(list(generators)[1:], rng.randrange(4))]
    rows = [
        (int((time - EPOCH).total_seconds()) if is_epoch else time, asset, *cells)
        for time in times
        for asset in sorted(assets)
        for cells in [[generators[name]() for name in values]]
        if time == times[0] or draw_boolean(0.9)
    ]

    separator, line_end = rng.choice(",,;\t|"), rng.choice(["\n", "\n", "\r\n", "\r"])
    date = rng.choice(DATE_FORMATS) + (
        rng.choice(TIME_FORMATS) if step.seconds or draw_boolean() else ""
    )
    marks = str.maketrans(",.", ".," if draw_boolean(0.3) else ",.")
    number, null = (
        "{:,}" if draw_boolean() else "{}",
        rng.choice(["", "", "NA", "null", "#N/A", "-"]),
    )
    always_quoted, delimiter = draw_boolean(), separator + (" " if draw_boolean(0.1) else "")
    ending = separator if draw_boolean(0.1) else ""

    def format_row(cells: list[str]) -> str:
        quoted = (
            '"' + cell.replace('"', '""') + '"'
            if always_quoted or set(cell) & {separator, '"', "\n"}
            else cell
            for cell in cells
        )
        return delimiter.join(quoted) + ending

    def format_value(value: object) -> str:
        if value is None or isinstance(value, str):
            return value or null
        return number.format(value).translate(marks)

    names = ["Date", "asset", *values]
    header = format_row([name for name in names if name != "asset" or not per_file])
    order = rng.choice([list, reversed, lambda rows: rng.sample(rows, len(rows))])
    suffix, is_in_parts = ".csv.gz" if draw_boolean() else ".csv", draw_boolean(0.3)
    filler = (
        rng.choice(["", header, separator * header.count(separator)]) if draw_boolean() else None
    )
    lines: dict[str, list[str]] = {}
    for time, asset, *others in order(rows):
        keys = [str(time) if is_epoch else time.strftime(date), *([] if per_file else [str(asset)])]
        name = asset if per_file else f"part-{rng.randrange(3) if is_in_parts else 0}"
        after = line_end + filler if filler is not None and draw_boolean() else ""
        lines.setdefault(name + suffix, []).append(
            format_row([*keys, *map(format_value, others)]) + after
        )
    title = rng.choice(["Prices" + line_end, f"Export of 2021-03-01{line_end * 2}"])
    preamble = (title if draw_boolean() else "") + header + line_end
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
    return MessyTable(names, rows, lines, preamble, separator, line_end, encoding)
