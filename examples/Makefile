# Builds host.c against an installed tcc: for GPUs, or with DEVICE=host for the host twin.
TCC ?= tcc
NVCC ?= nvcc
DEVICE ?= cuda
GRAPH ?= ../testdata/workloads/llama_mlp.yaml
FLAGS := $(shell $(TCC) --cflags --device $(DEVICE))

host: host.c llama_mlp.o
	$(CC) $(FLAGS) $^ $(shell $(TCC) --libs --device $(DEVICE)) $(LDFLAGS) -o $@

llama_mlp.o: llama_mlp.cu
ifeq ($(DEVICE),host)
	$(CXX) -O2 $(FLAGS) -x c++ -c $< -o $@
else
	$(NVCC) -O2 $(shell $(TCC) --nvcc-flags) $(FLAGS) -c $< -o $@
endif

llama_mlp.cu: $(GRAPH)
	$(TCC) $< --small -o $@ --depfile llama_mlp.d $(TCCFLAGS)

-include llama_mlp.d
