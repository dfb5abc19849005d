# H200 SXM: an H100 with more and faster memory.
name: h200
base: h100
memory_bytes: 141*1000*1000*1000 # stas00/ml-engineering, compute/accelerator
memory_gb_per_s: 4800            # the same
fp8_gflops: 1453000              # the best measured there
