"""An in-process mock of a `kaggle_evaluation` server and its gateway.

This file is copied beside its data under the API's name, so it cannot import walkfold.
"""

import inspect
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

OUTPUT_DIRECTORY = Path()


class GatewayRuntimeError(Exception):
    pass


class InferenceServer:
    def __init__(self, predict: Callable[..., Any]) -> None:
        if not inspect.isfunction(predict) or predict.__name__ != "predict":
            raise ValueError("The endpoint must be a plain function named predict.")
        self._predict = predict
        self._directory = Path(__file__).parent / "calls"
        self._manifest = json.loads((self._directory / "manifest.json").read_text(encoding="utf-8"))

    def run_local_gateway(self, paths: tuple[str, ...]) -> None:
        if not isinstance(paths, tuple):
            raise GatewayRuntimeError("The data paths must be a tuple.")
        self.serve()

    def serve(self) -> None:
        """Also act as the gateway, which in a scored run is another machine."""
        manifest, responses, seconds = self._manifest, [], []
        slicers = [self._create_slicer(index) for index in range(manifest["frames"])]
        with ThreadPoolExecutor(1) as worker:
            for call in range(manifest["calls"]):
                *frames, requested = [slice_rows(call) for slice_rows in slicers]
                response, elapsed = worker.submit(self._time_predict, frames).result()
                responses.append(self._validate_response(response, requested))
                seconds.append(elapsed)
        pl.concat(responses).write_parquet(OUTPUT_DIRECTORY / "submission.parquet")
        (OUTPUT_DIRECTORY / "seconds.json").write_text(json.dumps(seconds), encoding="utf-8")

    def _create_slicer(self, index: int) -> Callable[[int], Any]:
        table = pl.read_parquet(self._directory / f"{index}.parquet")
        column = self._manifest["call_column"]
        starts = table[column].to_numpy().searchsorted(np.arange(self._manifest["calls"] + 1))
        table, optional = table.drop(column), index in self._manifest["none_when_empty"]

        def slice_rows(call: int) -> pl.DataFrame | None:
            frame = table[int(starts[call]) : int(starts[call + 1])]
            return None if optional and frame.is_empty() else frame

        return slice_rows

    def _time_predict(self, frames: list[Any]) -> tuple[Any, float]:
        start = time.perf_counter()
        return self._predict(*frames), time.perf_counter() - start

    def _validate_response(self, response: Any, requested: pl.DataFrame) -> pl.DataFrame:
        """Validate the shape but not the values, as the real gateway does."""
        style, ids = self._manifest["answer"], requested.select(self._manifest["ids"])
        if style == "number":
            if not isinstance(response, float):
                raise GatewayRuntimeError(f"A float is expected, not {type(response).__name__}.")
            sent = response if isinstance(response, np.float64) else float(np.float32(response))
            response = pl.DataFrame({self._manifest["columns"][0]: [sent]})
        elif not isinstance(response, pl.DataFrame):
            response = pl.from_pandas(response)
        if style in ("number", "wide"):
            if len(response) != 1:
                raise GatewayRuntimeError(f"One row is expected, not {len(response)}.")
            return ids.head(1).hstack(response)
        if not set(ids.columns) <= set(response.columns) or not response.select(ids.columns).equals(
            ids
        ):
            raise GatewayRuntimeError(f"The answer must repeat {ids.columns} in the same order.")
        return response
