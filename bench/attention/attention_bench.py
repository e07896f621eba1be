"""Compiles, checks and times the attention kernels. README.md gives the commands."""

import argparse
import itertools
import multiprocessing
import os
import random
import re
import sys
from multiprocessing.connection import Connection

from nvrtc_build import Kernel
from variants import Case, kernels, parse

MOST_PROCESSES = 4
SHAPES = [
    "16x12x1024x64,causal",
    "4x32/8x2048x64,causal",
    "2x32/8x2048x128,causal",
    "1x32/8x8192x128,causal",
    "64x12x197x64",
    "64x6x256x64,causal",
]
EVERYTHING = "causal,before=150,offset=20,documents=-200,padding,holes,mask=bq,bias=hq,cap=5.0,dropout=0.2"


def random_cases(count: int) -> list[str]:
    """Odd lengths, offsets and windows on a few variants. A small grid makes each block take many tiles."""
    choose = random.Random(0).randint
    cases = []
    for i in range(count):
        key_heads, queries, keys = choose(1, 3), choose(1, 900), choose(1, 900)
        shape = f"{choose(1, 3)}x{key_heads * choose(1, 5)}/{key_heads}x{queries}/{keys}x{8 * choose(1, 8) * 2 ** (i % 3)}"
        window, documents = f"before={choose(0, 400)},after={choose(0, 200)}", f"documents=-{choose(2, 500)}"
        masks = ["causal", window, f"causal,{documents}", f"{window},{documents},padding,holes"][i % 4]
        cases.append(f"{shape},{masks},offset={choose(-queries, keys)},GRID={choose(1, 20)},PARTS={choose(1, 3)}")
    return cases


# A case that begins with one of these names stands for all of its list, each with the rest of the case appended.
SUITES = {
    "shapes": SHAPES,
    **{f"shape{i + 1}": [shape] for i, shape in enumerate(SHAPES)},
    "features": [
        "layout=heads",
        "causal",
        "causal,f16",
        "causal,PARTS=1",
        "3x14/2x500x64,causal,PARTS=3",
        "queries=1,keys=1",
        "causal,queries=700,keys=130",
        "causal,queries=70,keys=900",
        "causal,queries=100,keys=900,offset=500",
        "causal,offset=-150",
        "causal,queries=900,keys=900,before=200",
        "queries=900,keys=700,before=70,after=30",
        "causal,queries=1500,keys=1500,documents=-400",
        "queries=1500,keys=1500,documents=-90",
        "causal,padding",
        "5x4/2x900x64,padding,holes",
        "mask=bhq",
        "mask=k,bias=hk",
        "bias=bhq,bias_f32",
        "causal,bias=q",
        "causal,bias=k",
        "queries=400,keys=400,mask=hq,bias=bq",
        "queries=400,keys=400,bias=hq,bias_f32",
        "cap=3.0",
        "causal,dropout=0.1",
        "shift=100.0",
        "shift=-100.0",
        "scale=-0.1",
        EVERYTHING,
    ],
    "random": random_cases(120),
    "everything": [EVERYTHING],
    "decoding": [
        "engine=decode,2x8/2x1/5000x128,causal,offset=4000",
        "engine=decode,2x12/2x5/3001x64,causal,offset=2996,before=700,f16",
        "engine=decode,2x4x3/1000x256,causal,offset=2,padding",
        "engine=decode,2x6/2x7/2000x80,causal,offset=1500,documents=-900,mask=hq,bias=hq,cap=5.0",
    ],
}


def expand(text: str) -> list[Case]:
    """Besides the suites, `a|b` in a value stands for a case with each."""
    name, comma, rest = text.partition(",")
    cases = []
    for start in SUITES.get(name, [name]):
        words = [word.rpartition("=") for word in (start + comma + rest).split(",")]
        choices = [[key + equals + value for value in values.split("|")] for key, equals, values in words]
        cases += [parse(",".join(chosen)) for chosen in itertools.product(*choices)]
    return cases


def compile_report(kernel: Kernel) -> str:
    log = kernel.build().with_suffix(".log").read_text()
    facts = re.findall(r"\d+ registers|[1-9]\d* bytes spill stores|warning.*|Potential Performance Loss.*", log)
    return f"{kernel.name}: {', '.join(facts)}"


def perform(action: str, case: Case) -> tuple[bool, str]:
    import measurements

    return {"check": measurements.check, "time": measurements.time, "launch": measurements.launch_only}[action](case)


def work(jobs: list[tuple[str, Case]], results: Connection) -> None:
    for job in jobs:
        results.send(perform(*job))


def run_isolated(jobs: list[tuple[str, Case]], timeout: float) -> bool:
    """Runs the jobs in a child process, and goes on in a new one after a fault or a hang. Says whether all passed."""
    all_passed = True
    for _ in range(MOST_PROCESSES):
        if not jobs:
            break
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=work, args=(jobs, sender))
        child.start()
        sender.close()
        alive = True
        while jobs and alive:
            (action, case), *jobs = jobs
            try:
                alive = receiver.poll(timeout)
                passed, report = receiver.recv() if alive else (False, "timed out")
            except EOFError:
                alive, passed, report = False, False, "crashed"
            all_passed &= passed
            print(f"{action if passed else 'FAILED'} {case.text}: {report}", flush=True)
        child.join(timeout if alive else 0)
        child.kill()
    if jobs:
        print(f"{len(jobs)} cases were not run")
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="+", help="an action (compile, check, time or launch), then its cases, and so on")
    parser.add_argument("--architecture", default="sm_90a", help="what to compile for ahead of the runs")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one case")
    options = parser.parse_args()
    jobs, action = [], "check"
    for word in options.words:
        if word in ("compile", "check", "time", "launch"):
            action = word
        else:
            jobs += [(action, case) for case in expand(word)]

    if all(action == "launch" for action, _ in jobs):
        # In this one process, for the tool that watches it.
        for action, case in jobs:
            print(f"{action} {case.text}: {perform(action, case)[1]}", flush=True)
        return

    needed = list({kernel: None for _, case in jobs for kernel in kernels(case, options.architecture).values()})
    runs = [job for job in jobs if job[0] != "compile"]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        building = pool.map_async(compile_report, needed, chunksize=1)
        if runs:
            # PyTorch loads while the kernels compile, and only once for all the child processes.
            import measurements  # noqa: F401
        reports = dict(zip(needed, building.get(), strict=True))
    for action, case in jobs:
        if action == "compile":
            print(f"{case.text}: " + "; ".join(reports[kernel] for kernel in kernels(case, options.architecture).values()))
    sys.exit(0 if run_isolated(runs, options.timeout) else 1)


if __name__ == "__main__":
    main()
