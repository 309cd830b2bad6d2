PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NODE_READY := frontend/node_modules/.ready
DEMO ?= demos/keras_digits.py

.PHONY: demo test lint bundle bench soak chromium

demo: $(READY)
	$(BIN)/tb-debugger run $(DEMO)

test: lint chromium
	cd frontend && npm test
	$(BIN)/pytest -q -n 3 --dist loadgroup

lint: $(READY) $(NODE_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd frontend && npm run check
	@before=$$(cat frontend/src/api/types.ts tb_debugger_plugin/static/index.js | cksum) && $(MAKE) -s bundle && \
		test "$$before" = "$$(cat frontend/src/api/types.ts tb_debugger_plugin/static/index.js | cksum)" || \
		{ echo "The generated types or the bundle were out of date: commit what 'make bundle' writes."; exit 1; }

bundle: $(READY) $(NODE_READY)
	$(BIN)/python tools/generate_types.py
	cd frontend && npm run build

bench: export TEST_PATIENCE_SECONDS = 600
bench: $(READY) chromium
	for each in overhead stock startup growth tab; do $(BIN)/python benchmarks/$$each.py || exit 1; done

soak: $(READY)
	$(BIN)/python benchmarks/soak.py

chromium:
	@test -n "$$CHROMIUM" || command -v chromium >/dev/null || tools/install_debian_packages.sh chromium

# PyTorch goes first and alone, so that no other package picks a build of it.
$(READY): requirements-dev.txt setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^torch==' requirements-dev.txt)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@

$(NODE_READY): frontend/package-lock.json
	@command -v npm >/dev/null || tools/install_debian_packages.sh nodejs npm
	cd frontend && npm ci
	touch $@
