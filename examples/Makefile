# Builds host.c against an installed tcc: for GPUs, or with DEVICE=host for the host twin.
# `make serve` builds serve.c, and needs tcc_torch and transformers. EXPORT has options for generate.py.
TCC ?= tcc
NVCC ?= nvcc
PYTHON ?= python3
DEVICE ?= cuda
GRAPH ?= ../testdata/workloads/llama_mlp.yaml
FLAGS := $(shell $(TCC) --cflags --device $(DEVICE))

host: host.c llama_mlp.o
serve: serve.c decoder.o
host serve:
	$(CC) $(FLAGS) $^ $(shell $(TCC) --libs --device $(DEVICE)) $(LDFLAGS) -o $@

%.o: %.cu
ifeq ($(DEVICE),host)
	$(CXX) -O2 $(FLAGS) -x c++ -c $< -o $@
else
	$(NVCC) -O2 $(shell $(TCC) --nvcc-flags) $(FLAGS) -c $< -o $@
endif

llama_mlp.cu: $(GRAPH)
	$(TCC) $< --small -o $@ --depfile llama_mlp.d $(TCCFLAGS)

decoder.cu: decoder.json
	$(TCC) $< -o $@ $(TCCFLAGS)

decoder.json: generate.py
	$(PYTHON) $< --save $@ $(EXPORT)

-include llama_mlp.d
