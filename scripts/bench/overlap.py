#!/usr/bin/env python3
"""The model's estimate of each strategy, from one token to 65,536. Nothing here is timed."""

from plans import Json, print_table, report, workload

TOKENS = [1, 16, 128, 512, 2048, 8192, 65536]
STRATEGIES = ["none", "ring", "peer", "kernel", "auto"]


def estimate(plan: Json) -> float:
    return float(plan["totals"]["estimated_us"])


def row(name: str, tokens: int) -> list[str]:
    sizes = ["-D", "B=1", "-D", f"S={tokens}"]
    plans = {strategy: report(workload(name), *sizes, "--overlap", strategy) for strategy in STRATEGIES}
    base = plans["none"]
    matmuls = sum(step["estimated_us"] for step in base["steps"] if step["kind"] == "matmul")
    communication = base["totals"]["estimated_exposed_comm_us"]
    hidden = (estimate(base) - estimate(plans["auto"])) / communication
    chosen = ", ".join(step["strategy"] for step in plans["auto"]["steps"] if "strategy" in step)
    times = [f"{estimate(plans[strategy]):.0f}" for strategy in STRATEGIES]
    return [str(tokens), f"{matmuls:.0f}", *times, f"{hidden:.0%}", chosen]


def main() -> None:
    for name in ("llama_mlp", "gpt3_mlp"):
        heading = ["tokens", "matmuls alone", *STRATEGIES, "hidden by auto", "auto's choices"]
        print_table(f"{name} on 8 H100s, estimated microseconds", heading, [row(name, tokens) for tokens in TOKENS])


if __name__ == "__main__":
    main()
