"""From a competition's files to a `ForecastPanel`, and from forecasts to its submission."""

from walkfold.forecasting.task.detection import is_forecasting_source
from walkfold.forecasting.task.loading import ForecastTask, load_task
