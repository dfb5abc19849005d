# Tests, lint and benchmarks. A test is a name_test.c program or a name_test.sh script.

JOBS ?= $(shell nproc)
# Uses every core, unless the caller has chosen how many.
SUBMAKE = $(MAKE) --no-print-directory -s $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))
TEST_SCRIPTS := $(wildcard */*_test.sh cmd/*/*_test.sh codegen/*/*_test.sh)
CHOSEN_PROGRAMS = $(filter $(BUILD)/$(T)%,$(TEST_PROGRAMS))
CHOSEN_SCRIPTS = $(filter $(T)%,$(TEST_SCRIPTS))
# Whatever runs the compiler or builds against the runtime finds them by these.
WITH_BUILD = TCC_BUILD=$(BUILD) TCC=$(abspath $(BUILD))/tcc TCC_CACHE_DIR=$(abspath $(BUILD))/cache TCC_NVCC=$(NVCC) \
	TCC_SANITIZE='$(filter -fsanitize% --coverage,$(CFLAGS))' TCC_JOBS=$(JOBS)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all

.PHONY: demo test test-sanitized test-models golden soak gpu-check bench lint format fuzz coverage

demo:
	@scripts/setup.sh
	+@$(SUBMAKE) host
	@$(WITH_BUILD) scripts/demo.sh

test:
	@scripts/setup.sh
	+@$(SUBMAKE) $(CHOSEN_PROGRAMS) $(if $(filter lib% ir% runtime%,$(T)),,$(if $(filter cmd/tcc/golden% codegen%,$(T)),host,all))
	@$(WITH_BUILD) scripts/run-tests.sh $(CHOSEN_SCRIPTS) $(CHOSEN_PROGRAMS)

test-sanitized:
	+@$(SUBMAKE) test BUILD=$(BUILD)/sanitized CFLAGS='-O1 -g $(SANITIZERS)' NVCC=

golden:
	+@$(SUBMAKE) host $(BUILD)/ir/format/read_test
	@$(WITH_BUILD) TCC_GOLDEN=1 scripts/run-tests.sh cmd/tcc/golden_test.sh cmd/tcc/messages_test.sh $(BUILD)/ir/format/read_test

soak:
	+@$(SUBMAKE) all $(TEST_PROGRAMS)
	@$(WITH_BUILD) scripts/soak.sh

gpu-check bench test-models:
	+@$(SUBMAKE) all $(if $(filter gpu-check,$@),$(BUILD)/codegen/random_twin_test)
	@$(WITH_BUILD) scripts/$@.sh

# FILES limits these to some files.
lint: $(BUILD)/targets.inc
	@$(WITH_BUILD) scripts/lint.sh $(FILES)
format:
	@$(WITH_BUILD) TCC_FORMAT=1 scripts/lint.sh $(FILES)

FUZZ_RUNS ?= 100000
FUZZERS := $(patsubst %.c,%,$(wildcard scripts/fuzz/*.c))
$(addprefix $(BUILD)/,$(FUZZERS)): $(BUILD)/%: %.c $(COMPILER)
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(CFLAGS) -fsanitize=fuzzer -I. $^ $(LDLIBS) -o $@
fuzz:
	+@$(SUBMAKE) BUILD=$(BUILD)/fuzzing CC=clang CFLAGS='-O1 -g -fsanitize=fuzzer-no-link $(SANITIZERS)' \
		$(addprefix $(BUILD)/fuzzing/,$(FUZZERS))
	@$(WITH_BUILD) scripts/fuzz/run.sh $(FUZZ_RUNS) $(addprefix $(BUILD)/fuzzing/,$(FUZZERS))

coverage:
	@mkdir -p $(BUILD)/coverage && find $(BUILD)/coverage -name '*.gcda' -delete
	+@$(SUBMAKE) test BUILD=$(BUILD)/coverage CC=gcc CXX=g++ CFLAGS='-O1 -g --coverage' NVCC=
	@scripts/coverage.py $(BUILD)/coverage
