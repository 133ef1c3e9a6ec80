"""Resolves each model's loss: its own table's, else that of `[training]`, else the metric's."""

from walkfold.config.settings import ExperimentConfig
from walkfold.metrics import Metric
from walkfold.models import LOSSES, MODELS, Task
from walkfold_features import WalkfoldError


def build_task(config: ExperimentConfig, metric: Metric, model_name: str) -> Task:
    """Return the model's task. Raise if its loss is invalid for the target or for the model."""
    model_config, class_count = config.models[model_name], config.target.class_count
    default = "log" if class_count and Task(metric.loss).link != "logit" else metric.loss
    task = Task(model_config.loss or config.training.loss or default, class_count)
    task.loss_definition.parse_parameter(task.loss)
    _validate_link(task)
    supported = MODELS[model_name].supported_losses
    if model_config.loss and supported is not None and task.loss_name not in supported:
        raise WalkfoldError(
            f"The model {model_name!r} does not implement the loss {task.loss!r}. Set "
            f"models.{model_name}.loss to one of {list(supported)}, or use a boosted tree model."
        )
    if model_config.loss and "objective" in model_config.params:
        raise WalkfoldError(
            f"models.{model_name} sets both loss = {task.loss!r} and the library's objective = "
            f"{model_config.params['objective']!r}. Remove one of them."
        )
    return task


def _validate_link(task: Task) -> None:
    if (task.link == "logit") != bool(task.classes):
        names = [
            name for name, loss in LOSSES.items() if (loss.link == "logit") == bool(task.classes)
        ]
        raise WalkfoldError(
            f"The loss {task.loss!r} does not suit a target of "
            f"{'classes' if task.classes else 'numbers'}. Choose from: {', '.join(names)}."
        )
    if task.classes > 2 and task.loss != "log":
        raise WalkfoldError(
            f"The loss {task.loss!r} has one score per row and so needs 2 classes, but the target "
            f'has {task.classes}. Set the loss to "log".'
        )
