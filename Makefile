PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NODE_READY := frontend/node_modules/.ready
OLDEST_PYTHON ?= python3.10
OLDEST_BIN := .venv-oldest/bin
OLDEST_READY := .venv-oldest/.ready
DEMO ?= demos/keras_digits.py

.PHONY: demo test test-oldest test-gpu lint bundle bench soak chromium

demo: $(READY)
	$(BIN)/tb-debugger run $(DEMO)

# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' many processes would compile the package anew.
test: lint chromium
	cd frontend && npm test
	$(BIN)/python -m compileall -q tb_debugger_plugin
	$(BIN)/pytest -q -n 3 --dist loadgroup

# JAX 0.10 needs Python 3.11.
test-oldest: $(OLDEST_READY)
	$(OLDEST_BIN)/pytest -q -n 3 --dist loadgroup --ignore tests/e2e/browser -k "not (jax or linen or nnx)"

test-gpu: $(READY)
	$(BIN)/pytest -q -n 3 -m gpu
	$(BIN)/python benchmarks/gpu.py

lint: $(READY) $(NODE_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd frontend && npm run check
	@before=$$(cat frontend/src/api/types.ts tb_debugger_plugin/static/*.js | cksum) && $(MAKE) -s bundle && \
		test "$$before" = "$$(cat frontend/src/api/types.ts tb_debugger_plugin/static/*.js | cksum)" || \
		{ echo "The generated types or the bundle were out of date: commit what 'make bundle' writes."; exit 1; }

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
