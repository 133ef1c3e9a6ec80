"""Ready-made feature sets. Importing this package registers them."""

from walkfold_features.sets import indicators, market, order_book, price
