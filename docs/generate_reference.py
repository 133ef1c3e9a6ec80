"""Writes docs/reference/ from the registries and the docstrings.

Run `python docs/generate_reference.py`. An optional argument overrides the output directory.
"""

import ast
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import tomlkit

import walkfold_features
from walkfold.competitions import list_presets, presets
from walkfold.config.settings import ExperimentConfig
from walkfold.forecasting.config import ForecastConfig
from walkfold.metrics import METRICS
from walkfold.models import MODELS, Range
from walkfold_features import FEATURE_SETS, Expr
from walkfold_features.serialization.files import write_text

NOTICE = "<!-- Written by docs/generate_reference.py. Edit the code, and run that again. -->"
MAX_NAMES_SHOWN = 24
SECTIONS = {
    "RowMethods": "On one row",
    "RollingMethods": "Over a window of an asset's past",
    "RunningMethods": "Over all of an asset's past",
    "CrossMethods": "Across the assets of a time step, or of a group `by` within it",
    "ForecastMethods": "In a forecasting run",
    "Expr": "Which past an expression sees",
}


def format_table(header: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    cells = ((" ".join(cell.split()).replace("|", r"\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def get_docstring(definition: Any) -> str:
    """Return the object's own docstring, never an inherited one."""
    return inspect.cleandoc(definition.__doc__ or "")


def format_call(name: str, function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def format_toml(value: Any) -> str:
    return f"`{tomlkit.item(value).as_string()}`"


def iter_operator_page() -> Iterator[str]:
    yield "# Operators"
    yield (
        'A window is a number of the asset\'s rows (`15`), a duration (`"4h"`) or time steps that '
        "all assets share (`Steps(15)`). Expressions also take `+ - * / // % **`, comparisons, "
        "and `&`, `|` and `~`."
    )
    exports = {name: getattr(walkfold_features, name) for name in walkfold_features.__all__}
    functions = {
        name: each
        for name, each in exports.items()
        if inspect.isfunction(each) and each.__module__.endswith(".functions")
    }
    yield "## Functions"
    yield format_table(
        ("Call", "Gives"),
        ((format_call(n, each), get_docstring(each)) for n, each in functions.items()),
    )
    for cls in reversed(Expr.__mro__):
        methods = {
            name: each
            for name, each in vars(cls).items()
            if inspect.isfunction(each) and not name.startswith("_")
        }
        if methods:
            yield f"## {SECTIONS.get(cls.__name__, cls.__name__)}"
            rows = (
                (format_call(f".{name}", each), get_docstring(each))
                for name, each in methods.items()
            )
            yield format_table(("Method", "Gives"), rows)
    yield "## Operators of your own"
    yield format_call("@operator", exports["operator"])
    yield get_docstring(exports["operator"])


def iter_settings_page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "The keys of `experiment.toml`. `walkfold.run` takes the same, with tables as dicts. A "
        "`tuple` is written as a list. A `Moment` is a date, or a number as the time column holds "
        'it. A `Span` is a number of time steps, or a duration such as "4h".'
    )
    yield from iter_settings_section(ExperimentConfig, "")
    yield from iter_settings_section(ForecastConfig, "forecast")


def iter_settings_section(cls: type, path: str) -> Iterator[str]:
    rows, nested = [], []
    field_docs, hints = dict(iter_field_docs(cls)), get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if match := find_nested_table(hints[field.name]):
            nested.append((match[0], f"{path}.{field.name}{match[1]}".lstrip(".")))
        else:
            annotation, meaning = field_docs[field.name]
            rows.append((f"`{field.name}`", f"`{annotation}`", format_default(field), meaning))
    yield f"## `[{path}]`" if path else "## Top level"
    yield re.sub(r"^The (top level|`\S+` table)\.\s*", "", get_docstring(cls))
    yield format_table(("Key", "Type", "Default", "Meaning"), rows)
    for each in nested:
        yield from iter_settings_section(*each)


def find_nested_table(hint: Any) -> tuple[Any, str] | None:
    """Return the dataclass that a field holds, if any, and the suffix of its heading."""
    suffix = ".NAME" if get_origin(hint) is dict else ""
    options = (option for option in (hint, *get_args(hint)) if option is not Range)
    classes = filter(dataclasses.is_dataclass, options)
    return next(((cls, suffix) for cls in classes), None)


def iter_field_docs(cls: type) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yield each field's annotation and docstring from source, since Python discards the latter."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    for statement, following in pairwise([*definition.body, None]):
        if isinstance(statement, ast.AnnAssign):
            annotation = ast.unparse(statement.annotation).removesuffix(" | None")
            meaning = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            yield ast.unparse(statement.target), (annotation.replace("'", '"'), meaning)


def format_default(field: dataclasses.Field) -> str:
    if field.default is not dataclasses.MISSING:
        return "" if field.default in (None, ()) else format_toml(field.default)
    return "required" if field.default_factory is dataclasses.MISSING else ""


def iter_metric_page() -> Iterator[str]:
    yield "# Metrics"
    yield 'Choose one with `metric = "NAME"`. It also sets the loss that models train on.'
    rows = (
        (
            f"`{name}`",
            "higher" if metric.higher_is_better else "lower",
            "classes" if metric.for_classes else "numbers",
            metric.loss,
            get_docstring(metric.function),
        )
        for name, metric in METRICS.items()
    )
    yield format_table(("Name", "Better", "Target", "Loss", "Meaning"), rows)


def iter_model_page() -> Iterator[str]:
    yield "# Models"
    yield "Under `[models.NAME]`, `params` fixes a parameter and `space` replaces what is searched."
    for name, cls in MODELS.items():
        yield f"## {name}"
        yield get_docstring(cls) or get_docstring(inspect.getmodule(cls)).splitlines()[0]
        rows = (
            (
                f"`{key}`",
                format_toml(cls.defaults[key]) if cls.defaults.get(key) is not None else "",
                format_search_space(cls.space.get(key, ())),
            )
            for key in {**cls.defaults, **cls.space}
        )
        yield format_table(("Parameter", "Default", "Searched"), rows)


def format_search_space(values: Range | tuple[Any, ...]) -> str:
    if isinstance(values, Range):
        return f"{values.low:g} to {values.high:g}" + (", log scale" if values.log else "")
    return ", ".join(map(format_toml, values))


def iter_feature_set_page() -> Iterator[str]:
    yield "# Feature sets"
    yield (
        'Choose them with `features = ["NAME"]`. To pass arguments, call '
        '`FEATURE_SETS["NAME"](...)` in a set of your own.'
    )
    for name, build in FEATURE_SETS.items():
        names = [f"`{each}`" for each in build()]
        more = ", ..." if len(names) > MAX_NAMES_SHOWN else ""
        yield f"## {name}"
        yield format_call(f'FEATURE_SETS["{name}"]', build)
        yield get_docstring(build)
        yield f"{len(names)} features: {', '.join(names[:MAX_NAMES_SHOWN])}{more}"


def iter_preset_page() -> Iterator[str]:
    yield "# Presets"
    yield "A preset is a partial `experiment.toml`, which lies underneath your own settings."
    for name in list_presets():
        yield f"## {name}"
        text = (presets.PRESET_DIRECTORY / f"{name}.toml").read_text(encoding="utf-8")
        yield f"```toml\n{text}```"


PAGES = {
    "operators": iter_operator_page,
    "feature-sets": iter_feature_set_page,
    "settings": iter_settings_page,
    "metrics": iter_metric_page,
    "models": iter_model_page,
    "presets": iter_preset_page,
}


def write_reference(directory: Path) -> None:
    for name, paragraphs in PAGES.items():
        text = "\n\n".join(filter(None, [NOTICE, *paragraphs()]))
        write_text(directory / f"{name}.md", text + "\n")


if __name__ == "__main__":
    write_reference(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "reference")
