"""Cross-validation, ensemble weights and the final fit, from training data, folds and a plan."""

from walkfold.training.cross_validation import cross_validate, predict_holdout
from walkfold.training.fitting import fit_final_ensemble
from walkfold.training.plan import TrainingPlan, build_training_plan
