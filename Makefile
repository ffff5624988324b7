PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN = $(VENV)/bin
INSTALL = DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install --constraint $(CONSTRAINTS)
PYTEST = $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all sweep sweep-images lint test-oldest test-gpu bench-gpu wheels

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow'

test-all: $(VENV)/.dev
	$(PYTEST)

# FAMILIES="qwen3_moe gemma3" runs fewer.
sweep: $(VENV)/.dev
	$(BIN)/python -m tests.sweep.run $(FAMILIES)

sweep-images: $(VENV)/.dev
	$(BIN)/python -m tests.sweep.images $(FAMILIES)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest:
	$(MAKE) test-all VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

.PHONY: reference docs

reference: $(VENV)/.dev
	$(BIN)/python -m tools.reference

docs: $(VENV)/.docs
	$(BIN)/python -m tools.site
	$(BIN)/zensical build --strict --config-file build/manual/mkdocs.yml
	@echo "To read it at http://127.0.0.1:8000, run: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/manual/html"

# These two use $(PYTHON) as it is, with the wheels if they have been built.
GPU_CHECK = $(PYTHON) gpu/check.py $(if $(wildcard .wheels/*.whl),--wheels .wheels)

test-gpu:
	$(GPU_CHECK) kernels training methods online flex extras vllm

bench-gpu:
	$(GPU_CHECK) speed losses more-speed compiled-speed

wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
		$(foreach tag,2_28 2_24 2_17,--platform manylinux_$(tag)_x86_64) --platform manylinux2014_x86_64 \
		--constraint constraints.txt --requirement gpu/wheels.txt --dest .wheels
	test $$(du -sm .wheels | cut -f1) -le 48  # with the repository, under 64 MiB
	du -sh .wheels

# torch goes in first, so that no other package picks its build.
$(VENV)/.package: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $$(grep '^torch==' $(CONSTRAINTS))
	$(INSTALL) --editable '.[peft]'
	touch $@

# Only the docs extra's own package, since the site needs no torch.
$(VENV)/.docs: $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) zensical
	touch $@

# The two peers of the loss benchmark ask for a CUDA torch; the parts that are compared run without it.
$(VENV)/.dev: $(VENV)/.package
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps liger-kernel cut-cross-entropy
	touch $@
