# Any Python 3 will do: it only installs uv, which provides the version in .python-version.
PYTHON ?= python3
SECTIONS ?=
SCRIPTS := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := .venv/$(SCRIPTS)
UV := .uv/$(SCRIPTS)/uv
SYNC := $(UV) sync --locked --inexact
SYNC_INPUTS := pyproject.toml uv.lock .python-version

.PHONY: demo test lint benchmark lessons wheel-check

# Train on MNIST and classify a sample image.
demo: .venv/.base
	@run=runs/demo-$$(date +%Y%m%d-%H%M%S); set -x; \
	$(BIN)/inkfit train mnist --out $$run && $(BIN)/inkfit predict $$run examples/seven.png

test: .venv/.dev node_modules/.installed
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.benchmark node_modules/.installed
	$(BIN)/python -m benchmarks $(SECTIONS)

# Build the notebooks from examples/source, with outputs, so that a Git host shows the figures.
lessons: .venv/.dev
	$(BIN)/python scripts/run_lessons.py

wheel-check: .venv/.base
	$(BIN)/python scripts/check_install.py --uv $(UV)

# onnxruntime-web, in the version that exported pages load. Without npm, its tests skip.
node_modules/.installed: package.json package-lock.json
ifeq ($(shell command -v npm),)
	@echo "npm is not installed, so the exported page cannot be tested."
else
	npm ci --ignore-scripts --no-audit --no-fund
	touch $@
endif

# Outside the checkout, a version manager cannot fail on a .python-version that it lacks.
$(UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/$(SCRIPTS)/python -m pip install --quiet --ignore-requires-python --only-binary :all: uv

.venv/.base: $(SYNC_INPUTS) | $(UV)
	$(SYNC)
	touch $@

.venv/.%: $(SYNC_INPUTS) | $(UV)
	$(SYNC) --extra $*
	touch $@
