PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# highdicom requires pyjpegls, which has no wheel, so pip compiles it.
define CHECK_COMPILER
@$(BIN)/python -c "import jpeg_ls" 2>/dev/null || command -v $(firstword $(CXX)) >/dev/null || { \
	echo "No C++ compiler ($(CXX)) was found, and pip needs one to build pyjpegls for highdicom." >&2; \
	echo "Install one (Debian: apt-get install g++), or name yours: make CXX=clang++" >&2; \
	exit 1; }
endef

TEST_PROCESSES ?= 4# even on two cores, since tests spend much of their time waiting for peers
OHIF_VERSION := 3.14.1
NODE_MODULES := node_modules/.package-lock.json

.PHONY: demo ohif test lint lint-js bench faults clean

demo: $(VENV)/.run  ## Start a node, fill it with synthetic scans and reports, ask it, and keep serving
	$(BIN)/dicomnode demo

ohif: build/ohif/app-config.js  ## Unpack OHIF, with the "Find similar" button, for `[web] ohif`

# One BLAS thread a process, since idle ones spin, and the test processes fill the cores already.
test: export OPENBLAS_NUM_THREADS = 1
test: export OMP_NUM_THREADS = 1
test: $(VENV)/.test $(if $(shell command -v npm),ohif $(NODE_MODULES))
	$(BIN)/pytest --numprocesses=$(TEST_PROCESSES) --dist=loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.lint lint-js
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-js: $(NODE_MODULES)  ## Check every script but those in .ci/unchecked-scripts.json
	node_modules/.bin/eslint --max-warnings=0 .
	node .ci/check-types.js

bench: $(VENV)/.bench  ## Time the node beside faiss, Orthanc and SciPy
	$(BIN)/python -m benchmarks $(ARGS)

faults: $(VENV)/.test  ## Kill the node and its workers 200 times, and simulate power losses
	DICOMNODE_FAULT_KILLS=200 $(BIN)/pytest --capture=no tests/system/test_power_loss.py tests/system/test_faults.py

clean:
	rm -rf $(VENV) node_modules

build/ohif/app-config.js: config/ohif.js build/ohif-app-$(OHIF_VERSION).tgz
	rm -rf $(@D) && mkdir $(@D)
	tar -xzf $(word 2,$^) -C $(@D) --strip-components=2 package/dist
	cp $< $@

build/ohif-app-%.tgz:
	mkdir -p build && cd build && npm pack --silent @ohif/app@$*

$(NODE_MODULES): package.json package-lock.json
	npm ci --loglevel=error --ignore-scripts

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(CHECK_COMPILER)
	$(INSTALL) .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(CHECK_COMPILER)
	$(INSTALL) ".[$*]"
	@touch $@
