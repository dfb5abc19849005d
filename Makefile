# make              build/tcc and the runtime
# make test         every test; T=ir/read runs those whose path begins so
# BUILD=dir, CC and CFLAGS choose another build. docs/development.md lists every target.

BUILD ?= build
CFLAGS ?= -O2 -g
STRICT := -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -ffp-contract=off
LDLIBS := -lcjson -lyaml -lm

sources = $(filter-out %_test.c,$(wildcard $(addsuffix /*.c,$1)))
objects = $(patsubst %.c,$(BUILD)/%.o,$(call sources,$1))

COMPILER_DIRS := lib ir codegen
COMPILER := $(BUILD)/libtcc.a
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard $(addsuffix /*_test.c,$(COMPILER_DIRS) cmd/tcc)))
# runtime.mk adds its libraries to PRODUCTS and its test programs to TEST_PROGRAMS.
PRODUCTS := $(COMPILER) $(if $(wildcard cmd/tcc/main.c),$(BUILD)/tcc)
TEST_PROGRAMS := $(UNIT_TESTS)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SUFFIXES:
-include runtime/runtime.mk

.PHONY: all test clean
all: $(PRODUCTS)

COMPILER_OBJECTS := $(call objects,$(COMPILER_DIRS))
COMMAND_OBJECTS := $(call objects,cmd/tcc)
TESTING_OBJECTS := $(call objects,ir/testing)
OBJECTS := $(COMPILER_OBJECTS) $(COMMAND_OBJECTS) $(TESTING_OBJECTS) $(UNIT_TESTS:=.o)

$(OBJECTS): $(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(CPPFLAGS) $(CFLAGS) -I. -I$(BUILD) -MMD -MP -c $< -o $@

# Each target's file becomes {"name", "text"}, without its comments.
$(BUILD)/ir/target.o: $(BUILD)/targets.inc
$(BUILD)/targets.inc: $(sort $(wildcard configs/*.yaml))
	@mkdir -p $(@D)
	for file in $^; do echo "{\"$$(basename $$file .yaml)\","; sed 's/ *#.*//; s/.*/"&\\n"/' $$file; echo '},'; done > $@

$(COMPILER): $(COMPILER_OBJECTS)
	@rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/tcc: $(COMMAND_OBJECTS) $(COMPILER)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(LDLIBS) -o $@

$(UNIT_TESTS): %: %.o $(TESTING_OBJECTS) $(COMPILER)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(LDLIBS) -o $@

CHOSEN_TESTS = $(filter $(BUILD)/$(T)%,$(TEST_PROGRAMS))
test: $(CHOSEN_TESTS)
	@status=0; for test in $(CHOSEN_TESTS); do printf '%s: ' $$test; TCC_BUILD=$(BUILD) $$test || status=1; done; exit $$status

clean:
	rm -rf $(BUILD)

-include $(OBJECTS:.o=.d)
