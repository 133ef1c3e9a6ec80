"""Ridge regression on the features and on greedily selected products of ramp functions.

As in Friedman's MARS (1991), each term is a product of univariate basis functions. Here every ramp
is refitted when another is added, and all feature pairs are searched, since an interaction need not
have main effects. Features are binned, so one pass over the rows evaluates thousands of ramps.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from math import inf, log
from typing import ClassVar, NamedTuple, Self

import numpy as np

from walkfold.core.jit import jit, jit_inline
from walkfold.core.numerics import limit_blas_threads
from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Fitted, Model, ParamBounds, Params, model, validate_params
from walkfold.models.linear import (
    PENALTIES,
    RIDGE_CONSTRAINTS,
    FittedLinear,
    Regression,
    build_regression,
    iter_input_batches,
    predict_penalty_path,
)
from walkfold.models.linear_solver import Batches
from walkfold.models.losses import POINTWISE_LOSSES, Link
from walkfold.models.scaling import (
    Scaler,
    build_identity_scaling,
    standardize_value,
    subsample_rows,
)
from walkfold_features.serialization.archive import StateDict

BIN_COUNT = 256
BINNING_ROWS = 8000
RAMP_WIDTHS = (1, 2, 4, 8, 14, 22, 32, 45, 60, 80, 100, 128, 160, 200, 255)
"""The candidate ramp widths, in bins."""
MIN_VARIANCE = 0.002
"""The minimum variance of a ramp from 0 to 1. Below it, too few rows support the ramp."""

BLOCK_COUNT = 128
MAX_RAMPS = 4
TERM_COUNT_BOUNDS = ParamBounds(0, 200, is_integer=True)
MAX_PAIRED_FEATURES = 128
"""Only this many features, those with the largest univariate gain, are searched for pairs."""
BASE_SIGNIFICANCE_THRESHOLD = 9
"""The squared t statistic that a ramp needs, before the multiple-comparison correction."""
MIN_GAIN = 1e-5
"""A fraction of the target variance. Without noise, even binning error would be significant."""

SEARCH_VALUES = 4_000_000
SEARCH_ROWS = (20_000, 250_000)
MIN_SIGNAL = 0.1
"""The minimum signal-to-noise ratio, so that slopes are never shrunk to zero."""
TERM_SCALE = 100
"""Selected terms are significant, so they are scaled up until the penalty is negligible."""


class Ramp(NamedTuple):
    """A function that is linear between `low` and `high`, and constant outside them.

    Special cases are a step (narrow), a hinge (one end at an extreme) and a line (full range).
    """

    column: int
    low: float
    high: float
    start: float
    rise: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return _evaluate_ramp(values, self.low, self.high, self.start, self.rise)


Term = list[Ramp]
"""The product of these ramps."""


def build_term_table(terms: Sequence[Term]) -> np.ndarray:
    """Return one row per ramp: its term's index, followed by its fields."""
    rows = [(index, *ramp) for index, term in enumerate(terms) for ramp in term]
    return np.array(rows, np.float64).reshape(-1, 1 + len(Ramp._fields))


@jit
def append_term_columns(features: np.ndarray, scaling: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the standardized features, followed by one column per term in `terms`."""
    row_count, width = features.shape
    inputs = np.ones((row_count, width + (int(terms[-1, 0]) + 1 if len(terms) else 0)))
    for row in range(row_count):
        for column in range(width):
            inputs[row, column] = standardize_value(features[row, column], scaling, column)
        for index in range(len(terms)):
            term, feature, low, high, start, rise = terms[index]
            height = _evaluate_ramp_at(inputs[row, int(feature)], low, high, start, rise)
            inputs[row, width + int(term)] *= height
    return inputs


@dataclass(frozen=True)
class BinnedFeatures:
    levels: list[np.ndarray]
    """Per feature, the standardized value that represents each bin."""
    codes: np.ndarray
    """uint8 [features, rows]."""

    @classmethod
    def from_sample(cls, sample: TrainingSet, scaler: Scaler) -> Self:
        ordered = np.sort(scaler(subsample_rows(sample, BINNING_ROWS).features), axis=0)
        quantiles = ordered[((np.arange(BIN_COUNT) + 0.5) * len(ordered) / BIN_COUNT).astype(int)]
        levels = [np.unique(column) for column in quantiles.T]
        edges = np.full((len(levels), BIN_COUNT), np.inf)
        for column_edges, values in zip(edges, levels, strict=True):
            column_edges[: len(values) - 1] = (values[:-1] + values[1:]) / 2
        codes = [_assign_bins(inputs, edges) for inputs, _ in iter_input_batches(scaler, sample)]
        return cls(levels, np.hstack(codes))

    def evaluate_term(self, term: Term) -> np.ndarray:
        values = np.ones(self.codes.shape[1])
        for ramp in term:
            _multiply_by_bin(values, ramp(self.levels[ramp.column]), self.codes[ramp.column])
        return values

    def find_best_ramps(
        self, columns: Iterable[int], factor: np.ndarray, target: np.ndarray, weight: np.ndarray
    ) -> list[tuple[float, Ramp]]:
        """Return (gain, ramp) per column, for the ramp whose product with `factor` best fits.

        The gain is the reduction in squared error relative to a constant instead of the ramp.
        """
        pairs, results = _pack_weighted_pairs(factor, target, weight), []
        for column in columns:
            gain, *shape = _find_best_ramp(self.codes[column], self.levels[column], pairs)
            results.append((gain, Ramp(column, *shape)))
        return results


def compute_squared_t_statistic(values: np.ndarray) -> float:
    """Return a squared t statistic for the sum of `values`, which are in time order.

    The observations are time blocks, so overlapping targets and correlated assets count once. Their
    variance is uncentered, so a gain confined to k blocks scores at most k.
    """
    block_count = min(BLOCK_COUNT, len(values))
    sums = np.add.reduceat(values, np.arange(block_count) * len(values) // block_count)
    centered = sums - sums.mean()
    # rho is the lag-1 autocorrelation: in short series, target noise spans several blocks.
    rho = max(0.0, float(centered[1:] @ centered[:-1] / (centered @ centered or 1)))
    return float(sums.sum() ** 2 / (sums @ sums or 1) * (1 - rho) / (1 + rho))


class TermSearch:
    def __init__(self, binned: BinnedFeatures, target: np.ndarray, weight: np.ndarray) -> None:
        self.binned, self.weight = binned, weight / weight.sum()
        self.residual = self._center_values(target)
        self.terms: list[Term] = []
        self._columns = range(len(binned.levels))
        self._min_gain = MIN_GAIN * self._compute_covariance(self.residual, self.residual)
        self._pair_gain = inf
        self._threshold = BASE_SIGNIFICANCE_THRESHOLD + 2 * log(len(self._columns))

    def select_terms(self, max_terms: int) -> list[Term]:
        while len(self.terms) < max_terms and (term := self._find_next_term()):
            self.terms.append(term)
            self.residual = self._center_values(self.residual - self.binned.evaluate_term(term))
            self._refit_terms()
        # Later terms may have made an earlier one redundant.
        return [t for t in self.terms if self.binned.evaluate_term(t).var() > self._min_gain]

    def compute_linear_significance(self) -> float:
        """Return the residual's mean squared t statistic over the features. Noise gives 1."""
        varying = [column for column in self._columns if len(self.binned.levels[column]) > 1]
        lines = (self.binned.levels[column].take(self.binned.codes[column]) for column in varying)
        total = sum(self._compute_significance(self._center_values(line)) for line in lines)
        return total / max(1, len(varying))

    def _find_next_term(self) -> Term:
        """Return the significant term with the largest gain, or an empty term."""
        ramp = self._fit_ramp(self._columns, self.binned.evaluate_term([]), self.residual)
        term = self._extend_term([ramp])
        # The pair search is expensive, and its best gain seldom rises as terms are added.
        if (gain := self._compute_gain(term)) <= self._pair_gain:
            pair = self._extend_term(self._find_best_pair())
            self._pair_gain = self._compute_gain(pair)
            gain, term = max((gain, term), (self._pair_gain, pair))
        return term if gain > self._min_gain else []

    def _compute_gain(self, term: Term) -> float:
        """Return the explained variance per ramp, or 0 if `term` is not significant."""
        values = self._center_values(self.binned.evaluate_term(term))
        if self._compute_significance(values) <= self._threshold * (1 + len(term)) / 2:
            return 0.0
        covariance = self._compute_covariance(values, self.residual)
        return covariance**2 / self._compute_covariance(values, values) / len(term)

    def _find_best_pair(self) -> Term:
        columns, basis = self._pair_basis
        scores = np.abs((basis * (self.weight * self.residual).astype(np.float32)) @ basis.T)
        scores[columns[:, None] <= columns] = -1
        first, second = np.unravel_index(scores.argmax(), scores.shape)
        ramp = self._fit_ramp([columns[second]], basis[first].astype(float), self.residual)
        factor = self.binned.evaluate_term([ramp])
        return [ramp, self._fit_ramp([columns[first]], factor, self.residual)]

    @cached_property
    def _pair_basis(self) -> tuple[np.ndarray, np.ndarray]:
        """Column indices, and standardized linear and V-shaped basis functions of their bins."""
        columns = np.array(self._columns)
        if len(columns) > MAX_PAIRED_FEATURES:
            ones = self.binned.evaluate_term([])
            ranked = sorted(self.binned.find_best_ramps(columns, ones, self.residual, self.weight))
            columns = np.array([ramp.column for _, ramp in ranked[-MAX_PAIRED_FEATURES:]])
        basis = np.empty((2, len(columns), len(self.weight)), np.float32)
        for index, column in enumerate(columns):
            codes, bins = self.binned.codes[column], len(self.binned.levels[column])
            frequencies = np.bincount(codes, minlength=bins) / len(codes)
            slope = np.linspace(-1, 1, bins)
            for rows, shape in zip(basis[:, index], (slope, np.abs(slope)), strict=True):
                centered = shape - frequencies @ shape
                scale = max(1e-3, np.sqrt(frequencies @ centered**2))
                (centered / scale).astype(np.float32).take(codes, out=rows, mode="clip")
        return np.tile(columns, 2), basis.reshape(2 * len(columns), -1)

    def _extend_term(self, term: Term) -> Term:
        term = self._refit_term(term, self.residual)
        values = self.binned.evaluate_term(term)
        while len(term) < MAX_RAMPS:
            ramp = self._fit_ramp(self._columns, values, self.residual)
            extended = self._refit_term([*term, ramp], self.residual)
            control, values = self._center_values(values), self.binned.evaluate_term(extended)
            increment = self._partial_out(self._center_values(values), control)
            if self._compute_significance(increment, control) <= self._threshold:
                break
            term = extended
        return term

    def _refit_terms(self) -> None:
        for index, term in enumerate(self.terms):
            target = self.residual + self.binned.evaluate_term(term)
            self.terms[index] = refitted = self._refit_term(term, target)
            self.residual = self._center_values(target - self.binned.evaluate_term(refitted))

    def _refit_term(self, term: Term, target: np.ndarray) -> Term:
        """Refit each ramp on its column, given the other ramps and an intercept."""
        term, mean = term.copy(), self.weight @ target
        for index, ramp in enumerate(term):
            intercept = mean - self.weight @ self.binned.evaluate_term(term)
            others = self.binned.evaluate_term(term[:index] + term[index + 1 :])
            term[index] = self._fit_ramp([ramp.column], others, target - intercept)
        return term

    def _fit_ramp(self, columns: Iterable[int], factor: np.ndarray, target: np.ndarray) -> Ramp:
        return max(self.binned.find_best_ramps(columns, factor, target, self.weight))[1]

    def _compute_significance(self, values: np.ndarray, control: np.ndarray | None = None) -> float:
        residual = self.residual if control is None else self._partial_out(self.residual, control)
        return compute_squared_t_statistic(self.weight * values * residual)

    def _partial_out(self, values: np.ndarray, control: np.ndarray) -> np.ndarray:
        """Return the residual of the centered `values` after regression on `control`."""
        weighted = self.weight * control
        return values - (weighted @ values) / (weighted @ control or 1) * control

    def _center_values(self, values: np.ndarray) -> np.ndarray:
        return values - self.weight @ values

    def _compute_covariance(self, centered: np.ndarray, other: np.ndarray) -> float:
        return float((self.weight * centered) @ other)


@dataclass(frozen=True)
class DesignMatrix:
    """The regression's inputs. A larger entry of `scales` means a weaker penalty."""

    scaling: np.ndarray
    terms: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_sample(cls, train: TrainingSet, classes: int, winsor: float, max_terms: int) -> Self:
        scaler, width = Scaler.fit(train, winsor), len(train.panel.names)
        rows = subsample_rows(train, int(np.clip(SEARCH_VALUES / width, *SEARCH_ROWS)))
        binned, terms, signals = BinnedFeatures.from_sample(rows, scaler), [], []
        # Binary classification needs only the second class's indicator.
        outputs = [rows.target == k for k in range(classes == 2, classes)] or [rows.target]
        with limit_blas_threads():
            for target in outputs:
                search = TermSearch(binned, target, rows.weight)
                terms += search.select_terms(max_terms)
                signals.append(search.compute_linear_significance() - 1)
        # At penalty 1, this scale gives the optimal shrinkage, signal / (signal + noise).
        scales = [max(MIN_SIGNAL, np.mean(signals)) ** 0.5] * width
        scales += [TERM_SCALE / binned.evaluate_term(term).std() for term in terms]
        return cls(scaler.table, build_term_table(terms), np.array(scales))

    def iter_batches(self, sample: TrainingSet) -> Batches:
        expand = partial(append_term_columns, scaling=self.scaling, terms=self.terms)
        return iter_input_batches(lambda rows: expand(rows) * self.scales, sample)


Prepared = Callable[[float, int], tuple[DesignMatrix, Regression]]


@model("ramps")
class Ramps(Model):
    """Ridge regression with automatically selected thresholds, curves and interactions."""

    fits_side_by_side = True
    supported_losses = POINTWISE_LOSSES
    defaults: ClassVar[Params] = {"terms": 30, "penalty": 1.0, "winsor": 0.005}

    def check(self, params: Params) -> None:
        validate_params(self.name, params, RIDGE_CONSTRAINTS | {"terms": TERM_COUNT_BOUNDS})

    def prepare(self, train: TrainingSet) -> Prepared:
        @cache
        def build_problem(winsor: float, max_terms: int) -> tuple[DesignMatrix, Regression]:
            design = DesignMatrix.from_sample(train, self.task.classes, winsor, max_terms)
            return design, build_regression(design.iter_batches, train, self.task)

        return build_problem

    def fit(self, prepared: Prepared, params: Params, seed: int) -> Fitted:
        params = self.defaults | params
        design, problem = prepared(params["winsor"], params["terms"])
        coefficients = problem.solve(params["penalty"]) * np.append(design.scales, 1)[:, None]
        return FittedRamps(design.scaling, design.terms, coefficients, self.task.link)

    def path(
        self, prepared: Prepared, params: Params, seed: int, valid: TrainingSet
    ) -> Iterator[tuple[Params, np.ndarray]]:
        params = self.defaults | params
        design, problem = prepared(params["winsor"], params["terms"])
        penalties = {*PENALTIES, params["penalty"]}
        return predict_penalty_path(problem, penalties, design.iter_batches(valid))

    def load(self, stored: StateDict) -> Fitted:
        return FittedRamps(stored["scaling"], stored["terms"], stored["weights"], self.task.link)


@dataclass(frozen=True)
class FittedRamps(Fitted):
    scaling: np.ndarray
    terms: np.ndarray
    coefficients: np.ndarray
    link: Link = "identity"

    @cached_property
    def _readout(self) -> FittedLinear:
        scaling = build_identity_scaling(len(self.coefficients) - 1)
        return FittedLinear(scaling, self.coefficients, self.link)

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        return self._readout.predict(append_term_columns(features, self.scaling, self.terms), asset)

    def to_stored(self) -> StateDict:
        return {"scaling": self.scaling, "terms": self.terms, "weights": self.coefficients}


@jit_inline
def _evaluate_ramp_at(value: float, low: float, high: float, start: float, rise: float) -> float:
    return start + rise * min(max((value - low) / (high - low), 0.0), 1.0)


@jit
def _evaluate_ramp(
    values: np.ndarray, low: float, high: float, start: float, rise: float
) -> np.ndarray:
    return np.array([_evaluate_ramp_at(value, low, high, start, rise) for value in values])


@jit
def _assign_bins(inputs: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return bin indices, by a branchless binary search of fixed length."""
    codes = np.zeros(inputs.shape[::-1], np.uint8)
    for column in range(len(codes)):
        values, column_edges, bins = inputs[:, column].copy(), edges[column], codes[column]
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            for row in range(len(values)):
                bins[row] += step * (values[row] > column_edges[np.uint64(bins[row] + step - 1)])
    return codes


@jit
def _multiply_by_bin(values: np.ndarray, by_bin: np.ndarray, codes: np.ndarray) -> None:
    for row in range(len(values)):
        values[row] *= by_bin[codes[row]]


@jit
def _pack_weighted_pairs(factor: np.ndarray, target: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Pack each row's weight and weighted target into a complex number, to add both at once."""
    pairs = np.empty(len(factor), np.complex128)
    for row in range(len(factor)):
        weighted_factor = weight[row] * factor[row]
        pairs[row] = complex(weighted_factor * factor[row], weighted_factor * target[row])
    return pairs


@jit
def _find_best_ramp(
    codes: np.ndarray, levels: np.ndarray, pairs: np.ndarray
) -> tuple[float, float, float, float, float]:
    bins = len(levels)
    by_bin = np.zeros(bins, np.complex128)
    for row in range(len(codes)):
        by_bin[codes[row]] += pairs[row]
    # Prefix sums over bins, weighted by the level to the power of 0, 1 and 2.
    sum0, sum1, sum2 = np.zeros((3, bins + 1), np.complex128)
    for index in range(bins):
        sum0[index + 1] = sum0[index] + by_bin[index]
        sum1[index + 1] = sum1[index] + by_bin[index] * levels[index]
        sum2[index + 1] = sum2[index] + by_bin[index] * levels[index] ** 2
    weight = sum0[bins].real
    mean = sum0[bins].imag / weight if weight else 0.0
    best = (0.0, 0.0, 1.0, mean, 0.0)
    for width in RAMP_WIDTHS:
        for position in range(1 - width, bins - 1, 1 + width // 16):
            first, last = max(position, 0), min(position + width, bins - 1)
            if first == last:
                continue
            low, span = levels[first], levels[last] - levels[first]
            inside, by_level = sum0[last] - sum0[first], sum1[last] - sum1[first]
            above = sum0[bins] - sum0[last]
            heights = (by_level - low * inside) * (1 / span) + above
            squares = (sum2[last] - sum2[first] - 2 * low * by_level + low * low * inside).real
            variance = squares / span**2 + above.real - heights.real**2 / weight
            covariance = heights.imag - heights.real * mean
            if variance > MIN_VARIANCE * weight and covariance**2 > best[0] * variance:
                rise = covariance / variance
                start = mean - rise * heights.real / weight
                best = (covariance * rise, low, levels[last], start, rise)
    return best
