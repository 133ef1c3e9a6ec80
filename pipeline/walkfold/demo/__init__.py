"""Generated data in each preset's layout, for trying walkfold without a download."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from walkfold.demo import generators
from walkfold.demo.store_sales import write_store_sales
from walkfold_features.errors import WalkfoldError, suggest_name
from walkfold_features.serialization.files import write_atomically

FORECASTING_COMPETITION = "store-sales"
WRITERS: dict[str, Callable[..., tuple[int, float | None]]] = {
    "g-research": generators.write_g_research,
    "hull": generators.write_hull,
    "jane-street": generators.write_jane_street,
    "jpx": generators.write_jpx,
    "mitsui": generators.write_mitsui,
    "optiver": generators.write_optiver,
    FORECASTING_COMPETITION: write_store_sales,
    "ubiquant": generators.write_ubiquant,
}
MIN_SIZES = {"steps": 20, "assets": 2}


@dataclass(frozen=True)
class GeneratedDataset:
    folder: Path
    rows: int
    best_score: float | None
    """The score of the true expected labels over all rows, if the generator computes it."""


def generate(
    competition: str, folder: Path, seed: int = 0, signal: bool = True, **size: int
) -> GeneratedDataset:
    """Write a competition's files into the new or empty directory `folder`.

    `size` may set `steps`, the number of time steps, and `assets`.
    """
    if competition not in WRITERS:
        raise WalkfoldError(
            f"There is no generated data for {competition!r}. {suggest_name(competition, WRITERS)}"
        )
    for name, minimum in MIN_SIZES.items():
        if size.get(name, minimum) < minimum:
            raise WalkfoldError(f"Generated data needs {minimum} or more {name}, not {size[name]}.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise WalkfoldError(
            f"Generated data goes into a new or empty folder, and {folder} holds files already. "
            "Choose another."
        )
    with write_atomically(folder.resolve()) as temporary_directory:
        temporary_directory.mkdir()
        rows, best_score = WRITERS[competition](
            temporary_directory, np.random.default_rng(seed), signal, **size
        )
    return GeneratedDataset(folder, rows, best_score)
