PYTHON ?= python3
BIN := .venv/bin
YOLO_TESTS := tests/client/executors/yolo
YOLO_TORCH ?= torch==2.14.1 torchvision==0.29.1
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadgroup --ignore $(YOLO_TESTS)
SOURCES = $(shell find common server client sdk -name '*.py')
PRINT_PACKAGES = import sysconfig; print(sysconfig.get_path("purelib"))
# The protocol's package is blindsum.v1, and its generated code lives in blindsum_common.v1.
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iproto proto/blindsum/v1/*.proto \
	--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy \
	--plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) && \
	perl -pi -e 's/\bblindsum(\.v1 import|\.v1\.[a-z]+_pb2)/blindsum_common$$1/g' $(1)/blindsum/v1/*

.PHONY: install install-yolo demo test test-all test-coordinator test-lowest test-yolo lint proto

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/blindsum demo

# The tests start hundreds of processes, which should not each compile the source.
test: install
	$(BIN)/python -m compileall -q common server client sdk
	$(PYTEST) -m 'not slow'

test-all: test
	$(PYTEST) -m slow

# Each direct dependency at its lower bound. Torch, whose old builds are several GB, and the tests'
# own tools come from .venv, which is last on the path.
.venv-lowest/installed: pyproject.toml | .venv/installed
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv
	echo torch > .venv-lowest/excluded.txt
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
		--excludes .venv-lowest/excluded.txt --editable . --requirements pyproject.toml \
		--extra homomorphic --extra postgres --extra tensorboard
	$(BIN)/python -c '$(PRINT_PACKAGES)' > "$$(.venv-lowest/bin/python -c '$(PRINT_PACKAGES)')/rest.pth"
	touch $@

# uv compiles nothing, so the first process that imports a module does that for the rest.
test-lowest: .venv-lowest/installed
	PYTHONDONTWRITEBYTECODE= .venv-lowest/bin/python -m pytest --numprocesses 2 --dist loadgroup @tests/lowest.txt

# What the coordinator's image has, installed in the same way.
.venv-coordinator/installed: server/pyproject.toml constraints.txt $(SOURCES)
	$(PYTHON) -m venv --clear .venv-coordinator
	TORCH_BUILD=none PYTHON=.venv-coordinator/bin/python PIP_QUIET=1 \
		deploy/wheelhouse.sh .venv-coordinator/wheels
	.venv-coordinator/bin/pip install --quiet --no-index --no-compile .venv-coordinator/wheels/*.whl
	touch $@

test-coordinator: install .venv-coordinator/installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest tests/deploy/coordinator_install.py

# Apart from .venv, since Ultralytics is AGPL-3.0 and its torchvision chooses the torch.
# Most of these gigabytes are never imported, so they are not compiled.
.venv-yolo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-yolo
	grep -v '^torch==' constraints.txt > .venv-yolo/constraints.txt
	.venv-yolo/bin/pip install --quiet --no-compile --constraint .venv-yolo/constraints.txt \
		--editable '.[yolo]' $(YOLO_TORCH) pytest pytest-timeout
	touch $@

install-yolo: .venv-yolo/installed

test-yolo: install-yolo
	.venv-yolo/bin/pytest $(YOLO_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf format --diff --exit-code proto
	fresh=$$(mktemp -d) && $(call PROTOC,$$fresh) && \
		diff -r -x __pycache__ -x __init__.py $$fresh/blindsum/v1 common/blindsum_common/v1 && rm -r $$fresh

proto: install
	fresh=$$(mktemp -d) && $(call PROTOC,$$fresh) && \
		cp $$fresh/blindsum/v1/* common/blindsum_common/v1 && rm -r $$fresh
