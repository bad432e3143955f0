PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed
TOOLCHAINS := pocl-opencl-icd oclgrind hipcc g++ qemu-user
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq

.PHONY: demo test lint bench gpu-check toolchains

demo: $(READY)
	$(BIN)/python examples/nbody.py

# TESTS is for pytest, as in `make test TESTS=tests/jax`.
test: $(READY)
	$(BIN)/python -m pytest -n auto -q $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/jax_bench.py --json benchmarks/results/jax.json
	$(BIN)/python benchmarks/report.py

# On a machine with a GPU. It writes gpu-check.json.
TARGET ?= cuda
gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py --target $(TARGET) $(if $(CASES),--cases $(CASES))

# What the tests of the GPU targets and of AArch64 need on an x86 Debian machine with no GPU.
toolchains:
	test "$$(dpkg-query -W -f '$${Status}\n' $(TOOLCHAINS) 2>/dev/null | grep -c 'ok installed')" \
		= $(words $(TOOLCHAINS)) \
		|| { $(APT) update && $(APT) install -y --no-install-recommends $(TOOLCHAINS); }

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[all]"
	$(BIN)/python -m compileall -q src
	touch $@
