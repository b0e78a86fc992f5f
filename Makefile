PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEER := .peers/silva_networks
AXE := .peers/node_modules/axe-core

.PHONY: install demo test lint docs gallery bench

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The first audit must fail, which is exit code 1 and no other. Both audits are of test digits,
# which the repair never sees.
demo: $(READY)
	$(BIN)/python examples/demo.py build/demo
	$(BIN)/silva-audit build/demo/ordinary.pt; test $$? -eq 1
	$(BIN)/silva-audit repair build/demo/ordinary.pt --data build/demo/train.npy
	$(BIN)/silva-audit reports/ordinary.repaired.pt

test: $(READY) $(PEER) $(AXE)
	$(BIN)/pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

gallery: $(READY)
	$(BIN)/python examples/gallery.py

# silva-networks has our core's import name, so it lives in a folder of its own. The tests and
# benchmarks that compare with it run it in another process. It borrows our torch and NumPy.
$(PEER): | $(READY)
	$(BIN)/pip install --quiet --no-deps --target .peers silva-networks==1.2.2 certifi

# The page tests check accessibility with axe-core, and skip that where there is no npm to fetch it.
$(AXE):
	-npm install --silent --no-save --no-package-lock --no-audit --prefix .peers axe-core@4.14.1

bench: $(READY) $(PEER)
	$(BIN)/python -m benchmarks
