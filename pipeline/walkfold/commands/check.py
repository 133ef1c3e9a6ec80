"""`walkfold check`: validation of an experiment's features and data, without training."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from walkfold.evaluation.leaks import find_leaks
from walkfold.experiment import describe_column_roles, load_inputs, prepare_training
from walkfold.featurize import TrainingData
from walkfold.featurize.feature_set import find_builtin_features
from walkfold.forecasting.settings import is_forecast
from walkfold.ingest import Summary
from walkfold_features import WalkfoldError
from walkfold_features.check import CheckReport, check_features

CHECK_ROW_COUNT = 200_000


@dataclass(frozen=True, repr=False)
class CheckResult:
    data: Summary
    features: CheckReport
    leaks: list[str]
    excluded_columns: list[str]
    """One line for each reason that keeps columns out of the features."""

    @property
    def ok(self) -> bool:
        return self.features.ok and not self.leaks

    def __repr__(self) -> str:
        return "\n".join([str(self.data), *self.excluded_columns, str(self.features), *self.leaks])


def check(source: Any, **settings: Any) -> CheckResult:
    """Check the features on the first rows of the data. Arguments are as for `walkfold.run`."""
    if is_forecast(source, settings):
        raise WalkfoldError(
            "`check` tests the features of a submission loop, but this is a forecasting task. "
            "`walkfold init` prints it, and `walkfold run` rejects a leaking feature."
        )
    config, dataset, roles, features = load_inputs(source, **settings)
    data, _, _ = prepare_training(config, dataset, features)
    block = next(dataset.iter_blocks(features.columns, CHECK_ROW_COUNT))
    report = check_features(features, block.frame, block.tables)
    # A feature with a long warm-up is empty on the first rows, but may vary later.
    suspect = {fault.feature for fault in report.faults if fault.kind in ("empty", "constant")}
    accepted = _find_varying_features(data, suspect)
    if (
        constant := {fault.feature for fault in report.faults if fault.kind == "constant"}
        - accepted
    ):
        # A built-in flag may be constant on valid data. A constant input column is reported.
        accepted |= constant & find_builtin_features(features, dataset) - {*dataset.columns}
    report = replace(report, faults=tuple(f for f in report.faults if f.feature not in accepted))
    leaks = [str(leak) for leak in find_leaks(data, dataset, roles, features)]
    excluded = [*describe_column_roles(config, dataset, roles, features)]
    return CheckResult(dataset.summary, report, leaks, excluded)


def _find_varying_features(data: TrainingData, names: set[str]) -> set[str]:
    """Return those of `names` that have at least two distinct values over all rows."""
    if not names:
        return names
    chunks = data.select_all_rows(np.arange(len(data.timeline))).chunks()
    is_categorical = np.array([name in data.panel.categorical for name in data.panel.names])
    # Missing values are a category of their own.
    filled = (np.where(is_categorical & np.isnan(c.features), np.inf, c.features) for c in chunks)
    bounds = np.array([[f.reduce(each) for f in (np.fmin, np.fmax)] for each in filled])
    varies = np.fmin.reduce(bounds[:, 0]) < np.fmax.reduce(bounds[:, 1])
    return names.intersection(compress(data.panel.names, varies))
