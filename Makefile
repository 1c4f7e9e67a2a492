PYTHON ?= python3
BIN := .venv/bin

.PHONY: run demo cluster test lint stacks dashboards lab benchmark generate wheel deb rpm

run: .venv/product
	$(BIN)/ibexporter $(ARGS)

demo: .venv/product
	$(BIN)/ibexporter demo $(ARGS)

cluster: .venv/product
	@deploy/demo.sh $(BIN)/ibexporter $(ARGS)

test: .venv/development
	$(BIN)/pytest --numprocesses=3 --dist=loadfile $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stacks: .venv/development
	$(BIN)/pytest tests/stacks --numprocesses=6 $(ARGS)

dashboards: .venv/development
	$(BIN)/pytest tests/dashboards $(ARGS)

lab: .venv/development
	$(BIN)/pytest tests/lab $(ARGS)

benchmark: .venv/development
	$(BIN)/python -m tests.benchmarks $(ARGS)

generate: .venv/development
	$(BIN)/python -m grafana.generate
	$(BIN)/python -m docs.generate

wheel: .venv/development
	rm -f dist/*.whl
	$(BIN)/python -m build --wheel

deb rpm: wheel
	$(BIN)/python deploy/packages/build.py $@ dist/*.whl $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/development: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/product
