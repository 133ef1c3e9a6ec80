import os
from contextlib import suppress

import numpy as np
import pytest

from walkfold import WalkfoldError
from walkfold.core.cache import ensure_cache_entry
from walkfold_features.serialization import archive


def test_an_archive_round_trips(tmp_path):
    content = {"nested": [{"ids": np.array(["a", "é"])}], "time": 2**62 + 1, "none": None}
    archive.save_archive(tmp_path / "a.zip", "thing", content)
    np.testing.assert_equal(archive.load_archive(tmp_path / "a.zip", "thing"), content)


def test_a_truncated_or_newer_archive_is_rejected(tmp_path, monkeypatch):
    path = tmp_path / "a.zip"
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 99)
        archive.save_archive(path, "thing", {})
    with pytest.raises(WalkfoldError, match="Upgrade walkfold"):
        archive.load_archive(path, "thing")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(WalkfoldError, match="not a whole"):
        archive.load_archive(path, "thing")


def test_a_damaged_archive_is_rejected_or_opens_unchanged(tmp_path):
    path, content = tmp_path / "a.zip", {"values": np.arange(3)}
    archive.save_archive(path, "thing", content)
    original = path.read_bytes()
    directory = original.index(b"PK\x01\x02")
    for offset in [*range(0, directory, 29), *range(directory, directory + 46)]:
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
        with suppress(WalkfoldError):
            np.testing.assert_equal(archive.load_archive(path, "thing"), content)


def test_a_full_cache_evicts_only_its_own_old_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("WALKFOLD_CACHE", str(tmp_path))
    monkeypatch.setenv("WALKFOLD_CACHE_GB", "1e-9")
    unrelated = tmp_path / "kind" / "holiday-photos"
    unrelated.mkdir(parents=True)

    def add_entry(key):
        return ensure_cache_entry(
            "kind", key, lambda entry: (entry / "data").write_bytes(b"0" * 100)
        )

    old, recent = add_entry("old"), add_entry("recent")
    for entry in (old, unrelated):
        os.utime(entry, (0, 0))
    assert add_entry("new").is_dir()
    assert (old.exists(), recent.exists(), unrelated.exists()) == (False, True, True)


def test_an_archive_too_large_to_compress_opens_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_COMPRESSED_BYTES", 1000)
    archive.save_archive(tmp_path / "large.zip", "thing", {"ones": np.ones(1000)})
    assert (tmp_path / "large.zip").stat().st_size > 8000
    assert archive.load_archive(tmp_path / "large.zip", "thing")["ones"].tolist() == [1] * 1000
