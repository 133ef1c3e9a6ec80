"""The process-wide thread count, and the partitioning of a batch among that many threads.

Partitions are by feature, asset, series or time step, with equal results. Each thread has its own
executor and never synchronizes, so shared intermediates are recomputed.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from walkfold_features.engine.executor import PlanExecutor, RowBatch, execute_blocks, sort_by_time
from walkfold_features.engine.plan import Plan, get_call_name, get_computed_children, has_step_clock
from walkfold_features.engine.state import StreamState
from walkfold_features.expr.node import Node, walk_graph

MIN_THREADED_ROWS = 50_000  # Below this row count, building subplans costs more than it saves.
MAX_THREADS = 8
ASSETS_PER_SLICE = 96
MIN_SLICED_STATE_BYTES = 32 * 2**10  # The state per asset that justifies regrouping the rows.
MIN_SLICED_COST = 15  # The plan cost that justifies regrouping the rows to use idle threads.
MIN_SERIES_ROWS = 20
_subplan_cache: WeakKeyDictionary[Plan, dict[int, list[Plan]]] = WeakKeyDictionary()
_active_limits: list[int] = []


def get_thread_count() -> int:
    """Return the lowest active limit, or else the cores that affinity and cgroups allow."""
    import joblib

    return min(_active_limits, default=0) or joblib.cpu_count()


@contextmanager
def limit_thread_count(thread_count: int | None) -> Iterator[None]:
    """Set the result of `get_thread_count` in the whole process. None keeps the current one."""
    limit = thread_count or get_thread_count()
    _active_limits.append(limit)
    try:
        yield
    finally:
        _active_limits.remove(limit)


def get_engine_thread_count() -> int:
    """Return the configured thread count, capped by NUMBA_NUM_THREADS and `MAX_THREADS`."""
    from numba import config

    return min(get_thread_count(), config.NUMBA_NUM_THREADS, MAX_THREADS)


def choose_thread_count(row_count: int) -> int:
    return get_engine_thread_count() if row_count >= MIN_THREADED_ROWS else 1


def run_concurrently(tasks: Sequence[Callable[[], None]]) -> None:
    """Run the first task on the calling thread, since two new threads may start on one core."""
    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = [pool.submit(task) for task in tasks[1:]]
        tasks[0]()
        for future in futures:
            future.result()


def partition_plan(plan: Plan, row_count: int) -> list[Plan]:
    """Return one subplan per thread, or [] if a single thread is used."""
    if (thread_count := min(choose_thread_count(row_count), len(plan.outputs))) < 2:
        return []
    subplans = _subplan_cache.setdefault(plan, {})
    if thread_count not in subplans:
        subplans[thread_count] = _split_by_cost(plan, thread_count)
    return subplans[thread_count]


def execute_subplans(
    state: StreamState, plans: list[Plan], rows: RowBatch, out: np.ndarray
) -> None:
    assigned: set[str] = set()
    executors = [PlanExecutor(state.split_state(plan, assigned)) for plan in plans]
    tasks = [partial(execute_blocks, executor, rows, out, state.plan) for executor in executors]
    run_concurrently(tasks)
    for executor in executors:
        state.merge_state(executor.state)


def find_sliceable_outputs(state: StreamState, rows: RowBatch) -> dict[int, Node]:
    """Return the outputs that `execute_asset_slices` can compute, if slicing is faster."""
    outputs, assets = state.plan.outputs, len(_get_last_step_codes(rows))
    state_bytes = sum(memory.count_bytes(1) for memory in state.operator_states.values())
    is_wide = assets > ASSETS_PER_SLICE and state_bytes >= MIN_SLICED_STATE_BYTES
    has_idle_threads = len(outputs) < choose_thread_count(len(rows.times)) <= assets
    if not (is_wide or (has_idle_threads and state.plan.cost >= MIN_SLICED_COST)):
        return {}
    cross_asset = {n.digest for n in _list_nodes(outputs) if _depends_on_other_assets(n)}
    unsliced = _find_dependents(outputs, cross_asset)
    # Outputs that share a window with an unsliced output stay with it, to compute it once.
    if needed := set(map(get_call_name, _list_nodes(unsliced))) & state.operator_states.keys():
        windows = {node.digest for node in _list_nodes(outputs) if get_call_name(node) in needed}
        unsliced |= _find_dependents(outputs, windows)
    return {column: root for column, root in outputs.items() if column not in unsliced}


def execute_asset_slices(state: StreamState, rows: RowBatch, out: np.ndarray) -> None:
    """Compute `ASSETS_PER_SLICE` assets at a time, so that their state fits in the CPU cache."""
    codes = np.sort(_get_last_step_codes(rows))
    asset_groups = np.array_split(codes, min(get_engine_thread_count(), len(codes)))
    bounds = [None, *(group[0] for group in asset_groups[1:]), None]

    def execute_group(thread_index: int) -> None:
        executor = PlanExecutor(state.create_empty(state.plan))
        indices = _find_rows_in_range(rows.codes, bounds[thread_index], bounds[thread_index + 1])
        edges = asset_groups[thread_index][ASSETS_PER_SLICE::ASSETS_PER_SLICE]
        for chunk in _split_rows(indices, rows.codes, edges):
            executor.state.reset_series()
            executor.bind_state()
            execute_blocks(executor, rows.take_rows(chunk), out, state.plan)

    # Every slice writes to all output pages, so fault each page in once beforehand.
    pages = out.ravel("K")[:: mmap.PAGESIZE // out.itemsize]
    run_concurrently([partial(group.fill, 0) for group in np.array_split(pages, len(asset_groups))])
    run_concurrently([partial(execute_group, index) for index in range(len(asset_groups))])


def find_series_starts(plan: Plan, rows: RowBatch) -> np.ndarray | None:
    """Return each series' first row if series are contiguous and all windows count rows."""
    codes, times = rows.codes, rows.times
    if len(codes) < MIN_SERIES_ROWS or (codes[:MIN_SERIES_ROWS] != codes[0]).any():
        return None
    if any(call.clock or call.operator.scope == "section" for call in plan.calls):
        return None
    changes = codes[1:] != codes[:-1]
    starts = np.append(0, np.flatnonzero(changes) + 1)
    is_contiguous = len(np.unique(codes[starts])) == len(starts) > 1
    return starts if is_contiguous and ((times[1:] > times[:-1]) | changes).all() else None


def execute_by_series(
    state: StreamState, rows: RowBatch, starts: np.ndarray, out: np.ndarray
) -> None:
    def execute_chunk(rows: RowBatch, out: np.ndarray) -> None:
        executor = PlanExecutor(state.create_empty(state.plan))
        executor.add_assets(np.sort(rows.codes[np.append(True, rows.codes[1:] != rows.codes[:-1])]))
        # Any increasing times give the same values, so the rows need no sorting.
        execute_blocks(executor, rows._replace(times=np.arange(len(rows.times))), out, state.plan)

    indices = starts[starts.searchsorted(_compute_split_indices(len(out)), "right") - 1]
    _execute_chunks(execute_chunk, rows, out, indices)


def execute_by_steps(state: StreamState, rows: RowBatch, out: np.ndarray) -> None:
    """Compute a stateless plan, with one range of time steps per thread."""
    plan, names = state.plan, state.asset_index.names

    def execute_chunk(rows: RowBatch, out: np.ndarray) -> None:
        times, codes = rows.times, rows.codes
        is_sorted = ((codes[1:] > codes[:-1]) | (times[1:] > times[:-1])).all()
        subplan = plan.get_subplan(plan.outputs, bool(is_sorted) and names == sorted(names))
        execute_blocks(PlanExecutor(state.create_empty(subplan)), rows, out, subplan)

    indices = rows.times.searchsorted(rows.times[_compute_split_indices(len(out))])
    _execute_chunks(execute_chunk, rows, out, indices)


def advance_state(
    state: StreamState, rows: RowBatch, out: np.ndarray, executor: PlanExecutor | None = None
) -> None:
    """Compute time-sorted rows, and advance `state` past them."""
    if len(parts := partition_plan(state.plan, len(out))) > 1:
        execute_subplans(state, parts, rows, out)
    else:
        execute_blocks(executor or PlanExecutor(state), rows, out, state.plan)


def compute_batch(state: StreamState, rows: RowBatch, out: np.ndarray) -> None:
    """Compute rows in any order from an empty `state`, which is unusable afterwards."""
    if not len(out):
        return
    if state.plan.window_count:
        state.reserve_rows(int(np.count_nonzero(rows.codes == rows.codes[len(out) // 2])))
    if (starts := find_series_starts(state.plan, rows)) is not None:
        execute_by_series(state, rows, starts, out)
        return
    rows, plan = sort_by_time(rows.times, rows.codes, rows.values), state.plan
    if sliceable := find_sliceable_outputs(state, rows):
        execute_asset_slices(state.create_empty(plan.get_subplan(sliceable)), rows, out)
        rest = {column: root for column, root in plan.outputs.items() if column not in sliceable}
        if not rest:
            return
        state = state.create_empty(plan.get_subplan(rest))
    if state.operator_states or state.families or state.plan.has_step_clock:
        advance_state(state, rows, out)
    else:
        execute_by_steps(state, rows, out)


def _split_by_cost(plan: Plan, count: int) -> list[Plan]:
    """Split the outputs into contiguous ranges of similar cost. Neighbors share the most nodes."""
    seen: set[str] = set()
    costs = []
    for root in plan.outputs.values():
        nodes = walk_graph([root], lambda n: () if n.digest in seen else get_computed_children(n))
        calls = {get_call_name(node): node.operator.cost for node in nodes}
        costs.append(1 + sum(cost for name, cost in calls.items() if name not in seen))
        seen.update(calls, (node.digest for node in nodes))
    midpoints = np.cumsum(costs) - np.divide(costs, 2)
    groups: dict[int, dict[int, Node]] = {}
    for fraction, (column, root) in zip(midpoints / sum(costs), plan.outputs.items(), strict=True):
        groups.setdefault(int(fraction * count), {})[column] = root
    return [plan.get_subplan(group) for group in groups.values()]


def _find_rows_in_range(codes: np.ndarray, low: int | None, high: int | None) -> np.ndarray:
    is_inside = np.ones(len(codes), bool) if low is None else codes >= low
    return np.flatnonzero(is_inside if high is None else is_inside & (codes < high))


def _split_rows(indices: np.ndarray, codes: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """Group `indices` by the interval between `edges` that contains each row's asset code."""
    if not len(edges):
        return [indices]
    bins = edges.searchsorted(codes[indices], "right").astype(np.min_scalar_type(len(edges)))
    return np.split(indices[bins.argsort(kind="stable")], np.cumsum(np.bincount(bins))[:-1])


def _get_last_step_codes(rows: RowBatch) -> np.ndarray:
    return rows.codes[rows.times.searchsorted(rows.times[-1]) :]


def _depends_on_other_assets(node: Node) -> bool:
    return has_step_clock(node) or node.operator.scope == "section"


def _list_nodes(outputs: dict[int, Node]) -> list[Node]:
    return walk_graph(outputs.values(), get_computed_children)


def _find_dependents(outputs: dict[int, Node], digests: set[str]) -> dict[int, Node]:
    for node in _list_nodes(outputs):
        if any(child.digest in digests for child in get_computed_children(node)):
            digests.add(node.digest)
    return {column: root for column, root in outputs.items() if root.digest in digests}


def _compute_split_indices(row_count: int) -> np.ndarray:
    return np.arange(choose_thread_count(row_count)) * row_count // choose_thread_count(row_count)


def _execute_chunks(
    task: Callable[[RowBatch, np.ndarray], None],
    rows: RowBatch,
    out: np.ndarray,
    indices: np.ndarray,
) -> None:
    starts = sorted(set(indices.tolist()))
    parts = map(slice, starts, [*starts[1:], None])
    run_concurrently([partial(task, *rows.slice_rows(part, out)) for part in parts])
