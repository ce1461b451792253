PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
LOWEST := .tools/lowest
TORCH := .tools/torch
STUBS := elasticdl/rpc/elasticdl_pb2.py elasticdl/data/formats/example_pb2.py

export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: manifests test-image docs setup stubs tools demo test test-quick test-lowest lint bench bench-peers soak soak-simulated soak-nodes soak-tests

setup: $(INSTALLED) $(STUBS)

$(INSTALLED): pyproject.toml constraints.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	$(BIN)/python -c "from elasticdl.weights.warmup import compile_kernels; compile_kernels()"
	touch $@

stubs: $(STUBS)

elasticdl/rpc/elasticdl_pb2.py: proto/elasticdl.proto | $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -Ielasticdl/rpc=proto \
		--python_out=. --pyi_out=. --grpc_python_out=. $<

elasticdl/data/formats/example_pb2.py: proto/example.proto | $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -Ielasticdl/data/formats=proto --python_out=. --pyi_out=. $<

# The servers that tests run against. Outside CI, tests skip what could not be installed.
tools: setup
	@for script in scripts/tools/*.sh; do \
		bash $$script || { echo "Could not set up $$script" >&2; test -z "$$CI" || exit 1; }; \
	done
	@# Tests start hundreds of processes, and each would compile the sources if it may not cache them.
	$(BIN)/python -m compileall -q elasticdl .tools/releases

demo: setup
	$(BIN)/python examples/flights/demo.py

# Jobs spend much of their time waiting, so three lanes of the suite run at once, longest first.
LANES := cluster end-to-end-1 end-to-end-2 keras torch releases others
LANE_cluster := tests/backends/kubernetes/test_on_own_cluster.py
LANE_end-to-end-1 := $(sort $(wildcard tests/end_to_end/test_[a-m]*.py))
LANE_end-to-end-2 := $(filter-out $(LANE_end-to-end-1),$(sort $(wildcard tests/end_to_end/test_*.py)))
WITH_MODELS := tests/compat tests/data tests/engine tests/worker
LANE_torch := tests/engine/torch
LANE_keras := $(WITH_MODELS) --ignore=$(LANE_torch)
LANE_releases := tests/releases
LANE_others := $(addprefix --ignore=,$(LANE_cluster) tests/end_to_end $(WITH_MODELS) $(LANE_releases))
QUICK_HALF := $(WITH_MODELS) tests/backends tests/rpc tests/weights
LANE_quick-keras := -m "not slow" $(QUICK_HALF) --ignore=$(LANE_torch)
LANE_quick-torch := -m "not slow" $(LANE_torch)
LANE_quick-others := -m "not slow" $(addprefix --ignore=,$(QUICK_HALF))

test: tools
	$(MAKE) --jobs 3 --keep-going --output-sync $(addprefix lane-,$(LANES))

lane-%:
	$(BIN)/python -m pytest -p no:cacheprovider -m "not soak" $(LANE_$*)

test-quick: setup
	$(MAKE) --jobs 2 --keep-going --output-sync lane-quick-keras lane-quick-others lane-quick-torch

# The lowest versions that pyproject.toml allows, in an environment of their own. It has no torch,
# for which uv would fetch gigabytes of CUDA, so those tests are skipped.
test-lowest: setup
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/python docker/requirements.py keras > $(LOWEST)/needs.txt
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct \
		$(LOWEST)/needs.txt > $(LOWEST)/pins.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/pins.txt \
		--requirement $(LOWEST)/needs.txt --editable ".[dev]"
	CI= NUMBA_CACHE_DIR=$(CURDIR)/$(LOWEST)/kernels $(LOWEST)/bin/python -m pytest -p no:cacheprovider -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python scripts/flag_reference.py > docs/commands.md

manifests: setup
	rm -f manifests/example/flights.yaml
	$(BIN)/elasticdl train examples/flights/model.py --job-name flights --image-name elasticdl:1.1.0 \
		--volume claim_name=elasticdl,mount_path=/data --label-column late --minibatch-size 256 \
		--training-data /data/flights/train.parquet --validation-data /data/flights/test.parquet \
		--num-workers 1 --yaml manifests/example/flights.yaml
	sed -i.bak 's|$(CURDIR)||' manifests/example/flights.yaml
	rm manifests/example/flights.yaml.bak manifests/example/.flights.yaml*

# Builds both of docker/Dockerfile's images with no network, and trains with each on the test cluster.
test-image: tools
	$(BIN)/python -m tests.backends.kubernetes.whole_image

# TorchRec and torchrun, in an environment of their own. TorchRec would ask for the GPU's FBGEMM.
bench-peers: | $(TORCH)/ready

$(TORCH)/ready:
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet torch==2.13.0 numpy
	$(TORCH)/bin/pip install --quiet torchmetrics tensordict pyre-extensions iopath tqdm
	$(TORCH)/bin/pip install --quiet --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
	$(TORCH)/bin/python -c "import torchrec"
	touch $@

bench: tools bench-peers
	$(BIN)/python -m benchmarks $(ARGS)

# Lost nodes must be made up for in time, so only the simulator runs beside them.
soak: tools
	$(MAKE) --jobs 2 --keep-going soak-nodes soak-simulated || failed=1; \
	$(MAKE) --jobs 3 --keep-going soak-tests soak-real-0 soak-real-25 || failed=1; \
	$(BIN)/python -m tests.end_to_end.overload && test -z "$$failed"

soak-tests:
	$(BIN)/python -m pytest -p no:cacheprovider -m soak

soak-nodes: tools
	$(BIN)/python -m tests.backends.kubernetes.own_cluster -s tests/backends/kubernetes/cluster/soak_nodes.py

soak-simulated:
	nice $(BIN)/python -m tests.simulator --seeds 20000
	nice $(BIN)/python -m tests.simulator.mutations

soak-real-%:
	$(BIN)/python -m tests.end_to_end.chaos --runs 25 --first-seed $*
