from unittest.mock import patch

import pytest


def reporting_by(write=lambda run: None):
    """Within it, this function writes a run's report. By default nothing does."""
    return patch("walkfold.pipeline.write_report", write)


@pytest.fixture(autouse=True, scope="module")
def without_report():
    """Drawing takes longer than all the rest of a tiny run."""
    with reporting_by():
        yield
