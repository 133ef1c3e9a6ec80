"""Export a run's settings instead of its model, and fit them again inside the kernel."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from walkfold.competitions import Competition
from walkfold.core import table_files
from walkfold.experiment import load_inputs, prepare_training
from walkfold.inference import Predictor
from walkfold.inference.api import find_competition_directory
from walkfold.inference.builder import build_predictor
from walkfold.runs import Run
from walkfold.training import fit_final_ensemble
from walkfold_features import WalkfoldError
from walkfold_features.serialization.archive import StateDict
from walkfold_features.serialization.files import write_text

RETRAIN_SPEC_FILE = "recipe.json"
SETTINGS_FILE = "experiment.toml"


def collect_retrain_files(run: Run, competition: StateDict) -> dict[str, bytes]:
    """Return the files that `RetrainSpec.load` reads, by name."""
    members = [member for member in run.metrics["members"] if member["weight"]]
    if not all("params" in member for member in members):
        raise WalkfoldError(
            f"{run.name} is a blend, which has no settings of its own to train from. Export it "
            "without --train, or export one of its runs."
        )
    settings = tomlkit.parse((run.folder / SETTINGS_FILE).read_text(encoding="utf-8"))
    source = Path(settings.pop("source", ""))
    settings.pop("until", None)
    file_name = None if source.is_dir() or competition["data"]["train"] else source.name or "train"
    spec = {"competition": competition, "members": members, "file": file_name}
    spec["postprocess"] = run.metrics.get("postprocess")
    file_names = [*settings.get("code", []), *settings["features"]]
    return {name: (run.folder / name).read_bytes() for name in file_names} | {
        SETTINGS_FILE: tomlkit.dumps(settings).encode(),
        RETRAIN_SPEC_FILE: json.dumps(spec).encode(),
    }


@dataclass(frozen=True)
class RetrainSpec:
    competition: Competition
    settings: Path
    members: list[dict[str, Any]]
    postprocess: dict[str, Any] | None
    """The fitted steps, or None for a run that stored only declared ones."""

    @classmethod
    def load(cls, directory: Path, inputs: Path) -> "RetrainSpec":
        """Locate the training data now, because training may be deferred to the first request."""
        spec = json.loads((directory / RETRAIN_SPEC_FILE).read_text(encoding="utf-8"))
        competition = Competition.from_stored(spec["competition"])
        attached = find_competition_directory(competition, inputs) or inputs
        expected = spec["file"] or competition.data.train or ""
        if not (path := table_files.find_table_file(attached, expected) if expected else attached):
            raise WalkfoldError(
                f"This kernel trains first, but there is no {expected} in {attached}. Attach the "
                "competition's data."
            )
        source = tomlkit.dumps({"source": str((path if spec["file"] else attached).resolve())})
        settings = directory / SETTINGS_FILE
        write_text(settings, source + settings.read_text(encoding="utf-8"))
        return cls(competition, settings, spec["members"], spec.get("postprocess"))

    def train_predictor(self) -> Predictor:
        # The stored settings are already resolved, so nothing is inferred again.
        config, dataset, _, features = load_inputs(self.settings, infer_time=False)
        data, folds, plan = prepare_training(config, dataset, features)
        weighted = [(member["weight"], plan.restore_candidate(member)) for member in self.members]
        if self.postprocess is not None:
            postprocess = plan.postprocess.restore_steps(self.postprocess, data.panel.names)
            plan = replace(plan, postprocess=postprocess)
        ensemble, columns = fit_final_ensemble(data, folds, plan, weighted, features.expressions)
        return build_predictor(ensemble, columns, data, dataset, refit=config.refit)
