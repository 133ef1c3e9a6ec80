"""The built-in feature sets match TA-Lib and pandas implementations of the published formulas."""

import numpy as np
import pandas as pd
import pytest
import talib
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats

from walkfold_features import FEATURE_SETS, FeatureSet
from walkfold_features.check import check_features
from walkfold_features.sets.indicators import indicators
from walkfold_features.sets.market import market
from walkfold_features.sets.order_book import order_book
from walkfold_features.sets.price import build_alpha158_features

STEPS, ASSETS = 400, 3


@pytest.fixture(scope="module")
def bars():
    """Prices are rounded to a tick, so that ties occur. One row in twenty is absent."""
    random = np.random.default_rng(0)
    shape = (STEPS, ASSETS)
    moves = random.normal(0, 0.01, shape) + random.normal(0, 0.01, (STEPS, 1))
    close = (100 * np.exp(moves.cumsum(axis=0))).round(1)
    start = close + random.integers(-9, 10, shape) / 10
    columns = {
        "Open": start,
        "High": np.maximum(start, close) + random.integers(1, 9, shape) / 10,
        "Low": np.minimum(start, close) - random.integers(0, 9, shape) / 10,
        "Close": close,
        "VWAP": (start + close) / 2,
        "Volume": random.integers(1, 500, shape),
        "bid_price": close.round(),
        "ask_price": close.round() + random.integers(1, 3, shape),
        "bid_size": random.integers(1, 99, shape),
        "ask_size": random.integers(1, 99, shape),
    }
    time, asset = np.divmod(np.arange(STEPS * ASSETS), ASSETS)
    frame = pd.DataFrame({name: values.ravel().astype(float) for name, values in columns.items()})
    frame = frame.assign(time=time, asset=asset, date_id=time // 50, weight=asset + 1.0)
    return frame[random.random(len(frame)) > 0.05]


def compute_features(features, bars):
    values = FeatureSet(features, "time", "asset").stream(dtype=np.float64).update(bars)
    return pd.DataFrame(values, bars.index, list(features))


def apply_per_group(bars, by, reference):
    return pd.concat(pd.DataFrame(reference(rows), rows.index) for _, rows in bars.groupby(by))


def assert_frames_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_like=True, rtol=1e-7, atol=1e-9)


def compute_reference_indicators(rows):
    o, h, low, c = (rows[name].to_numpy() for name in ("Open", "High", "Low", "Close"))
    line = talib.EMA(c, 12) - talib.EMA(c, 26)
    upper, middle, lower = talib.BBANDS(c, 20)
    up, down, body = np.log(h / o), np.log(low / o), np.log(c / o)
    return {
        "rsi14": talib.RSI(c, 14),
        "macd": line / c,
        "macd_signal": talib.EMA(line, 9) / c,
        "macd_histogram": (line - talib.EMA(line, 9)) / c,
        "bollinger_position": (c - lower) / (upper - lower),
        "bollinger_width": (upper - lower) / middle,
        "atr14": talib.NATR(h, low, c, 14) / 100,
        "hull16": talib.WMA(2 * talib.WMA(c, 8) - talib.WMA(c, 16), 4) / c - 1,
        "body": 1 - o / c,
        "upper_shadow": (h - np.maximum(o, c)) / c,
        "lower_shadow": (np.minimum(o, c) - low) / c,
        "close_location": ((c - low) - (h - c)) / (h - low),
        "parkinson20": np.sqrt(talib.SMA((up - down) ** 2, 20) / np.log(16)),
        "garman_klass20": np.sqrt(talib.SMA((up - down) ** 2 / 2 - np.log(4 / np.e) * body**2, 20)),
        "rogers_satchell20": np.sqrt(talib.SMA(up * (up - body) + down * (down - body), 20)),
    }


def test_indicators_equal_talib(bars):
    assert_frames_close(
        compute_features(indicators(), bars),
        apply_per_group(bars, "asset", compute_reference_indicators),
    )


def test_macd_converges_to_talibs_which_starts_its_fast_average_later(bars):
    rows = bars[bars.asset == 0]
    actual = compute_features(indicators(), rows)[["macd", "macd_signal", "macd_histogram"]]
    expected = np.column_stack(talib.MACD(rows.Close.to_numpy())) / rows[["Close"]].to_numpy()
    np.testing.assert_allclose(actual[200:], expected[200:], atol=1e-12)


def apply_rolling(series, window, statistic):
    values = statistic(sliding_window_view(series.to_numpy(), window))
    return pd.Series(values, series.index[window - 1 :]).reindex(series.index)


def compute_rolling_corr(x, y, window):
    others = sliding_window_view(y.to_numpy(), window)
    return apply_rolling(
        x, window, lambda windows: stats.pearsonr(windows, others, axis=1).statistic
    )


def compute_reference_window(rows, window):
    h, low, c, v = rows.High, rows.Low, rows.Close, rows.Volume
    top, bottom = h.rolling(window).max(), low.rolling(window).min()
    peak = apply_rolling(h, window, lambda windows: windows.argmax(axis=1) + 1)
    trough = apply_rolling(low, window, lambda windows: windows.argmin(axis=1) + 1)
    weighted = (c / c.shift() - 1).abs() * v
    features = {
        "ROC": c.shift(window) / c,
        "MA": c.rolling(window).mean() / c,
        "STD": c.rolling(window).std() / c,
        "BETA": talib.LINEARREG_SLOPE(c, window) / c,
        "RSQR": compute_rolling_corr(c, pd.Series(range(len(c))), window) ** 2,
        "RESI": (c - talib.LINEARREG(c, window)) / c,
        "MAX": top / c,
        "MIN": bottom / c,
        "QTLU": c.rolling(window).quantile(0.8) / c,
        "QTLD": c.rolling(window).quantile(0.2) / c,
        "RANK": c.rolling(window).rank(pct=True),
        "RSV": (c - bottom) / (top - bottom + 1e-12),
        "IMAX": peak / window,
        "IMIN": trough / window,
        "IMXD": (peak - trough) / window,
        "CORR": compute_rolling_corr(c, np.log(v + 1), window),
        "CORD": compute_rolling_corr(c / c.shift(), np.log(v / v.shift() + 1), window),
        "CNTP": np.sign(c.diff()).clip(lower=0).rolling(window).mean(),
        "CNTN": -np.sign(c.diff()).clip(upper=0).rolling(window).mean(),
        "CNTD": np.sign(c.diff()).rolling(window).mean(),
        "VMA": v.rolling(window).mean() / (v + 1e-12),
        "VSTD": v.rolling(window).std() / (v + 1e-12),
        "WVMA": weighted.rolling(window).std() / (weighted.rolling(window).mean() + 1e-12),
    }
    for prefix, change in {"SUM": c.diff(), "VSUM": v.diff()}.items():
        parts = {"P": np.maximum(change, 0), "N": np.maximum(-change, 0), "D": change}
        total = change.abs().rolling(window).sum() + 1e-12
        features |= {
            prefix + name: part.rolling(window).sum() / total for name, part in parts.items()
        }
    return {f"{name}{window}": values for name, values in features.items()}


def compute_reference_alpha158(rows):
    o, h, low, c = rows.Open, rows.High, rows.Low, rows.Close
    features = {
        "KMID": (c - o) / o,
        "KLEN": (h - low) / o,
        "KMID2": (c - o) / (h - low + 1e-12),
        "KUP": (h - np.maximum(o, c)) / o,
        "KUP2": (h - np.maximum(o, c)) / (h - low + 1e-12),
        "KLOW": (np.minimum(o, c) - low) / o,
        "KLOW2": (np.minimum(o, c) - low) / (h - low + 1e-12),
        "KSFT": (2 * c - h - low) / o,
        "KSFT2": (2 * c - h - low) / (h - low + 1e-12),
    }
    features |= {f"{name.upper()}0": rows[name] / c for name in ("Open", "High", "Low", "VWAP")}
    for window in (5, 10, 20, 30, 60):
        features |= compute_reference_window(rows, window)
    return features


def test_alpha158_equals_the_published_formulas(bars):
    assert len(build_alpha158_features()) == 158
    assert_frames_close(
        compute_features(build_alpha158_features(), bars),
        apply_per_group(bars, "asset", compute_reference_alpha158),
    )


@pytest.mark.parametrize("weight", [None, "weight"])
def test_market_equals_a_calculation_on_the_wide_table(bars, weight):
    prices = np.log(bars.pivot(index="time", columns="asset", values="Close"))
    weights = prices.columns.to_numpy() + 1.0 if weight else 1.0

    def broadcast_to_assets(series):
        return pd.DataFrame(dict.fromkeys(prices.columns, series))

    def compute_market_mean(wide):
        return broadcast_to_assets(
            (wide * weights).sum(axis=1) / (wide.notna() * weights).sum(axis=1)
        )

    returns = prices.diff()
    market_returns = compute_market_mean(returns).where(returns.notna())
    beta = returns.rolling(240, 60).cov(market_returns) / market_returns.rolling(240, 60).var()
    wide = {
        "market_beta": beta,
        "market_correlation": returns.rolling(240, 60).corr(market_returns),
    }
    for steps in (1, 5, 15, 60):
        returns = prices.diff(steps)
        wide |= {
            f"market_return{steps}": compute_market_mean(returns),
            f"excess_return{steps}": returns - compute_market_mean(returns),
            f"residual_return{steps}": returns - beta * compute_market_mean(returns),
            f"return_rank{steps}": returns.rank(axis=1, pct=True),
            f"dispersion{steps}": broadcast_to_assets(returns.std(axis=1)),
            f"breadth{steps}": broadcast_to_assets(np.sign(returns).mean(axis=1)),
        }
    expected = {name: table.to_numpy()[bars.time, bars.asset] for name, table in wide.items()}
    assert_frames_close(
        compute_features(market(weight=weight), bars), pd.DataFrame(expected, bars.index)
    )


def compute_reference_order_book(rows):
    bid, ask, bids, asks = rows.bid_price, rows.ask_price, rows.bid_size, rows.ask_size
    mid, depth = (bid + ask) / 2, bids + asks
    imbalance = 2 * bids / depth - 1
    added_bids = np.select([bid.diff() > 0, bid.diff() < 0], [bids, -bids.shift()], bids.diff())
    added_asks = np.select([ask.diff() < 0, ask.diff() > 0], [asks, -asks.shift()], asks.diff())
    flow = pd.Series(added_bids - added_asks, rows.index)
    features = {
        "relative_spread": (ask - bid) / mid,
        "size_imbalance": imbalance,
        "microprice_premium": imbalance * (ask - bid) / 2 / mid,
        "order_flow": flow / depth,
    }
    for n in (3, 10):
        features |= {
            f"order_flow{n}": flow.rolling(n).sum() / depth.rolling(n).mean(),
            f"size_imbalance_mean{n}": imbalance.rolling(n).mean(),
            f"mid_return{n}": mid / mid.shift(n) - 1,
            f"depth_ratio{n}": depth / depth.rolling(n).mean(),
        }
    return features


@pytest.mark.parametrize("session", [None, "date_id"])
def test_order_book_equals_its_definitions_within_each_session(bars, session):
    expected = apply_per_group(
        bars, ["asset", session] if session else "asset", compute_reference_order_book
    )
    imbalance = expected.size_imbalance
    expected["size_imbalance_excess"] = imbalance - imbalance.groupby(bars.time).transform("mean")
    assert_frames_close(compute_features(order_book(session=session), bars), expected)


def test_the_sets_combine_and_pass_the_check(bars):
    names = ["notebook", "default", "indicators", "market", "order_book", "alpha158"]
    report = check_features(FeatureSet(names, "time", "asset", "s"), bars)
    checked = {name for each in names[2:] for name in FEATURE_SETS[each]()}
    assert [fault.message for fault in report.faults if fault.feature in checked] == []
