PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker keeps a pool of four ranks of its own.
IN_PARALLEL := --numprocesses 2 --dist worksteal
# Compiling every installed module takes minutes, so Python caches those that are imported instead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo serve test test-all sweep test-faults test-cuda check-cuda test-torch lint bench bench-peers clean

# With `make -j2 install`, the kernels compile while the dependencies unpack.
install: $(VENV)/.kernels $(VENV)/.dependencies

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.kernels: pyproject.toml setup.py $(wildcard tpquant/kernels/cpu/csrc/*) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

# pip brings torch, so that its settings choose the build. uv brings the rest, which it does several times as fast.
$(VENV)/.dependencies: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --constraint constraints.txt torch uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt --requirements pyproject.toml --extra dev
	touch $@

demo: install
	$(BIN)/tpquant generate HuggingFaceTB/SmolLM2-135M-Instruct --tp 2 --quant int8

serve: install
	$(BIN)/tpquant serve HuggingFaceTB/SmolLM2-360M-Instruct --tp 2

test: install
	$(BIN)/pytest -q $(IN_PARALLEL)

test-all: install
	$(BIN)/pytest -q $(IN_PARALLEL) -m ""

sweep: install
	$(BIN)/python -m tools.sweep

test-faults: install
	$(BIN)/python -m tools.faults

test-cuda: install
	$(BIN)/pytest -q -rs --numprocesses auto --maxprocesses 8 --dist worksteal test/gpu
	$(BIN)/python benchmarks/gpu.py

# Needs no GPU.
check-cuda: install
	$(BIN)/pytest -q -m "" test/kernels/test_cuda_dispatch.py test/kernels/test_cuda_interpreted.py test/kernels/test_invariant.py
	$(BIN)/python -m tools.check_cuda

# The oldest and the newest torch that tpquant supports, each in an environment of its own.
test-torch: $(addprefix test-torch-,2.11.0 2.14.1)

# The interpreter in its Triton fails with later releases of numpy.
test-torch-2.11.0: ALSO = 'numpy<2.4'

test-torch-%:
	test -x .venv-$*/bin/python || $(PYTHON) -m venv .venv-$*
	sed 's/^torch==.*/torch==$*/' constraints.txt > .venv-$*/constraints.txt
	.venv-$*/bin/pip install --quiet --constraint .venv-$*/constraints.txt --editable '.[dev]' $(ALSO)
	.venv-$*/bin/pytest -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Builds llama.cpp for this CPU and exports two models for OpenVINO, which takes several minutes. Without them,
# `make bench` leaves those peers out. The exporter needs an older transformers, and so an environment of its own.
OPENVINO := openvino==2026.4.1
bench-peers: install
	$(BIN)/pip install --constraint constraints.txt --no-binary llama-cpp-python --editable '.[bench]'
	$(BIN)/pip install --no-deps $(OPENVINO)  # without its telemetry
	$(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install --quiet $$(grep ^torch== constraints.txt) optimum-intel==2.4.0 $(OPENVINO)
	.venv-openvino/bin/pip uninstall --quiet --yes openvino-telemetry torchvision
	for size in 360M 1.7B; do .venv-openvino/bin/optimum-cli export openvino --task text-generation-with-past \
	    --weight-format int8 --sym --disable-convert-tokenizer --model HuggingFaceTB/SmolLM2-$$size-Instruct \
	    build/openvino/SmolLM2-$$size-Instruct || exit; done

bench: install
	for name in layer float_kernels collectives recurrent drift neighbour plans quality kv_cache loading memory training grpo slow_link soak serving speculation server_soak; do $(BIN)/python benchmarks/$$name.py || exit; done
	for suite in decode long large transformers; do $(BIN)/python benchmarks/decode.py $$suite || exit; done
	$(BIN)/python benchmarks/report.py

clean:
	rm -rf $(VENV) .venv-* build dist *.egg-info tpquant/kernels/cpu/*.so
