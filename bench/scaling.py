"""Predicts a workload's step on many H100s, by replaying the calls that rank 0 would make with the kernel times of one card.

hotloop bench llama-1b --without streams --profile one                  # on a GPU, one kernel at a time
python3 bench/scaling.py hotloop llama-1b one --ranks 8 64              # needs no GPU

A collective takes what a ring does at the links' rate. Streams run in order, and wait as in the step's graph.
"""

import argparse
import json
import math
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Call = dict[str, Any]

# The seconds of the smallest kernel.
LAUNCH = 2e-6
# While a collective runs, the other kernels lack the multiprocessors that NCCL takes.
MULTIPROCESSORS, TAKEN = 132, 24
# The GPUs in one machine.
MACHINE = 8


@dataclass(frozen=True)
class Links:
    """The bytes a second that each rank sends, and the seconds that a collective takes beside that."""

    rate: float
    latency: float

    @staticmethod
    def of(ranks: int) -> "Links":
        """Four fifths of NVLink's 450 GB/s in one machine, or of 8 x 400 Gb/s between machines. Each of our collectives is
        two of NCCL's, since a signature goes ahead of it."""
        return Links(0.8 * 450e9, 40e-6) if ranks <= MACHINE else Links(0.8 * 400e9, 150e-6)

    def seconds(self, call: Call, ranks: int) -> float:
        # Between machines, an all-to-all has only the rank's own network card, where a ring shares all eight.
        if call["name"] == "all_to_all" and ranks > MACHINE:
            return float(self.latency + call["message"] * (ranks - MACHINE) / ranks / (self.rate / MACHINE))
        trips = 2 if call["name"] == "all_reduce" else 1
        return float(self.latency + trips * call["message"] * (ranks - 1) / ranks / self.rate)


class Kernels:
    """The times in one card's profile."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "trace.json").read_text())["hotloop"]
        (device,) = summary["devices"]
        self.rates = device["flops_per_s"]["bf16"], device["bytes_per_s"]
        times: dict[tuple[str, int, int], list[float]] = {}
        for row in (row for row in device["operations"] if row["bytes"]):
            key = row["name"], round(row["flops"] / row["calls"]), round(row["bytes"] / row["calls"])
            times.setdefault(key, []).extend([row["time_ms"] / 1e3 / row["calls"]] * row["calls"])
        self.measured = {key: statistics.mean(own) for key, own in times.items()}
        # The seconds of one part of an update.
        self.step: float = sum(map(sum, times.values())) / summary["steps"]

    def floor(self, flops: int, size: int) -> float:
        return float(LAUNCH + max(flops / self.rates[0], size / self.rates[1]))

    def has(self, call: Call) -> bool:
        return (call["name"], call["flops"], call["bytes"]) in self.measured

    def seconds(self, call: Call) -> float:
        """A call that one card does not make, such as a shard's update, is as far from the card's ceilings as the measured
        call of its name that is nearest in size; or with none, as all measured calls together."""
        if self.has(call):
            return self.measured[call["name"], call["flops"], call["bytes"]]
        floor = self.floor(call["flops"], call["bytes"])
        slowdowns = [(key[0], self.floor(*key[1:]), own) for key, own in self.measured.items()]
        if alike := [(abs(math.log(own / floor)), time / own) for name, own, time in slowdowns if name == call["name"]]:
            return floor * statistics.mean(slowdown for distance, slowdown in alike if distance == min(alike)[0])
        return floor * sum(own[2] for own in slowdowns) / sum(own[1] for own in slowdowns)


def replay(calls: list[Call]) -> float:
    """The seconds of one step. Kernels that run side by side share the card equally."""
    streams = sorted({call["stream"] for call in calls})
    queues = [[index for index, call in reversed(list(enumerate(calls))) if call["stream"] == own] for own in streams]
    left, now = [call["seconds"] for call in calls], 0.0
    while running := [own[-1] for own in queues if own and all(left[other] == 0 for other in calls[own[-1]]["waits"])]:
        kernels = [index for index in running if calls[index]["message"] is None]
        share = 1 - TAKEN / MULTIPROCESSORS if len(kernels) < len(running) else 1
        speeds = {index: share / len(kernels) if index in kernels else 1 for index in running}
        passed = min(left[index] / speed for index, speed in speeds.items())
        for index, speed in speeds.items():
            left[index] = 0 if left[index] / speed <= passed else left[index] - passed * speed
        queues, now = [own[:-1] if own and left[own[-1]] == 0 else own for own in queues], now + passed
    return now


def predict(schedule: dict[str, Any], ranks: int, kernels: Kernels) -> tuple[float, str]:
    """The seconds of an update, and what they consist of."""
    step, totals = 0.0, {"measured kernels": 0.0, "scaled kernels": 0.0, "collectives": 0.0}
    for own in schedule["steps"]:
        for call in own["calls"]:
            is_kernel = call["message"] is None
            call["seconds"] = kernels.seconds(call) if is_kernel else Links.of(ranks).seconds(call, ranks)
            kind = "collectives" if not is_kernel else "measured kernels" if kernels.has(call) else "scaled kernels"
            totals[kind] += own["count"] * call["seconds"]
        step += own["count"] * replay(own["calls"])
    parts = ", ".join(f"{kind} {total * 1e3:.1f} ms" for kind, total in totals.items())
    rate, held = schedule["tokens"] / step, schedule["held"] / 2**30
    return step, f"{step * 1e3:.1f} ms, {rate:,.0f} tokens/s on each; {parts}; {held:.1f} GiB between steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", help="the path of hotloop")
    parser.add_argument("workload")
    parser.add_argument("profile", type=Path, help="the folder of the workload's profile on one card")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--shard", nargs="+", default=["none", "state", "all"])
    parser.add_argument("--bf16-gradients", action="store_true")
    arguments = parser.parse_args()
    kernels = Kernels(arguments.profile)
    for ranks in arguments.ranks:
        for shard in arguments.shard if ranks > 1 else ["none"]:
            flags = ["--device", "cpu", "--precision", "bf16", "--shard", shard, "--schedule", str(ranks)]
            flags += ["--bf16-gradients"] * arguments.bf16_gradients
            schedule = json.loads(subprocess.check_output([arguments.command, "bench", arguments.workload, *flags]))
            step, details = predict(schedule, ranks, kernels)
            alone = kernels.step * sum(own["count"] for own in schedule["steps"])
            print(f"{arguments.workload} on {ranks} with --shard {shard}: {alone / step:.1%} of one card, {details}", flush=True)


if __name__ == "__main__":
    main()
