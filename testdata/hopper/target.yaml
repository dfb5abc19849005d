# No real GPU: a Hopper on which small graphs take the paths of large ones. Launches are so dear that every epilogue goes
# inside its matmul, links have no latency, and with few SMs each block takes several tiles.
name: eager
base: h100
sms: 2
launch_ns: 10000000
link_latency_ns: 0
f32_gflops: 750
half_gflops: 12000
fp8_gflops: 22000
