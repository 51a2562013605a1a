# `make run` and `make test` each set up .venv first. They need Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
# Both ends of pyproject.toml's ranges. The oldest are versions that Colab has had.
OLDEST := torch==2.11.0 pandas==2.2.3 transformers==5.24.1 filelock==4.6.1 starlette==1.10.0
NEWEST := torch==2.14.1 pandas

.PHONY: run test test-slow test-versions lint bench rehearse animation

run: .venv/.run
	$(BIN)/python app.py

test: .venv/.dev
	$(BIN)/python -m pytest

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m slow

# As on Colab, these packages are there first, and installing ours must not replace them.
test-versions:
	set -e; trap 'rm -rf .versions' EXIT; for packages in "$(OLDEST)" "$(NEWEST)"; do \
	  $(PYTHON) -m venv --clear .versions; \
	  .versions/bin/pip install --quiet $$packages; \
	  .versions/bin/pip freeze | grep -E '^(torch|pandas)==' > .versions/before.txt; \
	  .versions/bin/pip install --quiet -e ".[dev]"; \
	  .versions/bin/pip freeze | grep -E '^(torch|pandas)==' | diff .versions/before.txt -; \
	  .versions/bin/python -m pytest; \
	done

# Only this target needs Node.js.
lint: .venv/.dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npm run lint

bench: .venv/.dev
	$(BIN)/python -m tests.benchmarks $(ARGS)

animation: .venv/.dev
	$(BIN)/python -m tests.ui.browser.animation

# A Space installs its requirements, and its own additions, before it has any other file of ours.
rehearse: .venv/.dev
	python3.12 -m venv --clear .space
	cp requirements.txt .space
	cd .space && bin/pip install -r requirements.txt "gradio[oauth,mcp]" spaces
	MINIGPT_SPACE_PYTHON="$(CURDIR)/.space/bin/python" $(BIN)/python -m pytest -m space tests/ui/browser

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund

.venv/.run: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt -e .
	touch $@

.venv/.dev: .venv/.run
	$(BIN)/python -m pip install -r requirements.txt -e ".[dev]"
	touch $@
