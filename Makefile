PYTHON ?= python3
DATA ?= ../shared/data
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run install test test-gpu kills lint docs lock bench

run: install
	$(BIN)/snakemake --cores all all --quiet rules host

install: $(INSTALLED)

$(INSTALLED): requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: install
	$(BIN)/pytest -m gpu -rs tests/test_gpu.py

kills: install
	$(BIN)/python tests/kills.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow

# Needs Graphviz for the picture.
docs: install
	$(BIN)/python -m fairl_steps.settings.reference
	$(BIN)/python docs/draw.py

# Records what .venv holds. torch's own CUDA packages are left to it, since they differ between its builds.
lock:
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)' | sed -E 's/\+[a-z0-9.]+$$//' > requirements.lock

bench: install
	$(BIN)/python -m benchmarks --data $(DATA) --model $(MODEL) $(ONLY)
