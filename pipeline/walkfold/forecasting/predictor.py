"""A forecasting run's stored model: everything between a competition's files and its forecast."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from walkfold.config.read_options import Reading
from walkfold.forecasting.blend import Blend
from walkfold.forecasting.config import ForecastConfig
from walkfold.forecasting.forecaster import Forecaster
from walkfold.forecasting.panel import Covariate, ForecastPanel
from walkfold.forecasting.task import ForecastTask, load_task
from walkfold_features.serialization.archive import load_archive, save_archive

MODEL_FILE = "model.zip"
ARCHIVE_KIND = "forecasting model"


@dataclass(frozen=True)
class ForecastPredictor:
    config: ForecastConfig
    reading: Reading
    categories: dict[str, list[str]]
    """The category behind each code that the models were fitted on, by covariate."""
    parts: list[tuple[Forecaster, Blend]]
    """Their forecasts add up. A blend of runs has several."""

    def load_task(self, source: Any, test: Any = None) -> ForecastTask:
        """Read `source` as in training. `test` replaces its test file and sample submission."""
        return load_task(source, self.config, self.reading, test=test)

    def predict(self, panel: ForecastPanel) -> np.ndarray:
        """Return the forecast of `panel.test_rows`, as `[rows, outputs]`."""
        covariates = {
            name: _recode(covariate, self.categories.get(name, []))
            for name, covariate in panel.covariates.items()
        }
        panel = replace(panel, covariates=covariates)
        forecasts = [blend.apply(model.predict_members(panel)) for model, blend in self.parts]
        return np.sum(forecasts, axis=0)

    def save(self, directory: Path) -> None:
        content = {
            "config": self.config.to_stored(),
            "reading": asdict(self.reading),
            "categories": self.categories,
            "parts": [[model.to_stored(), b.weights, b.bias_factor] for model, b in self.parts],
        }
        save_archive(directory / MODEL_FILE, ARCHIVE_KIND, content)

    @classmethod
    def load(cls, directory: Path) -> "ForecastPredictor":
        stored = load_archive(Path(directory, MODEL_FILE), ARCHIVE_KIND)
        parts = [
            (Forecaster.from_stored(model), Blend(weights, bias_factor))
            for model, weights, bias_factor in stored["parts"]
        ]
        config = ForecastConfig.from_stored(stored["config"])
        return cls(config, Reading(**stored["reading"]), stored["categories"], parts)


def list_categories(panel: ForecastPanel) -> dict[str, list[str]]:
    covariates = panel.covariates.items()
    return {name: list(each.categories) for name, each in covariates if each.categories}


def _recode(covariate: Covariate, fitted_categories: list[str]) -> Covariate:
    """Return `covariate` with the fitted codes. New categories get the codes that follow."""
    if not covariate.categories or list(covariate.categories) == fitted_categories:
        return covariate
    categories = tuple(dict.fromkeys([*fitted_categories, *covariate.categories]))
    indices = {category: index for index, category in enumerate(categories)}
    codes = np.array([*(indices[each] for each in covariate.categories), np.nan], np.float32)
    values = codes[np.nan_to_num(covariate.values, nan=-1).astype(np.int64)]
    return Covariate(values, covariate.role, categories)
