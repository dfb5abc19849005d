#!/usr/bin/env python3
"""Launches and bytes of each workload's plan, beside the least that is possible and what others reach."""

from plans import print_table, report, workload

# The floor reads each input and writes each output once, and reads x twice where a scale depends on all of it.
# Inductor's are PyTorch 2.10's own counts for an H100, with default settings: (launches, bytes over the floor).
ONE_DEVICE: dict[str, tuple[int, tuple[int, float] | None]] = {
    "fp8_delayed_cast": (536_870_912, (3, 1.50)),
    "fp8_dynamic_cast": (805_306_368, (3, 1.00)),
    "fp8_rowwise_cast": (805_306_368, (3, 1.00)),
    "row_and_full_amax": (536_870_912, (2, 1.00)),
    "norm_delayed_cast": (536_870_912, (3, 1.25)),
    "layer_norm_backward": (805_306_368, (4, 1.67)),
    "cross_entropy_step": (4_202_692_608, (3, 1.00)),
    "fp8_linear_step": (1_442_840_576, (15, 1.50)),
    "fp8_checkpoint_step": (1_694_498_816, None),
}

# What a rank sends in the plan that an expert writes by hand.
EXPERT_BYTES = {
    "llama_mlp": 234_881_024,
    "gpt3_mlp": 352_321_536,
    "batch_first_mlp": 352_321_536,
    "fp8_mlp": 176_189_440,
    "decode_mlp": 458_752,
    "manual_mlp": 260_046_848,
    "staged_reduction": 58_720_256,
    "vocab_parallel": 235_053_056,
    "llama_block": 469_762_048,
    "llama_block_train": 914_358_272,
    "pipeline_train": 486_539_264,
    "context_parallel": 234_881_024,
}


def main() -> None:
    rows = []
    for name, (floor, inductor) in ONE_DEVICE.items():
        totals = report(workload(name))["totals"]
        theirs = [str(inductor[0]), f"{inductor[1]:.2f}"] if inductor else ["", ""]
        rows.append([name, f"{floor:,}", str(totals["kernels"]), f"{totals['kernel_bytes'] / floor:.3f}", *theirs])
    totals = report(workload("mm_plus_mm"))["totals"]
    rows.append(["mm_plus_mm", "0", str(totals["kernels"]), f"{totals['kernel_bytes']} bytes", "1", "100 MB"])
    heading = ["workload", "floor, bytes", "launches", "over the floor", "Inductor: launches", "over the floor"]
    print_table("One H100, counted from the plan", heading, rows)

    rows = []
    for name, expert in EXPERT_BYTES.items():
        totals = report(workload(name), "--overlap", "none")["totals"]
        sent = totals["bytes_sent"]
        rows.append([name, f"{sent:,}", f"{sent / expert:.3f}", str(totals["collectives"]), str(totals["kernels"])])
    heading = ["workload", "bytes sent", "over the expert's", "collectives", "launches"]
    print_table("A rank of eight H100s with --overlap none, counted from the plan", heading, rows)


if __name__ == "__main__":
    main()
