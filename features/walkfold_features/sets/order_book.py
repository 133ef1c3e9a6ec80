"""Features of the best bid and ask: spreads, imbalances and order flow."""

from walkfold_features.expr import Expr, col
from walkfold_features.expr.decorators import feature_set

WINDOWS = (3, 10)


@feature_set("order_book")
def order_book(
    bid_price: str = "bid_price",
    ask_price: str = "ask_price",
    bid_size: str = "bid_size",
    ask_size: str = "ask_size",
    session: str | None = "date_id",
) -> dict[str, Expr]:
    """Scale-free features of the top of the book. The columns default to Optiver's.

    Nothing reaches back across a change of `session`. Give None for a market that never closes.
    """
    book = col(bid_price), col(ask_price), col(bid_size), col(ask_size)
    bid, ask, bids, asks = book
    mid, depth, size_imbalance = (bid + ask) / 2, bids + asks, imbalance(bids, asks)
    flow = order_flow(*book)
    windowed = {"order_flow": flow / depth}
    for rows in WINDOWS:
        windowed |= {
            f"order_flow{rows}": flow.rolling_sum(rows) / depth.rolling_mean(rows),
            f"size_imbalance_mean{rows}": size_imbalance.rolling_mean(rows),
            f"mid_return{rows}": mid.pct_change(rows),
            f"depth_ratio{rows}": depth / depth.rolling_mean(rows),
        }
    if session:
        windowed = {name: feature.restart_on(session) for name, feature in windowed.items()}
    return {
        "relative_spread": (ask - bid) / mid,
        "size_imbalance": size_imbalance,
        "size_imbalance_excess": size_imbalance.cs_demean(),
        "microprice_premium": microprice(*book) / mid - 1,
        **windowed,
    }


def imbalance(buying: Expr, selling: Expr) -> Expr:
    """From -1, all selling, to 1, all buying."""
    return (buying - selling) / (buying + selling)


def microprice(bid: Expr, ask: Expr, bid_size: Expr, ask_size: Expr) -> Expr:
    """The price between bid and ask that leans away from the larger queue."""
    return (bid * ask_size + ask * bid_size) / (bid_size + ask_size)


def order_flow(bid: Expr, ask: Expr, bid_size: Expr, ask_size: Expr) -> Expr:
    """Cont, Kukanov and Stoikov's order flow imbalance: net buying interest since the last row."""
    bid_change, ask_change = bid.diff(), ask.diff()
    buying = (bid_change >= 0) * bid_size - (bid_change <= 0) * bid_size.shift()
    selling = (ask_change <= 0) * ask_size - (ask_change >= 0) * ask_size.shift()
    return buying - selling
