import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of real market data, which is not part of the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("WALKFOLD_TEST_DATA", default))
    if not directory.is_dir():
        pytest.skip("real market data is absent: set WALKFOLD_TEST_DATA to its directory")
    return directory


@pytest.fixture(scope="session", autouse=True)
def isolate_data_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WALKFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
