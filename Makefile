# `make run` shows Hearth at work; `make run MODEL=ID|DIR` does so with another model.
# `make test` runs the tests. Both first install whatever is missing.
# `make sdk-test` runs only those of Anthropic's and OpenAI's Python packages.
# `make wheel` builds the Python package hearthkv into target/wheels.
# `make vllm-connector-test VLLM_ENV=DIR` and `make sglang-test SGLANG_ENV=DIR` test it in those
# engines, given a Python environment that has one.
# `make vllm-test VLLM_ENV=DIR` runs a gateway and workers beside two real vLLM servers.
# `make compaction-test` runs 200 turns on the real model, and 5,000 on the simulated one.
# `make seeds` runs 10,000 seeds of each fault simulation, and `make soak` a cluster under faults for 20 minutes.
# `make fixtures` writes the fixture of a stored format that has none yet.
# `make fuzz` fuzzes every parser at length, and `make limits-test` tries the limits that take time or memory.
# `make cuda` builds for GPUs, and `make gpu-bundle` packs that build with its benchmark.
# `make rdma-test` tests RDMA on Soft-RoCE, in a QEMU guest.
# `make dist` packs a release archive and the chart. `make image`, `image-cuda` and `image-vllm` build images.
# `make kube-test` tests all that on a real API server, and `make chart-test` is its quick part.

export PATH := $(HOME)/.cargo/bin:$(PATH)

# Through the shell, because some versions of make ignore their own PATH when they look for a command.
CARGO := env cargo

.PHONY: run test compaction-test sdk-test python-tools cuda gpu-bundle rdma-test setup
.PHONY: debug-build wheel hearthkv hearthkv-test vllm-connector-test vllm-test sglang-test
.PHONY: dist image image-cuda image-vllm chart-test kube-test seeds soak fixtures fuzz limits-test

run: setup
	$(CARGO) run --release --locked -p hearth -- demo $(if $(MODEL),--model "$(MODEL)")

PYTHON_TOOLS := target/python
PYTEST := $(PYTHON_TOOLS)/bin/pytest --quiet tests/sdk

# cargo builds the binary for its own tests, and pytest then starts the same one.
test: setup python-tools hearthkv
	$(CARGO) test --workspace --locked
	$(PYTEST)
	$(HEARTHKV_TEST) $(CONNECTORS)/tests/test_*.py

sdk-test: python-tools debug-build
	$(PYTEST)

debug-build: setup
	$(CARGO) build --locked -p hearth

CONNECTORS := services/connectors
MATURIN := $(PYTHON_TOOLS)/bin/maturin build --manifest-path $(CONNECTORS)/Cargo.toml \
	--target-dir target/connectors --interpreter $(PYTHON_TOOLS)/bin/python
# The tests import the package from here, so that an engine's environment is left as it is.
HEARTHKV := $(CURDIR)/target/connectors/site
HEARTHKV_TEST := PYTHONPATH=$(HEARTHKV) $(PYTHON_TOOLS)/bin/pytest --quiet

wheel: setup python-tools
	$(MATURIN) --release --out target/wheels

# A quick build, for the tests.
hearthkv: setup python-tools
	rm -rf $(HEARTHKV) target/connectors/wheel
	$(MATURIN) --out target/connectors/wheel
	$(PYTHON_TOOLS)/bin/pip install --quiet --disable-pip-version-check --target $(HEARTHKV) \
		target/connectors/wheel/*.whl

hearthkv-test: hearthkv debug-build
	$(HEARTHKV_TEST) $(CONNECTORS)/tests/test_*.py

vllm-connector-test: hearthkv debug-build
	$(if $(VLLM_ENV),,$(error set VLLM_ENV to a Python environment that has vLLM))
	$(HEARTHKV_TEST) $(CONNECTORS)/tests/engines/test_vllm.py

vllm-test: hearthkv
	$(if $(VLLM_ENV),,$(error set VLLM_ENV to a Python environment that has vLLM))
	PYTHONPATH=$(abspath $(HEARTHKV)) VLLM_ENV=$(abspath $(VLLM_ENV)) \
		$(CARGO) test --locked -p hearth --test system vllm::real -- --ignored

sglang-test: hearthkv debug-build
	$(if $(SGLANG_ENV),,$(error set SGLANG_ENV to a Python environment that has SGLang and pytest))
	PYTHONPATH=$(HEARTHKV) $(SGLANG_ENV)/bin/pytest --quiet $(CONNECTORS)/tests/engines/test_sglang.py

python-tools: $(PYTHON_TOOLS)/installed

$(PYTHON_TOOLS)/installed: tests/sdk/requirements.txt
	deploy/setup.sh --python
	python3 -m venv --clear $(PYTHON_TOOLS)
	$(PYTHON_TOOLS)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

ENDLESS := $(CARGO) run --release --locked -p hearth -- bench compaction endless --model HuggingFaceTB/SmolLM2-135M-Instruct

compaction-test: setup
	$(ENDLESS)
	$(ENDLESS) --sim-window 200000 --turns 5000 --dram 128MiB

HEARTH_FAULT_SEEDS ?= 10000
SEEDED := HEARTH_FAULT_SEEDS=$(HEARTH_FAULT_SEEDS) $(CARGO) test --release --locked --workspace

seeds: setup
	$(SEEDED) --test faults --test scripted -- every_replica_comes_to_know_the_truth campaign::

soak:
	deploy/setup.sh --pods
	$(CARGO) test --release --locked -p hearth --test system soak:: -- --ignored

fixtures: setup
	$(CARGO) test --workspace --locked --test pool --test scripted -- --ignored write_a_missing_fixture

FUZZ_SCALE ?= 20

fuzz: setup
	FUZZ_SCALE=$(FUZZ_SCALE) $(CARGO) test --workspace --locked fuzz -- --show-output

limits-test: setup
	$(CARGO) test --workspace --locked --test system --test scripted --test transfer limits -- --ignored

cuda: setup
	deploy/cuda.sh check

gpu-bundle: setup
	deploy/cuda.sh bundle

IN_GUEST := --locked --features hearth/rdma --config 'target."cfg(unix)".runner="$(CURDIR)/tests/rdma/in-guest.sh"'

rdma-test:
	deploy/setup.sh --rdma --guest
	$(CARGO) test $(IN_GUEST) -p hearth -p hearth-kvstore --test transfer -- rdma:: --test-threads 1
	$(CARGO) run $(IN_GUEST) -p hearth -- bench pool --transport rdma --working-set 16MiB --repeats 1

RELEASE := $(or $(CARGO_TARGET_DIR),target)/release/hearth

dist: setup
	$(CARGO) build --release --locked -p hearth
	deploy/dist.sh $(RELEASE) target/dist

image:
	deploy/setup.sh --rdma
	$(CARGO) build --release --locked -p hearth --features rdma
	deploy/images/build.sh cpu $(RELEASE)

image-cuda:
	deploy/setup.sh --rdma
	deploy/cuda.sh rdma
	deploy/images/build.sh cuda $(RELEASE)

image-vllm: wheel
	deploy/images/build.sh vllm $$(ls -t target/wheels/hearthkv-*.whl | head -n 1)

chart-test: debug-build python-tools
	deploy/setup.sh --pods
	tests/kube/run.sh quick

kube-test: debug-build python-tools
	deploy/setup.sh --pods --image
	tests/kube/run.sh all

setup:
	deploy/setup.sh
