# libtccrt for GPUs, the same with the host twin, and their tests. The including Makefile defines BUILD, CC, CXX,
# CFLAGS, CXXFLAGS and SANITIZE.
CXXFLAGS ?= $(CFLAGS)
CUDA_HOME ?= /usr/local/cuda
NVCC ?= $(wildcard $(CUDA_HOME)/bin/nvcc)

# The twin's headers stand in for the vendors' by coming first.
TWIN_INCLUDES := -Iruntime/host/include -Iruntime/include
TWIN_CXX := -x c++ -std=c++17 -fno-exceptions -fno-rtti -fno-strict-aliasing -ffp-contract=off -Wno-unknown-pragmas \
	-Wno-psabi
TWIN_LIBS := -lpthread -ldl -lm
CUDA_INCLUDES := -Iruntime/include -isystem $(CUDA_HOME)/include
CUDA_LIBS := -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 -lcublasLt -lnccl -lcudart -lstdc++ -lpthread -ldl -lm
CUDA_ARCHS := -gencode arch=compute_80,code=[sm_80,compute_80] -gencode arch=compute_90,code=sm_90

runtime_sources = $(filter-out %_test.c %_test.cu,$(wildcard $(1)))
RUNTIME_SOURCES := $(call runtime_sources,runtime/*.c runtime/*.cu runtime/checkpoint/*.c runtime/comm/*.c runtime/listing/*.c runtime/lower/*.c)
TWIN_OBJECTS := $(patsubst %,$(BUILD)/twin/%.o,$(RUNTIME_SOURCES) $(call runtime_sources,runtime/host/*.c runtime/host/*/*.c))
CUDA_OBJECTS := $(patsubst %,$(BUILD)/cuda/%.o,$(RUNTIME_SOURCES) $(call runtime_sources,runtime/cuda/*.c runtime/cuda/*.cu))
RUNTIME_LIBRARIES := $(BUILD)/lib/libtccrt-host.a $(if $(NVCC),$(BUILD)/lib/libtccrt.a)

RUNTIME_TEST_SOURCES := $(wildcard $(foreach folder,runtime runtime/* runtime/host/*,$(folder)/*_test.c $(folder)/*_test.cu))
RUNTIME_TESTS := $(addprefix $(BUILD)/,$(basename $(RUNTIME_TEST_SOURCES)))
PRODUCTS += $(RUNTIME_LIBRARIES)
RUNTIME_SCRIPT_TESTS := $(patsubst %.sh,$(BUILD)/%,$(wildcard runtime/*/*_test.sh))
TEST_PROGRAMS += $(RUNTIME_TESTS) $(RUNTIME_SCRIPT_TESTS)

# Only what the public headers declare is visible outside a shared library.
$(BUILD)/twin/%.c.o: %.c
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(CFLAGS) $(SANITIZE) -fPIC -fvisibility=hidden -I. $(TWIN_INCLUDES) -MMD -MP -c $< -o $@

$(BUILD)/twin/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(CXX) -Wall -Wextra -Wno-missing-field-initializers -Werror $(CXXFLAGS) $(SANITIZE) $(TWIN_CXX) -fPIC -fvisibility=hidden -I. $(TWIN_INCLUDES) -MMD -MP -c $< -o $@

$(BUILD)/cuda/%.c.o: %.c
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(filter-out -fsanitize% --coverage,$(CFLAGS)) -fPIC -fvisibility=hidden -I. $(CUDA_INCLUDES) -MMD -MP -c $< -o $@

$(BUILD)/cuda/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(NVCC) -O2 $(CUDA_ARCHS) -Werror all-warnings -Xcompiler -fPIC,-fvisibility=hidden -I. -Iruntime/include -MMD -MP -c $< -o $@

$(BUILD)/lib/libtccrt-host.a: $(TWIN_OBJECTS)
$(BUILD)/lib/libtccrt.a: $(CUDA_OBJECTS)
$(BUILD)/lib/libtccrt-host.a $(BUILD)/lib/libtccrt.a:
	@mkdir -p $(@D)
	rm -f $@ && $(AR) qcs $@ $^

$(RUNTIME_SCRIPT_TESTS): $(BUILD)/%: %.sh
	@mkdir -p $(@D)
	cp $< $@

define runtime_test
$(BUILD)/$(basename $(1)): $(BUILD)/twin/$(1).o $(BUILD)/lib/libtccrt-host.a
	@mkdir -p $$(@D)
	$$(CXX) $$(CXXFLAGS) $$(SANITIZE) $$^ $$(TWIN_LIBS) -o $$@
endef
$(foreach source,$(RUNTIME_TEST_SOURCES),$(eval $(call runtime_test,$(source))))

-include $(TWIN_OBJECTS:.o=.d) $(CUDA_OBJECTS:.o=.d) $(RUNTIME_TEST_SOURCES:%=$(BUILD)/twin/%.d)
