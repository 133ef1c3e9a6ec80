"""H-Entropy Search as an Optuna sampler, optimized over a pool of candidate points."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.search_space import intersection_search_space
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState
from scipy.stats import qmc
from threadpoolctl import threadpool_limits

from walkfold.tuning.h_entropy.surrogate import GaussianProcess, SearchSpaceEncoder, fit_surrogate
from walkfold.tuning.h_entropy.utilities import TopK, Utility
from walkfold_features import WalkfoldError

SOBOL_POINT_COUNT = 256
NEIGHBOR_COUNT = 128
REFINEMENT_COUNT = 3
MARGIN = 0.05
"""Sobol points exceed the unit cube by this much, so that its faces get candidates too."""
MIN_RADIUS, MAX_RADIUS = 0.005, 0.4
DEFAULT_UTILITY = TopK(k=3)


@dataclass(frozen=True)
class AcquisitionOptimizer:
    utility: Utility
    process: GaussianProcess
    encoder: SearchSpaceEncoder
    rng: np.random.Generator

    def find_bayes_action(self, candidates: np.ndarray | None = None) -> np.ndarray:
        """Return the points of highest expected utility under the current posterior."""
        action = self._select_action(
            self._sample_candidates() if candidates is None else candidates
        )
        for _ in range(REFINEMENT_COUNT):
            action = self._select_action(
                self._merge_candidates(action, self._sample_neighbors(action))
            )
        return action

    def find_next_query(self) -> np.ndarray:
        """Return the point whose observation has the highest expected utility gain."""
        candidates = self._sample_candidates()
        action = self.find_bayes_action(candidates)
        pool = self._merge_candidates(candidates, action, self._sample_neighbors(action))
        slopes = self.process.compute_update_slopes(pool, pool)
        gains = self.utility.compute_gains(
            self.process.predict_mean(pool), slopes, self.encoder.compute_distances(pool)
        )
        # Where no query could change the decision, the least known point wins.
        return pool[np.argmax(gains + 1e-9 * slopes.diagonal())]

    def _select_action(self, pool: np.ndarray) -> np.ndarray:
        return pool[
            self.utility.select_action(
                self.process.predict_mean(pool), self.encoder.compute_distances(pool)
            )
        ]

    def _sample_candidates(self) -> np.ndarray:
        sobol_points = qmc.Sobol(self.encoder.dimensions, seed=self.rng).random(SOBOL_POINT_COUNT)
        return self._merge_candidates(self.process.points, sobol_points * (1 + 2 * MARGIN) - MARGIN)

    def _sample_neighbors(self, points: np.ndarray) -> np.ndarray:
        radii = np.geomspace(MIN_RADIUS, MAX_RADIUS, NEIGHBOR_COUNT)[:, None]
        steps = radii * self.rng.standard_normal((NEIGHBOR_COUNT, self.encoder.dimensions))
        return points[np.arange(NEIGHBOR_COUNT) % len(points)] + steps

    def _merge_candidates(self, *points: np.ndarray) -> np.ndarray:
        # Rounding merges the copies of a point that snapping has moved by its last bit.
        return np.unique(self.encoder.snap_points(np.vstack(points)).round(12), axis=0)


class HEntropySampler(BaseSampler):
    """Proposes the trial that is expected to improve a final decision most.

    `utility` names the decision, and `bayes_action` takes it. The first `startup_trials` are
    random, and so is any parameter that only some trials have.
    """

    def __init__(
        self, utility: Utility = DEFAULT_UTILITY, seed: int | None = None, startup_trials: int = 10
    ) -> None:
        if not isinstance(utility, Utility):
            raise WalkfoldError(
                f"The utility must be TopK(...), MinMax() or KnowledgeGradient(), not {utility!r}."
            )
        self.utility = utility
        self.startup_trials = startup_trials
        self._entropy = np.random.SeedSequence(seed).entropy
        self._random = RandomSampler(seed)

    def bayes_action(self, study: Study) -> list[dict[str, Any]]:
        """Return the configurations that maximize the utility. Some may never have been tried."""
        space = self._get_shared_space(study)
        if not space:
            raise WalkfoldError(
                "A Bayes action needs complete trials that share a parameter, but the study has "
                "none. Run some trials first."
            )
        with threadpool_limits(1, "blas"):
            optimizer = self._build_optimizer(study, space, len(study.trials))
            return [optimizer.encoder.decode(point) for point in optimizer.find_bayes_action()]

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        shared = self._get_shared_space(study)
        return {name: values for name, values in shared.items() if not values.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self._raise_error_if_multi_objective(study)
        scored = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        if not search_space or len(scored) < self.startup_trials:
            return {}
        # The matrices are small: more threads would only wait for each other.
        with threadpool_limits(1, "blas"):
            optimizer = self._build_optimizer(study, search_space, trial.number)
            return optimizer.encoder.decode(optimizer.find_next_query())

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        self._raise_error_if_multi_objective(study)
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def reseed_rng(self) -> None:
        self._random.reseed_rng()

    def _get_shared_space(self, study: Study) -> dict[str, BaseDistribution]:
        return intersection_search_space(study.get_trials(deepcopy=False))

    def _build_optimizer(
        self, study: Study, space: Mapping[str, BaseDistribution], trial_number: int
    ) -> AcquisitionOptimizer:
        encoder = SearchSpaceEncoder(space)
        process = fit_surrogate(study, space, encoder, keep_worst=self.utility.needs_worst_scores)
        rng = np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=[trial_number]))
        return AcquisitionOptimizer(
            self.utility.get_trial_utility(trial_number), process, encoder, rng
        )
