# Every target sets up what it needs, in folders named .venv*.
#
#   make demo           cast a matrix to each format and multiply by it, on the GPU if there is one
#   make test           the Rust, C, C++ and Python tests; no PyTorch and no GPU
#   make test-surface   the part of those that guards the public surface of each release
#   make test-nvrtc     every launch shape of the CUDA kernels, compiled by the real NVRTC
#   make test-fake-gpu  the arithmetic of the CUDA kernels, emulated as sm_80, sm_90 and sm_100
#   make test-peers     the tests against PyTorch, JAX, torchao and others; large downloads
#   make test-oldest    the Python tests with the oldest TVM-FFI, and a few with the oldest PyTorch
#   make test-loaders   converted checkpoints, loaded by vLLM and transformers on the CPU; 9 GB
#   make test-gpu       the tests that need a GPU and a driver for CUDA 13
#   make bench          the benchmark, on the GPU if there is one
#   make lint           rustfmt, clippy, clang-format, ruff and mypy
#   make format         rewrite the sources as those formatters want them
#   make dev            install the checkout into .venv, editable; again after a change in Rust
#   make release        build a manylinux wheel, an sdist and the crates, and try them; no upload
#
# .venv gets a quick build, and the other environments get an optimised wheel. PROFILE=release or
# PROFILE=dev chooses for both, but never for `make release`. WHEEL=FILE uses a wheel that you have.
# test-oldest needs micromamba, or CONDA=conda; test-loaders needs Python 3.11 or later.
# ARGS goes to pytest, the demo or the benchmark: make test-python ARGS='-k swizzle'

PYTHON ?= python3
CONDA ?= micromamba
DEV_PROFILE := $(or $(PROFILE),dev)
WHEEL_PROFILE := $(or $(PROFILE),release)

# cargo rebuilds the bridge when PATH changes, so it always runs with the small environment's.
VENV := $(CURDIR)/.venv
PEERS := $(CURDIR)/.venv-peers
OLDEST := $(CURDIR)/.venv-oldest
OLDEST_PEERS := $(CURDIR)/.venv-oldest-peers
LOADERS := $(CURDIR)/.venv-loaders
export PATH := $(VENV)/bin:$(PATH)
WITH_PEERS := PATH="$(PEERS)/bin:$$PATH"
PIP := python -m pip --quiet --disable-pip-version-check
INSTALL_WHEEL := $(PIP) install --no-deps --force-reinstall $(or $(WHEEL),dist/mxcast-*.whl)
NEEDS_WHEEL := $(if $(WHEEL),,wheel)

# The driver's major version of CUDA, or nothing without a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\([0-9][0-9]*\).*/\1/p')

CONFORMANCE := cargo test --locked --package mxcast-conformance
sanitized = --config "target.'cfg(unix)'.runner='compute-sanitizer --error-exitcode 1 --tool $(1)'"

# These Rust tests spend minutes in NVRTC, so test-nvrtc runs them and test-rust does not.
NVRTC_SWEEPS := every_shape_compiles every_stage_compiles every_tile_of_a_product_compiles

# The `mxcast` crate, and those that it needs.
CRATES := mxcast-core mxcast-cpu mxcast-cuda mxcast

# The records of releases are generated, so they are not formatted.
C_SOURCES = $(shell find benches crates examples ffi tests -path 'tests/surface/[0-9]*' -prune -o \
	-regex '.*\.\(c\|cc\|h\|cu\|cuh\)' -print)

.NOTPARALLEL:
.PHONY: demo dev wheel peers release test test-rust test-python test-surface test-nvrtc
.PHONY: test-fake-gpu test-peers test-oldest test-loaders test-gpu has-gpu bench lint format clean

# The times of a quick build would mislead.
demo: dev $(if $(CUDA),.venv/demo-cuda$(if $(filter 12,$(CUDA)),12,13).installed)
ifeq ($(DEV_PROFILE),dev)
	"$(VENV)/bin/python" examples/demo.py --no-times $(ARGS)
	@echo "For times too, build with full optimisation: make demo PROFILE=release"
else
	"$(VENV)/bin/python" examples/demo.py $(ARGS)
endif

dev: .venv/build.installed
	@echo "Building mxcast; the first time takes a few minutes."
	MXCAST_BUILD_PROFILE=$(DEV_PROFILE) \
	"$(VENV)/bin/"$(PIP) install --no-build-isolation --no-deps --editable .

wheel: .venv/build.installed
	rm -f dist/mxcast-*.whl
	MXCAST_BUILD_PROFILE=$(WHEEL_PROFILE) \
	"$(VENV)/bin/"$(PIP) wheel --no-build-isolation --no-deps --wheel-dir dist .

peers: $(NEEDS_WHEEL) .venv-peers/peers.installed
	"$(PEERS)/bin/"$(PIP) install --no-deps --group transformer-engine
	"$(PEERS)/bin/"$(INSTALL_WHEEL)

# pip builds the wheel from the sdist, as it does for a user who installs that. The wheel must not
# bring libtvm_ffi.so along: a second copy in a process aborts it. A test builds the crates, since
# cargo's own check would reuse whatever it unpacked the last time that it saw this version.
release: .venv/release.installed
	rm -rf dist build
	"$(VENV)/bin/hatchling" build --target sdist --directory dist
	MXCAST_BUILD_PROFILE=release \
	"$(VENV)/bin/"$(PIP) wheel --no-cache-dir --no-deps --wheel-dir build dist/mxcast-*.tar.gz
	"$(VENV)/bin/auditwheel" repair --exclude libtvm_ffi.so --only-plat --wheel-dir dist build/*.whl
	cargo package --locked --allow-dirty --no-verify $(addprefix --package ,$(CRATES))
	"$(VENV)/bin/python" -m pytest tests/release $(ARGS)

test: test-rust test-python test-surface

test-rust: .venv/test.installed
	cargo test --locked --workspace -- $(addprefix --skip ,$(NVRTC_SWEEPS))

test-nvrtc: .venv/test.installed
	cargo test --locked --workspace --tests -- $(NVRTC_SWEEPS)

test-python: dev .venv/test.installed
	"$(VENV)/bin/python" -m pytest tests/python $(ARGS)

test-surface: dev .venv/surface.installed
	"$(VENV)/bin/python" -m pytest tests/surface $(ARGS)

test-peers: peers
	$(WITH_PEERS) python -m pytest tests/peers $(ARGS)

# With no compiler on PATH, TVM-FFI cannot build its own exporter for the old PyTorch.
test-oldest: $(NEEDS_WHEEL) .venv-oldest/oldest.installed .venv-oldest-peers/oldest-peers.installed
	"$(OLDEST)/bin/"$(INSTALL_WHEEL)
	"$(OLDEST)/bin/python" -m pip check
	PATH="$(OLDEST)/bin:$$PATH" python -m pytest tests/python $(ARGS)
	"$(OLDEST)/bin/python" examples/demo.py --size 256
	"$(OLDEST_PEERS)/bin/"$(INSTALL_WHEEL)
	PATH="$(OLDEST_PEERS)/bin" TVM_FFI_CACHE_DIR="$(OLDEST_PEERS)/cache" \
	python -m pytest tests/oldest

test-loaders: $(NEEDS_WHEEL) .venv-loaders/loaders.installed
	"$(LOADERS)/bin/"$(INSTALL_WHEEL)
	PATH="$(LOADERS)/bin:$$PATH" python -m pytest tests/loaders $(ARGS)

# The parts of the conformance suite that sweep arithmetic. Each target has a code path of its own.
# --workspace reuses what test-rust built.
test-fake-gpu: export MXCAST_TEST_DEVICE := cuda
test-fake-gpu: .venv/test.installed
	for arch in 80 90 100; do \
	    FAKE_CUDA_DEVICES=$$arch tests/fake-cuda/run cargo test --locked --workspace --test suite -- \
	        --skip huge values:: rows:: options:: dequantize:: unquantized:: utility:: _both \
	        fused::gelu fused::swiglu fused::epilogue ::small_ || exit; \
	done

# racecheck hangs when several threads launch kernels.
test-gpu: export MXCAST_TEST_DEVICE := cuda
test-gpu: has-gpu peers .venv/sanitizer.installed .venv-peers/gpu.installed
	$(WITH_PEERS) python -m pytest tests/gpu $(ARGS)
	$(CONFORMANCE)
	MXCAST_FORCE_ARCH=80 $(CONFORMANCE)
	export MXCAST_TEST_GUARD=0 PATH="$$PATH:$$(echo "$(VENV)"/lib/*/site-packages/nvidia/cu13/bin)"; \
	$(CONFORMANCE) $(call sanitized,memcheck) --test suite -- --skip huge && \
	$(CONFORMANCE) $(call sanitized,racecheck) --test suite -- --skip huge --test-threads 1

has-gpu:
	@test -n "$(CUDA)" || { echo "This target needs a GPU, and nvidia-smi finds none." >&2; exit 1; }

bench: peers
	$(WITH_PEERS) python benches/$(if $(CUDA),gpu,cpu).py $(ARGS)

lint: .venv/lint.installed
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	@echo clang-format --dry-run; "$(VENV)/bin/clang-format" --dry-run --Werror $(C_SOURCES)
	"$(VENV)/bin/ruff" format --check
	"$(VENV)/bin/ruff" check
	"$(VENV)/bin/mypy"

format: .venv/lint.installed
	cargo fmt --all
	@echo clang-format -i; "$(VENV)/bin/clang-format" -i $(C_SOURCES)
	"$(VENV)/bin/ruff" format

clean:
	rm -rf .venv .venv-peers .venv-oldest .venv-oldest-peers .venv-loaders build dist target

# PyPI's PyTorch brings gigabytes of CUDA libraries. conda-forge has a build for the CPU alone.
.venv-oldest-peers/oldest-peers.installed: | .venv-oldest-peers/bin/pip
.venv-oldest-peers/bin/pip:
	$(CONDA) create --quiet --yes --prefix "$(OLDEST_PEERS)" --channel conda-forge \
	python=3.10 'pytorch=2.6=cpu_generic*' pip

# vLLM brings 200 packages. uv fetches them in parallel, and links them from its cache.
.venv-loaders/loaders.installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP) install uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --cache-dir $(@D)/cache --group loaders
	touch $@

# ENVIRONMENT/GROUP.installed records that a dependency group of pyproject.toml is there.
# Few modules of the large packages are ever imported, so pip need not compile them all.
%.installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/$(PIP) install 'pip>=25.1'
	$(@D)/bin/$(PIP) install --no-compile --group $(*F)
	touch $@
