# make              build/tcc and the runtime
# make demo         compile a sharded Llama MLP, show the plan, run it and compare
# make test         every test; T=ir/format runs those whose path begins so
# BUILD=dir, CC and CFLAGS choose another build. docs/development.md lists every target.

VERSION := $(shell sed -n 's/.*TCC_VERSION "\(.*\)"/\1/p' lib/version.h)
BUILD ?= build
CFLAGS ?= -O2 -g
STRICT := -std=c11 -D_GNU_SOURCE -Wall -Wextra -Werror -ffp-contract=off
LDLIBS := -lcjson -lyaml -lm

sources = $(filter-out %_test.c,$(wildcard $(addsuffix /*.c,$1)))
objects = $(patsubst %.c,$(BUILD)/%.o,$(call sources,$1))

COMPILER_DIRS := lib ir codegen $(filter-out %/testing,$(patsubst %/,%,$(wildcard ir/*/ codegen/*/)))
COMPILER := $(BUILD)/libtcc.a
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard $(addsuffix /*_test.c,$(COMPILER_DIRS) cmd/tcc)))
# runtime.mk adds its libraries to PRODUCTS and its test programs to TEST_PROGRAMS.
LINKS := $(BUILD)/include/tcc $(BUILD)/include/tcc-host $(BUILD)/share/tcc/runtime
HOST_PRODUCTS := $(BUILD)/tcc $(BUILD)/libexec/tcc/run-host $(BUILD)/lib/libtccrt-host.a $(LINKS)
PRODUCTS := $(HOST_PRODUCTS)
TEST_PROGRAMS := $(UNIT_TESTS)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SUFFIXES:
-include runtime/runtime.mk

.PHONY: all host clean
all: $(PRODUCTS) $(if $(NVCC),$(BUILD)/libexec/tcc/run-cuda)
host: $(HOST_PRODUCTS) $(BUILD)/lib/libtccrt-host.a

COMPILER_OBJECTS := $(call objects,$(COMPILER_DIRS) runtime/checkpoint) $(BUILD)/runtime/listing/room.o
COMMAND_OBJECTS := $(call objects,cmd/tcc)
TESTING_OBJECTS := $(call objects,ir/testing codegen/testing)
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

# The twin's driver exports its device functions, to the compiled graph that they load.
DRIVER_SOURCES := $(filter-out %/twin.c %/gpu.c,$(call sources,cmd/driver))
HOST_DRIVER_OBJECTS := $(patsubst %,$(BUILD)/twin/%.o,$(DRIVER_SOURCES) cmd/driver/twin.c)
CUDA_DRIVER_OBJECTS := $(patsubst %,$(BUILD)/cuda/%.o,$(DRIVER_SOURCES) cmd/driver/gpu.c)
LIB_OBJECTS := $(patsubst %,$(BUILD)/lib/%.o,arena text map escape file write interrupt safetensors)
KEEP_LIBS := -rdynamic -Wl,--no-as-needed

$(BUILD)/libexec/tcc/run-host: $(HOST_DRIVER_OBJECTS) $(LIB_OBJECTS) $(TWIN_OBJECTS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(KEEP_LIBS) $(TWIN_LIBS) -o $@

$(BUILD)/libexec/tcc/run-cuda: $(CUDA_DRIVER_OBJECTS) $(LIB_OBJECTS) $(CUDA_OBJECTS)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(KEEP_LIBS) $(CUDA_LIBS) -o $@

# The build tree has the layout of an installed prefix.
$(BUILD)/include/tcc: LINKED := runtime/include
$(BUILD)/include/tcc-host: LINKED := runtime/host/include
$(BUILD)/share/tcc/runtime: LINKED := runtime
$(LINKS):
	@mkdir -p $(@D)
	ln -sfnr $(LINKED) $@

clean:
	rm -rf $(BUILD)

include scripts/checks.mk scripts/install.mk
-include $(patsubst %.o,%.d,$(OBJECTS) $(HOST_DRIVER_OBJECTS) $(CUDA_DRIVER_OBJECTS))
