"""An adapter for estimators with scikit-learn's `fit` and `predict`, and their serialization.

State is extracted through `__reduce_ex__`. Unlike a pickle, the result is readable, is independent
of numpy's internals, and includes the source of user-defined classes and functions.
"""

import copyreg
import functools
import inspect
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from walkfold.core.training_set import TrainingSet
from walkfold.models.base import Fitted, Model, Params
from walkfold.models.scaling import Scaler, subsample_rows
from walkfold_features.errors import WalkfoldError, suggest_name
from walkfold_features.serialization import user_code
from walkfold_features.serialization.archive import StateDict
from walkfold_features.serialization.import_map import resolve_name
from walkfold_features.serialization.user_code import is_user_defined

MAX_DEPTH = 100
COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
# Random generators are unused after fitting, so they are restored with a fixed seed.
GENERATORS = {"RandomState": np.random.RandomState, "Generator": np.random.default_rng}

PROBE_ROWS = 8


def serialize_object(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise WalkfoldError(
            f"An estimator's state may nest {MAX_DEPTH} levels deep, but a {type(value).__name__} "
            "is nested deeper or contains itself. Subclass Model and write to_stored for it."
        )
    serialize, value_type = functools.partial(serialize_object, depth=depth + 1), type(value)
    if value is None or value_type in (bool, int, float, str):
        return value
    if value_type is list:
        return [serialize(item) for item in value]
    if value_type is dict:
        return {"dict": [[serialize(key), serialize(item)] for key, item in value.items()]}
    if value_type in COLLECTIONS.values():
        return {value_type.__name__: serialize(list(value))}
    if value_type in (bytes, bytearray):
        return {value_type.__name__: np.frombuffer(value, np.uint8)}
    if isinstance(value, np.generic):
        return {"scalar": np.asarray(value)}
    if isinstance(value, np.ndarray):
        is_plain = not value.dtype.hasobject
        return value if is_plain else {"objects": [value.shape, serialize(value.ravel().tolist())]}
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return {"generator": value_type.__name__}
    if inspect.ismethod(value):
        return {"call": serialize([getattr, (value.__self__, value.__name__)])}
    if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
        return _serialize_reference(value)
    return {"call": serialize(_reduce_object(value))}


def deserialize_object(serialized: Any) -> Any:
    if isinstance(serialized, list):
        return [deserialize_object(item) for item in serialized]
    if not isinstance(serialized, dict):
        return serialized
    ((tag, content),) = serialized.items()
    if tag in COLLECTIONS:
        return COLLECTIONS[tag](deserialize_object(content))
    match tag:
        case "dict":
            return dict(deserialize_object(content))
        case "bytes" | "bytearray":
            return (bytes if tag == "bytes" else bytearray)(content)
        case "scalar":
            return content[()]
        case "objects":
            return np.fromiter(deserialize_object(content[1]), object).reshape(content[0])
        case "generator":
            return GENERATORS[content](0)
        case "kept":
            return user_code.load_definition(content, {})
        case "import":
            name, *attributes = content[1].split(".")
            return functools.reduce(getattr, attributes, resolve_name(content[0], name))
    return _reconstruct_object(*deserialize_object(content))


class Estimator(Model):
    """The base class for scikit-learn estimators: implement `build` and register with `@model`."""

    standardise: ClassVar[bool] = True
    """Whether features are standardized and mean-imputed, rather than passed unchanged."""

    @abstractmethod
    def build(self, params: Params, seed: int) -> Any:
        """Return an unfitted classifier if `self.task.classes` is nonzero, else a regressor.

        `self.task.loss` names the loss that suits the metric.
        """

    def check(self, params: Params) -> None:
        try:
            self.build(self.defaults | params, 0)
        except (TypeError, ValueError) as error:
            names = list(inspect.signature(type(self.build(self.defaults, 0))).parameters)
            hints = [suggest_name(name, names) for name in params if f"'{name}'" in str(error)]
            raise WalkfoldError(
                f"The model {self.name!r} rejected its parameters: {error}. {' '.join(hints)}"
            ) from error

    def fit(self, prepared: TrainingSet, params: Params, seed: int) -> Fitted:
        estimator = self.build(self.defaults | params, seed)
        if self.task.classes and not hasattr(estimator, "predict_proba"):
            raise WalkfoldError(
                f"The target has classes, but the {type(estimator).__name__} of {self.name!r} has "
                "no predict_proba. Build a classifier when self.task.classes is not 0."
            )
        scaling = Scaler.fit(prepared, winsor=0).table if self.standardise else None
        probe = subsample_rows(prepared, PROBE_ROWS).features
        fitted = FittedEstimator(estimator, scaling, self.task.classes, probe)
        target = prepared.target.astype(int) if self.task.classes else prepared.target
        inputs = fitted.transform_features(prepared.features)
        _fit_weighted(estimator, inputs, target, prepared.weight, seed)
        return fitted

    def load(self, stored: StateDict) -> Fitted:
        """Verify the stored predictions: another library version may misread the state."""
        classes = self.task.classes
        try:
            estimator, expected = deserialize_object(stored["estimator"]), stored["answers"]
            fitted = FittedEstimator(estimator, stored["scaling"], classes, stored["probe"])
            np.testing.assert_allclose(fitted.predict_probe(), expected, rtol=1e-4, atol=1e-12)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise WalkfoldError(
                f"The stored model {self.name!r} does not predict here as it did when trained "
                f"({type(error).__name__}: {reason}). Use the same release of its library on both "
                "sides, or train in the kernel with `walkfold export --train`."
            ) from error
        return fitted


@dataclass(frozen=True)
class FittedEstimator(Fitted):
    estimator: Any
    scaling: np.ndarray | None
    classes: int
    probe: np.ndarray
    """Feature rows whose stored predictions are verified on loading."""

    def transform_features(self, features: np.ndarray) -> np.ndarray:
        return features if self.scaling is None else Scaler(self.scaling)(features)

    def predict(self, features: np.ndarray, asset: np.ndarray) -> np.ndarray:
        predictions = np.zeros((len(features), self.classes) if self.classes else len(features))
        if len(features) and self.classes:
            seen = np.asarray(self.estimator.classes_, int)
            predictions[:, seen] = self.estimator.predict_proba(self.transform_features(features))
        elif len(features):
            predictions[:] = np.ravel(self.estimator.predict(self.transform_features(features)))
        return predictions

    def predict_probe(self) -> np.ndarray:
        return self.predict(self.probe, np.zeros(len(self.probe), np.int32))

    def to_stored(self) -> StateDict:
        return {
            "estimator": serialize_object(self.estimator),
            "scaling": self.scaling,
            "probe": self.probe,
            "answers": self.predict_probe(),
        }


def _serialize_reference(definition: Any) -> dict[str, Any]:
    if isinstance(definition, np.ufunc):
        module_name = "numpy" if hasattr(np, definition.__name__) else "scipy.special"
        return {"import": [module_name, definition.__name__]}
    if is_user_defined(definition):
        return {"kept": user_code.serialize_definition(definition.__name__, definition)}
    module = inspect.getmodule(definition)
    return {"import": [module.__name__ if module else "builtins", definition.__qualname__]}


def _reduce_object(value: Any) -> list[Any]:
    """Return the arguments from which `_reconstruct_object` rebuilds `value`."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError as error:
        raise WalkfoldError(
            f"An estimator's state must be copyable, but it holds a {type(value).__name__}. "
            "Subclass Model and write to_stored for it."
        ) from error
    return [*parts[:3], *(list(items or ()) for items in parts[3:5])]


def _reconstruct_object(
    constructor: Any, arguments: Any, state: Any = None, items: Any = (), pairs: Any = ()
) -> Any:
    instance = constructor(*arguments)
    if state is not None and hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, value in {**(attributes or {}), **slots}.items():
            object.__setattr__(instance, name, value)
    for item in items:
        instance.append(item)
    for key, item in pairs:
        instance[key] = item
    return instance


def _fit_weighted(
    estimator: Any, inputs: np.ndarray, target: np.ndarray, weight: np.ndarray, seed: int
) -> None:
    step, final_estimator = getattr(estimator, "steps", [("", estimator)])[-1]
    if np.ptp(weight) == 0:
        estimator.fit(inputs, target)
    elif "sample_weight" in inspect.signature(final_estimator.fit).parameters:
        keyword = f"{step}__sample_weight" if step else "sample_weight"
        estimator.fit(inputs, target, **{keyword: weight})
    else:  # `fit` has no `sample_weight`, so rows are resampled in proportion to their weights.
        rows = np.random.default_rng(seed).choice(len(target), len(target), p=weight / weight.sum())
        estimator.fit(inputs[np.sort(rows)], target[np.sort(rows)])
