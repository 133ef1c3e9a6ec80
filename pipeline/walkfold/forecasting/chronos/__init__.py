"""Zero-shot forecasts from a pretrained Chronos model. torch is imported only when it is used."""
