"""Serves a walkfold run to a Kaggle competition, as a script or pasted into a notebook cell.

`walkfold export` fills in the constants, and the result needs no network and no install. Left as
they are here, the script uses the installed walkfold: `python kaggle_kernel.py RUN_FOLDER`.

Inputs are looked for under /kaggle/input, or under $WALKFOLD_INPUT if that is set.
"""

import base64
import contextlib
import hashlib
import importlib.util
import io
import logging
import lzma
import marshal
import os
import sys
import tempfile
import zipfile
from pathlib import Path

RUN_NAME = ""
TRAIN_FIRST = False  # Whether to train on the attached data before serving.
DATASET_FILE = ""  # Where the run is, if it was too large for this file.
PYC_HEADER_BYTES = 16


def main() -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("walkfold").setLevel(logging.INFO)
    inputs = Path(os.environ.get("WALKFOLD_INPUT") or "/kaggle/input")
    if not PACKED_CODE:
        if len(sys.argv) != 2:
            sys.exit("Name the run to serve: python kaggle_kernel.py RUN_FOLDER")
        serve_run(Path(sys.argv[1]), inputs)
        return
    packed_run = read_dataset(inputs) if DATASET_FILE else decode_payload(PACKED_RUN)
    install_modules(decode_payload(PACKED_CODE))
    with tempfile.TemporaryDirectory() as directory:
        unpack_files(packed_run, directory)
        serve_run(Path(directory), inputs)


def serve_run(run: Path, inputs: Path) -> None:
    if (run / "forecast-diagnostics.json").exists():
        from walkfold.forecasting.kernel import write_submission

        write_submission(run, inputs)
        return

    from walkfold.inference import Predictor
    from walkfold.inference.api import serve_predictor

    if TRAIN_FIRST:
        from walkfold.submission.retrain import RetrainSpec

        spec = RetrainSpec.load(run, inputs)
        serve_predictor(spec.train_predictor, spec.competition, inputs)
    else:
        predictor = Predictor.load(run)
        serve_predictor(lambda: predictor, predictor.competition, inputs)


def read_dataset(inputs: Path) -> bytes:
    for mount in ("*", "datasets/*/*"):  # Kaggle has two layouts.
        for file in inputs.glob(f"{mount}/{DATASET_FILE}"):
            return file.read_bytes()
    raise FileNotFoundError(
        f"The model of {RUN_NAME!r} is in {DATASET_FILE}, but no dataset under {inputs} has that "
        "file. Upload the dataset folder that was exported with this kernel, and attach it."
    )


def install_modules(packed: bytes) -> None:
    """Put walkfold's modules on `sys.path` as real files, which numba's disk cache requires."""
    cache = Path(os.environ.get("WALKFOLD_CACHE") or Path.home() / ".cache" / "walkfold")
    directory = cache.resolve() / "kernels" / hashlib.sha256(packed).hexdigest()[:32]
    with zipfile.ZipFile(io.BytesIO(lzma.decompress(packed))) as archive:
        for name in archive.namelist():
            repair_module(directory / name, archive.read(name))
    sys.path.insert(0, str(directory))
    for name in list(sys.modules):  # An earlier cell may have loaded another release.
        if name.partition(".")[0] in ("walkfold", "walkfold_features"):
            del sys.modules[name]


def repair_module(path: Path, content: bytes) -> None:
    """Write `path` if it is missing or corrupt, and delete its bytecode if that is corrupt."""
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
            Path(temporary, path.name).write_bytes(content)
            with contextlib.suppress(PermissionError):  # On Windows, another kernel was first.
                Path(temporary, path.name).replace(path)
    if path.suffix != ".py":
        return
    bytecode = Path(importlib.util.cache_from_source(str(path)))
    try:
        marshal.loads(bytecode.read_bytes()[PYC_HEADER_BYTES:])
    except (OSError, EOFError, ValueError, TypeError):
        bytecode.unlink(missing_ok=True)


def decode_payload(text: str) -> bytes:
    return base64.b85decode("".join(text.split()))


def unpack_files(packed: bytes, directory: str | Path) -> None:
    with zipfile.ZipFile(io.BytesIO(lzma.decompress(packed))) as archive:
        archive.extractall(directory)


PACKED_CODE = ""  # The walkfold modules that this script imports, unchanged.
PACKED_RUN = ""  # The model and its feature state.

if __name__ == "__main__":
    main()
