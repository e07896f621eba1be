"""A case, and the choices for it: tile, ring depths, registers and split-K. They depend on shapes alone, never on timing."""

import functools
import math
from dataclasses import dataclass, replace

from epilogues import EPILOGUES, SUMS, Epilogue
from gemm_build import Kernel

TILE_ROWS, STEP, MOST_PARTS = 128, 64, 32
# An H100 SXM's. The plan of a split, and so the result's bits, depend on this number and not on the grid.
PROCESSORS = 132
# What the stages and the slots may take, in units of 8 KB.
SHARED_BOXES = 28
# What an epilogue's operands may take of a thread's 120 registers.
INPUT_REGISTERS = 72
# Microseconds for a step of a tile of each width, and how many processors' worth of work the card sustains at that rate.
STEP_TIME = {256: 0.58, 192: 0.44, 128: 0.32, 64: 0.25}
BUSY_PROCESSORS = 116
# Microseconds that any split costs, and for a tile 256 wide, to write a part and to read one back.
SPLIT_TIME, WRITE_TIME, READ_TIME = 4, 5, 4


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


@dataclass(frozen=True)
class Case:
    """One of the three GEMMs of a linear layer. `rank` is the inner size of the second pair of operands."""

    layer: tuple[int, int, int]
    gemm: str = "forward"
    fuse: str = "none"
    rank: int = 0
    f16: bool = False
    # Choices that override the plan's.
    tuning: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def parse(text: str) -> "Case":
        """From `ROWSxOUTPUTSxINPUTS,name=value,...`, in which names in capitals are tuning."""
        shape, *words = text.split(",")
        rows, outputs, inputs = map(int, shape.split("x"))
        named = {name: value or "1" for name, _, value in (word.partition("=") for word in words)}
        tuning = tuple((name, int(value)) for name, value in named.items() if name.isupper())
        gemm, fuse, rank, f16 = (
            named.pop(*each) for each in [("gemm", "forward"), ("fuse", "none"), ("rank", "0"), ("f16", "0")]
        )
        if len(named) > len(tuning) or gemm not in ("forward", "input", "weight") or fuse not in EPILOGUES:
            raise ValueError(f"{text}: unknown setting")
        return Case((rows, outputs, inputs), gemm, fuse, int(rank), f16 == "1", tuning)

    def __str__(self) -> str:
        words = ["x".join(map(str, self.layer)), f"gemm={self.gemm}"]
        words += [f"fuse={self.fuse}"] * (self.fuse != "none") + [f"rank={self.rank}"] * (self.rank > 0) + ["f16"] * self.f16
        return ",".join(words + [f"{name}={value}" for name, value in self.tuning])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        rows, outputs, inputs = self.layer
        return {"forward": self.layer, "input": (rows, inputs, outputs), "weight": (outputs, inputs, rows)}[self.gemm]

    @property
    def epilogue(self) -> Epilogue:
        return EPILOGUES[self.fuse]

    @property
    def half(self) -> str:
        return "f16" if self.f16 else "bf16"

    @property
    def label(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.tuning) or "ours"

    def separate(self) -> "Case":
        """What is left for a kernel of its own, after matmuls that store their products."""
        return replace(self, fuse="swiglu_only" if self.epilogue.gated else self.fuse, tuning=())

    def untuned(self) -> "Case":
        return replace(self, tuning=())

    def tuned(self, name: str, default: int) -> int:
        return dict(self.tuning).get(name, default)


@dataclass(frozen=True)
class Plan:
    """The fields are those of `Schedule` in gemm.cu, and its tile and cluster."""

    tile_columns: int
    cluster: int
    tiles_down: int
    tiles_across: int
    whole_tiles: int
    parts: int
    steps: int
    owner_steps: int

    @property
    def split_tiles(self) -> int:
        return self.tiles_down * self.tiles_across - self.whole_tiles

    @property
    def units(self) -> int:
        return self.whole_tiles + self.split_tiles * self.parts

    @property
    def band(self) -> int:
        """Equal bands of at least 2048 columns."""
        return divide_up(self.tiles_across, max(1, self.tiles_across * self.tile_columns // 2048))

    def __str__(self) -> str:
        parts = f", {self.split_tiles} tiles in {self.parts} parts" if self.split_tiles else ""
        return f"{TILE_ROWS} x {self.tile_columns}{parts}"

    def microseconds(self) -> float:
        """An estimate for the block that ends last."""
        clusters, step = PROCESSORS // self.cluster, STEP_TIME[self.tile_columns]
        longest = divide_up(self.whole_tiles, clusters) * self.steps + self.owner_steps
        even = self.tiles_down * self.tiles_across * self.cluster * self.steps / BUSY_PROCESSORS
        gathering = SPLIT_TIME + (self.parts - 1) * READ_TIME * self.tile_columns / 256 if self.split_tiles else 0
        # Among plans that the card's limit makes equal, the one with the shortest path is best.
        return step * (0.9 * max(longest, even) + 0.1 * longest) + gathering


def split(case: Case, whole: Plan, parts: int) -> Plan:
    """Divides the tiles of the last wave, so that the spare clusters have written their parts when the owners end."""
    clusters, helpers = PROCESSORS // whole.cluster, min(parts, whole.steps) - 1
    tiles = min(case.tuned("SPLIT_TILES", whole.whole_tiles % clusters), whole.whole_tiles)
    if not tiles or not helpers:
        return whole
    turns = divide_up(tiles * helpers, max(1, clusters - tiles))
    write_steps = WRITE_TIME * whole.tile_columns / 256 / STEP_TIME[whole.tile_columns]
    owner_steps = math.ceil(turns * (whole.steps + helpers * write_steps) / (turns + helpers))
    owner_steps = min(case.tuned("OWNER_STEPS", owner_steps), whole.steps - helpers)
    return replace(whole, whole_tiles=whole.whole_tiles - tiles, parts=helpers + 1, owner_steps=owner_steps)


@functools.cache
def plan(case: Case) -> Plan:
    rows, columns, inner = case.sizes
    steps, products = divide_up(inner, STEP) + divide_up(case.rank, STEP), len(case.epilogue.products)
    plans = []
    for width in (case.tuned("TILE_COLUMNS", each) for each in STEP_TIME if each // 64 % products == 0):
        cluster = case.tuned("CLUSTER", 2 if rows > TILE_ROWS and width > 64 else 1)
        down, across = divide_up(rows, TILE_ROWS * cluster), divide_up(columns * products, width)
        whole = Plan(width, cluster, down, across, down * across, 1, steps, 0)
        plans += [split(case, whole, case.tuned("PARTS", parts)) for parts in range(1, MOST_PARTS + 1)]
    return min(plans, key=Plan.microseconds)


def epilogue_defines(case: Case) -> dict[str, int]:
    """BATCH is the most rows whose inputs fit in the registers twice over. A long body needs them for itself."""
    epilogue = case.epilogue
    columns, sizes = 4 if epilogue.wide else 8, {"flag": 1, "half": 2, "f32": 4, "i64": 8}

    def registers(batch: int) -> int:
        counts = {"PerElement": 2 * batch * columns, "PerRow": 2 * batch, "PerColumn": 2 * columns, "ColumnSum": columns}
        return sum(counts.get(operand.kind, 0) * sizes[operand.dtype] for operand in epilogue.operands) // 4

    batches = [4, 2] if "sigmoid" in epilogue.body else [8, 4, 2]
    batch = next((batch for batch in batches if registers(batch) <= INPUT_REGISTERS), 1)
    return {"F16": case.f16, "WIDE": epilogue.wide, "GATED": epilogue.gated, "BATCH": batch}


def gemm_kernel(case: Case) -> Kernel:
    chosen, epilogue = plan(case), case.epilogue
    panels = chosen.tile_columns // 64
    pieces = 2 * panels if epilogue.wide else panels
    direct = case.tuned("DIRECT", epilogue.direct)
    stages = case.tuned("STAGES", (SHARED_BOXES - 4) // (2 + panels))
    slots = min((SHARED_BOXES - stages * (2 + panels)) // 2, 4)
    held = case.tuned("HELD", min(max(pieces - slots, 0), 4 if direct else 2))
    # The accumulators, then the held pieces or room to load a split tile's parts, and the rest.
    math_registers = 32 * panels + max(16 * held, 32 * (chosen.parts > 1), 8) + 24
    has_matrix_input = not direct and any(operand.kind == "PerElement" for operand in epilogue.operands)
    defines = epilogue_defines(case) | {
        "A_MN_MAJOR": case.gemm == "weight",
        "B_MN_MAJOR": case.gemm != "forward",
        "SECOND_PAIR": case.rank > 0,
        "LAST_STEP": (case.rank - 1) % STEP // 16 * 16 + 16,
        "DIRECT": direct,
        "STAGES": stages,
        "SLOTS": slots,
        "HELD": held,
        "MATH_REGISTERS": max(math_registers, 128),
        # A longer matmul hides the inputs' latency anyway.
        "PREFETCH": has_matrix_input and chosen.steps <= 16,
        "FMA": 0,
        "DEADLINE": 0,
    }
    defines = {name: case.tuned(name, value) for name, value in defines.items()}
    defines |= {"TILE_COLUMNS": chosen.tile_columns, "CLUSTER": chosen.cluster, "SPLIT_K": chosen.parts > 1}
    return Kernel("gemm", tuple(defines.items()), epilogue.text(case.half))


def separate_kernel(case: Case) -> Kernel:
    return Kernel("separate_epilogue", tuple((epilogue_defines(case) | {"BATCH": 4}).items()), case.epilogue.text(case.half))


def kernels(case: Case) -> list[Kernel]:
    """All that checking or timing the case needs."""
    has_sums = any(operand.kind in SUMS for operand in case.epilogue.operands)
    return (
        [gemm_kernel(case)] + [separate_kernel(case.separate())] * (not case.epilogue.direct) + [Kernel("finish_sums")] * has_sums
    )
