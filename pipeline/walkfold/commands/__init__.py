"""The commands built on the pipeline: init, check, compare, select, blend and demo."""
