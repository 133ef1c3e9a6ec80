"""The exception for invalid user input, and helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_NAMES_SHOWN = 20


class WalkfoldError(Exception):
    """Invalid input. The message gives the rule, the offending value and the next step."""


def suggest_name(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest valid name, or lists the valid names."""
    names = list(valid)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if nearest := get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    shown = ", ".join(names[:MAX_NAMES_SHOWN]) or "(none)"
    hidden_count = len(names) - MAX_NAMES_SHOWN
    return f"Choose from: {shown}" + (f" and {hidden_count} more." if hidden_count > 0 else ".")


def require_positive(settings: object, table: str, *names: str) -> None:
    """Raise if one of the named numeric settings is set and not above zero."""
    for name in names:
        value = getattr(settings, name)
        if isinstance(value, int | float) and not value > 0:
            raise WalkfoldError(f"{table}.{name} must be above 0, not {value}.")
