PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NODE_READY := frontend/node_modules/.ready
FIND_PYTHON := $(PYTHON) tools/find_python.py
OLDEST_PYTHON ?= $(or $(shell $(FIND_PYTHON) 3.10 3.10),python3.10)
OLDEST_BIN := .venv-oldest/bin
OLDEST_READY := .venv-oldest/.ready
NEWEST_PYTHON ?= $(or $(shell $(FIND_PYTHON) 3.13 3.13),python3.13)
NEWEST_VENV := .venv-newest
# Lines are seen in one way before Python 3.12, and in another from it on. This is on the other side from .venv.
OTHER_SIDE = $(shell $(BIN)/python -c "import sys; print('3.12 3.99' if sys.version_info < (3, 12) else '3.10 3.11')")
LINES_PYTHON ?= $(shell $(FIND_PYTHON) $(OTHER_SIDE))
LINES_VENV := .venv-lines
FIGURES ?= build/gpu-figures.txt
DEMO ?= demos/keras_digits.py
WORKERS ?= 3
# FRAMEWORK is any of torch, tensorflow, keras and jax.
PYTEST_FLAGS := -q -n $(WORKERS) --dist loadgroup $(addprefix --framework=,$(FRAMEWORK))
CHECKS := lint-types lint-frontend lint-style lint-imports

.PHONY: demo quick test test-frontend test-lines test-oldest test-newest test-gpu
.PHONY: lint $(CHECKS) bytecode bundle bench soak chromium

demo: $(READY)
	$(BIN)/tb-debugger run $(DEMO)

quick: lint test-frontend bytecode
	$(BIN)/pytest $(PYTEST_FLAGS) tests/e2e/smoke tests/unit

test: lint test-frontend test-lines chromium bytecode
	$(BIN)/pytest $(PYTEST_FLAGS)

test-frontend: $(NODE_READY)
	cd frontend && npm test

test-lines: $(READY)
	@python="$(LINES_PYTHON)"; \
	if [ -z "$$python" ]; then echo "No Python on the other side of 3.12 was found: lines are tested on one side."; \
	else $(MAKE) -s $(LINES_VENV)/.ready LINES_PYTHON="$$python" && $(LINES_VENV)/bin/python --version && \
		$(LINES_VENV)/bin/pytest -q tests/unit/agent/lines tests/e2e/lines/test_other_tools.py; fi

# JAX 0.10 needs Python 3.11.
test-oldest: $(OLDEST_READY)
	$(OLDEST_BIN)/pytest $(PYTEST_FLAGS) --ignore tests/e2e/browser --without-framework=jax

# Each run upgrades everything, so that it tests what a user would get today.
test-newest:
	test -x $(NEWEST_VENV)/bin/pip || $(NEWEST_PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install -q --upgrade --upgrade-strategy eager -r requirements-newest.txt -e .
	$(NEWEST_VENV)/bin/pip freeze | grep -iE '^(jax|keras|tensorboard|tensorflow(.cpu)?|torch)=='
	$(NEWEST_VENV)/bin/pytest $(PYTEST_FLAGS) --ignore tests/e2e/browser

# The figures come first, since a device is often lent for minutes. A case that fails does not keep the tests back.
test-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py --out $(FIGURES); status=$$?; $(BIN)/pytest $(PYTEST_FLAGS) -m gpu && exit $$status

lint: $(READY) $(NODE_READY)
	@$(MAKE) --no-print-directory -j 2 $(CHECKS)

lint-style: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint-types: $(READY)
	$(BIN)/mypy

lint-imports: $(READY)
	$(BIN)/lint-imports

lint-frontend: $(READY) $(NODE_READY)
	cd frontend && npm run check
	@before=$$(cat frontend/src/api/types.ts tb_debugger_plugin/static/*.js | cksum) && $(MAKE) -s bundle && \
		test "$$before" = "$$(cat frontend/src/api/types.ts tb_debugger_plugin/static/*.js | cksum)" || \
		{ echo "The generated types or the bundle were out of date: commit what 'make bundle' writes."; exit 1; }

# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' many processes would compile these anew.
bytecode: $(READY)
	$(BIN)/python -m compileall -q tb_debugger_plugin tests/programs tests/support

bundle: $(READY) $(NODE_READY)
	$(BIN)/python tools/generate_types.py
	cd frontend && npm run build

bench: export TEST_PATIENCE_SECONDS = 600
bench: $(READY) chromium
	for each in overhead stock startup growth tab saved comparing experiments; do $(BIN)/python benchmarks/$$each.py || exit 1; done

soak: $(READY)
	$(BIN)/python benchmarks/soak.py

chromium:
	@test -n "$$CHROMIUM" || command -v chromium-headless-shell >/dev/null || \
		tools/install_debian_packages.sh chromium-headless-shell || command -v chromium >/dev/null

# PyTorch goes first and alone, so that no other package picks a build of it.
$(READY): requirements-dev.txt setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^torch==' requirements-dev.txt)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@

# This package goes in last, as it does for a user, and must leave every version as it was.
$(OLDEST_READY): requirements-oldest.txt setup.py
	$(OLDEST_PYTHON) -m venv .venv-oldest
	$(OLDEST_BIN)/pip install -q -r requirements-oldest.txt
	$(OLDEST_BIN)/pip freeze --all --exclude-editable > .venv-oldest/before.txt
	$(OLDEST_BIN)/pip install -q -e .
	@if $(OLDEST_BIN)/pip freeze --all | grep -vxFf - .venv-oldest/before.txt; then \
		echo "Installing this package replaced the versions above."; exit 1; fi
	$(OLDEST_BIN)/pip check
	touch $@

$(LINES_VENV)/.ready: requirements-dev.txt setup.py
	$(LINES_PYTHON) -m venv --clear $(LINES_VENV)
	$(LINES_VENV)/bin/pip install -q -c requirements-dev.txt coverage hypothesis pytest pytest-timeout pytest-xdist -e .
	touch $@

$(NODE_READY): frontend/package-lock.json
	@command -v npm >/dev/null || tools/install_debian_packages.sh nodejs npm
	cd frontend && npm ci
	touch $@
