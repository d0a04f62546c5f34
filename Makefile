PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/.package
	$(BIN)/thinwire demo

test: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 3 --dist worksteal

bench: .venv/.package
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/saving.py

.venv/.package: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.development: .venv/.package
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
