"""Export a run as one Kaggle script, plus a dataset if the model exceeds the size limit."""

import ast
import base64
import hashlib
import io
import json
import lzma
import os
import re
import shlex
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import walkfold
import walkfold_features
from walkfold.competitions import Competition
from walkfold.core.cache import compute_digest, ensure_cache_entry
from walkfold.core.progress import log_info
from walkfold.forecasting.chronos.attachments import MANIFEST_FILE
from walkfold.forecasting.chronos.member import CHRONOS, ChronosMember
from walkfold.forecasting.diagnostics import DIAGNOSTICS_FILE
from walkfold.forecasting.predictor import ARCHIVE_KIND as FORECAST_ARCHIVE_KIND
from walkfold.inference.predictor import MODEL_FILE, STATE_FILE
from walkfold.runs import Run
from walkfold.submission import retrain
from walkfold.submission.chronos_dataset import ChronosDataset
from walkfold_features import WalkfoldError
from walkfold_features.serialization import archive
from walkfold_features.serialization.archive import MAX_COMPRESSED_BYTES
from walkfold_features.serialization.files import require_safe_outputs, write_atomically, write_text
from walkfold_features.serialization.import_map import get_current_module
from walkfold_features.serialization.user_code import KAGGLE_PYTHON_VERSION

SCRIPT_FILE = "kaggle_kernel.py"
SIZE_LIMIT = 1_000_000
LINE_LENGTH = 400
UNKNOWN_OWNER = "your-kaggle-name"
MAX_NAME_LENGTH = 35
"""Leaves room for the prefix and suffix in a slug of 50 characters."""
TOP_LEVEL_PACKAGE = "walkfold"
"""Its imports are lazy, so they are not followed."""
STATEMENT_BLOCK_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")
KERNEL_METADATA = "kernel-metadata.json"
DATASET_DIRECTORY = "dataset"
DATASET_METADATA = "dataset-metadata.json"
PACKED_SUFFIX = ".walkfold"
"""Not .zip or .xz, so that Kaggle has no reason to unpack the upload."""


def read_template() -> str:
    return get_template_path().read_text(encoding="ascii")


def get_template_path() -> Path:
    """Return the script's path: beside this module in a wheel, or at the root of a checkout."""
    package = Path(__file__).parent
    directory = package if (package / SCRIPT_FILE).exists() else package.parents[2]
    return directory / SCRIPT_FILE


def pack_files(files: Mapping[str, bytes]) -> bytes:
    """Return a zip without timestamps, compressed as one LZMA stream."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    # A large payload goes to a dataset, so speed matters more than size.
    is_large = buffer.tell() > MAX_COMPRESSED_BYTES
    return lzma.compress(buffer.getvalue(), preset=0 if is_large else lzma.PRESET_DEFAULT)


def fill_template(script: str, **constants: str | bool | bytes) -> str:
    """Return `script` with its empty constants set to `constants`."""

    def replace_assignment(match: re.Match[str]) -> str:
        name = match[1]
        return f"{name} = {_format_literal(constants[name])}" if name in constants else match[0]

    return re.sub(r'^(\w+) = (?:""|False)', replace_assignment, script, flags=re.MULTILINE)


@dataclass(frozen=True)
class KaggleMetadata:
    """The owner and slug of a run on Kaggle."""

    owner: str
    slug: str

    @classmethod
    def from_run_name(cls, run_name: str, owner: str | None) -> "KaggleMetadata":
        owner = owner or os.environ.get("KAGGLE_USERNAME") or UNKNOWN_OWNER
        if not re.fullmatch(r"[\w.-]+", owner, re.ASCII):
            raise WalkfoldError(
                f"The owner must be a Kaggle user name, not {owner!r}. Use the last part of your "
                "profile's address."
            )
        words = re.findall("[a-z0-9]+", run_name.lower())
        name = "-".join(words)
        if not words or len(name) > MAX_NAME_LENGTH or not run_name.isascii():
            # The hash keeps names that truncate to the same slug distinct.
            suffix = hashlib.sha256(ascii(run_name).encode()).hexdigest()[:6]
            name = f"{name[: MAX_NAME_LENGTH - 7].rstrip('-')}-{suffix}".lstrip("-")
        return cls(owner, f"walkfold-{name}")

    def build_kernel_metadata(
        self, competition: str | None, has_dataset: bool, needs_gpu: bool = False
    ) -> dict[str, Any]:
        return {
            "id": f"{self.owner}/{self.slug}",
            "title": self.slug,
            "code_file": SCRIPT_FILE,
            "language": "python",
            "kernel_type": "script",
            "is_private": True,
            "enable_gpu": needs_gpu,
            "enable_tpu": False,
            "enable_internet": False,
            "competition_sources": [competition] if competition else [],
            "dataset_sources": [self.build_dataset_metadata()["id"]] if has_dataset else [],
            "kernel_sources": [],
            "model_sources": [],
        }

    def build_dataset_metadata(self) -> dict[str, Any]:
        slug = f"{self.slug}-model"
        return {"id": f"{self.owner}/{slug}", "title": slug, "licenses": [{"name": "other"}]}


def collect_module_sources(modules: Iterable[str]) -> dict[str, bytes]:
    """Return the source of `modules` and their transitive imports, by relative path."""
    unvisited, pending = dict(_list_package_modules()), list(modules)
    files: dict[str, bytes] = {}
    while pending:
        name = get_current_module(pending.pop())
        if name in unvisited:
            root, path = unvisited.pop(name)
            source = files[path.as_posix()] = (root / path).read_bytes()
            pending.extend(find_imports(source) if name != TOP_LEVEL_PACKAGE else ())
        if "." in name:
            pending.append(name.rpartition(".")[0])
    return dict(sorted(files.items()))


def find_user_code(stored: Any) -> Iterator[dict[str, str]]:
    """Yield the serialized user definitions that are nested in `stored`."""
    if isinstance(stored, dict):
        if isinstance(stored.get("source"), str) and "defines" in stored:
            yield stored
        stored = list(stored.values())
    if isinstance(stored, list):
        for part in stored:
            yield from find_user_code(part)


def find_imports(source: str | bytes) -> Iterator[str]:
    """Yield the dotted names that may be modules, including imports inside functions."""
    statements: list[Any] = [ast.parse(source)]
    for node in statements:  # Unlike `ast.walk`, this leaves out expressions, which are most nodes.
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        for field in STATEMENT_BLOCK_FIELDS:
            statements.extend(getattr(node, field, ()))


@dataclass(frozen=True, repr=False)
class ExportResult:
    kernel: Path
    metadata: Path
    dataset: Path | None
    """The directory to upload first, if the model did not fit in the kernel."""
    owner: str

    @property
    def commands(self) -> list[str]:
        """The shell commands that upload the kernel to Kaggle, in order."""
        steps = [("datasets create", self.dataset), ("kernels push", self.kernel.parent)]
        return [
            f"kaggle {verb} -p {shlex.quote(str(directory.absolute()))}"
            for verb, directory in steps
            if directory
        ]

    def __repr__(self) -> str:
        lines = [f"Wrote {self.kernel} ({self.kernel.stat().st_size:,} bytes)."]
        if self.dataset:
            lines.append(f"The model is too large for that file, and is in {self.dataset}.")
        lines.append("Paste the kernel into a notebook cell, or push it:")
        lines.extend(f"  {command}" for command in self.commands)
        if self.owner == UNKNOWN_OWNER:
            lines.append("Before pushing, export again with --owner and your Kaggle user name.")
        return "\n".join(lines)


def export_run(
    run: Run | str | PathLike[str],
    out: str | PathLike[str] | None = None,
    owner: str | None = None,
    train: bool = False,
) -> ExportResult:
    """Write kaggle_kernel.py and its metadata into `out`, by default the run's directory.

    With `train`, the kernel holds the run's settings instead of its model, and fits on Kaggle.
    """
    run = Run.load(run)
    directory, kaggle = Path(out or run.folder), KaggleMetadata.from_run_name(run.name, owner)
    kernel, metadata = directory / SCRIPT_FILE, directory / KERNEL_METADATA
    inputs = [get_template_path(), run.folder / MODEL_FILE, run.folder / STATE_FILE]
    is_in_run = directory.resolve() == run.folder.resolve()
    require_safe_outputs([kernel, metadata], inputs, own_run=run.folder if is_in_run else None)
    files, modules, definitions, slug, chronos = (
        _collect_forecast_payload(run, train) if run.is_forecast else _collect_payload(run, train)
    )
    for definition in definitions:
        _warn_unsupported_syntax(definition["defines"], definition["source"])
        modules += find_imports(definition["source"])
    code, packed = _pack_modules(modules), pack_files(files)
    constants: dict[str, Any] = {"RUN_NAME": run.name, "TRAIN_FIRST": train, "PACKED_CODE": code}
    with_code = fill_template(read_template(), **constants)

    script = fill_template(with_code, PACKED_RUN=packed[:SIZE_LIMIT])  # Enough to test the size.
    size = len(script) + script.count("\n")  # Allow for CRLF line endings.
    dataset = directory / DATASET_DIRECTORY if size >= SIZE_LIMIT or chronos else None
    packed_name = hashlib.sha256(packed).hexdigest()[:16] + PACKED_SUFFIX
    _clear_dataset(directory / DATASET_DIRECTORY)
    if dataset:
        if chronos:
            chronos.write_archives(dataset)
        if size >= SIZE_LIMIT:
            with write_atomically(dataset / packed_name) as temporary_path:
                temporary_path.write_bytes(packed)
            script = fill_template(with_code, DATASET_FILE=packed_name)
        _write_json(dataset / DATASET_METADATA, kaggle.build_dataset_metadata())

    write_text(kernel, script)
    _write_json(metadata, kaggle.build_kernel_metadata(slug, bool(dataset), bool(chronos)))
    return ExportResult(kernel, metadata, dataset, kaggle.owner)


class _Payload(NamedTuple):
    files: dict[str, bytes]
    modules: list[str]
    user_definitions: list[dict[str, str]]
    competition_slug: str | None = None
    chronos: ChronosDataset | None = None


def _collect_payload(run: Run, train: bool) -> _Payload:
    model = archive.load_archive(run.folder / MODEL_FILE, "model")
    _warn_stale_tables(Competition.from_stored(model["competition"]), run.features.tables)
    modules, definitions = ["walkfold.inference.api"], list(find_user_code(model))
    if train:
        files = retrain.collect_retrain_files(run, model["competition"])
        modules.append(retrain.__name__)
        definitions += find_user_code(run.metrics["metric"])
    else:
        archive.load_archive(run.folder / STATE_FILE, "predictor state")  # Raises if corrupt.
        files = {name: (run.folder / name).read_bytes() for name in (MODEL_FILE, STATE_FILE)}
    return _Payload(files, modules, definitions, (model["competition"]["api"] or {}).get("slug"))


def _collect_forecast_payload(run: Run, train: bool) -> _Payload:
    if train:
        raise WalkfoldError(
            f"{run.name} is a forecasting run, whose kernel holds the fitted model. Export it "
            "without --train."
        )
    model = archive.load_archive(run.folder / MODEL_FILE, FORECAST_ARCHIVE_KIND)
    # The script recognizes a forecasting run by the name of its diagnostics file.
    files = {MODEL_FILE: (run.folder / MODEL_FILE).read_bytes(), DIAGNOSTICS_FILE: b""}
    checkpoints = [
        ChronosMember.from_stored(member).spec.checkpoint
        for forecaster, *_ in model["parts"]
        for member_set in forecaster["member_sets"]
        for member in member_set["members"].values()
        if member["strategy"] == CHRONOS
    ]
    chronos = None
    if checkpoints:
        chronos = ChronosDataset.collect(dict.fromkeys(checkpoints), PACKED_SUFFIX)
        files[MANIFEST_FILE] = json.dumps(chronos.manifest).encode()
    modules = ["walkfold.forecasting.kernel"]
    return _Payload(files, modules, list(find_user_code(model)), chronos=chronos)


def _format_literal(value: str | bool | bytes) -> str:
    if not isinstance(value, bytes):
        return ascii(value).replace("<", r"\x3c")  # Notebooks get rendered into web pages.
    text = base64.b85encode(value).decode()  # Its alphabet has no quote and no slash.
    lines = (text[start : start + LINE_LENGTH] for start in range(0, len(text), LINE_LENGTH))
    return "\n".join(['"""', *lines, '"""'])


def _list_package_modules() -> Iterator[tuple[str, tuple[Path, Path]]]:
    """Yield each module's name, with its source root and relative path."""
    for package in (walkfold, walkfold_features):
        directory = Path(package.__path__[0])
        for file in directory.rglob("*.py"):
            path = file.relative_to(directory.parent)
            name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
            yield name, (directory.parent, path)


def _pack_modules(modules: list[str]) -> bytes:
    """Return the packed sources. They are cached, because packing dominates an export's time."""

    def write_bundle(directory: Path) -> None:
        (directory / "code").write_bytes(pack_files(collect_module_sources(modules)))

    directory = ensure_cache_entry("bundles", compute_digest(modules), write_bundle)
    return (directory / "code").read_bytes()


def _warn_stale_tables(competition: Competition, tables: list[str]) -> None:
    """Warn rather than raise, since the run is still usable outside a kernel."""
    for reason in filter(None, map(competition.explain_stale_table, tables)):
        log_info(f"The kernel will refuse to start. {reason}")


def _warn_unsupported_syntax(name: str, source: str) -> None:
    try:
        ast.parse(source, feature_version=KAGGLE_PYTHON_VERSION)
    except SyntaxError as error:
        log_info(f"The kernel will not start on Kaggle until {name} is rewritten: {error.msg}.")


def _clear_dataset(directory: Path) -> None:
    """Remove only the files of a previous export."""
    if previous_files := list(directory.glob(f"*{PACKED_SUFFIX}")):
        for file in (*previous_files, directory / DATASET_METADATA):
            file.unlink(missing_ok=True)
        if not any(directory.iterdir()):
            directory.rmdir()


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2))
