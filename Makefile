# Every target does its own set-up, in .venv, with the Python that .python-version names.
BIN := .venv/bin
BENCH := PYTHONPATH=$(CURDIR)/benchmarks:$(CURDIR)/scripts $(BIN)/python
UV := .tools/uv --quiet
PROTOC := .venv-proto/bin/python -m grpc_tools.protoc -Iproto proto/watchlearn/v1/control.proto
stubs = --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)

.PHONY: install demo serve test test-long check bench learning learning-logs faults scale proto pins

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	scripts/create_venv.sh .venv
	scripts/install_torch.sh .venv
	$(UV) pip install --python .venv --constraint constraints.txt --editable '.[dev]'
	scripts/install_box2d.sh .venv
	scripts/install_redis.sh .venv
	touch $@

demo: install
	$(BIN)/python scripts/demo.py

serve: install
	$(BIN)/watchlearn serve

test: install tests/control/node/node_modules
	$(BIN)/pytest -q -m "not (alone or long or system)" --numprocesses 3 --dist loadfile
	$(BIN)/pytest -q -m alone

test-long: install tests/dashboard/node_modules
	$(BIN)/pytest -q -m "system and not (alone or long)" --numprocesses 3 --dist loadfile
	$(BIN)/pytest -q -m long --numprocesses 2

%/node_modules: %/package.json
	if command -v npm >/dev/null; then cd $(@D) && npm install --no-package-lock --no-audit --no-fund && touch node_modules; fi

check: install .venv-proto/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	fresh=$$(mktemp -d) && $(PROTOC) $(call stubs,$$fresh) && \
		diff -r -x '__*' $$fresh/watchlearn/v1 clients/python/watchlearn/v1 && rm -r $$fresh

bench: install .venv-peers/installed .venv-sbx/installed
	PEERS_PYTHON=$(CURDIR)/.venv-peers/bin/python SBX_PYTHON=$(CURDIR)/.venv-sbx/bin/python \
		$(BENCH) benchmarks/run.py $(ARGS)

learning-logs: install
	$(BENCH) -m learning.mixed_logs $(ARGS)

learning: install
	$(BENCH) -m learning $(ARGS)

faults: install
	$(BENCH) benchmarks/faults.py $(ARGS)
	$(BENCH) benchmarks/large_store.py
	$(BENCH) benchmarks/neighbours.py
	FUZZ_EFFORT=10 $(BIN)/pytest -q --timeout 1800 tests/lab/test_generated_input.py

scale: install
	$(BENCH) benchmarks/scale.py $(ARGS)

.venv-peers/installed: benchmarks/requirements.txt
.venv-sbx/installed: benchmarks/requirements-sbx.txt
.venv-peers/installed .venv-sbx/installed:
	scripts/create_venv.sh $(@D)
	scripts/install_torch.sh $(@D)
	$(UV) pip install --python $(@D) --requirement $^
	touch $@

proto: .venv-proto/installed
	$(PROTOC) $(call stubs,clients/python)

# The generator's version sets the oldest grpcio and protobuf that can load the stubs, and robots
# run old ones.
.venv-proto/installed:
	scripts/create_venv.sh .venv-proto 3.10
	$(UV) pip install --python .venv-proto grpcio-tools==1.66.2 setuptools
	touch $@

# Pins the newest versions that pyproject.toml allows, apart from what only torch's CUDA build needs.
pins: install
	{ echo box2d-py | $(UV) pip compile - pyproject.toml --extra dev --universal --no-header --no-annotate \
		--python .venv | grep -vE '^(nvidia-|cuda-|triton)'; } >constraints.new && mv constraints.new constraints.txt
