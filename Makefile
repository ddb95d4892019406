PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint requirements.lock

.PHONY: smoke test lint colab lock

# The main job. Pass options as in: make smoke ARGS="--seed 1 --out runs/seed1"
smoke: .venv/.kit
	$(BIN)/python -m kit train --schedule smoke $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Notebooks to upload to Colab. Writing them needs none of the training libraries.
colab: | $(BIN)/python
	$(INSTALL) --quiet packaging pydantic typer wheel
	$(BIN)/python -m kit notebooks --standalone for-colab

# Renews requirements.lock with the newest versions that requirements.txt allows.
# With ARGS= it moves only the versions that must move.
lock: ARGS = --upgrade
lock: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.lock $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.kit: requirements.lock requirements.txt pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/.dev: requirements.lock requirements.txt pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	touch $@ .venv/.kit
