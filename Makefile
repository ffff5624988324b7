PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN = $(VENV)/bin
INSTALL = DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install --constraint $(CONSTRAINTS)

.PHONY: demo test sweep lint test-oldest test-gpu bench-gpu

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile

# FAMILIES="qwen3_moe gemma3" runs fewer.
sweep: $(VENV)/.dev
	$(BIN)/python -m tests.sweep.run $(FAMILIES)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# With several GPUs in sight, one process would use DataParallel.
test-gpu bench-gpu: export CUDA_VISIBLE_DEVICES ?= 0

test-gpu: $(VENV)/.dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(BIN)/pytest -m cuda

bench-gpu: $(VENV)/.dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(BIN)/python benchmarks/fused_loss.py --rounds 1
	$(BIN)/python benchmarks/training_throughput.py --model llama-1b --batch-size 16 --steps 12 --rounds 1 \
		--against stock-padded trl-grouped trl-packed-short axo-compiled axo-fp8
	$(BIN)/python benchmarks/training_throughput.py --model llama-1b --task orpo --batch-size 8 --steps 8 --rounds 1

# torch goes in first, so that no other package picks its build.
$(VENV)/.package: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $$(grep '^torch==' $(CONSTRAINTS))
	$(INSTALL) --editable '.[peft]'
	touch $@

# The two peers of the loss benchmark ask for a CUDA torch; the parts that are compared run without it.
$(VENV)/.dev: $(VENV)/.package
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps liger-kernel cut-cross-entropy
	touch $@
