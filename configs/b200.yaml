# B200 SXM, eight to a node. Shared memory is as on H100, by NVIDIA's Blackwell tuning guide; latencies are assumed to be.
name: b200
base: h100
arch: 100
sms: 148                         # jax-ml/scaling-book, gpus.md
l2_bytes: 126*1024*1024          # the same
memory_bytes: 180*1000*1000*1000 # stas00/ml-engineering, compute/accelerator
memory_gb_per_s: 8000            # the same
f32_gflops: 60000                # assumed: three quarters of the 80 TFLOP/s peak
half_gflops: 1745000             # the best measured in ml-engineering, compute/accelerator
fp8_gflops: 3433000              # the same
link_gb_per_s: 640               # assumed: H100's share of a link twice as fast
copy_gb_per_s: 726               # ParallelKittens (arXiv 2511.13940), table 1
