RELEASE := $(shell cat .python-version)
PYTHON ?= python$(RELEASE)
EXTRAS ?= dev
BIN := .venv/bin
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: install demo test test-quick lint bench gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -V | grep -qF ' $(RELEASE).' || { echo 'raybat needs Python $(RELEASE): make PYTHON=...' >&2; false; }
	test -x $(BIN)/python$(RELEASE) || rm -rf .venv
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/python jobs/tune_ct2.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Two Ray clusters that start at once can crash a raylet, so those tests run one after another.
test: lint test-quick
	$(BIN)/pytest -m ray

test-quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'not ray' -n logical --maxprocesses 4 --dist loadfile

bench: install
	$(BIN)/python -m benchmarks

gpu: install
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu
