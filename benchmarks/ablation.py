"""The OOF score of a default run without each of its members and stages. No holdout is read."""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np

from benchmarks.competitions_tasks import CSI300_FILE, CSI300_TEST_START, TASK_LOADERS, read_csi300
from walkfold.config.settings import DEFAULT_MODELS, ModelConfig
from walkfold.experiment import load_inputs, prepare_training
from walkfold.metrics.bootstrap import Bootstrap
from walkfold.splits.folds import compute_block_starts, merge_validation_steps
from walkfold.training.cross_validation import _cross_fit_blend, _predict_folds
from walkfold.tuning import tune_models

TASK_NAMES = [name for name in TASK_LOADERS if name != "mitsui"]
NO_TRANSFORM = {"scale_by": "", "clip": 0}


def ablate_task(name: str, directory: Path) -> list[str]:
    """Return the cells of one row: the full score, then the gain from each component."""
    task = TASK_LOADERS[name](directory)
    source = read_csi300(CSI300_TEST_START) if task.source == CSI300_FILE else task.source
    config, dataset, _, features = load_inputs(source, **task.settings)
    data, folds, plan = prepare_training(config, dataset, features)
    if "ramps" in plan.model_configs:  # With a setting of its own, it is always a member.
        plan = replace(plan, model_configs=plan.model_configs | {"ramps": ModelConfig(space={})})
    tuning = tune_models(data, folds, plan, config.search)
    tuned, recipe = tuning.candidates, tuning.candidates[0].recipe
    untuned = [plan.build_default_candidate(model, recipe) for model in plan.model_specs]
    untransformed = [plan.build_default_candidate(m, NO_TRANSFORM) for m in plan.model_specs]
    pool = []
    for candidate in (*tuned, *untuned, *untransformed, *plan.baselines):
        pool += [candidate] * (candidate not in pool)
    sample = data.select_all_rows(merge_validation_steps(folds.tuning))
    predictions = _predict_folds(data, folds.tuning, plan, pool, sample)[1]
    block_starts = compute_block_starts(folds.tuning, data.timeline.times)
    block = block_starts.searchsorted(sample.time, "right").astype(np.int16)

    def blend_members(candidates, **changes):
        changed = replace(plan, **changes)
        selected = [predictions[pool.index(each)] for each in (*candidates, *changed.baselines)]
        return _cross_fit_blend(data, changed, sample, selected, block)[2].to_metric_input()

    full, defaults = blend_members(tuned), blend_members(untuned)
    pairs = [
        (full, blend_members([each for each in tuned if each.model_spec.model_class.name != model]))
        for model in DEFAULT_MODELS
    ]
    pairs += [
        (defaults, blend_members(untransformed)),
        (full, defaults),
        (full, blend_members(tuned, baselines=())),
        (full, blend_members(tuned, postprocess_config=None)),
    ]
    bootstrap = Bootstrap(plan.metric, full, data.timeline.horizon_steps)
    gains = [bootstrap.estimate_gain(*pair) for pair in pairs]
    print(f"{name}: {len(tuning.trials)} trials, {recipe}, {process_time():.0f} s of CPU so far")
    cells = [f"{gain.value:+.4f} ± {gain.standard_error:.4f}" for gain in gains]
    return [f"`{name}`", f"{plan.metric(full):.4f}", *cells]


if __name__ == "__main__":
    for task_name in [name for name in sys.argv[1:] if name != "--tasks"] or TASK_NAMES:
        with TemporaryDirectory() as temporary:
            print("| " + " | ".join(ablate_task(task_name, Path(temporary))) + " |", flush=True)
