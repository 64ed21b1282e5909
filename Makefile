# Every target sets up .venv first. To use an environment of your own: make test VENV=/its/path
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: demo test lint docs gpu install

demo: $(INSTALLED)
	@PATH="$(abspath $(BIN)):$$PATH" cdl fit --config configs/digits.yaml
	@echo "To run these commands, first: source $(BIN)/activate"

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.installed-docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

gpu: $(INSTALLED)
	PYTHON=$(BIN)/python scripts/check_gpu.sh

install: $(INSTALLED)

$(VENV)/.installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
