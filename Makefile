PYTHON ?= python3

# Few of the installed modules are ever imported, so Python compiles those as it goes.
INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all mypy pytest test-large test-lowest search fuzz bench clean

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/digits.py
	.venv-demo/bin/natloss score examples/weather.csv --against examples/weather_rival.csv --cluster week

# mypy has one thread, so it runs beside the tests.
test: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache --no-logo
	$(MAKE) --no-print-directory --jobs 2 mypy pytest

mypy: .venv/.installed-dev
	.venv/bin/mypy

pytest: .venv/.installed-dev
	.venv/bin/pytest -n auto --maxprocesses 4 --dist worksteal -m 'not (large or search or thorough)'

# The cases that tests/tiers.py keeps out of `make test`, after it.
test-all: test
	.venv/bin/pytest -n auto --maxprocesses 4 --dist worksteal -m thorough

# Arrays past 2^31 elements. Needs about 5 GB of memory.
test-large: .venv/.installed-dev
	.venv/bin/pytest -m large

# The tests, or those that TESTS names, with every lower bound in pyproject.toml pinned.
# Old releases use names that their own, newer dependencies have deprecated.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest -W ignore::DeprecationWarning $(or $(TESTS),-n auto --maxprocesses 4)

# A long, unseeded hunt for the worst error. SEARCH_EXAMPLES sets its length.
search: .venv/.installed-dev
	HYPOTHESIS_PROFILE=search .venv/bin/pytest -n auto --maxprocesses 4 -m search tests/test_search.py

# Ten minutes of damaged files for `natloss score`. Each finding is left in build/fuzz.
fuzz: .venv/.installed-dev
	.venv/bin/python tests/fuzz.py

# Rewrites the tables and the chart in docs/. Run it on an idle machine.
bench: .venv/.installed-bench
	-! .venv/bin/python -c "import torch; exit(not torch.cuda.is_available())" || \
		.venv/bin/python $(INSTALL) liger-kernel cut-cross-entropy
	.venv/bin/python -m benchmarks

clean:
	rm -rf .venv .venv-demo .venv-lowest build dist

.venv/bin/python .venv-demo/bin/python .venv-lowest/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv-demo/.installed: pyproject.toml | .venv-demo/bin/python
	.venv-demo/bin/python $(INSTALL) --editable '.[sklearn]'
	touch $@

.venv-lowest/.installed: pyproject.toml | .venv-lowest/bin/python
	.venv-lowest/bin/python tests/lowest_versions.py > .venv-lowest/pins.txt
	.venv-lowest/bin/python $(INSTALL) --constraint .venv-lowest/pins.txt --editable '.[dev]'
	touch $@

.venv/.installed-%: pyproject.toml | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable '.[$*]'
	touch $@
