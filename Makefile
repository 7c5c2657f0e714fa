# Every target needs only Python 3.10 to 3.14: the first one to run makes .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BASELINE ?= baselines/main.json
RESULTS ?= benchmarks/h100.jsonl
SLOWDOWN ?= 10%
READY := $(VENV)/.installed
TORCH := $(VENV)/.torch-installed

.PHONY: demo test lint bench baseline regress race chart static sweep pack check-install install clean

demo: $(READY)
	@$(BIN)/cutile demo

# The workers already fill the cores, and BLAS threads that fight over them slow the simulator many times over.
test bench baseline regress race pack: export OPENBLAS_NUM_THREADS = 1

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 8 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/pytest benchmarks $(ARGS)

baseline: $(READY)
	mkdir -p $(dir $(BASELINE))
	$(BIN)/pytest benchmarks --benchmark-json=$(BASELINE) $(ARGS)

regress: $(READY) $(BASELINE)
	$(BIN)/pytest benchmarks --benchmark-compare=$(BASELINE) --benchmark-compare-fail=median:$(SLOWDOWN) $(ARGS)

race: $(TORCH)
	$(BIN)/python -m benchmarks.race --out $(RESULTS) $(ARGS)

chart: $(READY)
	$(BIN)/python -m benchmarks.chart $(RESULTS)

static: $(READY)
	$(BIN)/python -m benchmarks.static $(ARGS)

sweep: $(READY)
	$(BIN)/python -m benchmarks.sweep $(ARGS)

pack: $(TORCH)
	$(BIN)/python -m benchmarks.pack $(ARGS)

check-install: $(READY)
	$(BIN)/python tests/check_install.py

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@

$(TORCH): $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[torch]"
	touch $@

clean:
	rm -rf $(VENV) build dist pack *.egg-info .benchmarks .hypothesis .mypy_cache .pytest_cache .ruff_cache
