"""A generator of random nested expressions over a given list of operators."""

import numpy as np

from support.random_panels import CATEGORY_COLUMNS, NUMERIC_COLUMNS, choose_one
from walkfold_features import Expr, Steps, col, lit, table_col, time_value
from walkfold_features.ops.pointwise import OUTPUT


class ExpressionGenerator:
    """Each instance omits a random part of the language, to reach the engine's fast paths."""

    def __init__(self, rng, operators, assets, max_window):
        self.rng, self.assets, self.max_window = rng, assets, max_window
        is_plain = rng.random() < 0.25
        self.operators = [
            each for each in operators if not (is_plain and (each.clock or each.scope == "section"))
        ]
        self.clocks = [int] if is_plain else [int, int, Steps, "{}m".format]
        self.key_probability, self.table_probability = (
            choose_one(rng, 0, 0.3),
            choose_one(rng, 0, 0, 0.15),
        )
        self.generated = []

    def generate_expression(self, depth):
        """Return an expression that may share subexpressions with earlier ones."""
        if self.generated and self.rng.random() < 0.15:
            return choose_one(self.rng, *self.generated)
        if depth == 0:
            return self._generate_leaf()
        scope = choose_one(self.rng, "row", "row", "series", "series", "series", "section")
        operators = [each for each in self.operators if each.scope == scope] or self.operators
        self.generated.append(self._generate_call(choose_one(self.rng, *operators), depth))
        return self.generated[-1]

    def _generate_leaf(self):
        if self.rng.random() < self.table_probability:
            return self._generate_lookup()
        if self.rng.random() < 0.08:
            return lit(choose_one(self.rng, 0, 1, -1, 2, 0.5, None))
        return col(choose_one(self.rng, *NUMERIC_COLUMNS, *NUMERIC_COLUMNS, "slot"))

    def _generate_lookup(self):
        computed = {"slot": self.generate_expression(0).abs().sign()}, {"t": time_value() - 120}
        by = choose_one(self.rng, None, (), "sector", ["asset", "slot"], *computed)
        return table_col(
            "late", choose_one(self.rng, *NUMERIC_COLUMNS), by, choose_one(self.rng, None, 0, 200)
        )

    def _generate_call(self, operator, depth):
        depths = self.rng.permutation(
            [depth - 1, *self.rng.integers(depth, size=2)][: operator.arity]
        )
        inputs = [self.generate_expression(each) for each in depths]
        by = self._generate_keys() if operator.scope != "row" else []
        restart = self._generate_keys() if operator.scope == "series" else []
        arguments = self._randomize_arguments(choose_one(self.rng, *operator.examples))
        node = Expr(operator, inputs, arguments, by, restart)
        if (count := operator.count_outputs(arguments)) == 1:
            return node
        return Expr(OUTPUT, [node], {"index": int(self.rng.integers(count))})

    def _generate_keys(self):
        labels = []
        while self.rng.random() < self.key_probability:
            is_computed = self.rng.random() < 0.3
            labels.append(
                self.generate_expression(1).sign()
                if is_computed
                else choose_one(self.rng, *CATEGORY_COLUMNS)
            )
        return Expr._to_categories(labels)

    def _randomize_arguments(self, example):
        """Arguments without an override keep the value in `example`."""
        rng = self.rng
        count = int(np.exp(rng.uniform(0, np.log(self.max_window + 1))))
        overrides = {
            "window": choose_one(rng, *self.clocks)(count),
            "min_samples": choose_one(rng, 1, min(3, count), count),
            "ddof": choose_one(rng, 0, 1, 2),
            "bias": choose_one(rng, False, True),
            "adjust": choose_one(rng, False, True),
            "decay": choose_one(rng, 0.5, 0.9, 0.999),
            "quantile": choose_one(rng, 0.0, 0.25, 0.5, 0.9, 1.0),
            "values": [[each, rng.normal()] for each in self.assets[:20] if rng.random() < 0.7],
        }
        return {name: overrides.get(name, value) for name, value in example.items()}
