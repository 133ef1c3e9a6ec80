"""Large files show a progress bar that ends near 100%."""

import gzip

import numpy as np
import polars as pl
import pytest

from walkfold.core import progress
from walkfold.ingest import command

ROWS = pl.DataFrame({"t": range(2000), "x": np.random.default_rng(0).random(2000)})
TEXT = ROWS.write_csv().encode()
FILES = {"a.csv": TEXT, "a.csv.gz": gzip.compress(TEXT), "a.parquet": ROWS, "a.feather": ROWS}


@pytest.mark.parametrize("name", FILES)
def test_only_large_files_show_progress(ingest, monkeypatch, capsys, name):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", -1)
    ingest({name: FILES[name]})
    assert not capsys.readouterr().err
    monkeypatch.setattr(command, "MIN_PROGRESS_BYTES", 0)
    ingest({name: FILES[name]})
    assert int(capsys.readouterr().err.split("Reading: ")[-1].partition("%")[0]) > 90
