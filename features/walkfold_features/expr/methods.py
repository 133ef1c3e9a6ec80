"""The methods of `Expr`: row-wise, rolling, cumulative, cross-sectional and for forecasts.

The operator reference is generated from the docstrings of the public methods.
"""

import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, Self

from walkfold_features.errors import WalkfoldError
from walkfold_features.expr import node
from walkfold_features.expr.node import Node
from walkfold_features.frames.conversion import AssetId, normalize_asset_id
from walkfold_features.ops import OPERATORS
from walkfold_features.ops.alignment import AT_ORIGIN, LEAD, SEASONAL_LAG
from walkfold_features.windows import Steps, Window, get_max_row_count, normalize_window

Operand = Node | float | None

Groups = str | Node | Sequence[str | Node] | None


class RowMethods(Node):
    __array_ufunc__ = None  # Makes numpy's scalars defer to the reflected operators below.

    def __bool__(self) -> bool:
        raise WalkfoldError(
            "An expression has no single truth value. Use & and | for `and` and `or`, "
            "when(...) for `if`, and max_horizontal for `max`."
        )

    def __hash__(self) -> int:
        return hash(self.digest)

    def __add__(self, other: Operand) -> Self:
        return self._apply("add", self, other)

    def __radd__(self, other: float) -> Self:
        return self._apply("add", other, self)

    def __sub__(self, other: Operand) -> Self:
        return self._apply("sub", self, other)

    def __rsub__(self, other: float) -> Self:
        return self._apply("sub", other, self)

    def __mul__(self, other: Operand) -> Self:
        return self._apply("mul", self, other)

    def __rmul__(self, other: float) -> Self:
        return self._apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Self:
        return self._apply("truediv", self, other)

    def __rtruediv__(self, other: float) -> Self:
        return self._apply("truediv", other, self)

    def __floordiv__(self, other: Operand) -> Self:
        return (self / other).floor()

    def __rfloordiv__(self, other: float) -> Self:
        return (other / self).floor()

    def __mod__(self, other: Operand) -> Self:
        return self._apply("mod", self, other)

    def __rmod__(self, other: float) -> Self:
        return self._apply("mod", other, self)

    def __pow__(self, other: Operand) -> Self:
        return self._apply("pow", self, other)

    def __rpow__(self, other: float) -> Self:
        return self._apply("pow", other, self)

    def __neg__(self) -> Self:
        return self._apply("mul", -1, self)

    def __abs__(self) -> Self:
        return self.abs()

    def __lt__(self, other: Operand) -> Self:
        return self._apply("lt", self, other)

    def __le__(self, other: Operand) -> Self:
        return self._apply("le", self, other)

    def __gt__(self, other: Operand) -> Self:
        return self._apply("lt", other, self)

    def __ge__(self, other: Operand) -> Self:
        return self._apply("le", other, self)

    def __eq__(self, other: object) -> Self:  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: object) -> Self:  # type: ignore[override]
        return self._compare("ne", other)

    def __and__(self, other: Operand) -> Self:
        return self._apply("and", self, other)

    def __or__(self, other: Operand) -> Self:
        return self._apply("or", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Self:
        return self._apply("eq", self, 0)

    def abs(self) -> Self:
        """The absolute value."""
        return self._apply("abs", self)

    def sign(self) -> Self:
        """-1, 0 or 1."""
        return self._apply("sign", self)

    def floor(self) -> Self:
        """The nearest whole number that is no larger."""
        return self._apply("floor", self)

    def ceil(self) -> Self:
        """The nearest whole number that is no smaller."""
        return -(-self).floor()

    def round(self, decimals: int = 0) -> Self:
        """The nearest number with so many decimals. A half goes to the even one."""
        scale = 10 ** node.require_integer("decimals", decimals, 0, 15)
        floor = (scaled := self * scale).floor()
        fraction = scaled - floor
        return (floor + (fraction > 0.5) + (fraction == 0.5) * (floor % 2)) / scale

    def pow(self, exponent: Operand) -> Self:
        """The same as `**`."""
        return self**exponent

    def sqrt(self) -> Self:
        """The square root; missing below zero."""
        return self._apply("sqrt", self)

    def log(self, base: float | None = None) -> Self:
        """The logarithm, natural by default; missing at and below zero."""
        natural = self._apply("log", self)
        if base is None:
            return natural
        return natural / math.log(node.require_number("base", base, 1e-300))

    def log1p(self) -> Self:
        """The natural logarithm of one more than the value."""
        return self._apply("log1p", self)

    def exp(self) -> Self:
        """The exponential."""
        return self._apply("exp", self)

    def tanh(self) -> Self:
        """The hyperbolic tangent."""
        return self._apply("tanh", self)

    def sin(self) -> Self:
        """The sine of an angle in radians."""
        return self._apply("sin", self)

    def cos(self) -> Self:
        """The cosine of an angle in radians."""
        return self._apply("cos", self)

    def clip(self, lower_bound: Operand = None, upper_bound: Operand = None) -> Self:
        """The value, held within the bounds. A missing bound does not bind."""
        return self._apply("clip", self, lower_bound, upper_bound)

    def is_between(
        self,
        lower_bound: Operand,
        upper_bound: Operand,
        closed: Literal["both", "left", "right", "none"] = "both",
    ) -> Self:
        """1 where the value lies between the bounds, else 0."""
        node.require_choice("closed", closed, ("both", "left", "right", "none"))
        is_above = self >= lower_bound if closed in ("both", "left") else self > lower_bound
        is_below = self <= upper_bound if closed in ("both", "right") else self < upper_bound
        return is_above & is_below

    def is_in(self, other: Iterable[float | str]) -> Self:
        """1 where the value is one of the given numbers or strings, else 0."""
        is_listed = isinstance(other, Iterable) and not isinstance(other, str)
        if not (values := sorted(other, key=str) if is_listed else []):
            raise WalkfoldError(f"is_in takes at least one value in a list, not {other!r}.")
        return self._fold("or", [self._compare("eq", value) for value in values])

    def categorical(self) -> Self:
        """Text or integer codes as a categorical feature, which each model encodes in its way."""
        return self if self.is_categorical else self._apply("categorical", self._to_label())

    def is_null(self) -> Self:
        """1 where the value is missing, else 0."""
        return self._apply("is_null", self)

    def is_not_null(self) -> Self:
        """0 where the value is missing, else 1."""
        return ~self.is_null()

    def fill_null(self, value: Operand) -> Self:
        """`value` wherever this one is missing."""
        return self._apply("fill_null", self, value)

    def fill_nan(self, value: Operand) -> Self:
        """The same as `fill_null`, since null, NaN and infinity are all just missing."""
        return self.fill_null(value)


class RollingMethods(Node):
    def _apply_rolling(
        self, name: str, window: Window, min_samples: int | None, *others: Node, **options: Any
    ) -> Self:
        window = normalize_window(window)
        max_rows = get_max_row_count(window)
        count = (max_rows or 1) if min_samples is None else min_samples
        options["min_samples"] = node.require_integer("min_samples", count, 1, max_rows or math.inf)
        if "ddof" in options:
            options["ddof"] = node.require_integer("ddof", options["ddof"], 0)
        return self._apply(f"rolling_{name}", self, *others, window=window, **options)

    def shift(self, n: Window = 1) -> Self:
        """The value exactly `n` ago; missing if the asset had no row then."""
        return self._apply("shift", self, window=normalize_window(n, min_length=0))

    def diff(self, n: Window = 1) -> Self:
        """The value less `shift(n)`."""
        return self._apply("diff", self, window=normalize_window(n, min_length=0))

    def pct_change(self, n: Window = 1) -> Self:
        """The change since `shift(n)`, as a fraction of that earlier value."""
        return self._apply("pct_change", self, window=normalize_window(n, min_length=0))

    def rolling_sum(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The sum."""
        return self._apply_rolling("sum", window_size, min_samples)

    def rolling_mean(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The mean."""
        return self._apply_rolling("mean", window_size, min_samples)

    def rolling_weighted_mean(
        self, weights: Node, window_size: Window, *, min_samples: int | None = None
    ) -> Self:
        """The mean, weighted by another expression such as volume."""
        return self._apply_rolling("weighted_mean", window_size, min_samples, weights)

    def rolling_linear_mean(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The mean under weights that fall linearly with age: n for the newest, down to 1."""
        return self._apply_rolling("linear_mean", window_size, min_samples)

    def rolling_var(
        self, window_size: Window, *, min_samples: int | None = None, ddof: int = 1
    ) -> Self:
        """The variance."""
        return self._apply_rolling("var", window_size, min_samples, ddof=ddof)

    def rolling_std(
        self, window_size: Window, *, min_samples: int | None = None, ddof: int = 1
    ) -> Self:
        """The standard deviation; exactly 0 if all the values are equal."""
        return self._apply_rolling("std", window_size, min_samples, ddof=ddof)

    def rolling_zscore(
        self, window_size: Window, *, min_samples: int | None = None, ddof: int = 1
    ) -> Self:
        """How many standard deviations the value is above the mean."""
        return self._apply_rolling("zscore", window_size, min_samples, ddof=ddof)

    def rolling_skew(
        self, window_size: Window, *, bias: bool = True, min_samples: int | None = None
    ) -> Self:
        """The skewness. `bias=False` corrects for the sample's size, as pandas does."""
        return self._apply_rolling("skew", window_size, min_samples, bias=bool(bias))

    def rolling_kurtosis(
        self, window_size: Window, *, bias: bool = True, min_samples: int | None = None
    ) -> Self:
        """The excess kurtosis. `bias=False` corrects for the sample's size, as pandas does."""
        return self._apply_rolling("kurtosis", window_size, min_samples, bias=bool(bias))

    def rolling_min(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The lowest value."""
        return self._apply_rolling("min", window_size, min_samples)

    def rolling_max(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The highest value."""
        return self._apply_rolling("max", window_size, min_samples)

    def rolling_arg_min(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """How many rows, steps or time units ago the lowest value first occurred; 0 is now."""
        return self._apply_rolling("arg_min", window_size, min_samples)

    def rolling_arg_max(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """How many rows, steps or time units ago the highest value first occurred; 0 is now."""
        return self._apply_rolling("arg_max", window_size, min_samples)

    def rolling_median(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The median."""
        return self.rolling_quantile(0.5, window_size=window_size, min_samples=min_samples)

    def rolling_quantile(
        self, quantile: float, window_size: Window, *, min_samples: int | None = None
    ) -> Self:
        """A quantile, interpolated linearly between the two nearest values."""
        quantile = node.require_number("quantile", quantile, 0, 1)
        return self._apply_rolling("quantile", window_size, min_samples, quantile=quantile)

    def rolling_rank(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The value's rank, from 1 for the lowest. Ties share the mean of their ranks."""
        return self._apply_rolling("rank", window_size, min_samples)

    def rolling_slope(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The slope of the least-squares trend line, per row, step or time unit."""
        return self._apply_rolling("slope", window_size, min_samples)

    def rolling_rsquare(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """The share of the variance that the trend line explains."""
        return self._apply_rolling("rsquare", window_size, min_samples)

    def rolling_residual(self, window_size: Window, *, min_samples: int | None = None) -> Self:
        """How far the value is above the trend line."""
        return self._apply_rolling("residual", window_size, min_samples)

    def rolling_cov(
        self, other: Node, window_size: Window, *, min_samples: int | None = None, ddof: int = 1
    ) -> Self:
        """The covariance, over the rows on which both are present."""
        return self._apply_rolling("cov", window_size, min_samples, other, ddof=ddof)

    def rolling_corr(
        self, other: Node, window_size: Window, *, min_samples: int | None = None
    ) -> Self:
        """Pearson's correlation; missing if either is constant."""
        return self._apply_rolling("corr", window_size, min_samples, other)

    def rolling_beta(
        self, other: Node, window_size: Window, *, min_samples: int | None = None
    ) -> Self:
        """The slope of this on `other`: their covariance over the variance of `other`."""
        return self._apply_rolling("beta", window_size, min_samples, other)


class RunningMethods(RowMethods):
    def ewm_mean(
        self,
        *,
        com: float | None = None,
        span: float | None = None,
        half_life: float | Window | None = None,
        alpha: float | None = None,
        adjust: bool = True,
        min_samples: int = 1,
    ) -> Self:
        """The exponentially weighted mean. `half_life` may be rows, Steps(n) or a duration."""
        weighting = _build_ewm_arguments(com, span, half_life, alpha, adjust, min_samples)
        return self._apply("ewm_mean", self, **weighting)

    def ewm_cov(
        self,
        other: Node,
        *,
        com: float | None = None,
        span: float | None = None,
        half_life: float | Window | None = None,
        alpha: float | None = None,
        adjust: bool = True,
        bias: bool = False,
        min_samples: int = 1,
    ) -> Self:
        """The exponentially weighted covariance."""
        weighting = _build_ewm_arguments(com, span, half_life, alpha, adjust, min_samples)
        return self._apply("ewm_cov", self, other, bias=bool(bias), **weighting)

    def ewm_var(self, **weighting: Any) -> Self:
        """The exponentially weighted variance. Takes the keywords of `ewm_cov`."""
        return self.ewm_cov(self, **weighting)

    def ewm_std(self, **weighting: Any) -> Self:
        """The exponentially weighted standard deviation. Takes the keywords of `ewm_cov`."""
        return self.ewm_var(**weighting).sqrt()

    def cum_sum(self) -> Self:
        """The sum so far."""
        return self._apply("cum_sum", self)

    def cum_prod(self) -> Self:
        """The product so far."""
        return self._apply("cum_prod", self)

    def cum_min(self) -> Self:
        """The lowest value so far."""
        return self._apply("cum_min", self)

    def cum_max(self) -> Self:
        """The highest value so far."""
        return self._apply("cum_max", self)

    def cum_count(self) -> Self:
        """How many values so far were present."""
        return self._apply("cum_count", self)

    def cum_mean(self) -> Self:
        """The mean so far."""
        return self.cum_sum() / self.cum_count()

    def forward_fill(self, limit: Window | None = None) -> Self:
        """The latest value that was present, if it is at most `limit` old."""
        window = normalize_window(1 if limit is None else limit)
        return self._apply("forward_fill", self, window=window, is_limited=limit is not None)


class CrossMethods(RowMethods):
    def _apply_cs(self, name: str, by: Groups, *others: Node, **arguments: Any) -> Self:
        inputs = [self, *map(self._coerce, others)]
        return type(self)(OPERATORS[f"cs_{name}"], inputs, arguments, self._to_categories(by))

    def cs_sum(self, *, by: Groups = None) -> Self:
        """The sum; missing if no asset has a value."""
        return self._apply_cs("sum", by)

    def cs_count(self, *, by: Groups = None) -> Self:
        """How many assets have a value."""
        return self.is_not_null().cs_sum(by=by)

    def cs_mean(self, weights: Node | None = None, *, by: Groups = None) -> Self:
        """The mean, over the assets that have both a value and, if given, a weight."""
        if weights is None:
            return self._apply_cs("mean", by)
        return self._apply_cs("weighted_mean", by, weights)

    def cs_std(self, *, ddof: int = 1, by: Groups = None) -> Self:
        """The standard deviation."""
        return self._apply_cs("std", by, ddof=node.require_integer("ddof", ddof, 0))

    def cs_min(self, *, by: Groups = None) -> Self:
        """The lowest value."""
        return self._apply_cs("min", by)

    def cs_max(self, *, by: Groups = None) -> Self:
        """The highest value."""
        return self._apply_cs("max", by)

    def cs_rank(self, *, by: Groups = None) -> Self:
        """The rank over the count, in (0, 1]. Ties share the mean of their ranks."""
        return self._apply_cs("rank", by)

    def cs_demean(self, weights: Node | None = None, *, by: Groups = None) -> Self:
        """The value less `cs_mean`."""
        return self - self.cs_mean(weights, by=by)

    def cs_zscore(self, *, ddof: int = 1, by: Groups = None) -> Self:
        """How many standard deviations the value is above the mean."""
        return self.cs_demean(by=by) / self.cs_std(ddof=ddof, by=by)

    def cs_value(self, asset: AssetId | Sequence[AssetId]) -> Self:
        """The value of one named asset, for every asset; missing in steps that it misses."""
        return (self * self._apply("by_asset", values=[[normalize_asset_id(asset), 1.0]])).cs_max()


class ForecastMethods(RowMethods):
    def lead(self, n: int = 1) -> Self:
        """The value `n` steps after the forecast step. Only for covariates known in advance."""
        return type(self)(LEAD, [self], {"n": node.require_integer("n", n, 0)})

    def at_origin(self) -> Self:
        """The value at the forecast origin, where the target is read in any case."""
        return type(self)(AT_ORIGIN, [self])

    def seasonal_lag(self, season_length: int, cycles: int = 1) -> Self:
        """The latest value up to the origin that is a whole number of seasons before the forecast
        step. With `cycles=2`, the one a season before that."""
        arguments = {"season_length": season_length, "cycles": cycles}
        checked = {name: node.require_integer(name, value, 1) for name, value in arguments.items()}
        return type(self)(SEASONAL_LAG, [self], checked)


def _build_ewm_arguments(
    com: float | None,
    span: float | None,
    half_life: float | Window | None,
    alpha: float | None,
    adjust: bool,
    min_samples: int,
) -> dict[str, Any]:
    """Convert `com`, `span`, `half_life` or `alpha` to a decay factor per window."""
    rates = {"com": com, "span": span, "half_life": half_life, "alpha": alpha}
    if len(given := [name for name, rate in rates.items() if rate is not None]) != 1:
        raise WalkfoldError(
            f"Give exactly one of {', '.join(rates)}; got {' and '.join(given) or 'none'}."
        )
    window: Window = 1
    if com is not None:
        decay = 1 - 1 / (1 + node.require_number("com", com, 0))
    elif span is not None:
        decay = 1 - 2 / (1 + node.require_number("span", span, 1))
    elif alpha is not None:
        decay = 1 - node.require_number("alpha", alpha, 1e-12, 1)
    elif isinstance(half_life, str | timedelta):
        window, decay = normalize_window(half_life), 0.5
    else:
        if isinstance(half_life, Steps):
            window, half_life = Steps(1), half_life.count
        decay = 0.5 ** (1 / node.require_number("half_life", half_life, 1e-12))
    count = node.require_integer("min_samples", min_samples, 1)
    return {"window": window, "decay": decay, "adjust": bool(adjust), "min_samples": count}
