PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow test-hub wheels gpu-check lint lock

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/python main.py demo

test: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not slow"

# The rest: whole repairs, studies and demos, several processes, and injected faults.
test-slow: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m slow

# The checks on real weights, which download SmolLM2.
test-hub: install
	RAINBOW_TEST_HUB=1 $(BIN)/pytest --quiet tests/models/test_real_weights.py

# The small packages that GPU images lack. Run this where there is a network, and take wheels/ along.
# pydantic-core is compiled, so it comes once for each Python that the image may have.
LACKING := tyro docstring-parser typeguard pydantic pydantic-core annotated-types typing-inspection
GPU_PLATFORM ?= manylinux2014_x86_64
wheels:
	for version in 3.11 3.12 3.13; do \
		$(PYTHON) -m pip download --quiet --no-deps --constraint requirements.lock --dest wheels \
			--platform $(GPU_PLATFORM) --python-version $$version $(LACKING) || exit; \
	done

# The CUDA tests, then timings at 8B size. It uses .venv if there is one, and else the machine's own Python with
# wheels/ unpacked in place. It changes no environment, and needs no weights and no network.
gpu-check: CHECKED = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(if $(wildcard wheels/*.whl),$(CHECKED) -m pip install --quiet --no-index --no-deps --find-links wheels \
		--upgrade --target wheels/unpacked $(LACKING))
	PYTHONPATH=$(CURDIR):$(CURDIR)/tests:$(CURDIR)/wheels/unpacked$${PYTHONPATH:+:$$PYTHONPATH} \
		$(CHECKED) -m trials.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p rainbow_padding

# Pin what .venv holds now. torch loses its +cpu tag, and CUDA's packages are left to it, so that the set
# installs on any machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+(cpu|cu[0-9]+)$$//; /^(nvidia-|cuda-|triton)/d' > requirements.lock
