PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := $(wildcard workers/kernels/cpu/native/*)
PROTO_OUT ?= .
# The oldest generator whose stubs load on the protobuf and grpcio floors in pyproject.toml.
GRPCIO_TOOLS := grpcio-tools==1.71.0

# Much of a cluster test is waiting, so two pytest workers share the tests. ARGS=-n0 runs them in one process.
PARALLEL := -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: run test test-fast test-long lint protos check-protos gpu-check

run: .venv/.run
	@exec $(BIN)/baton serve $(ARGS)

test: .venv/.test
	@$(BIN)/python -m compileall -q cluster deploy loadgen protos router workers tests/support  # Many processes import them.
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-fast: .venv/.test
	$(BIN)/pytest $(PARALLEL) --ignore tests/end_to_end -m 'not slow and not long and not gpu' $(ARGS)

test-long: .venv/.test
	$(BIN)/pytest -m long $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint deploy/Dockerfile

# Installs nothing: it takes this checkout's environment if there is one, else the machine's own PyTorch.
CHECK_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	$(CHECK_PYTHON) -m loadgen.bench.gpu $(ARGS)

protos: .venv-protoc/.ready
	.venv-protoc/bin/python -m grpc_tools.protoc -I. --python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) \
		--grpc_python_out=$(PROTO_OUT) protos/*.proto

check-protos:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) protos PROTO_OUT=build/stubs
	diff -r -x '*.proto' -x '__*' build/stubs/protos protos

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml setup.py constraints.txt $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e .
	@touch $@

.venv/.test: pyproject.toml setup.py constraints.txt $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[test]'
	@touch .venv/.run $@

.venv/.lint: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[test,lint]'
	@touch .venv/.run .venv/.test $@

.venv-protoc/.ready: Makefile
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q $(GRPCIO_TOOLS)
	@touch $@
