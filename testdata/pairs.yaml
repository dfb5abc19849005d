# For tests: the tiny target with two GPUs to a node, so that small groups span nodes.
base: tiny
name: pairs
gpus_per_node: 2
