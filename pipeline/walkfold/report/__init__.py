"""A run's report, and its charts as matplotlib figures."""

from walkfold.report.page import charts, write_report
from walkfold.report.run_charts import confusion_matrix, learning_curves
from walkfold.report.tuning_charts import marginal_plot, pairwise_plot, tuning_history
