# Each target sets up what it needs, in environments of its own beside this file.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
SUITE := $(BIN)/pytest -n 2 --dist worksteal --ignore tests/fleet --ignore tests/install

.PHONY: demo test test-slow test-fleet test-fleet-3.0 test-gpu-passes test-install test-windows lint clean

demo: $(VENV)/.paddle
	$(BIN)/ampify convert sample_models/cnn/desc -o build/demo --force --target auto \
		--inputs sample_models/cnn/inputs.npz
	$(BIN)/ampify verify sample_models/cnn/desc build/demo --inputs sample_models/cnn/inputs.npz

test: $(VENV)/.all
	$(SUITE) -m "not slow"

test-slow: $(VENV)/.all .venv-paddle-2.6.2/.all
	$(SUITE) -m slow

test-fleet: .venv-paddle-2.6.2/.all
	.venv-paddle-2.6.2/bin/pytest tests/fleet

test-fleet-3.0: .venv-paddle-3.0.0/.all
	.venv-paddle-3.0.0/bin/pytest tests/fleet

# `make test` runs the same tests on PIR. No GPU is needed.
test-gpu-passes: .venv-paddle-2.6.2/.all .venv-paddle-gpu-2.6.2/.all
	.venv-paddle-2.6.2/bin/pytest tests/gpu_passes -k cnn
	.venv-paddle-gpu-2.6.2/bin/pytest tests/gpu_passes

# Into Python 3.10 and 3.13, which it takes from pyenv, or else has uv find or download.
test-install: $(VENV)/.all
	$(BIN)/pytest -n 2 --dist loadgroup tests/install

test-windows: $(VENV)/.uv
	PATH="$(abspath $(BIN)):$$PATH" tests/windows/under-wine -n 2 --dist worksteal tests/windows -m "not slow"

lint: $(VENV)/.all build/tree/ampify
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd build/tree && PYTHONPATH=. $(abspath $(BIN))/lint-imports --config ../../pyproject.toml

clean:
	rm -rf .venv .venv-paddle-* build dist *.egg-info

$(VENV)/.paddle: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP_INSTALL) -e '.[paddle,onnx,openvino]'
	touch $@

$(VENV)/.uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP_INSTALL) 'uv>=0.8'
	touch $@

$(VENV)/.all: $(VENV)/.paddle
	$(BIN)/python $(PIP_INSTALL) -e '.[paddle,ray,test,lint]'
	touch $@

# Paddle's own servers exist up to 3.0, and on 2.6.2 they need protobuf 4.25.
.venv-paddle-2.6.2/.all: PINS := 'protobuf==4.25.*' 'numpy<2' 'pyarrow<18'
.venv-paddle-%/.all: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) -e '.[data]' paddlepaddle==$* $(PINS) setuptools pytest hypothesis
	touch $@

.venv-paddle-gpu-2.6.2/.all: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) --no-compile -e . paddlepaddle-gpu==2.6.2 'numpy<2' \
		setuptools pytest hypothesis
	touch $@

# mypy and import-linter look for the packages under the names that they are installed as.
build/tree/ampify:
	mkdir -p $@
	touch $@/__init__.py
	ln -s ../../../cli ../../../core $@
