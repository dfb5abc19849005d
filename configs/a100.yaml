# A100 SXM 80 GB, eight to a node. No figure here was measured by this project.
name: a100
arch: 80
sms: 108                         # jax-ml/scaling-book, gpus.md
threads_per_sm: 2048             # the limit of this compute capability
shared_bytes_per_sm: 164*1024    # NVIDIA's tuning guide
shared_bytes_per_block: 163*1024 # the same
l2_bytes: 40*1024*1024           # jax-ml/scaling-book, gpus.md
memory_bytes: 80*1000*1000*1000  # stas00/ml-engineering, compute/accelerator
memory_gb_per_s: 2000            # the same
f32_gflops: 18000                # assumed, of a peak of 19.5 TFLOP/s
half_gflops: 253000              # Flux's docs/performance_report.md, on A800
fp8_gflops: 0
launch_ns: 3000                  # assumed
gpus_per_node: 8
link_gb_per_s: 240               # MSCCL++, docs/performance-ndmv4.md: NCCL reaches 231 to 254
link_latency_ns: 12500           # the same: an all-gather of 1 KB
network_gb_per_s: 23             # the same: 184 GB/s over a node's eight ports
network_latency_ns: 34000        # the same, over two nodes
copy_gb_per_s: 274               # ml-engineering, network
copy_latency_ns: 3550            # assumed to be as on H100
multimem: 0
