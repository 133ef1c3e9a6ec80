"""The options for reading data files."""

from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

from walkfold_features.errors import WalkfoldError

Notes = set[str]
"""Messages about the values that ingest converted or dropped."""


@dataclass(frozen=True)
class Reading:
    """How to read data files. The defaults work out what they can and refuse to guess the rest."""

    date_order: Literal["auto", "dmy", "mdy", "ymd"] = "auto"
    """The order of day, month and year in dates such as 01/02/2021 or 01-02-03."""

    decimal: Literal["auto", ".", ","] = "auto"
    """The decimal mark. The other mark may then separate thousands."""

    encoding: str | None = None
    """The encoding of text files, where it is not UTF-8, UTF-16 or Windows-1252."""

    separator: str | None = None
    """The character between the fields of text files."""

    duplicates: Literal["refuse", "first", "last"] = "refuse"
    """Which row to keep of those that share a time and an asset but disagree on a value."""

    layout: Literal["long", "wide"] = "long"
    """Whether each asset has its own rows (long) or its own columns (wide)."""

    value_name: str = "Close"
    """What the values of a wide table are called, where its headers name only assets."""

    files: Literal["auto", "assets", "parts"] = "auto"
    """Whether files with no asset column hold one asset each or parts of one series."""

    epoch_unit: Literal["auto", "s", "ms", "us", "ns"] = "auto"
    """The unit that Unix times are brought to. By default, the finest one seen."""

    column_names: tuple[str, ...] = ()
    """Names for the columns of text files that have no header."""

    text_columns: tuple[str, ...] = ()
    """Columns to keep as text, however much they look like numbers or dates."""

    missing_values: tuple[str, ...] = ()
    """Further spellings of a missing number or date, beside null, NaN, N/A and the like."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise WalkfoldError(
                    f"{value!r} is no choice. Set {format_read_option(field.name, *choices)}."
                )


def format_read_option(name: str, *values: str) -> str:
    """Return the option as it is written in experiment.toml and on the command line."""
    choices = " or ".join(f'"{value}"' for value in values)
    assigned = f"{name} = {choices}" if values else name
    return f"{assigned} under [reading] (option --{name.replace('_', '-')})"


DEFAULT_READ_OPTIONS = Reading()
