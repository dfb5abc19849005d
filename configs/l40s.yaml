# L40S, eight to a node on PCIe 4. No figure here was measured by this project.
# The specifications are NVIDIA's, as resellers reprint them (IT Creations, Mullet).
name: l40s
arch: 89
sms: 142                        # the specifications: 18,176 cores, at 128 an SM
threads_per_sm: 1536            # NVIDIA's Ada tuning guide, 4.1.1: 48 warps
shared_bytes_per_sm: 100*1024   # the same
shared_bytes_per_block: 99*1024 # the same
l2_bytes: 96*1024*1024          # the same, 4.2.1, for the whole AD102 chip; assumed for this card
memory_bytes: 48*1000*1000*1000 # the specifications
memory_gb_per_s: 864            # the same
f32_gflops: 46000               # assumed: half of their peak of 91.6 TFLOP/s
half_gflops: 250000             # assumed: 70% of their 362, without sparsity
fp8_gflops: 500000              # assumed: 70% of their 733, likewise
launch_ns: 3000                 # assumed
gpus_per_node: 8
link_gb_per_s: 20               # assumed, of PCIe 4 x16's 32 GB/s
link_latency_ns: 25000          # assumed
network_gb_per_s: 12            # assumed: 100 Gb/s for each GPU
network_latency_ns: 40000       # assumed
copy_gb_per_s: 0                # peer access over PCIe depends on the machine, so none is assumed
copy_latency_ns: 0
multimem: 0
