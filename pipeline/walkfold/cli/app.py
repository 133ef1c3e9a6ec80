"""The commands. Each parses its arguments and calls one public function."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Exit, Option

import walkfold

app = typer.Typer(
    name="walkfold",
    help="From raw time series to a tuned model, an honest score and a Kaggle kernel.",
    epilog="Start with: walkfold demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Command = Callable[..., None]
Source = Annotated[Path, typer.Argument(help="An experiment.toml, or a folder or file of data.")]
RunName = Annotated[str, typer.Argument(help="A run's folder, or its name under submissions/.")]
RunDirectory = Annotated[
    Path | None, typer.Option(help="The run's folder. By default, a new one under submissions/.")
]
TimeColumn = Annotated[str | None, typer.Option(help="The time column, if it is not obvious.")]
AssetColumns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="<str>", help="The asset column, if it is not obvious. Repeat for several."
    ),
]
Horizon = Annotated[
    str | None,
    typer.Option(help="With no competition: how far ahead to predict, in steps (5) or time (15m)."),
]

READING_OPTIONS: dict[str, tuple[Any, str]] = {
    "date_order": (str, "dmy, mdy or ymd, for dates such as 01/02/2021."),
    "decimal": (str, "The decimal mark: . or ,"),
    "separator": (str, "The character between fields."),
    "encoding": (str, "The encoding of text files."),
    "duplicates": (str, "Keep the first or last of rows that share a key and disagree."),
    "layout": (str, "long, or wide where each asset has its own columns."),
    "value_name": (str, "What the values of a wide table are called."),
    "files": (str, "Whether files with no asset column are assets, or parts of one series."),
    "epoch_unit": (str, "s, ms, us or ns, for Unix times."),
    "column_names": (list[str], "A name for each column of a file with no header. Repeat it."),
    "text_columns": (list[str], "A column to keep as text. Repeat it."),
    "missing_values": (list[str], "A further spelling of a missing value. Repeat it."),
}
MovedData = Annotated[Path | None, Option(help="Where the data is now, if it has moved.")]
Note = Annotated[str | None, Option(help="Shown by `walkfold runs`.")]


def register_command(*examples: str, name: str | None = None) -> Callable[[Command], Command]:
    # \b tells click not to rewrap the lines.
    return app.command(name, epilog="\b\nExamples:\n" + "\n".join(f"  {e}" for e in examples))


def add_reading_options(function: Command) -> Command:
    """Offers the `[reading]` keys as options, and passes those given as the dict `reading`."""

    @functools.wraps(function)
    def collect_options(**options: Any) -> None:
        reading_options = {name: value for name in READING_OPTIONS if (value := options.pop(name))}
        function(**options, reading=reading_options)

    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "reading"]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[value_type | None, typer.Option(help=text, metavar="<str>")],
        )
        for name, (value_type, text) in READING_OPTIONS.items()
    ]
    vars(collect_options)["__signature__"] = inspect.Signature([*parameters, *added])
    collect_options.__annotations__ = {p.name: p.annotation for p in (*parameters, *added)}
    return collect_options


def unwrap_single_name(names: list[str] | None) -> str | list[str] | None:
    return names[0] if names and len(names) == 1 else names


def parse_horizon(text: str | None) -> int | str | None:
    return int(text) if text and text.lstrip("-").isdigit() else text


@register_command("walkfold demo", "walkfold demo --competition optiver --out my-demo")
def demo(
    out: RunDirectory = None,
    competition: Annotated[str, Option(help="The preset whose layout to use.")] = "g-research",
    seed: Annotated[int, Option(help="Another seed gives another market.")] = 0,
    signal: Annotated[bool, Option(help="Whether the market holds anything to find.")] = True,
) -> None:
    """Run the whole pipeline on a generated market."""
    print(walkfold.run_demo(out, competition=competition, seed=seed, signal=signal))


@register_command(
    "walkfold run g-research-crypto-forecasting/",
    "walkfold run rossmann/ --metric rmspe --out submissions/first",
    "walkfold run experiment.toml --time-budget 10m",
    "walkfold run experiment.toml --params-from my-run --note 'added RSI'",
    "walkfold run prices/ --horizon 5",
)
@add_reading_options
def run(
    source: Source,
    reading: dict[str, Any],
    out: RunDirectory = None,
    trials: Annotated[int | None, Option(help="Trials for each model kind (25).")] = None,
    time_budget: Annotated[str | None, Option(help="How long to tune, such as 10m.")] = None,
    quick: Annotated[bool, Option("--quick", help="One short fit, for a first look.")] = False,
    best: Annotated[bool, Option("--best", help="More models and a longer search (15m).")] = False,
    seed: Annotated[int | None, Option(help="One seed gives one result.")] = None,
    threads: Annotated[int | None, Option(help="The most threads to use (all cores).")] = None,
    until: Annotated[str | None, Option(help="Ignore later rows, to replay them.")] = None,
    params_from: Annotated[str | None, Option(help="Use this run's parameters, untuned.")] = None,
    cluster: Annotated[str | None, Option(help="A Dask scheduler's address, for trials.")] = None,
    note: Annotated[str | None, Option(help="Shown by `walkfold runs`.")] = None,
    metric: Annotated[str | None, Option(help="What to optimise, such as rmse or mae.")] = None,
    horizon: Horizon = None,
    time: TimeColumn = None,
    asset: AssetColumns = None,
) -> None:
    """Tune, score, fit and export. Repeating the command resumes it."""
    result = walkfold.run(
        source,
        out,
        trials=trials,
        time_budget=time_budget,
        quick=quick,
        best=best or None,
        seed=seed,
        threads=threads,
        until=until,
        params_from=params_from,
        cluster=cluster,
        note=note,
        metric=metric,
        horizon=parse_horizon(horizon),
        time=time,
        asset=unwrap_single_name(asset),
        reading=reading,
    )
    print(f"{result}\n\nNext: read {result.folder / 'report.html'},")
    if result.is_forecast:
        print(f"and upload {result.folder / 'submission.csv'}.")
        return
    print(f"and paste {result.folder / 'kaggle_kernel.py'} into a Kaggle notebook.")


@register_command(
    "walkfold ingest BTC.csv ETH.csv --out prices.parquet",
    "walkfold ingest export.csv --out prices.parquet --time Day --date-order dmy",
)
@add_reading_options
def ingest(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="Files or folders to read.")],
    out: Annotated[Path, Option(help="The Parquet file to write.")],
    reading: dict[str, Any],
    time: TimeColumn = None,
    asset: AssetColumns = None,
) -> None:
    """Turn data files into one clean, sorted Parquet file."""
    settings, columns = walkfold.Reading(**reading), unwrap_single_name(asset)
    print(walkfold.ingest_files(paths, out, time=time, asset=columns, reading=settings))


@register_command("walkfold check experiment.toml")
@add_reading_options
def check(
    source: Source,
    reading: dict[str, Any],
    horizon: Horizon = None,
    time: TimeColumn = None,
    asset: AssetColumns = None,
) -> None:
    """Look for leaks and faults in the features and the data.

    It also holds each feature in bulk against the same feature in the stream.
    """
    keys = {"time": time, "asset": unwrap_single_name(asset)}
    findings = walkfold.check(source, horizon=parse_horizon(horizon), reading=reading, **keys)
    print(findings)
    if not findings.ok:
        raise typer.Exit(1)


@register_command("walkfold predict my-run test.csv --out submission.csv")
def predict(
    run: RunName,
    data: Annotated[Path, Argument(help="A test file, or a directory of competition files.")],
    out: Annotated[Path, Option(help="Where to write the submission.")],
) -> None:
    """Apply a stored run to a test file, without training."""
    print(f"Wrote {len(walkfold.predict_run(run, data, out)):,} rows to {out}.")


@register_command("walkfold replay my-run data/ --out submission.csv")
def replay(
    run: RunName,
    data: Annotated[Path, Argument(help="Rows in the training layout, or example files.")],
    out: Annotated[Path | None, Option(help="Where to write the submission.")] = None,
) -> None:
    """Run the submission loop locally. Rows after the run's end are scored."""
    result = walkfold.replay_run(run, data, out)
    print(result)
    if not result.ok:
        raise typer.Exit(1)


@register_command("walkfold export my-run --owner my-kaggle-name", "walkfold export my-run --train")
def export(
    run: RunName,
    out: Annotated[
        Path | None, Option(help="Where to write. By default, the run's folder.")
    ] = None,
    owner: Annotated[str | None, Option(help="Your Kaggle user name.")] = None,
    train: Annotated[bool, Option("--train", help="Fit on Kaggle, then serve.")] = False,
) -> None:
    """Write the Kaggle kernel and its metadata. Prints the command that pushes them."""
    print(walkfold.export_run(run, out=out, owner=owner, train=train))


@register_command(
    "walkfold init",
    "walkfold init crypto --source ~/Downloads/prices --horizon 15m",
    "walkfold init --source train.csv --label ret_5d --horizon 5",
)
@add_reading_options
def init(
    reading: dict[str, Any],
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write.")] = Path(),
    source: Annotated[Path | None, Option(help="The data, if it is not in DIR.")] = None,
    label: Annotated[str | None, Option(help="The column of given labels.")] = None,
    series: Annotated[str | None, Option(help="Or a column whose future to predict.")] = None,
    horizon: Annotated[
        str | None, Option(help="When a label becomes known, in steps (5) or time (15m).")
    ] = None,
    time: TimeColumn = None,
    asset: AssetColumns = None,
) -> None:
    """Write an experiment.toml and a features.py that suit the data."""
    scaffold = walkfold.init_experiment(
        folder,
        source,
        label=label,
        series=series,
        horizon=parse_horizon(horizon),
        time=time,
        asset=unwrap_single_name(asset),
        reading=reading,
    )
    print(scaffold)


@register_command("walkfold runs", "walkfold runs old-runs --json")
def runs(
    folder: Annotated[Path | None, Argument(help="Where the runs are (submissions/).")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """List every run, and how well validation tracks the leaderboard."""
    run_list = walkfold.list_runs(folder)
    print(run_list.to_json() if as_json else run_list)


@register_command(
    "walkfold record my-run --leaderboard 0.0213", "walkfold record my-run --note 'final'"
)
def record(
    run: RunName,
    leaderboard: Annotated[float | None, Option(help="The score that Kaggle gave.")] = None,
    note: Note = None,
) -> None:
    """Record a leaderboard score or a note against a run."""
    print(walkfold.record_run(run, leaderboard=leaderboard, note=note))


@register_command("walkfold compare baseline with-rsi")
def compare(first: RunName, second: RunName) -> None:
    """Show what changed from one run to another, and whether it helped."""
    comparison = walkfold.compare_runs(first, second)
    print(comparison)
    if not comparison.ok:
        raise Exit(1)


@register_command(
    "walkfold select my-run", "walkfold select my-run --group 'market_*' --group 'flow_*'"
)
def select(
    run: RunName,
    group: Annotated[
        list[str] | None,
        Option(metavar="<str>", help="A pattern for features to judge as one. Repeat it."),
    ] = None,
    data: MovedData = None,
) -> None:
    """Rank groups of features on the folds, and propose a pruned set."""
    print(walkfold.select_features(run, group or (), data=data))


@register_command("walkfold blend trees linear", "walkfold blend a b c --out submissions/final")
def blend(
    runs: Annotated[list[str], Argument(metavar="RUN", help="Two or more runs.")],
    out: RunDirectory = None,
    note: Note = None,
    data: MovedData = None,
) -> None:
    """Make one run of several, weighted on their folds."""
    print(walkfold.blend_runs(*runs, out=out, note=note, data=data))
