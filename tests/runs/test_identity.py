from dataclasses import dataclass, field, replace

import pytest

import walkfold
from support.shortcuts import without_report  # noqa: F401
from support.stages import list_identities, load_inputs
from support.tables import SETTINGS, learnable_table
from walkfold.config.settings import ExperimentConfig, ModelConfig, SearchConfig
from walkfold.config.validation import _get_adapter


@dataclass(frozen=True)
class NewTable:
    size: int = 3


@dataclass(frozen=True)
class FutureModelConfig(ModelConfig):
    transforms: tuple[str, ...] = ("log",)


@dataclass(frozen=True)
class FutureSearchConfig(SearchConfig):
    is_enabled: bool = True


@dataclass(frozen=True)
class FutureConfig(ExperimentConfig):
    search: FutureSearchConfig = field(default_factory=FutureSearchConfig)
    models: dict[str, FutureModelConfig] = field(default_factory=dict)
    new_table: NewTable = field(default_factory=NewTable)


def test_new_setting_changes_the_identity_only_when_it_is_not_at_its_default(monkeypatch):
    inputs = load_inputs(learnable_table(20), **SETTINGS | {"models": "ridge"})
    released_identity = list_identities(inputs)[0]
    adapter = _get_adapter(FutureConfig)
    monkeypatch.setattr("walkfold.config.validation._get_adapter", lambda _: adapter)
    search = FutureSearchConfig(**vars(inputs.config.search))
    extended_tables = {"search": search, "models": {"ridge": FutureModelConfig()}}
    config = FutureConfig(**vars(inputs.config) | extended_tables)

    def compute_identity(**changes):
        return list_identities(inputs._replace(config=replace(config, **changes)))[0]

    assert compute_identity() == released_identity
    assert compute_identity(search=replace(search, is_enabled=False)) != released_identity
    assert compute_identity(models={"ridge": FutureModelConfig(transforms=())}) != released_identity
    assert compute_identity(new_table=NewTable(4)) != released_identity


@walkfold.metric("mean_error", higher_is_better=False)
def mean_error(rows):
    return abs(rows.target - rows.prediction).mean()


@pytest.mark.parametrize(
    ("name", "end"), [("experiment.toml", "[split]"), ("code/mean_error.py", "@")]
)
def test_resuming_from_a_truncated_file_names_it(tmp_path, name, end):
    learnable_table(60).write_parquet(tmp_path / "rows.parquet")
    settings = SETTINGS | {"models": "ridge", "trials": 0, "metric": "mean_error"}
    directory = walkfold.run(tmp_path / "rows.parquet", tmp_path / "run", **settings).folder
    path = directory / name
    path.write_text(path.read_text().partition(end)[0])
    with pytest.raises(walkfold.WalkfoldError, match=rf"{path.name} is (damaged|truncated)"):
        walkfold.run(directory / "experiment.toml", directory)
