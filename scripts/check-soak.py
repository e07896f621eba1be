"""Checks that a Python loop over changing shapes keeps flat memory, on the host and on the GPU if there is one.

It goes round more shapes than a step keeps, so that each call traces, compiles and drops one. The GPU must be its own.
"""

import argparse
import ctypes
import gc
import resource
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import hotloop

SHAPES = 270
# The MiB by which the host's and the GPU's memory may grow after the warm-up.
SLACK = 8, 0


def used(device: str) -> tuple[float, float]:
    """The resident size and the GPU's memory in use, in MiB."""
    gc.collect()
    # On a CPU, the free space that `malloc` keeps varies by 20 MiB.
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return pages * resource.getpagesize() / 2**20, (total - free) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after two rounds of warm-up")
    rounds, device = parser.parse_args().rounds, "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_default_device(device)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 16))
    step = hotloop.compile(lambda x, y: functional.cross_entropy(model(x), y), torch.optim.AdamW(model.parameters()))
    levels = []
    for number in range(2 + rounds):
        for rows in range(8, 8 * SHAPES + 1, 8):
            step(torch.randn(rows, 64), torch.randint(16, (rows,)))
        step.synchronize()
        levels.append(used(device))
        print(f"round {number + 1}: {levels[-1][0]:.1f} MiB resident, {levels[-1][1]:.0f} MiB on the GPU", flush=True)
    raise SystemExit(any(last - first > slack for first, last, slack in zip(levels[1], levels[-1], SLACK, strict=True)))


if __name__ == "__main__":
    main()
