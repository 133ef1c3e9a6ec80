"""Writes a generated market in each preset's layout. Each asset's own returns partly revert."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

DRIFT_DECAY = np.exp(-1 / 20)
"""The fraction of an asset's accumulated shocks that remains after a step."""
REVERSION = 0.03
"""The fraction of the accumulated shocks that reverts in each step."""
START = 1_600_000_020
HORIZON = 16
BETA_WINDOW = 3750
BLOCK_STEPS = 50_000
SUPPLEMENT_STEPS = 120
EXAMPLE_STEPS = 4
WriteResult = tuple[int, None]
OPTIVER_STEPS_PER_DAY = 55
JANE_STREET_STEPS_PER_DAY = 20
HULL_FEATURES = {"D": 9, "E": 20, "I": 9, "M": 18, "P": 13, "S": 12, "V": 13}


@dataclass(frozen=True)
class MarketChunk:
    """Consecutive time steps. Each array is [steps, assets]."""

    price: np.ndarray
    drift: np.ndarray
    """The expected return of the next step. It shrinks by `DRIFT_DECAY` with each step after."""

    def compute_expected_return(self, first: int, last: int) -> np.ndarray:
        """Return the best forecast of the return from `first` steps ahead to `last` steps ahead."""
        return self.drift * (DRIFT_DECAY ** np.arange(first, last)).sum()


class Market:
    def __init__(
        self, rng: np.random.Generator, assets: int, signal: bool, volatility: float = 1e-3
    ) -> None:
        self._rng = rng
        self._reversion = REVERSION * signal
        self._market_volatility = volatility
        self._beta = rng.uniform(0.7, 1.3, assets)
        self._volatility = volatility * rng.uniform(0.8, 1.5, assets)
        self._log_price = rng.uniform(0, 8, assets)
        self._accumulated_shocks = np.zeros((1, assets))

    def simulate_steps(self, steps: int) -> MarketChunk:
        shocks = self._rng.standard_normal((steps, len(self._beta))) * self._volatility
        market = self._rng.standard_normal((steps, 1)) * self._market_volatility
        accumulated = np.vstack([self._accumulated_shocks, shocks])
        for previous, current in pairwise(accumulated):
            current += DRIFT_DECAY * previous
        drift = -self._reversion * accumulated
        log_price = self._log_price + np.cumsum(self._beta * market + shocks + drift[:-1], axis=0)
        self._accumulated_shocks, self._log_price = accumulated[-1:], log_price[-1]
        return MarketChunk(np.exp(log_price), drift[1:])


def shift_backward(values: np.ndarray, steps: int) -> np.ndarray:
    """Return each step's values from `steps` later, NaN past the end."""
    later = np.full(values.shape, np.nan)
    later[: max(len(values) - steps, 0)] = values[steps:]
    return later


def write_g_research(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 20_000, assets: int = 14
) -> tuple[int, float]:
    weights = np.log(rng.integers(3, 400, assets))
    ids = rng.permutation(assets)  # The real file does not list assets in order either.
    names = [f"Generated coin {asset}" for asset in ids]
    details = pl.DataFrame({"Asset_ID": ids, "Weight": weights, "Asset_Name": names})
    details.write_csv(directory / "asset_details.csv")

    rows, time, moments = 0, START, np.zeros((3, 3))
    with (directory / "train.csv").open("wb") as file:
        for close, target, best in _iter_labeled_blocks(rng, signal, steps, weights):
            step_lengths = np.where(rng.random(len(close)) < 1e-4, rng.integers(2, 90), 1)
            times = time + 60 * np.cumsum(step_lengths)
            bars = _build_bars(rng, times, ids, close, target)
            bars.write_csv(file, include_header=not rows)
            rows, time = rows + len(bars), times[-1]
            moments += _compute_moments(target, best, weights)
    _write_example_files(directory, bars)
    mean = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - np.outer(mean, mean)
    std = np.sqrt(covariance.diagonal().prod())
    return rows, float(covariance[0, 1] / std) if std > 0 else 0.0


def _iter_labeled_blocks(
    rng: np.random.Generator, signal: bool, steps: int, weights: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield closes, targets and expected targets, each [steps, assets]."""
    assets = len(weights)
    market = Market(rng, assets, signal)
    listed = np.where(np.arange(assets) % 5 == 4, rng.uniform(0.05, 0.3, assets) * steps, 0)
    gap_probability = np.where(np.arange(assets) % 7 == 6, 0.02, 2e-6)
    close = drift = np.empty((0, assets))
    generated_steps = 0
    for start in range(0, steps, BLOCK_STEPS):
        stop = min(start + BLOCK_STEPS, steps)
        step = np.arange(generated_steps, min(stop + HORIZON, steps))[:, None]
        if len(step):
            new = market.simulate_steps(len(step))
            traded = (step >= listed) & (rng.random(new.price.shape) >= gap_probability)
            history_steps = BETA_WINDOW + HORIZON
            close = np.vstack(
                [close[-history_steps:], np.where(traded, _round_price(new.price), np.nan)]
            )
            drift = np.vstack([drift[-history_steps:], new.drift])
            generated_steps += len(step)
        target, best = _compute_residuals(MarketChunk(close, drift), weights)
        block = slice(len(close) - (generated_steps - start), len(close) - (generated_steps - stop))
        yield close[block], target[block], best[block]


def _compute_residuals(chunk: MarketChunk, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    returns = shift_backward(chunk.price, HORIZON) / shift_backward(chunk.price, 1) - 1
    expected = np.where(np.isnan(returns), np.nan, chunk.compute_expected_return(1, HORIZON))

    def compute_market_return(values: np.ndarray) -> np.ndarray:
        return (np.nan_to_num(values) @ weights / weights.sum())[:, None]

    def compute_window_sums(values: np.ndarray) -> np.ndarray:
        frame = pl.from_numpy(values, orient="row").fill_nan(None)
        return frame.select(pl.all().rolling_sum(BETA_WINDOW)).to_numpy()

    market = compute_market_return(returns)
    beta = np.nan_to_num(
        compute_window_sums(returns * market) / compute_window_sums(market * market)
    )
    return returns - beta * market, expected - beta * compute_market_return(expected)


def _compute_moments(target: np.ndarray, best: np.ndarray, weights: np.ndarray) -> np.ndarray:
    step, asset = np.nonzero(~np.isnan(target))
    terms = np.array([np.ones(len(step)), target[step, asset], best[step, asset]])
    return (terms * weights[asset]) @ terms.T


def _round_price(price: np.ndarray) -> np.ndarray:
    return np.round(price, 8)


def _build_bars(
    rng: np.random.Generator,
    times: np.ndarray,
    ids: np.ndarray,
    closes: np.ndarray,
    targets: np.ndarray,
) -> pl.DataFrame:
    step, asset = np.nonzero(~np.isnan(closes))
    close, rows = closes[step, asset], len(step)
    previous = closes[np.maximum(step - 1, 0), asset]
    open_ = np.where(np.isnan(previous), close, previous)
    high = np.maximum(open_, close) * (1 + rng.exponential(3e-4, rows))
    low = np.minimum(open_, close) * (1 - rng.exponential(3e-4, rows))
    count = np.ceil(rng.lognormal(4, 1, rows))
    volume, vwap = count * rng.lognormal(6, 0.5, rows) / close, (high + low + close) / 3
    has_no_trades = rng.random(rows) < 2e-5
    volume[has_no_trades], vwap[has_no_trades] = (
        0,
        rng.choice([np.nan, np.inf, -np.inf], has_no_trades.sum()),
    )
    prices = {"Open": open_, "High": _round_price(high), "Low": _round_price(low), "Close": close}
    return pl.DataFrame(
        {"timestamp": times[step], "Asset_ID": ids[asset], "Count": count}
        | prices
        | {
            "Volume": _round_price(volume),
            "VWAP": _round_price(vwap),
            "Target": targets[step, asset],
        },
        nan_to_null=True,
    )


def _write_example_files(directory: Path, bars: pl.DataFrame) -> None:
    """As in the real competition, the supplement and the example repeat training rows."""
    step = pl.col("timestamp").rank("dense") - 1
    supplement = bars.filter(step > step.max().cast(pl.Int64) - SUPPLEMENT_STEPS)
    supplement.write_csv(directory / "supplemental_train.csv")
    example = supplement.filter(step < EXAMPLE_STEPS).drop("Target")
    example = example.with_columns(group_num=step, row_id=pl.int_range(pl.len()))
    example.write_csv(directory / "example_test.csv")
    submission = example.select("group_num", "row_id", Target=0)
    submission.write_csv(directory / "example_sample_submission.csv")


def write_optiver(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 1650, assets: int = 20
) -> WriteResult:
    price = Market(rng, assets, signal, volatility=3e-4).simulate_steps(steps + 6).price
    returns = (price[6:] / price[:-6] - 1) * 1e4
    step = np.arange(steps)[:, None]
    day, second = step // OPTIVER_STEPS_PER_DAY, step % OPTIVER_STEPS_PER_DAY * 10
    wap = price[:steps] / price[day.ravel() * OPTIVER_STEPS_PER_DAY]

    def perturb_price(std: float) -> np.ndarray:
        return wap * (1 + rng.normal(0, std, wap.shape))

    def sample_size(scale: float) -> np.ndarray:
        return rng.lognormal(scale, 1, wap.shape).round(2)

    rows = _build_long_frame(
        rng,
        {"stock_id": np.arange(assets), "date_id": day, "seconds_in_bucket": second},
        {
            "imbalance_size": sample_size(13),
            "imbalance_buy_sell_flag": rng.integers(-1, 2, wap.shape),
        },
        {"reference_price": perturb_price(1e-4), "matched_size": sample_size(16)},
        {
            name: np.where(second < 300, np.nan, perturb_price(1e-3))
            for name in ("far_price", "near_price")
        },
        {"bid_price": wap - 1e-4, "bid_size": sample_size(10), "ask_price": wap + 1e-4},
        {"ask_size": sample_size(10), "wap": wap},
        {"target": returns - returns.mean(axis=1, keepdims=True), "time_id": step},
    )
    row_id = pl.format("{}_{}_{}", "date_id", "seconds_in_bucket", "stock_id")
    return _save_frame(rows.with_columns(row_id=row_id), directory / "train.csv")


def write_jpx(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 500, assets: int = 60
) -> WriteResult:
    price = Market(rng, assets, signal, volatility=0.01).simulate_steps(steps).price
    factor = np.where(rng.random(price.shape) < 1e-3, 0.5, 1.0)
    close = price * np.cumprod(factor, axis=0) / factor
    open_ = close * (1 + rng.normal(0, 0.005, close.shape))
    days = np.busday_offset([date(2019, 1, 4)], np.arange(steps))[:, None]
    rows = _build_long_frame(
        rng,
        {"Date": days, "SecuritiesCode": 1301 + 7 * np.arange(assets), "Open": open_},
        {"High": np.maximum(open_, close) * 1.004, "Low": np.minimum(open_, close) * 0.996},
        {"Close": close, "Volume": rng.integers(100, 10**6, close.shape)},
        {"AdjustmentFactor": factor},
        {"ExpectedDividend": np.where(rng.random(close.shape) < 0.01, close / 100, np.nan)},
        {
            "SupervisionFlag": np.array(False),
            "Target": shift_backward(price, 2) / shift_backward(price, 1) - 1,
        },
    )
    row_id = pl.format("{}_{}", pl.col("Date").dt.to_string("%Y%m%d"), "SecuritiesCode")
    return _save_frame(
        rows.select(row_id.alias("RowId"), pl.all()), directory / "train_files/stock_prices.csv"
    )


def write_ubiquant(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 200, assets: int = 40
) -> WriteResult:
    market = Market(rng, assets, signal).simulate_steps(steps + 5)
    returns = (market.price[5:] / market.price[:-5] - 1) * 400
    times = np.cumsum(rng.choice([1, 1, 1, 2], steps))[:, None]
    rows = _build_long_frame(
        rng,
        {"time_id": times, "investment_id": np.arange(assets), "target": returns},
        _generate_anonymous_features(rng, market, steps, [f"f_{index}" for index in range(300)]),
    )
    row_id = pl.format("{}_{}", "time_id", "investment_id").alias("row_id")
    return _save_frame(rows.select(row_id, pl.all()), directory / "train.csv")


def write_jane_street(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 1200, assets: int = 12
) -> WriteResult:
    market = Market(rng, assets, signal).simulate_steps(steps + 9)
    day, time = np.divmod(np.arange(steps)[:, None], JANE_STREET_STEPS_PER_DAY)
    returns = (shift_backward(market.price, index + 1) / market.price - 1 for index in range(9))
    rows = _build_long_frame(
        rng,
        {"date_id": day.astype(np.int16), "time_id": time.astype(np.int16)},
        {"symbol_id": np.arange(assets, dtype=np.int8 if assets < 128 else np.int32)},
        {"weight": rng.uniform(0.5, 4, assets).astype(np.float32)},
        _generate_anonymous_features(
            rng, market, steps, [f"feature_{index:02}" for index in range(79)]
        ),
        {
            f"responder_{n}": (250 * r[:steps]).clip(-5, 5).astype(np.float32)
            for n, r in enumerate(returns)
        },
    )
    for (part,), partition in rows.group_by(pl.col("date_id") // 30, maintain_order=True):
        _save_frame(
            partition, directory / "train.parquet" / f"partition_id={part}" / "part-0.parquet"
        )
    return len(rows), None


def write_hull(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 3000, assets: int = 1
) -> WriteResult:
    """The competition has one series, however many `assets` are asked for."""
    market = Market(rng, 1, signal, volatility=0.006).simulate_steps(steps + 1)
    returns = market.price[1:] / market.price[:-1] - 1 + 4e-4
    names = sorted(f"{kind}{n + 1}" for kind, count in HULL_FEATURES.items() for n in range(count))
    step, risk_free_rate = np.arange(steps)[:, None], np.full((steps, 1), 1e-4)
    features = {
        name: (values > 1).astype(int)
        if name[0] == "D"
        else np.where(step < steps // 20, np.nan, values)
        for name, values in _generate_anonymous_features(rng, market, steps, names).items()
    }
    outcomes = {"forward_returns": returns, "risk_free_rate": risk_free_rate}
    outcomes["market_forward_excess_returns"] = returns - risk_free_rate
    return _save_frame(
        _build_long_frame(None, {"date_id": step}, features, outcomes), directory / "train.csv"
    )


def write_mitsui(
    directory: Path, rng: np.random.Generator, signal: bool, steps: int = 500, assets: int = 40
) -> WriteResult:
    series = [f"Generated_{index}_Close" for index in range(assets // 2 + 2)]
    price = Market(rng, len(series), signal, volatility=0.01).simulate_steps(steps).price
    price[rng.random(price.shape) < 0.02] = np.nan  # Holidays.
    pairs, labels = [], {}
    for index in range(assets):
        lag, legs = (
            1 + 4 * index // assets,
            rng.permutation(len(series))[: 1 + bool(index % 10)],
        )
        moves = np.log(shift_backward(price[:, legs], lag + 1) / shift_backward(price[:, legs], 1))
        labels[f"target_{index}"] = moves[:, 0] - moves[:, 1:].sum(axis=1)
        pairs.append((f"target_{index}", lag, " - ".join(series[leg] for leg in legs)))
    dates = {"date_id": np.arange(steps)}
    _save_frame(
        pl.DataFrame(pairs, ["target", "lag", "pair"], orient="row"), directory / "target_pairs.csv"
    )
    _save_frame(pl.DataFrame(dates | labels, nan_to_null=True), directory / "train_labels.csv")
    prices = dict(zip(series, price.T, strict=True))
    _save_frame(pl.DataFrame(dates | prices, nan_to_null=True), directory / "train.csv")
    return steps * assets, None


def _generate_anonymous_features(
    rng: np.random.Generator, market: MarketChunk, steps: int, names: list[str]
) -> dict[str, np.ndarray]:
    """Return noise features, every tenth of which also contains the drift."""
    drift = market.drift[:steps] / (market.drift.std() or 1)
    return {
        name: (rng.standard_normal(drift.shape) + drift * (index % 10 == 9)).astype(np.float32)
        for index, name in enumerate(names)
    }


def _build_long_frame(
    dropout_rng: np.random.Generator | None, *groups: dict[str, np.ndarray]
) -> pl.DataFrame:
    """Flatten arrays that broadcast to [steps, assets]. `dropout_rng` drops 1% of the rows."""
    columns = {name: values for group in groups for name, values in group.items()}
    grids = np.broadcast_arrays(*columns.values())
    present = (
        dropout_rng.random(grids[0].shape) > 0.01 if dropout_rng else np.full(grids[0].shape, True)
    )
    return pl.DataFrame(
        [grid[present] for grid in grids], list(columns), orient="col", nan_to_null=True
    )


def _save_frame(rows: pl.DataFrame, path: Path) -> WriteResult:
    path.parent.mkdir(parents=True, exist_ok=True)
    (rows.write_parquet if path.suffix == ".parquet" else rows.write_csv)(path)
    return len(rows), None
