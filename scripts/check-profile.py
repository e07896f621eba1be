"""Checks the profiler on `gpt2` against CUDA events and Nsight Compute.

    python3 scripts/check-profile.py HOTLOOP FOLDER

HOTLOOP is the command. The profile is left in FOLDER.
"""

import csv
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

BENCH = ["bench", "gpt2", "--device", "cuda", "--json"]
# ncu runs one kernel at a time, and a kernel takes longer beside another.
ONE_STREAM = [*BENCH, "--without", "streams"]


def output(command: list[str], check: bool = True) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=check, timeout=120).stdout


def nsight_times(hotloop: str, launches: dict[str, int]) -> dict[str, float]:
    """The microseconds of each kernel in one step, which launches it that many times."""
    count = sum(launches.values())
    options = "--clock-control none --cache-control none --metrics gpu__time_duration.sum"
    options += f" --print-units base --csv --kill yes --launch-skip {4 * count} --launch-count {count}"
    names = "regex:^(" + "|".join(launches) + ")$"
    text = output(["ncu", *options.split(), "--kernel-name", names, hotloop, *ONE_STREAM], check=False)
    times: dict[str, float] = defaultdict(float)
    for row in csv.DictReader(line for line in text.splitlines() if line.startswith('"')):
        times[row["Kernel Name"].split("(")[0]] += float(row["Metric Value"].replace(",", "")) / 1e3
    if times.keys() != launches.keys():
        sys.exit(f"ncu did not time {list(launches)}:\n{text[-2000:]}")
    return times


def main(hotloop: str, folder: str) -> None:
    step_ms = json.loads(output([hotloop, *BENCH, "--profile", folder]))["event_step_ms"]
    summary = json.loads((Path(folder) / "trace.json").read_text())["hotloop"]
    steps, (device,) = summary["steps"], summary["devices"]
    output([hotloop, *ONE_STREAM, "--profile", f"{folder}/one-stream"])
    trace = json.loads((Path(folder) / "one-stream/trace.json").read_text())
    kernels = defaultdict(list)
    for event in trace["traceEvents"]:
        if event.get("cat") == "kernel" and event["args"]["kernel"].isidentifier():
            kernels[event["args"]["kernel"]].append(event["dur"])
    largest = sorted(kernels, key=lambda name: -sum(kernels[name]))[:3]
    theirs = nsight_times(hotloop, {name: len(kernels[name]) // steps for name in largest})

    # What is compared, ours, the reference, and the bounds of their ratio.
    checks = [
        ("named against busy, ms", device["named_ms"] / steps, device["busy_ms"] / steps, 0.98, 1.001),
        ("busy against events, ms", device["busy_ms"] / steps, step_ms, 0.97, 1.03),
        ("profiled against plain, ms", summary["elapsed_ms"] / steps, step_ms, 0.95, 1.05),
        *((f"{name} against ncu, us", sum(kernels[name]) / steps, theirs[name], 0.9, 1.1) for name in largest),
    ]
    failed = len(largest) < 3
    for name, ours, reference, least, most in checks:
        good = least <= ours / reference <= most
        failed |= not good
        print(f"{'ok' if good else 'FAILED'}: {name}: {ours:.2f} / {reference:.2f} = {ours / reference:.4f}")
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
