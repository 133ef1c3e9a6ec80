"""Converts between TOML tables and validated settings."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args, get_origin, get_type_hints

import tomlkit
from pydantic import TypeAdapter, ValidationError

from walkfold.core.toml import Tables
from walkfold_features import WalkfoldError
from walkfold_features.errors import suggest_name

UNKNOWN_KEY_ERROR = "unexpected_keyword_argument"
HINTS = {
    "target.horizon": "It says when a label becomes known: a number of time steps, or a duration "
    'such as "15m". Set it under [target], or pass --horizon.',
    "search.time_budget": 'It is a duration such as "10m".',
}


def dump_config_tables(config: object) -> Tables:
    return _remove_nulls(_get_adapter(type(config)).dump_python(config, mode="json"))


def dump_config_toml(config: object) -> str:
    return tomlkit.dumps(dump_config_tables(config))


def validate_config[Settings](config_class: type[Settings], tables: Tables) -> Settings:
    """Return `tables` as an instance of `config_class`, or raise for their first error."""
    try:
        return _get_adapter(config_class).validate_python(tables)
    except ValidationError as error:
        # A misspelt key also causes a missing one, and the misspelling is the cause.
        first = min(
            error.errors(), key=lambda f: (f["type"] != UNKNOWN_KEY_ERROR, f["type"] == "missing")
        )
        raise WalkfoldError(_format_error(first, tables, config_class)) from None


_get_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _remove_nulls(value: Any) -> Any:
    """TOML has no null, so an absent key represents None."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value


def _format_error(error: Any, tables: Tables, config_class: type) -> str:
    *parents, last = error["loc"]
    if error["type"] == UNKNOWN_KEY_ERROR:
        key = ".".join([*_iter_user_keys(parents, tables), last])
        valid_keys = _list_valid_keys(config_class, parents)
        owners = [
            f"[{name}]"
            for name in get_type_hints(config_class)
            if last in _list_valid_keys(config_class, [name])
        ]
        advice = (
            f"It belongs under {' or '.join(owners)}." if owners else suggest_name(last, valid_keys)
        )
        if parents and last in _list_valid_keys(config_class, []):
            advice = "It belongs at the top of the file, above every [table]."
        return f"There is no setting {key!r}. {advice}"
    if error["type"] == "missing":
        key = ".".join(map(str, error["loc"]))
        return f"The setting {key!r} is required. {HINTS.get(key, 'Add it.')}"
    key = ".".join(_iter_user_keys(error["loc"], tables))
    rule = HINTS.get(key, error["msg"].replace("a valid tuple", "a list in [brackets]") + ".")
    return f"The setting {key!r} cannot be {error['input']!r}. {rule}"


def _iter_user_keys(location: Sequence[Any], tables: Any) -> Iterator[str]:
    """Yield the parts of `location` that the user wrote, omitting the branches of unions."""
    for part in location:
        if isinstance(tables, dict) and part in tables:
            tables = tables[part]
            yield str(part)


def _list_valid_keys(config_class: Any, location: Sequence[Any]) -> list[str]:
    for part in location:
        if get_origin(config_class) is dict:
            config_class = _find_table_class(get_args(config_class)[1])
        elif dataclasses.is_dataclass(config_class) and part in (
            hints := get_type_hints(config_class)
        ):
            config_class = _find_table_class(hints[part])
    is_table = dataclasses.is_dataclass(config_class)
    return [field.name for field in dataclasses.fields(config_class)] if is_table else []


def _find_table_class(hint: Any) -> Any:
    options = (hint, *get_args(hint))
    return next((o for o in options if get_origin(o) is dict or dataclasses.is_dataclass(o)), None)
