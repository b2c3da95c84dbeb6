# Each target works on a fresh clone: it makes .venv and installs what it needs there.

PYTHON ?= python3
JOBS ?= $(shell nproc)

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
python := .venv/bin/python
install := $(python) -m pip install --quiet --no-build-isolation --no-deps -Cbuild-dir=build/python

.PHONY: demo test bench lint check-includes tsan asan build-tsan build-asan install \
  install-with-tests test-slurm wheel check-wheel clean
.PRECIOUS: .venv/has-%
.NOTPARALLEL:

demo: install
	$(python) -m plait demo $(ARGS)

# Many Python tests wait for a timeout, so there is one more worker than cores.
test: install-with-tests .venv/has-test
	ctest --test-dir build/python --parallel $(JOBS) --output-on-failure
	$(python) -m pytest --numprocesses $$(($(JOBS) + 1)) --dist loadfile $(ARGS)

# Needs root, and the packages that docs/slurm.md names.
test-slurm: install .venv/has-test
	$(python) -m pytest tests/slurm --numprocesses 2 --dist loadfile $(ARGS)

bench: install
	$(python) bench/run.py $(ARGS)

lint: install .venv/has-lint
	$(python) .ci/lint.py

# Without unity builds or precompiled headers, which hide missing includes.
check-includes: .venv/has-build
	$(python) .ci/check_includes.py $(ARGS)

# UCX's hooks on mmap clash with the sanitizers' own.
tsan asan: export UCX_MEM_EVENTS := no
tsan asan: export UCX_MEM_MMAP_HOOK_MODE := none
# GCC 12's sanitizers guess the bounds of thread-locals in a library loaded at run time, as UCX is,
# and crash on a wrong guess. They see those blocks through malloc anyway.
tsan: export TSAN_OPTIONS := intercept_tls_get_addr=0 $(TSAN_OPTIONS)
asan: export ASAN_OPTIONS := intercept_tls_get_addr=0 $(ASAN_OPTIONS)
# These tests start no thread, so ThreadSanitizer has nothing to find in them.
tsan: export GTEST_FILTER := -SimulatedActors.*
tsan asan: %: build-%
	ctest --test-dir build/$@ --parallel $(JOBS) --output-on-failure

build-tsan: sanitizers := thread
build-tsan: optimise := -O1
build-asan: sanitizers := address,undefined
# With UBSan, -O1 costs more time to compile than it saves.
build-asan: optimise := -Og
# CMake finds {fmt} and nlohmann/json among the packages of Python_EXECUTABLE.
build-tsan build-asan: build-%: .venv/has-build
	cmake -S . -B build/$* -G Ninja -DPLAIT_BUILD_TESTS=ON -DPLAIT_SANITIZE=$(sanitizers) \
	  -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS_SANITIZE="$(optimise) -g1" \
	  -DPython_EXECUTABLE="$(CURDIR)/$(python)"
	cmake --build build/$*

install: .venv/has-build .venv/has-run
	@echo "Building Plait"
	$(install) .

install-with-tests: .venv/has-build .venv/has-run
	@echo "Building Plait and its C++ tests"
	$(install) -Ccmake.define.PLAIT_BUILD_TESTS=ON -Ccmake.define.PLAIT_WERROR=$(WERROR) .

# TORCH="2.15.0 2.16.0" chooses releases of PyTorch.
wheel check-wheel: releases := $(if $(TORCH),--torch $(TORCH))
wheel: .venv/has-wheel
	@echo "Building Plait"
	rm -rf build/plain-wheel dist/plait-*.whl
	$(python) -m pip wheel --quiet --no-build-isolation --no-deps -Cbuild-dir=build/wheel \
	  -Ccmake.define.PLAIT_WERROR=$(WERROR) --wheel-dir build/plain-wheel .
	$(python) release/finish_wheel.py build/plain-wheel/*.whl dist $(releases)

check-wheel: wheel
	$(python) release/check_wheel.py dist/plait-*.whl $(releases)

.venv/has-pip:
	@$(PYTHON) -c 'import sys; sys.exit("Plait needs Python 3.10 or newer; set PYTHON" \
	  if sys.version_info < (3, 10) else 0)'
	$(PYTHON) -m venv .venv
	$(python) -m pip install --quiet "pip>=25.1"
	@touch $@

# Installs one of the dependency groups in pyproject.toml.
.venv/has-%: pyproject.toml .venv/has-pip
	$(python) -m pip install --group $*
	@touch $@

clean:
	rm -rf build
