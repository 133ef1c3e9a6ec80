"""A corrupt file is read correctly or rejected with an error that locates the problem."""

import gzip
import io

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from walkfold.ingest import ingest_files, source
from walkfold_features import WalkfoldError

ROWS = [(1_600_000_000 + 60 * (row // 2), row % 2, 100.5 + row, 0.25) for row in range(80)]
LINES = ["timestamp,Asset_ID,Close,Target", *(",".join(map(str, row)) for row in ROWS)]
TEXT = "\n".join(LINES) + "\n"
shared_fixture_settings = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def build_parquet_bytes():
    pl.read_csv(TEXT.encode()).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("", "a.csv is empty"),
        ("\n \n", "a.csv is empty"),
        (LINES[0], "no rows"),
        ({"a.parquet": pl.DataFrame(schema={"t": pl.Int64})}, "no rows"),
        ({"notes.md": "x"}, "holds no table"),
        ({"a.csv.gz": gzip.compress(TEXT.encode())[:-30]}, "a.csv.gz cannot be read"),
        ({"a.parquet": build_parquet_bytes()[:-30]}, "a.parquet cannot be read"),
        ({"a.parquet": TEXT}, "does not start as a .parquet file"),
        ('t,note\n1,"a"\n2,"b', "line 3: the file ends inside quotes"),
        ('t,note\n1,a\n2,"b\n3,c\n', "line 3: a quote opens here and is never closed"),
        ("time,x\n2021-03-13 23:00,1\n2021-03-13 25:00,2\n", "line 3: .* not a date"),
        ({"A.csv": "t,x\n1,2\n2,3\n", "B.csv": "t,x\n1,2\n2\n"}, "B.csv, line 3: "),
        ("date,x\nweek 1,5\n", "must be dates .* 'week 1'"),
        ("time,x\n1600000000,1\n160000006B,2\n", "line 3: .* not a whole number"),
        ("t,x,x\n1,2,3\n", "two columns named 'x'"),
        ("t,x\n1,2,5\n2,3,5\n", "names 2 columns, but its rows have 3"),
        ("t,x\n1,2\n,3\n", "Every row needs .* in 't'"),
        ("date,x\n2021-02-27,1\n2021-02-28,1\n2021-02-30,2\n", "line 4: .* '2021-02-30'"),
        ("date,x\n2021-02-27,1\n2021-02-28,1\nTotal,2\n", "line 4: .* 'Total'"),
        ({"a.csv": TEXT, "assets.csv": "Asset_ID,Weight\n0,1\n"}, "share a time column"),
        ({"a.csv": "t,x\n1,2\n", "b.csv": "t,x\n1,up\n"}, "'x' holds numbers in .* but text"),
    ],
)
def test_error_names_the_cause(ingest, files, message):
    with pytest.raises(WalkfoldError, match=message):
        ingest(files)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(WalkfoldError, match=r"no file or directory .*absent\.csv"):
        ingest_files([tmp_path / "absent.csv"], tmp_path / "out.parquet")


def test_an_input_is_never_overwritten(tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(build_parquet_bytes())
    with pytest.raises(WalkfoldError, match="among the files to read"):
        ingest_files([tmp_path], path)


def test_an_error_keeps_the_previous_output_and_leaves_no_temporary_files(tmp_path, small_blocks):
    (tmp_path / "a.csv").write_text(TEXT + "1600009999,1")
    (out := tmp_path / "out.parquet").write_text("earlier")
    with pytest.raises(WalkfoldError):
        ingest_files([tmp_path / "a.csv"], out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "out.parquet"]
    assert out.read_text() == "earlier"


@pytest.mark.parametrize(
    ("start", "message"), [('"', "line 2: a quote opens"), ("\n" * 999, "no row in its first")]
)
def test_a_first_chunk_without_rows_is_rejected(ingest, small_blocks, start, message):
    with pytest.raises(WalkfoldError, match=message):
        ingest({"A.csv": TEXT, "B.csv": TEXT.replace("\n", "\n" + start, 1)})


def test_an_oversized_row_is_rejected(ingest, small_blocks, monkeypatch):
    monkeypatch.setattr(source, "MAX_ROW_BYTES", 1000)
    with pytest.raises(WalkfoldError, match="row of over 1,000 bytes"):
        ingest(TEXT + '"' + TEXT * 2)


@shared_fixture_settings
@given(
    line=st.integers(1, len(ROWS)),
    template=st.sampled_from(["{},about 5,0.25", "{},#DIV/0!,0.25", "{},1.5", "{},1.5,2.5,3.5"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    blank_lines=st.integers(0, 2),
)
def test_a_malformed_line_is_reported_by_number(
    ingest, small_blocks, line, template, line_end, blank_lines
):
    malformed = template.format(",".join(LINES[line].split(",")[:2]))
    lines = ["Title", *LINES[:line], *[""] * blank_lines, malformed, *LINES[line + 1 :]]
    with pytest.raises(WalkfoldError, match=f"a.csv, line {line + blank_lines + 2}: "):
        ingest(line_end.join(lines))


@shared_fixture_settings
@given(line=st.integers(1, len(ROWS)), character_count=st.integers(1, 18))
def test_a_truncated_file_is_rejected(ingest, small_blocks, line, character_count):
    with pytest.raises(WalkfoldError, match=f"line {line + 1}: .* cut off"):
        ingest("\n".join([*LINES[:line], LINES[line][:character_count]]))


@settings(shared_fixture_settings, max_examples=60)
@given(offset=st.integers(len(LINES[0]) + 1, len(TEXT) - 1), replacement=st.binary(max_size=3))
def test_stray_bytes_never_change_or_lose_other_rows(ingest, small_blocks, offset, replacement):
    data = TEXT.encode()
    try:
        table, _ = ingest(data[:offset] + replacement + data[offset + 1 :])
    except WalkfoldError:
        return
    actual = {tuple(map(str, row)) for row in table.rows()}
    assert len({tuple(map(str, row)) for row in ROWS} - actual) <= 1
    assert table.height == len(ROWS)
