"""A mock of a loop API such as `gresearch_crypto`, with its dtype behavior.

This file is copied beside its data under the API's name, so it cannot import walkfold.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

OUTPUT_DIRECTORY = Path()
CONCAT_BATCH_SIZE = 1000

_is_created = False


def make_env() -> "Environment":
    global _is_created
    if _is_created:
        raise Exception("make_env() may be called only once.")
    _is_created = True
    return Environment(Path(__file__).parent / "calls")


class Environment:
    def __init__(self, directory: Path) -> None:
        manifest = json.loads((directory / "manifest.json").read_text(encoding="utf-8"))
        self._call_count = manifest["calls"]
        self._frames = []
        for index in range(manifest["frames"]):
            table = pd.read_parquet(directory / f"{index}.parquet")
            starts = table.pop(manifest["call_column"]).searchsorted(
                np.arange(self._call_count + 1)
            )
            self._frames.append((table.copy(), starts))
        self._has_started = False
        self._request_time: float | None = None
        self._batches: list[pd.DataFrame] = []
        self._responses: list[pd.DataFrame] = []
        self._seconds: list[float] = []

    def iter_test(self) -> Iterator[Any]:
        if self._has_started:
            raise Exception("iter_test() may be iterated only once.")
        self._has_started = True
        for call in range(self._call_count):
            frames = tuple(
                _slice_rows(table, starts[call], starts[call + 1]) for table, starts in self._frames
            )
            self._request_time = time.perf_counter()
            yield frames
            while self._request_time is not None:
                print("Call predict() for this step before asking for the next.", flush=True)
                yield None
        pd.concat([*self._batches, *self._responses]).to_csv(
            OUTPUT_DIRECTORY / "submission.csv", index=False
        )
        (OUTPUT_DIRECTORY / "seconds.json").write_text(json.dumps(self._seconds), encoding="utf-8")

    def predict(self, response: pd.DataFrame) -> None:
        """Accept any content, as the real API does."""
        if self._request_time is None:
            raise Exception("predict() needs an open step from iter_test().")
        if not isinstance(response, pd.DataFrame):
            raise Exception("predict() takes a pandas DataFrame.")
        self._seconds.append(time.perf_counter() - self._request_time)
        self._request_time = None
        self._responses.append(response)
        if len(self._responses) == CONCAT_BATCH_SIZE:
            self._batches, self._responses = [*self._batches, pd.concat(self._responses)], []


def _slice_rows(table: pd.DataFrame, start: int, stop: int) -> pd.DataFrame:
    frame = table.iloc[start:stop].reset_index(drop=True)
    if len(frame) == 1 and all(dtype.kind in "iuf" for dtype in frame.dtypes):
        return frame.astype(np.float64)
    return frame
