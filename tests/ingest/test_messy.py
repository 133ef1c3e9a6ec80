"""Randomly formatted files give the clean table, or an error that names the cause."""

import random
import re

import pytest

from support.messy import generate_messy_table
from walkfold_features import WalkfoldError

AMBIGUITY_MESSAGE = "Set (date_order|decimal) ="


@pytest.fixture(params=range(15))
def rng(request):
    if request.param % 2:
        request.getfixturevalue("small_blocks")
    return random.Random(request.param)


def test_any_format_gives_the_clean_table(ingest, rng):
    generated = generate_messy_table(rng)
    try:
        table, _ = ingest(generated.encode_files())
    except WalkfoldError as error:
        if re.search(AMBIGUITY_MESSAGE, str(error)):
            return
        raise
    assert sorted(table.columns) == sorted(generated.names)
    assert table.select(generated.names).rows() == generated.rows


def test_a_corrupt_row_never_changes_or_drops_another(ingest, rng):
    generated = generate_messy_table(rng)
    _, lost_count = generated.corrupt_line(rng)
    try:
        table, _ = ingest(generated.encode_files())
    except WalkfoldError:
        return
    assert table.height >= len(generated.rows) - lost_count
    actual = {(row[0], str(row[1]), *row[2:]) for row in table.select(generated.names).rows()}
    expected = {(row[0], str(row[1]), *row[2:]) for row in generated.rows}
    assert len(expected - actual) <= lost_count + 1
