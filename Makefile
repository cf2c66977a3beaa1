PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test gpu-check lint lock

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

# The CUDA tests, then a short benchmark. It needs no weights and no network.
gpu-check: install
	$(BIN)/pytest --quiet -m cuda -rs
	@if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then \
		$(BIN)/python main.py bench --device cuda --repeats 1 --limit 96 --output results/gpu-check.json; \
	else echo "The benchmark is skipped: there is no CUDA device."; fi

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p rainbow_padding

# Pin what .venv holds now. torch loses its +cpu tag, and CUDA's packages are left to it, so that the set
# installs on any machine.
lock:
	$(BIN)/pip freeze --exclude-editable | sed -E 's/\+(cpu|cu[0-9]+)$$//; /^(nvidia-|cuda-|triton)/d' > requirements.lock
