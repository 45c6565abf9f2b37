PYTHON ?= python3
REPEATS ?= 3
BIN := .venv/bin

.PHONY: run test test-torch test-ray soak lint bench scaling clean

.venv/.run: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[demo]'
	touch $@

.venv/.dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/.torch: .venv/.dev
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.venv/.ray: .venv/.dev
	$(BIN)/pip install --quiet ray==2.61.0
	touch $@

data/flights/test.csv: | .venv/.run
	$(BIN)/python examples/flights.py data/flights

run: .venv/.run data/flights/test.csv
	$(BIN)/python -m compileall -q shmps cli
	$(BIN)/shmps launch configs/flights.toml --overwrite
	$(BIN)/shmps evaluate runs/flights data/flights/test.csv

test: .venv/.dev
	$(BIN)/python -m compileall -q shmps cli
	$(BIN)/pytest -q -n 2 --dist loadfile

test-torch: .venv/.torch
	$(BIN)/python -m compileall -q shmps cli
	$(BIN)/pytest -q -n 2 tests/torch

test-ray: .venv/.ray
	$(BIN)/python -m compileall -q shmps cli
	tests/offline.sh $(BIN)/pytest -q tests/ray

soak: .venv/.dev
	$(BIN)/python -m tests.recovery.soak

lint: .venv/.torch .venv/.ray
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	benchmarks/setup.sh
	.venv-bench/bin/python -m compileall -q shmps cli
	.venv-bench/bin/python -m benchmarks --write --repeats $(REPEATS)

scaling: .venv/.run
	$(BIN)/python -m benchmarks.scaling

clean:
	rm -rf .venv .venv-bench .venv-flower data/flights data/bench runs/flights
