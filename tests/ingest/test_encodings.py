"""Text is decoded correctly, or rejected with an error that names the `encoding` setting."""

import polars as pl
import pytest

from walkfold.config.read_options import Reading
from walkfold.ingest import ingest_files
from walkfold.ingest.source import ENCODING_SAMPLE_BYTES
from walkfold_features import WalkfoldError

NAMES = {
    "gbk": ["贵州茅台", "平安银行", "中国石油"],
    "shift_jis": ["トヨタ自動車", "ソニー", "任天堂"],
    "cp1251": ["Газпром", "Сбербанк", "Лукойл"],
    "euc_kr": ["삼성전자", "현대차", "카카오"],
    "big5": ["台積電", "鴻海", "聯發科"],
}


def read_names(directory, names, encoding, reading, day_count=40, header="t,symbol,x"):
    lines = (f"{day},{name},{day + 0.25}\n" for day in range(day_count) for name in names)
    (directory / "a.csv").write_bytes(f"{header}\n{''.join(lines)}".encode(encoding))
    ingest_files([directory / "a.csv"], directory / "out.parquet", reading=reading)
    return set(pl.read_parquet(directory / "out.parquet")["symbol"])


@pytest.mark.parametrize("encoding", NAMES)
def test_other_encodings_must_be_declared(tmp_path, encoding):
    names = NAMES[encoding]
    with pytest.raises(WalkfoldError, match="encoding"):
        read_names(tmp_path, names, encoding, Reading())
    assert read_names(tmp_path, names, encoding, Reading(encoding=encoding)) == set(names)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("names", [["Nestlé", "ABB"], ["Société Générale", "Ørsted", "Köln"]])
def test_usual_encodings_are_detected(tmp_path, encoding, names):
    assert read_names(tmp_path, names, encoding, Reading()) == set(names)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("offset", range(3))
def test_sample_boundary_may_fall_inside_a_character(tmp_path, encoding, offset):
    names, header = ["贵州茅台" * 10], "t,symbol,x" + "x" * offset
    day_count = ENCODING_SAMPLE_BYTES // 80
    assert read_names(tmp_path, names, encoding, Reading(), day_count, header) == set(names)
