PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
PIP_INSTALL ?= $(BIN)/python -m pip install
# glibc then reuses freed memory, where it would unmap it and fault it in again.
MALLOC := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824 MALLOC_TOP_PAD_=67108864
PYTEST := OMP_NUM_THREADS=1 $(MALLOC) $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo api pictures test test-fast lint pytest test-hub detectron2 test-detectron2

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fcformer demo

api: install
	$(BIN)/python docs/generate_api.py

pictures: install
	$(BIN)/python docs/pictures/draw.py

test: lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pyrefly check --min-severity error --python-interpreter-path $(BIN)/python
	$(BIN)/lint-imports --no-logo

pytest: install
	$(PYTEST)

# The unit tests of every package, without training, commands, property tests or type checks.
test-fast: install
	$(BIN)/ruff check .
	$(PYTEST) -m "not (slow or hypothesis or real or hub or detectron2)"

# SAM 2 and DETR with their published weights, which it downloads.
test-hub: install
	$(PIP_INSTALL) --quiet --editable ".[segment]"
	$(BIN)/pytest -m hub tests/oil/sources/test_hub_models.py

# detectron2 has no wheels, so it comes from conda-forge, into an environment of its own.
# Its builds stop short of Python 3.14, and those for 3.13 need an older torch than we do.
detectron2: .venv-detectron2/installed

.venv-detectron2/installed: pyproject.toml
	$(CONDA) create --yes --prefix ./.venv-detectron2 --override-channels --channel conda-forge \
		python=3.12 "detectron2=*=cpu*" "setuptools<82" pip
	.venv-detectron2/bin/python -m pip install --ignore-requires-python --editable . hypothesis pytest
	touch $@

test-detectron2: detectron2
	.venv-detectron2/bin/pytest -m detectron2 tests/oil/sources/test_detectron2.py
