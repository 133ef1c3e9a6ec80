"""The torch training loop, for feature windows and token sequences."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch.nn import functional

from walkfold.models.base import Task
from walkfold_features import WalkfoldError

MAX_GRADIENT_NORM = 5.0
SCORING_BATCH_SIZE = 512
OPTIMIZERS: dict[str, Any] = {
    "adam": partial(torch.optim.AdamW, fused=True),
    "rmsprop": torch.optim.RMSprop,
}

Curves = dict[str, list[float]]


@dataclass(frozen=True)
class Examples:
    inputs: Any
    """Any object that returns a batch when indexed with an array of row indices."""
    target: np.ndarray
    weight: np.ndarray | None = None


@dataclass(frozen=True)
class Schedule:
    epochs: int = 30
    patience: int = 4
    """Stop after this many epochs without a new best validation loss."""
    batch_size: int = 256
    epoch_rows: int | None = None
    """Each epoch draws at most this many examples."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    device: str = "cpu"
    threads: int = 1
    """The thread count affects rounding, and therefore the trained weights."""


def train_network[Module: torch.nn.Module](
    build: Callable[[], Module],
    train: Examples,
    valid: Examples | None,
    task: Task,
    schedule: Schedule,
    seed: int = 0,
    on_epoch: Callable[[Curves], None] | None = None,
) -> tuple[Module, Curves]:
    """Return the network of the best epoch (without `valid`, the last) and the loss curves.

    `build` returns a module that maps a batch to [rows, classes] logits, or to [rows, 1].
    """
    device, rng = _resolve_device(schedule.device), np.random.default_rng(seed)
    curves: Curves = defaultdict(list)
    with _isolate_torch_state(device, schedule.threads, seed):
        network = build().to(device)
        optimizer = OPTIMIZERS[schedule.optimizer](
            network.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay
        )
        best_loss, best_epoch, best_state = math.inf, 0, None
        for epoch in range(schedule.epochs):
            count = len(train.target)
            indices = rng.choice(count, min(count, schedule.epoch_rows or count), replace=False)
            batches = _split_batches(indices, schedule.batch_size)
            for name, value in _run_epoch(network, train, batches, task, optimizer).items():
                curves[f"train_{name}"].append(value)
            if valid:
                batches = _split_batches(np.arange(len(valid.target)), SCORING_BATCH_SIZE)
                for name, value in _run_epoch(network, valid, batches, task).items():
                    curves[f"valid_{name}"].append(value)
            if on_epoch:
                on_epoch(dict(curves))
            loss = curves["valid_loss" if valid else "train_loss"][-1]
            if loss < (best_loss if valid else math.inf):
                best_loss, best_epoch, best_state = loss, epoch, copy.deepcopy(network.state_dict())
            elif epoch - best_epoch >= schedule.patience:
                break
    if best_state is None:
        raise WalkfoldError(
            f"The network's loss was never finite at learning_rate = {schedule.learning_rate}. "
            "Lower it, and check that inputs and labels hold no missing values."
        )
    network.load_state_dict(best_state)
    return network.eval(), dict(curves)


@torch.no_grad()
def predict(network: torch.nn.Module, inputs: Any) -> np.ndarray:
    """Return predictions [rows], or probabilities [rows, classes]."""
    batches = _split_batches(np.arange(len(inputs)), SCORING_BATCH_SIZE)
    device = next(network.eval().parameters()).device
    outputs = torch.cat([network(_to_tensor(inputs[rows], device)) for rows in batches])
    return (outputs.softmax(1) if outputs.shape[1] > 1 else outputs[:, 0]).cpu().double().numpy()


def _run_epoch(
    network: torch.nn.Module,
    examples: Examples,
    batches: list[np.ndarray],
    task: Task,
    optimizer: torch.optim.Optimizer | None = None,
) -> dict[str, float]:
    """Run one epoch, training if `optimizer` is given, and return the weighted mean metrics."""
    network.train(optimizer is not None)
    weights = np.ones(len(examples.target)) if examples.weight is None else examples.weight
    parameters, mean_weight = list(network.parameters()), weights.mean()
    device = parameters[0].device
    total_loss, correct = torch.zeros(2, device=device)
    for rows in batches:
        weight = _to_tensor(weights[rows] / mean_weight, device)
        target = _to_tensor(examples.target[rows], device)
        with torch.set_grad_enabled(optimizer is not None):
            outputs = network(_to_tensor(examples.inputs[rows], device))
            loss = weight @ _compute_losses(outputs, target, task)
        if optimizer:
            optimizer.zero_grad()
            (loss / len(rows)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
            optimizer.step()
        total_loss += loss.detach()
        if task.classes:
            correct += weight @ (outputs.argmax(1) == target).float()
    total_weight = weights[np.concatenate(batches)].sum() / mean_weight
    mean_loss, accuracy = (total.item() / float(total_weight) for total in (total_loss, correct))
    return {"loss": mean_loss, "accuracy": accuracy} if task.classes else {"loss": mean_loss}


def _compute_losses(outputs: torch.Tensor, target: torch.Tensor, task: Task) -> torch.Tensor:
    if task.classes:
        return functional.cross_entropy(outputs, target.long(), reduction="none")
    scores, errors = outputs[:, 0], outputs[:, 0] - target
    if (level := task.quantile) is not None:
        return errors.abs() + (1 - 2 * level) * errors
    if task.loss_name == "huber":
        return functional.huber_loss(scores, target, "none", task.loss_parameter)
    if task.link == "log":
        power = task.variance_power
        target_term = -scores if power == 1 else ((1 - power) * scores).exp() / (power - 1)
        return ((2 - power) * scores).exp() / (2 - power) + target * target_term
    return errors.square()


def _split_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _to_tensor(values: np.ndarray, device: torch.device) -> torch.Tensor:
    dtype = torch.float32 if values.dtype.kind == "f" else torch.int64
    return torch.as_tensor(values, dtype=dtype, device=device)


def _resolve_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise WalkfoldError(
            f'torch cannot use the device {name!r} ({reason}). Set device = "cpu".'
        ) from error


@contextmanager
def _isolate_torch_state(device: torch.device, threads: int, seed: int) -> Iterator[None]:
    """Seed and configure torch, then restore the caller's RNG state and thread count."""
    previous_thread_count = torch.get_num_threads()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)  # Vanishing gradients become denormal, which is slow.
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            torch.set_num_threads(previous_thread_count)
