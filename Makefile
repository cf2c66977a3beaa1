PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test wheels gpu-check lint lock

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/python main.py demo

test: install
	$(BIN)/pytest --quiet --numprocesses 2

# The pure-Python packages that GPU images lack. Run this where there is a network, and take wheels/ along.
wheels:
	$(PYTHON) -m pip download --quiet --no-deps --constraint requirements.lock --dest wheels tyro docstring-parser typeguard

# The CUDA tests, then timings at 8B size. It uses .venv if there is one, and else the machine's own Python and
# wheels/. It installs nothing, and needs no weights and no network.
gpu-check:
	PYTHONPATH=$(CURDIR):$(CURDIR)/tests$$(printf ':%s' $(abspath $(wildcard wheels/*.whl)) $$PYTHONPATH) \
		$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m trials.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p rainbow_padding

# Pin what .venv holds now. torch loses its +cpu tag, and CUDA's packages are left to it, so that the set
# installs on any machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+(cpu|cu[0-9]+)$$//; /^(nvidia-|cuda-|triton)/d' > requirements.lock
