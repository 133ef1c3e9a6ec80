"""The files of a pretrained model: where they are, what they hold, and loading them."""

import json
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

from walkfold.core.cache import compute_digest, compute_file_digest, find_cache_entry
from walkfold_features import WalkfoldError

CACHE_KIND = "chronos-weights"
"""A kernel unpacks its attached weights into cache entries of this kind."""
CONFIG_FILE = "config.json"
FILE_PATTERNS = (CONFIG_FILE, "*.safetensors", "*.safetensors.index.json")
BOLT, CHRONOS_2, CHRONOS_3 = "ChronosBoltPipeline", "Chronos2Pipeline", "Chronos3Pipeline"


class ModelUnavailableError(WalkfoldError):
    """The model is not a directory, and the hub did not supply it."""


@dataclass(frozen=True)
class Checkpoint:
    model: str
    """A hub name, or the absolute path of a directory."""
    revision: str | None
    """The hub's commit. None for a directory."""
    digest: str
    pipeline_class: str
    parameter_count: int
    patch_size: int
    max_context_length: int

    @classmethod
    def resolve(cls, model: str) -> "Checkpoint":
        """Download `model` unless it is a directory, and identify its files."""
        require_chronos()
        from safetensors import SafetensorError, safe_open

        is_local = Path(model).is_dir()
        directory = Path(model).resolve() if is_local else _download_model(model, None)
        try:
            config = json.loads((directory / CONFIG_FILE).read_bytes())
            settings, parameter_count = config["chronos_config"], 0
            for path in directory.glob("*.safetensors"):
                with safe_open(path, "numpy") as file:
                    shapes = (file.get_slice(name).get_shape() for name in file.keys())  # noqa: SIM118
                    parameter_count += sum(map(prod, shapes))
        except (OSError, ValueError, KeyError, SafetensorError):
            config, parameter_count = {}, 0
        pipeline_class = config.get("chronos_pipeline_class")
        if pipeline_class not in (BOLT, CHRONOS_2, CHRONOS_3) or not parameter_count:
            raise WalkfoldError(
                "models.chronos.params.model must be a Chronos-3, Chronos-2 or Chronos-Bolt model "
                f"with {CONFIG_FILE} and safetensors weights, but {model!r} is not. Choose one "
                "such as amazon/chronos-2."
            )
        return cls(
            str(directory) if is_local else model,
            None if is_local else directory.name,
            _hash_model_files(directory),
            pipeline_class,
            parameter_count,
            settings["input_patch_size"],
            settings["context_length"],
        )

    def find_directory(self) -> Path:
        """Return a directory with exactly the files that were resolved."""
        if attached := find_cache_entry(CACHE_KIND, self.digest):
            return attached
        directory = _download_model(self.model, self.revision) if self.revision else self.model
        if _hash_model_files(Path(directory)) != self.digest:
            raise WalkfoldError(
                f"The run needs the Chronos weights that it was validated with, but those in "
                f"{directory} are missing or have changed. Restore them, or make the run again."
            )
        return Path(directory)


def require_chronos() -> None:
    if find_spec("chronos") is None:
        raise WalkfoldError(
            "The model 'chronos' needs chronos-forecasting, which is not installed. Install it "
            "with: pip install 'chronos-forecasting>=3.0' (walkfold's `chronos` extra)"
        )


def list_model_files(directory: Path) -> list[Path]:
    return sorted(path for pattern in FILE_PATTERNS for path in directory.glob(pattern))


def detect_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


@lru_cache(maxsize=1)
def load_pipeline(checkpoint: Checkpoint, device: str) -> Any:
    """Weights are float32 on every device, so that a kernel's GPU repeats a CPU's forecast."""
    require_chronos()
    import torch
    from chronos import BaseChronosPipeline

    directory = checkpoint.find_directory()
    return BaseChronosPipeline.from_pretrained(directory, device_map=device, dtype=torch.float32)


def _download_model(name: str, revision: str | None) -> Path:
    require_chronos()
    from huggingface_hub import snapshot_download

    try:
        # One worker reuses its connection. httpcore overflows when it opens another under a very
        # large HF_HUB_ETAG_TIMEOUT.
        patterns = list(FILE_PATTERNS)
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, max_workers=1)
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelUnavailableError(
            f"The Chronos model {name!r} is not a directory, and the Hugging Face Hub did not "
            f"supply it ({reason}). Set models.chronos.params.model to another name or a directory."
        ) from error


def _hash_model_files(directory: Path) -> str:
    return compute_digest([(p.name, compute_file_digest(p)) for p in list_model_files(directory)])
