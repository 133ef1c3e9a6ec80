import threading
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import ensemble, linear_model, neighbors, neural_network, svm
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer

from support.panels import make_panel, save_and_load, split_panel
from walkfold import Estimator, WalkfoldError
from walkfold.models import Task
from walkfold.models.estimator import serialize_object


def double_values(values):
    return 2 * values


def make_catboost(class_name):
    settings = {"iterations": 30, "learning_rate": 0.3, "thread_count": 1, "depth": 3}
    estimator_class = getattr(pytest.importorskip("catboost"), class_name)
    return estimator_class(**settings, silent=True, allow_writing_files=False)


REGRESSORS = {
    "boosting": lambda: ensemble.GradientBoostingRegressor(n_estimators=20),
    "histograms": lambda: ensemble.HistGradientBoostingRegressor(max_iter=20),
    "neighbours": neighbors.KNeighborsRegressor,
    "kernel": lambda: svm.SVR(epsilon=1e-4, C=1e-3),
    "pipeline": lambda: make_pipeline(
        FunctionTransformer(double_values),
        FunctionTransformer(np.arcsinh),
        PCA(),
        SplineTransformer(),
        linear_model.Ridge(),
    ),
    "catboost": lambda: make_catboost("CatBoostRegressor"),
}
CLASSIFIERS = {
    "logistic": linear_model.LogisticRegression,
    "perceptron": lambda: neural_network.MLPClassifier(
        8, learning_rate_init=0.05, tol=0.1, random_state=0
    ),
    "catboost classes": lambda: make_catboost("CatBoostClassifier"),
}


def wrap_estimator(build, classes=0):
    class Wrapped(Estimator):
        name = "wrapped"

        def build(self, params, seed):
            return build()

    return Wrapped(Task("log" if classes else "l2", classes))


@pytest.mark.parametrize("name", REGRESSORS | CLASSIFIERS)
def test_an_estimator_learns_and_is_stored_without_a_pickle(name, tmp_path):
    classes = 3 * (name in CLASSIFIERS)
    model = wrap_estimator((REGRESSORS | CLASSIFIERS)[name], classes)
    train, valid = split_panel(make_panel(classes=classes))
    fitted = model.fit(train, {}, 0)
    predictions = fitted.predict_sample(valid)
    assert np.corrcoef(predictions[:, -1] if classes else predictions, valid.target)[0, 1] > 0.6
    loaded = model.load(save_and_load(fitted.to_stored(), tmp_path))
    assert_array_equal(loaded.predict_sample(valid), predictions)


def test_weights_apply_by_resampling_without_sample_weight():
    train, valid = split_panel(make_panel())
    is_flipped = np.arange(len(train)) % 3 > 0
    target, weight = (
        np.where(is_flipped, -train.target, train.target),
        np.where(is_flipped, 0.01, 1),
    )
    model = wrap_estimator(neighbors.KNeighborsRegressor)
    fitted = model.fit(replace(train, target=target, weight=weight), {}, 0)
    assert np.corrcoef(fitted.predict_sample(valid), valid.target)[0, 1] > 0.5


def test_loading_fails_if_the_restored_estimator_predicts_differently():
    model = wrap_estimator(linear_model.Ridge)
    fitted = model.fit(split_panel(make_panel())[0], {}, 0)
    stored = fitted.to_stored()
    fitted.estimator.coef_ = -fitted.estimator.coef_
    with pytest.raises(WalkfoldError, match="does not predict here as it did"):
        model.load(stored | {"estimator": serialize_object(fitted.estimator)})


def test_a_regressor_is_rejected_for_classes():
    with pytest.raises(WalkfoldError, match="no predict_proba"):
        wrap_estimator(linear_model.Ridge, classes=2).fit(
            split_panel(make_panel(classes=2))[0], {}, 0
        )


def test_state_that_cannot_be_stored_is_rejected():
    cyclic = []
    cyclic.append(cyclic)
    for state, message in ((cyclic, "contains itself"), ([threading.Lock()], "holds a lock")):
        with pytest.raises(WalkfoldError, match=message):
            serialize_object(state)
