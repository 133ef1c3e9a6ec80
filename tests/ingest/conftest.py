import polars as pl
import pytest

from walkfold.config.read_options import Reading
from walkfold.ingest import ingest_files, source


@pytest.fixture
def ingest(tmp_path):
    """Return a function that writes files, ingests them and returns the table and summary."""

    def ingest_contents(files, /, time=None, asset=None, **settings):
        directory = tmp_path / f"data{len(list(tmp_path.iterdir()))}"
        for name, content in (files if isinstance(files, dict) else {"a.csv": files}).items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, pl.DataFrame):
                (content.write_ipc if name.endswith("feather") else content.write_parquet)(path)
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        output_path = directory.with_suffix(".parquet")
        summary = ingest_files(
            [directory], output_path, time=time, asset=asset, reading=Reading(**settings)
        )
        return pl.read_parquet(output_path), summary

    return ingest_contents


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrink chunks and blocks, so that a few hundred rows take the code paths of a large file."""
    monkeypatch.setattr(source, "SMALL_FILE_BYTES", 400)
    monkeypatch.setattr(source, "FIRST_CHUNK_BYTES", 400)
    monkeypatch.setattr(source, "CHUNK_BYTES", 900)
    monkeypatch.setattr(source, "BLOCK_CELLS", 400)
