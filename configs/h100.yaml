# H100 SXM, eight to a node. No figure here was measured by this project.
name: h100
arch: 90
sms: 132                         # jax-ml/scaling-book, gpus.md
threads_per_sm: 2048             # the limit of this compute capability
shared_bytes_per_sm: 228*1024    # NVIDIA's tuning guide
shared_bytes_per_block: 227*1024 # the same
l2_bytes: 50*1024*1024           # jax-ml/scaling-book, gpus.md
memory_bytes: 80*1000*1000*1000  # stas00/ml-engineering, compute/accelerator
memory_gb_per_s: 3350            # the same
f32_gflops: 50000                # assumed: three quarters of the 67 TFLOP/s peak
half_gflops: 745000              # the middle of 730 to 760 TFLOP/s in Flux's docs/performance_report.md
fp8_gflops: 1403000              # the best measured in ml-engineering, compute/accelerator
launch_ns: 3000                  # assumed
gpus_per_node: 8
link_gb_per_s: 320               # NCCL all-gathers of 32 and 128 MiB in Megatron-LM #5596
link_latency_ns: 15000           # the same at 2 MiB, less the transfer
network_gb_per_s: 50             # a DGX H100's one port for each GPU
network_latency_ns: 34000        # MSCCL++, docs/performance-ndmv4.md: NCCL over two A100 nodes
copy_gb_per_s: 369               # ParallelKittens (arXiv 2511.13940), table 1
copy_latency_ns: 3550            # torchcomms #2195
multimem: 1
