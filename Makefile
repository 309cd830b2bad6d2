PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NODE_READY := frontend/node_modules/.ready
OLDEST_PYTHON ?= python3.10
OLDEST_BIN := .venv-oldest/bin
OLDEST_READY := .venv-oldest/.ready
DEMO ?= demos/keras_digits.py
WORKERS ?= 3
# FRAMEWORK is any of torch, tensorflow, keras and jax.
PYTEST_FLAGS := -q -n $(WORKERS) --dist loadgroup $(addprefix --framework=,$(FRAMEWORK))
CHECKS := lint-types lint-frontend lint-style lint-imports

.PHONY: demo quick test test-frontend test-oldest test-gpu lint $(CHECKS) bytecode bundle bench soak chromium

demo: $(READY)
	$(BIN)/tb-debugger run $(DEMO)

quick: lint test-frontend bytecode
	$(BIN)/pytest $(PYTEST_FLAGS) tests/e2e/smoke tests/unit

test: lint test-frontend chromium bytecode
	$(BIN)/pytest $(PYTEST_FLAGS)

test-frontend: $(NODE_READY)
	cd frontend && npm test

# JAX 0.10 needs Python 3.11.
test-oldest: $(OLDEST_READY)
	$(OLDEST_BIN)/pytest $(PYTEST_FLAGS) --ignore tests/e2e/browser --without-framework=jax

test-gpu: $(READY)
	$(BIN)/pytest $(PYTEST_FLAGS) -m gpu
	$(BIN)/python benchmarks/gpu.py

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
	for each in overhead stock startup growth tab saved comparing; do $(BIN)/python benchmarks/$$each.py || exit 1; done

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

$(NODE_READY): frontend/package-lock.json
	@command -v npm >/dev/null || tools/install_debian_packages.sh nodejs npm
	cd frontend && npm ci
	touch $@
