# A thin front for Bazel. Each target first installs what it needs and this machine lacks.

PREFIX ?= /usr/local
BAZEL_FLAGS ?=
SECONDS ?= 60

BAZEL := tools/build/tool bazel
SETUP := tools/build/setup

.PHONY: build help setup demo demo-rdma demo-block test lint format install bench bench-memory bench-speed
.PHONY: bench-failover bench-isolation bench-overload fuzz soak package abi-baseline
.PHONY: compile-commands test-released test-heap-verbs test-aarch64 wheel bench-block
.PHONY: test-mpi test-heap-sanitized bench-fabric
.NOTPARALLEL:

build: ## Build the library, the plugins and the commands
	@$(SETUP) build
	$(BAZEL) build $(BAZEL_FLAGS) //:install

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 21

setup: ## Install all that the other targets need
	@$(SETUP) build guest lint fuzz bench peers package embedding hosts editor monitoring released aarch64 python block mpi

demo: ## Store this machine's files while the links break, and compare them
	@$(SETUP) build
	$(BAZEL) run $(BAZEL_FLAGS) //examples/store:demo

demo-rdma: ## The same over soft-RoCE, in a QEMU guest
	@$(SETUP) build guest
	$(BAZEL) run $(BAZEL_FLAGS) //examples/store:demo -- --guest

demo-block: ## Have fio and qemu-img use a block device on Neap while the links break
	@$(SETUP) build block
	$(BAZEL) run $(BAZEL_FLAGS) //examples/block:demo

# The benchmarks are built too, so that they cannot rot.
test: ## Run every test, those for RDMA in the guest
	@$(SETUP) build guest bench package embedding hosts monitoring python block mpi
	$(BAZEL) test $(BAZEL_FLAGS) //...

test-released: ## Run the released commands against today's, each way; CASE chooses cases
	@$(SETUP) build released
	BAZEL_FLAGS="$(BAZEL_FLAGS)" tests/compatibility/released "$(CASE)"

test-mpi: ## Give the libfabric provider's judges long runs, and run MPICH; CASE chooses judges
	@$(SETUP) build mpi
	$(BAZEL) run $(BAZEL_FLAGS) //bindings/libfabric/tests:long -- "$(CASE)"

test-heap-sanitized: ## Fail each allocation in turn on TCP and shared memory, under each sanitizer
	@$(SETUP) build
	$(BAZEL) test $(BAZEL_FLAGS) --config=asan //tests/heap:api_test
	$(BAZEL) test $(BAZEL_FLAGS) --config=tsan //tests/heap:api_test

test-heap-verbs: ## Fail each allocation in turn on verbs, in the guest; CASE is a test filter
	@$(SETUP) build guest
	$(BAZEL) build $(BAZEL_FLAGS) //tests/heap:api_test
	NEAP_GUEST_SECONDS=5400 transports/verbs/guest_test.sh \
	  "$$(realpath bazel-bin)/tests/heap/api_test" '--gtest_filter=*verbs_$(CASE)*'

test-aarch64: ## Cross-build for aarch64, and run the unit, TCP and shared-memory tests emulated
	@$(SETUP) build aarch64
	tools/build/aarch64 test $(BAZEL_FLAGS)

fuzz: ## Run each fuzzer for SECONDS; FUZZERS chooses among them
	@$(SETUP) build fuzz
	BAZEL_FLAGS="$(BAZEL_FLAGS)" tools/build/fuzz $(SECONDS) $(FUZZERS)

bench: bench-memory bench-speed bench-failover bench-isolation bench-overload bench-block bench-fabric ## Run all the benchmarks

bench-memory: ## Measure memory beside UCX and ZeroMQ; ARGS chooses rows and options
	@$(SETUP) build guest bench
	BAZEL_FLAGS="$(BAZEL_FLAGS)" tools/bench/run memory $(ARGS)

bench-speed: ## Measure speed beside UCX, ZeroMQ, gRPC and iceoryx; ARGS chooses rows and options
	@$(SETUP) build guest bench peers
	BAZEL_FLAGS="$(BAZEL_FLAGS)" tools/bench/run speed $(ARGS)

bench-failover: ## Measure the gap in delivery when a path goes silent
	@$(SETUP) build
	$(BAZEL) run $(BAZEL_FLAGS) //tools/bench:failover_gap

bench-isolation: ## Measure a port's rate while another is flooded
	@$(SETUP) build guest
	$(BAZEL) build $(BAZEL_FLAGS) //tools/bench:isolation
	bazel-bin/tools/bench/isolation shm tcp
	tools/guest/run "$$(realpath bazel-bin)/tools/bench/isolation verbs"

bench-overload: ## Measure fairness and goodput under overload; ARGS chooses rows and options
	@$(SETUP) build guest
	$(BAZEL) build $(BAZEL_FLAGS) //tools/bench/overload
	"$$(realpath bazel-bin)/tools/bench/overload/overload" $(ARGS)

bench-block: ## Measure the block device with fio, beside nbdkit's file plugin
	@$(SETUP) build block
	$(BAZEL) run $(BAZEL_FLAGS) //examples/block:bench

bench-fabric: ## Measure the libfabric provider beside libfabric's own; ARGS has options
	@$(SETUP) build mpi python
	$(BAZEL) run $(BAZEL_FLAGS) //tools/bench/fabric -- $(ARGS)

soak: ## Run COUNT seeds (100000) from FIRST on (1) in the simulation's MODES (safety liveness; or memory)
	@$(SETUP) build
	for mode in $(or $(MODES),safety liveness); do \
	  tests/sim/soak $$mode $(or $(FIRST),1) $(or $(COUNT),100000) || exit; done

lint: ## Run clang-format, buildifier, shellcheck, flake8, mypy and clang-tidy
	@$(SETUP) build lint bench mpi
	tools/build/lint

format: ## Lay out the C, C++ and Bazel files
	@$(SETUP) lint
	tools/build/lint --fix

install: ## Install a relocatable tree in DESTDIR and PREFIX
	@$(SETUP) build
	$(BAZEL) run $(BAZEL_FLAGS) //:install -- "$(DESTDIR)$(PREFIX)"

package: ## Make a Debian package in dist/
	@$(SETUP) build package
	$(BAZEL) run $(BAZEL_FLAGS) //:package -- dist

wheel: ## Make a wheel of the Python package in dist/
	@$(SETUP) python
	tools/build/wheel dist

abi-baseline: ## Record the C and plugin ABIs, which later changes may only add to
	@$(SETUP) build embedding
	$(BAZEL) run $(BAZEL_FLAGS) //tools/abi:record

compile-commands: ## Write compile_commands.json, for clangd
	@$(SETUP) build bench editor mpi
	tools/build/compile_commands
