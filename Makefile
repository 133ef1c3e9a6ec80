PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint benchmark

demo: $(VENV)/.core
	$(VENV)/bin/walkfold demo

test: $(VENV)/.test
	$(VENV)/bin/pytest -n auto --dist loadfile

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/.benchmark
	$(VENV)/bin/python -m benchmarks

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.benchmark: $(VENV)/.%: $(VENV)/.core
	$(VENV)/bin/pip install --quiet --editable '.[$*]'
	touch $@
