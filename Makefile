PYTHON ?= python3
BIN := .venv/bin
EXTRAS := dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,vllm)

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup demo test lint

setup: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cleanpost needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[$(EXTRAS)]'
	touch $@

demo: setup
	rm -rf runs/demo-sft
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1 sft.py --config configs/demo/sft.yaml
	$(BIN)/python configs/demo/sft_report.py runs/demo-sft

test: setup
	$(BIN)/python -m pytest

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
