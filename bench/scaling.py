"""Predicts a workload's step on many H100s, by replaying the calls that rank 0 would make. It needs no GPU.

python3 bench/scaling.py target/release/hotloop llama-1b --ranks 8 64 --shard none state all

A kernel takes the longer of its arithmetic and its memory traffic, at rates that give the measured step of `llama-1b` on one
card. A collective takes what a ring does at the links' rate. Streams run in order, and wait as in the step's graph.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass
from typing import Any

Call = dict[str, Any]

# Of one card: FLOP and bytes a second, and the seconds that a launch adds.
FLOPS, BYTES, LAUNCH = 6.6e14, 2.8e12, 2e-6
# While a collective runs, the other kernels lack the multiprocessors that NCCL takes.
MULTIPROCESSORS, TAKEN = 132, 24


@dataclass(frozen=True)
class Links:
    """The bytes a second that each rank sends, and the seconds that a collective takes beside that."""

    rate: float
    latency: float

    @staticmethod
    def of(ranks: int) -> "Links":
        """Four fifths of NVLink's 450 GB/s in one machine, or of 8 x 400 Gb/s between machines. Each of our collectives is
        two of NCCL's, since a signature goes ahead of it."""
        return Links(0.8 * 450e9, 40e-6) if ranks <= 8 else Links(0.8 * 400e9, 150e-6)


def seconds(call: Call, ranks: int) -> float:
    if call["message"] is None:
        return float(LAUNCH + max(call["flops"] / FLOPS, call["bytes"] / BYTES))
    links, trips = Links.of(ranks), 2 if call["name"] == "all_reduce" else 1
    return float(links.latency + trips * call["message"] * (ranks - 1) / ranks / links.rate)


def replay(calls: list[Call], ranks: int) -> float:
    """The seconds of one step. Kernels that run side by side share the card equally."""
    streams = sorted({call["stream"] for call in calls})
    queues = [[index for index, call in reversed(list(enumerate(calls))) if call["stream"] == own] for own in streams]
    left, now = [seconds(call, ranks) for call in calls], 0.0
    while running := [own[-1] for own in queues if own and all(left[other] == 0 for other in calls[own[-1]]["waits"])]:
        kernels = [index for index in running if calls[index]["message"] is None]
        share = 1 - TAKEN / MULTIPROCESSORS if len(kernels) < len(running) else 1
        speeds = {index: share / len(kernels) if index in kernels else 1 for index in running}
        passed = min(left[index] / speed for index, speed in speeds.items())
        for index, speed in speeds.items():
            left[index] = 0 if left[index] / speed <= passed else left[index] - passed * speed
        queues, now = [own[:-1] if own and left[own[-1]] == 0 else own for own in queues], now + passed
    return now


def predict(schedule: dict[str, Any], ranks: int) -> str:
    steps = [(step["count"], step["calls"]) for step in schedule["steps"]]
    step = sum(count * replay(calls, ranks) for count, calls in steps)
    kernels, collectives = (
        sum(count * seconds(call, ranks) for count, calls in steps for call in calls if (call["message"] is None) == is_kernel)
        for is_kernel in (True, False)
    )
    return (
        f"{step * 1e3:.1f} ms, {schedule['tokens'] / step:,.0f} tokens/s on each; kernels {kernels * 1e3:.1f} ms and "
        f"collectives {collectives * 1e3:.1f} ms; {schedule['held'] / 2**30:.1f} GiB between steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", help="the path of hotloop")
    parser.add_argument("workload")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--shard", nargs="+", default=["none", "state", "all"])
    arguments = parser.parse_args()
    for ranks in arguments.ranks:
        for shard in arguments.shard[: 1 if ranks == 1 else None]:
            flags = ["--device", "cpu", "--precision", "bf16", "--shard", shard, "--schedule", str(ranks)]
            schedule = json.loads(subprocess.check_output([arguments.command, "bench", arguments.workload, *flags]))
            print(f"{arguments.workload} on {ranks} with --shard {shard}: {predict(schedule, ranks)}", flush=True)


if __name__ == "__main__":
    main()
