PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
STUBS := elasticdl/rpc/elasticdl_pb2.py

export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: manifests test-image docs setup stubs tools demo test test-quick lint bench soak soak-simulated

setup: $(INSTALLED) $(STUBS)

$(INSTALLED): pyproject.toml constraints.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[all,dev]"
	$(BIN)/python -c "from elasticdl.tables.warmup import load_kernels; load_kernels()"
	touch $@

stubs: $(STUBS)

$(STUBS): proto/elasticdl.proto | $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -Ielasticdl/rpc=proto \
		--python_out=. --pyi_out=. --grpc_python_out=. $<

# The servers that tests run against. Outside CI, tests skip what could not be installed.
tools: setup
	@for script in scripts/tools/*.sh; do \
		bash $$script || { echo "Could not set up $$script" >&2; test -z "$$CI" || exit 1; }; \
	done

demo: setup
	$(BIN)/python examples/flights/demo.py

# Jobs spend much of their time waiting, so the suite runs in four lanes at once.
LANE_cluster := tests/kubernetes/test_on_own_cluster.py
LANE_jobs-1 := $(sort $(wildcard tests/jobs/test_[a-m]*.py))
LANE_jobs-2 := $(filter-out $(LANE_jobs-1),$(sort $(wildcard tests/jobs/test_*.py)))
LANE_parts := --ignore tests/jobs --ignore $(LANE_cluster)

test: tools
	$(MAKE) --jobs 4 --keep-going --output-sync lane-cluster lane-jobs-1 lane-jobs-2 lane-parts

lane-%:
	$(BIN)/python -m pytest -p no:cacheprovider $(LANE_$*)

test-quick: setup
	$(BIN)/python -m pytest -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python scripts/flag_reference.py > docs/commands.md

manifests: setup
	$(BIN)/elasticdl train examples/flights/model.py --job-name flights --image-name elasticdl:1.0.0 \
		--volume claim_name=elasticdl,mount_path=/data --label-column late --minibatch-size 256 \
		--training-data /data/flights/train.parquet --validation-data /data/flights/test.parquet \
		--num-workers 1 --yaml manifests/example/flights.yaml
	sed -i.bak 's|$(CURDIR)||' manifests/example/flights.yaml && rm manifests/example/flights.yaml.bak

# Builds docker/Dockerfile with no network, and trains the example job with it on the test cluster.
test-image: tools
	$(BIN)/python -m tests.kubernetes.whole_image

bench: tools
	$(BIN)/python -m benchmarks $(ARGS)

soak: tools
	$(MAKE) --jobs 3 --keep-going soak-simulated soak-real-0 soak-real-25

soak-simulated:
	$(BIN)/python -m tests.simulator --seeds 20000
	$(BIN)/python -m tests.simulator.mutations

soak-real-%:
	$(BIN)/python -m tests.jobs.chaos --runs 25 --first-seed $*
