"""The fitted members for one panel, and their forecasts of its test rows."""

from dataclasses import dataclass

import numpy as np

from walkfold.forecasting.chronos.member import CHRONOS, ChronosMember
from walkfold.forecasting.design import compute_design
from walkfold.forecasting.features import FeaturePlan
from walkfold.forecasting.members import FittedMember
from walkfold.forecasting.panel import ForecastPanel
from walkfold_features.serialization.archive import StateDict


@dataclass(frozen=True)
class MemberSet:
    """The members that were fitted on the rows up to one time."""

    last_time: int
    plan: FeaturePlan
    members: dict[str, FittedMember | ChronosMember]

    def predict(self, panel: ForecastPanel) -> dict[str, np.ndarray]:
        rows = panel.test_rows
        design = compute_design(panel, self.plan, rows)
        level = design.denormalize(np.zeros(len(rows)))[:, None]
        has_history = ~np.isnan(panel.target).all(axis=0)[rows.series, None]
        forecasts, baselines = {}, {}
        for name, values in design.baselines.items():
            baseline = design.constrain(values)[:, None]
            baselines[name] = np.where(np.isnan(values)[:, None], level, baseline)
        for name, member in self.members.items():
            if isinstance(member, ChronosMember):
                values = member.predict(panel)
                fallback = baselines.get("seasonal_moving_average", baselines["moving_average"])
                forecasts[name] = np.where(np.isnan(values), fallback, design.constrain(values.T).T)
            elif member.strategy == "recursive":
                values = member.predict_recursively(panel, self.plan)
                forecasts[name] = np.where(has_history, values, level)
            else:
                forecasts[name] = member.predict(design, rows)
        return forecasts | baselines

    def to_stored(self) -> StateDict:
        members = {name: member.to_stored() for name, member in self.members.items()}
        return {"last_time": self.last_time, "plan": self.plan.to_stored(), "members": members}

    @classmethod
    def from_stored(cls, stored: StateDict) -> "MemberSet":
        members = {
            name: (ChronosMember if each["strategy"] == CHRONOS else FittedMember).from_stored(each)
            for name, each in stored["members"].items()
        }
        return cls(stored["last_time"], FeaturePlan.from_stored(stored["plan"]), members)


@dataclass(frozen=True)
class Forecaster:
    member_sets: list[MemberSet]
    """In order of time. There are several only with `forecast.fit_per_origin`."""
    output_count: int

    def predict_members(self, panel: ForecastPanel) -> dict[str, np.ndarray]:
        """Return each member's and each baseline's forecast, as `[test rows, outputs]`."""
        origin_times = panel.times[panel.test_rows.origins].astype(np.int64)
        later_times = [each.last_time for each in self.member_sets[1:]]
        set_indices = np.searchsorted(later_times, origin_times, "right")
        forecasts: dict[str, np.ndarray] = {}
        for index in np.unique(set_indices):
            is_selected = set_indices == index
            block = panel.select_test_rows(is_selected)
            for name, values in self.member_sets[index].predict(block).items():
                forecasts.setdefault(name, np.empty((len(set_indices), self.output_count)))
                forecasts[name][is_selected] = values
        return forecasts

    def to_stored(self) -> StateDict:
        member_sets = [each.to_stored() for each in self.member_sets]
        return {"member_sets": member_sets, "outputs": self.output_count}

    @classmethod
    def from_stored(cls, stored: StateDict) -> "Forecaster":
        return cls([*map(MemberSet.from_stored, stored["member_sets"])], stored["outputs"])
