PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LAB ?= *

# Two workers: each holds PyTorch or JAX, and some a language model too. Their threads
# may outnumber the cores, so one that waits must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2
TPU_TESTS := tests/tpu labs/0*.ipynb

.PHONY: book lab test test-tpu lint refresh bench

book: $(VENV)/full ## Build the book from clean: a second build hides the first one's warnings
	rm -rf _build
	$(BIN)/jupyter-book build . --warningiserror --keep-going --quiet
	@echo "Open file://$(CURDIR)/_build/html/index.html"

lab: $(VENV)/full ## Write the workbook and open it
	$(BIN)/bytes-in-flight workbook workbook
	$(BIN)/jupyter lab workbook

test: lint ## Everything that CI checks
	$(PYTEST)
	$(MAKE) book

test-tpu: $(VENV)/jax ## The TPU labs and tests, which need no PyTorch
	$(PYTEST) $(TPU_TESTS)

lint: $(VENV)/full
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

refresh: $(VENV)/full ## Run labs again in place: all, or one with LAB=03_dma_regions
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False labs/$(LAB).ipynb
	$(BIN)/jupyter nbconvert --coalesce-streams labs/$(LAB).ipynb

bench: $(VENV)/full ## Run the benchmarks and rewrite benchmarks/results
	for script in benchmarks/bench_*.py; do \
		$(BIN)/python -m benchmarks.$$(basename $$script .py) || exit; \
	done

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "The course needs Python 3.11 or newer. Name one: make PYTHON=python3.12"; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/full: requirements.txt requirements-jax.txt pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(VENV)/jax: requirements-jax.txt pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -r requirements-jax.txt
	$(BIN)/python -m pip install --no-deps -e .
	touch $@
