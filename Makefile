PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
INSTALL := $(PIP_INSTALL) --editable
# One more process than cores, since many tests wait for a server. The tests of a file stay together.
JOBS ?= 3
PYTEST = $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

# Without bytecode files, each of the many processes that the tests start would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run torch test test-long quick lint bench constraints

run: .venv/installed
	$(BIN)/onnxray serve --data-dir .data $(ARGS)

# PyTorch is large, so its tests skip until this has been run once.
torch: .venv/installed-dev
	$(INSTALL) '.[dev-torch]'

test: .venv/installed-dev
	$(PYTEST) -m 'not long' $(ARGS)

test-long: .venv/installed-dev
	$(PYTEST) -m long $(ARGS)

quick: .venv/installed-dev
	$(PYTEST) -m 'not slow' tests/analysis tests/compare tests/gate tests/bundles $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry service workers migrations

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

constraints: .venv/installed-dev
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable; } > constraints.new
	mv constraints.new constraints.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

# The other runtimes have no build for some platforms. Their tests then skip, and say why.
# pnnx asks for PyTorch, which its converter does not need.
.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev,openvino,tract,mnn,opencv,qnn,webgpu]' \
		|| { $(INSTALL) '.[dev]' && for extra in openvino tract mnn opencv qnn webgpu; do $(INSTALL) ".[$$extra]" || true; done; }
	-$(PIP_INSTALL) ncnn && $(PIP_INSTALL) --no-deps pnnx
	touch $@
