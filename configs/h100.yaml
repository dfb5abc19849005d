# H100 SXM, eight to a node. "Timed" figures are this project's, from one H100 with CUDA 13.0; nothing timed crossed NVLink.
name: h100
arch: 90
sms: 132                         # read from the device
threads_per_sm: 2048             # the limit of this compute capability
shared_bytes_per_sm: 228*1024    # NVIDIA's tuning guide
shared_bytes_per_block: 227*1024 # the same
l2_bytes: 50*1024*1024           # read from the device
memory_bytes: 80*1000*1000*1000  # stas00/ml-engineering, compute/accelerator
memory_gb_per_s: 3000            # timed: a large copy, counting what it reads and writes
f32_gflops: 50000                # assumed: three quarters of the 67 TFLOP/s peak
half_gflops: 800000              # timed: cuBLASLt in bf16, 790 to 820 TFLOP/s on large products
fp8_gflops: 1460000              # timed: cuBLASLt at 8192 x 7168 x 8192, with sums promoted to f32
launch_ns: 3000                  # assumed
gpus_per_node: 8
link_gb_per_s: 320               # NCCL all-gathers of 32 and 128 MiB in Megatron-LM #5596
link_latency_ns: 15000           # the same at 2 MiB, less the transfer
network_gb_per_s: 50             # a DGX H100's one port for each GPU
network_latency_ns: 34000        # MSCCL++, docs/performance-ndmv4.md: NCCL over two A100 nodes
copy_gb_per_s: 369               # ParallelKittens (arXiv 2511.13940), table 1
copy_latency_ns: 3550            # torchcomms #2195
multimem: 1
