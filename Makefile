PYTHON ?= python3
VENV ?= .venv
# The exact versions of the development environment, for every Python and platform. `make lock` writes it.
LOCK := .ci/pins/dev.txt

# The Python of each environment in `make test-matrix`. Its versions are pinned in .ci/pins.
PYTHON_oldest ?= python3.10
PYTHON_torch-2.11 ?= python3.12
PYTHON_newest ?= python3.14
MATRIX := test-oldest test-torch-2.11 test-newest

# The property tests also run on these, where this Python has a wheel of them.
OLDER_PILLOWS := 10.3.0 11.3.0

# The tests fork thousands of times, and glibc's huge pages halve the cost of that.
# Many start a new Python, which would compile every module again where writing bytecode is turned off.
TEST_ENV := GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864 PYTHONDONTWRITEBYTECODE=
# One worker more than two cores, as some tests mostly wait for other processes.
PYTEST := -m pytest -n 3 --dist worksteal

KERNEL := lit_prefetch/images/_backends/c
BUILT_FROM := pyproject.toml setup.py $(wildcard $(KERNEL)/*.[ch])

.PHONY: run test test-all test-fast lint docs lock bench gpu-check soak fuzz wheel test-aarch64 test-matrix $(MATRIX)

run: $(VENV)/.installed
	$(VENV)/bin/lit-prefetch $(ARGS)

test: $(VENV)/.installed-dev $(VENV)/.installed-beside
	$(TEST_ENV) $(VENV)/bin/python $(PYTEST) $(ARGS)

test-all:
	$(MAKE) test ARGS="--all $(ARGS)"

test-fast: $(VENV)/.installed-dev
	$(TEST_ENV) $(VENV)/bin/python $(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/.installed-lock
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	for source in $(KERNEL)/*.c; do $(CC) -O2 -Wall -Wextra -Werror -c -o /dev/null $$source || exit 1; done

# The site goes to build/site. It is made without importing the package, so it has a small environment of its own.
docs: .venv-docs/.installed
	.venv-docs/bin/mkdocs build

lock:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/pip install -q -U uv
	.venv-lock/bin/uv pip compile -q --upgrade --universal --python-version 3.10 --no-annotate \
		--custom-compile-command "make lock" --extra dev --extra tfrecord pyproject.toml .ci/pins/dev.in -o $(LOCK)

bench: $(VENV)/.installed-dev
	-$(VENV)/bin/pip install -q monai simplejpeg spdl turboloader
	$(VENV)/bin/python -m benchmarks $(ARGS)

# It installs nothing, so that it runs offline: PYTHON must have torchvision and Lightning.
# The check imports the package from this clone, so the kernel is built here.
gpu-check:
	-$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

soak: $(VENV)/.installed-dev
	$(VENV)/bin/python -m benchmarks.soak $(ARGS)

fuzz: $(VENV)/.installed-dev
	$(VENV)/bin/python -m tests.images.fuzz --rounds 200000 $(ARGS)

# One wheel for Python 3.10 and later, with libjpeg-turbo inside. Linux only.
wheel: $(VENV)/.installed-dev
	rm -rf build/wheel
	$(VENV)/bin/pip wheel -q --no-deps -w build/wheel .
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair -w dist build/wheel/*.whl

test-aarch64:
	.ci/aarch64 $(ARGS)

test-matrix: $(MATRIX)

$(MATRIX): test-%: .venv-%/.pinned
	$(TEST_ENV) .venv-$*/bin/python $(PYTEST) --all $(ARGS)

# DALI has no wheel for every Python. Without it, its tests skip.
.venv-%/.pinned: .ci/pins/%.txt $(BUILT_FROM)
	$(PYTHON_$*) -m venv .venv-$*
	.venv-$*/bin/pip install -q -c $< -e ".[dev,tfrecord]"
	-.venv-$*/bin/pip install -q -c $< -e ".[dali-cuda13]"
	touch $@

.venv-docs/.installed: .ci/pins/docs.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install -q -r $<
	touch $@

$(VENV)/.installed: $(BUILT_FROM)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -e .
	touch $@

# pip uses one core, so three run at once. In reverse order the largest packages, triton and torch, start early.
$(VENV)/.installed-lock: $(LOCK)
	$(PYTHON) -m venv $(VENV)
	grep -v '^#' $(LOCK) | sort -r | tr '\n' '\0' | xargs -0 -P 3 -n 35 $(VENV)/bin/pip install -q --no-compile --no-deps
	touch $@

# It uses no index, so it fails if pyproject.toml needs a package that the lock file lacks.
$(VENV)/.installed-dev: $(VENV)/.installed-lock $(BUILT_FROM)
	$(VENV)/bin/pip install -q --no-index --no-build-isolation -e ".[dev,tfrecord]"
	touch $@ $(VENV)/.installed

# Each of these has a folder of its own, which only some tests put on their path.
$(VENV)/.installed-beside: $(VENV)/.installed-lock .ci/pins/transformers.txt
	$(VENV)/bin/pip install -q -U --no-compile --no-deps --target $(VENV)/transformers -r .ci/pins/transformers.txt
	-for version in $(OLDER_PILLOWS); do \
		$(VENV)/bin/pip install -q -U --no-deps --only-binary :all: --target $(VENV)/pillow-$$version pillow==$$version; \
	done
	touch $@
