PYTHON ?= python3
BIN := .venv/bin

# The tests start the command hundreds of times, and without bytecode it compiles its source each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run demo cluster test test-root lint stacks dashboards lab lab-image benchmark generate wheel deb rpm

run: .venv/product
	$(BIN)/ibexporter $(ARGS)

demo: .venv/product
	$(BIN)/ibexporter demo $(ARGS)

cluster: .venv/product
	@deploy/demo.sh $(BIN)/ibexporter $(ARGS)

# More workers than cores, since most of them are waiting at any time.
test: .venv/development
	$(BIN)/pytest --numprocesses=6 --dist=loadfile --no-loadscope-reorder -m 'not root' $(ARGS)

test-root: .venv/development
	$(BIN)/pytest -m root $(ARGS)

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

lab-image: .venv/development
	$(BIN)/python -m tests.lab.image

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
