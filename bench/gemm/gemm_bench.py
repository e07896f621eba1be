"""Compiles, checks and times the GEMM. README.md gives the commands."""

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from multiprocessing.connection import Connection

from epilogues import EPILOGUES
from gemm_build import Kernel
from gemm_plan import Case, gemm_kernel, kernels, plan

ACTIONS = ["compile", "check", "launch", "time", "sustain"]
GEMMS = ["forward", "input", "weight"]
LAYERS = ["16384x2304x768", "16384x768x768", "16384x3072x768", "16384x768x3072"]
LAYERS += ["4096x50304x768", "8192x16384x2048", "8192x2048x8192", "4096x4096x4096"]


def random_cases(count: int) -> list[str]:
    """Ragged sizes, with each epilogue in turn and random choices for the rest."""
    generator, cases = random.Random(0), []
    for fuse in itertools.islice(itertools.cycle(EPILOGUES), count):
        gemm = generator.choice(GEMMS)
        m, n, k = (generator.randint(1, generator.choice([most // 8, most, most])) for most in (1200, 150, 1200))
        layer = {"forward": (m, 8 * n, k), "input": (m, k, 8 * n), "weight": (k, m, 8 * n)}[gemm]
        width = generator.choice([128, 256, 256, 256] + [64, 192] * (not EPILOGUES[fuse].gated))
        rank, f16, parts = generator.choice([0, 0, 8, 40, 80]), generator.randint(0, 1), generator.choice([1, 1, 2, 5])
        tuning = f"TILE_COLUMNS={width},PARTS={parts},SPLIT_TILES={generator.randint(1, 20)},BAND={generator.randint(1, 4)}"
        tuning += f",OWNER_STEPS={generator.randint(1, 20)}"
        cases.append(f"{'x'.join(map(str, layer))},gemm={gemm},fuse={fuse},rank={rank},f16={f16},{tuning}")
    return cases


# A case that begins with one of these names stands for all of its list, each with the rest of the case appended.
SUITES = {
    "shapes": [f"{layer},gemm={gemm}" for layer in LAYERS for gemm in GEMMS],
    "gradients": [f"{layer},gemm=weight,fuse=f32|accumulate" for layer in LAYERS],
    "fused": [
        "16384x2304x768,fuse=bias",
        "16384x768x768,fuse=residual|residual_f32",
        "16384x768x3072,fuse=residual",
        "16384x3072x768,fuse=gelu|gelu_slope",
        "16384x768x3072,gemm=input,fuse=gelu_gradient|times_slope",
        "16384x768x768,gemm=input,fuse=row_dots",
        "8192x8192x2048,fuse=swiglu",
        "8192x2048x8192,gemm=input,fuse=swiglu_gradient",
    ],
    "lora": ["8192x2048x2048,gemm=forward|input,rank=16", "4096x14336x4096,gemm=forward|input,rank=16"],
    "small": [f"{layer},gemm={gemm}" for layer in ["4096x768x768", "4096x3072x768", "16384x384x384"] for gemm in GEMMS],
    "random": random_cases(96),
}

# An action and its cases.
Job = tuple[str, list[Case]]


def expand(text: str) -> list[Case]:
    """Besides the suites, `a|b` in a value stands for a case with each."""
    head, *tail = text.split(",")
    cases = []
    for start in SUITES.get(head, [head]):
        words = (word.rpartition("=") for word in start.split(",") + tail)
        choices = [[name + sign + value for value in values.split("|")] for name, sign, values in words]
        cases += [Case.parse(",".join(chosen)) for chosen in itertools.product(*choices)]
    return cases


def parse_jobs(words: list[str]) -> list[Job]:
    """After `time`, cases that differ only in their tuning make one job. After `sustain`, all do."""
    jobs: dict[tuple[int, Case | None], Job] = {}
    action, section = "check", 0
    for word in words:
        if word in ACTIONS:
            action, section = word, section + 1
            continue
        for case in expand(word):
            key = {"time": case.untuned(), "sustain": None}.get(action, case)
            jobs.setdefault((section, key), (action, []))[1].append(case)
    return list(jobs.values())


def perform(action: str, cases: list[Case]) -> tuple[bool, str, dict[str, float]]:
    """Whether the job passed, its report, and each variant's speed as a multiple of the best that it replaces."""
    import gemm_check
    import gemm_time

    if action == "sustain":
        turns = gemm_time.sustained(cases)
        return True, "; ".join(f"{name} {first:.0f} and {second:.0f}" for name, (first, second) in turns.items()), {}
    choice = f"[{plan(cases[0])}]"
    if action in ("check", "launch"):
        passed, report = (gemm_check.check if action == "check" else gemm_check.launch_once)(cases[0])
        return passed, f"{cases[0]} {choice}: {report}", {}
    times = gemm_time.bursts(cases)
    replaced = min(times.get("apart", times["cublas"]), times.get("cublas_fused", float("inf")))
    report = "; ".join(f"{name} {value:.1f}" for name, value in times.items())
    return True, f"{cases[0].untuned()} {choice}: {report}", {case.label: replaced / times[case.label] for case in cases}


def work(jobs: list[Job], results: Connection) -> None:
    for job in jobs:
        results.send(perform(*job))


def run_isolated(jobs: list[Job], end: float) -> bool:
    """Runs the jobs in a child process, and after a fault goes on in another. Says whether all ran and passed."""
    failures, ratios = 0, defaultdict(list)
    while jobs and time.monotonic() < end:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=work, args=(jobs, sender))
        child.start()
        sender.close()
        while jobs and receiver.poll(max(0, end - time.monotonic())):
            (action, cases), *jobs = jobs
            try:
                passed, report, speeds = receiver.recv()
            except EOFError:
                failures += 1
                print(f"CRASHED {action} {cases[0]}", flush=True)
                break
            failures += not passed
            print(action if passed else "FAILED", report, flush=True)
            for label, speed in speeds.items():
                ratios[label].append(speed)
        child.kill()
    for label, speeds in ratios.items():
        print(f"{label}: {statistics.geometric_mean(speeds):.3f}x over {len(speeds)} cases, at least {min(speeds):.3f}x")
    print(f"{failures} failed, {len(jobs)} not run")
    return not failures and not jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="+", help=f"an action ({', '.join(ACTIONS)}), then its cases, and so on")
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this long")
    options = parser.parse_args()
    end, jobs = time.monotonic() + options.seconds, parse_jobs(options.words)
    # In KiB, and as much as cublas_epilogues.py gives.
    os.environ.setdefault("CUBLASLT_WORKSPACE_SIZE", "32768")
    if all(action == "launch" for action, _ in jobs):
        # In this one process, for the tool that watches it.
        for job in jobs:
            print(perform(*job)[1], flush=True)
        return

    needed = {kernel: None for _, cases in jobs for case in cases for kernel in kernels(case)}
    runs = [job for job in jobs if job[0] != "compile"]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        building = pool.map_async(Kernel.build, needed, chunksize=1)
        if runs:
            # PyTorch loads while the kernels compile, and only once for all the child processes.
            import gemm_time  # noqa: F401
        building.get()
    for action, (case, *_) in jobs:
        if action == "compile":
            print(f"{case}: {gemm_kernel(case).report()}")
    sys.exit(0 if not runs or run_isolated(runs, end) else 1)


if __name__ == "__main__":
    main()
