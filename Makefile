PYTHON ?= python3

# Few of the installed modules are ever imported, so Python compiles those as it goes.
INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

IN_PARALLEL = -n auto --maxprocesses 4 --dist worksteal
QUICK = $(IN_PARALLEL) -m 'not (large or search or thorough)'

DEV_TORCH = 2.13.0
GPU_HOST = 'torch==2.11.*' 'transformers==5.17.*'
LOCK = .venv/bin/uv pip compile pyproject.toml --quiet --extra dev --constraint - --upgrade \
	--python-version 3.11 --python-platform linux --prerelease disallow --no-annotate \
	--custom-compile-command 'make lock'

# conda-forge's build of llama.cpp, which the tests use once `make llama-cpp` has installed it.
LLAMA_CPP = $(CURDIR)/.venv-llama-cpp
ifneq ($(wildcard $(LLAMA_CPP)/.installed),)
export LLAMA_CPP_LIB_PATH := $(LLAMA_CPP)/lib
export PYTHONPATH := $(LLAMA_CPP)/exposed$(if $(PYTHONPATH),:$(PYTHONPATH))
export PATH := $(LLAMA_CPP)/exposed:$(PATH)
endif

.PHONY: demo test test-all mypy pytest test-large test-lowest test-gpu-host test-newest ci lock
.PHONY: docs search fuzz bench studies gpu llama-cpp clean

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/digits.py
	.venv-demo/bin/natloss score examples/weather.csv --against examples/weather_rival.csv --cluster week

# mypy and Sphinx have one thread each, so they run beside the tests.
test: .venv/.installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports --no-cache --no-logo
	$(MAKE) --no-print-directory --jobs 2 pytest mypy docs

mypy: .venv/.installed-dev
	.venv/bin/mypy

pytest: .venv/.installed-dev
	.venv/bin/pytest $(QUICK)

# The manual as a site. A broken link is a warning, and any warning fails.
docs: .venv/.installed-dev
	PATH="$(CURDIR)/.venv/bin:$$PATH" sphinx-build --quiet --fresh-env --fail-on-warning docs build/site

# The slow cases that `make test` leaves out, after it.
test-all: test
	.venv/bin/pytest $(IN_PARALLEL) -m thorough

# Arrays past 2^31 elements. Needs about 5 GB of memory.
test-large: .venv/.installed-dev
	.venv/bin/pytest -m large

# The tests, or those that TESTS names, on the other stacks in requirements/.
# Their releases use names that newer releases beside them have deprecated.
test-lowest test-gpu-host test-newest: test-%: .venv-%/.installed
	.venv-$*/bin/pytest -W ignore::DeprecationWarning -W ignore::FutureWarning $(QUICK) $(TESTS)

# What CI runs: all of `make test`, and on the lowest versions a sample of every file of tests.
ci: export NATLOSS_REQUIRE_LLAMA_CPP = 1
ci:
	$(MAKE) --no-print-directory --jobs 3 .venv/.installed-dev .venv-lowest/.installed llama-cpp
	$(MAKE) --no-print-directory test
	NATLOSS_COMPILE=few $(MAKE) --no-print-directory test-lowest TESTS=--sample=3

# Moves the pins in requirements/ to the newest releases that each stack allows.
lock: .venv/.installed-dev
	echo "torch==$(DEV_TORCH)" | $(LOCK) --extra bench --extra docs --output-file requirements/dev.txt
	.venv/bin/python requirements/lower_bounds.py | $(LOCK) --output-file requirements/lowest.txt
	printf '%s\n' $(GPU_HOST) | $(LOCK) --output-file requirements/gpu-host.txt

# A long, unseeded hunt for the worst error. SEARCH_EXAMPLES sets its length.
search: .venv/.installed-dev
	HYPOTHESIS_PROFILE=search .venv/bin/pytest -n auto --maxprocesses 4 -m search tests/test_search.py

# Ten minutes of damaged files for `natloss score`. Each finding is left in build/fuzz.
fuzz: .venv/.installed-dev
	.venv/bin/python tests/fuzz.py

# Rewrites docs/performance.md and the README's figures. Run it on an idle machine.
bench: .venv/.installed-bench
	-! .venv/bin/python -c "import torch; exit(not torch.cuda.is_available())" || \
		.venv/bin/python $(INSTALL) liger-kernel cut-cross-entropy
	.venv/bin/python -m benchmarks

# Rewrites the tables of docs/accuracy.md, which hold no timings.
studies: .venv/.installed-bench
	.venv/bin/python -m benchmarks studies

# Checks and times the kernels on a GPU, and rewrites docs/gpu.md. It installs nothing.
gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu $(ARGS)

# llama.cpp for the GGUF tests, without compiling it. Needs micromamba.
llama-cpp: $(LLAMA_CPP)/.installed

# Only what the tests need is exposed, so that this environment's NumPy hides no other.
$(LLAMA_CPP)/.installed:
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge \
		python=3.11 llama-cpp-python=0.3.16 'llama.cpp=*=cpu*'
	mkdir -p $(@D)/exposed
	ln -sf $(addprefix $(@D)/lib/python3.11/site-packages/,llama_cpp diskcache) \
		$(@D)/bin/llama-perplexity $(@D)/exposed
	touch $@

clean:
	rm -rf .venv .venv-* build dist

.PRECIOUS: %/bin/python .venv-%/.installed
%/bin/python:
	$(PYTHON) -m venv $*

.venv-demo/.installed: pyproject.toml | .venv-demo/bin/python
	.venv-demo/bin/python $(INSTALL) --editable '.[sklearn]'
	touch $@

.venv-%/.installed: pyproject.toml requirements/%.txt | .venv-%/bin/python
	.venv-$*/bin/python $(INSTALL) --constraint requirements/$*.txt --editable '.[dev]'
	touch $@

.venv/.installed-%: pyproject.toml requirements/dev.txt | .venv/bin/python
	.venv/bin/python $(INSTALL) --constraint requirements/dev.txt --editable '.[$*,docs]'
	touch $@
