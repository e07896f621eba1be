"""Describes one attention problem, and chooses the kernels and tile sizes for it."""

import ast
from dataclasses import dataclass, field, fields, replace
from typing import Any

from nvrtc_build import Kernel


@dataclass(frozen=True)
class Case:
    """A problem, and how to run it. `parse` reads one from text."""

    text: str = ""
    batch: int = 2
    heads: int = 4
    key_heads: int = 2
    queries: int = 333
    keys: int = 333
    size: int = 64
    f16: bool = False
    causal: bool = False
    # How far a sliding window reaches; -1 for no limit.
    before: int = -1
    after: int = -1
    # The position of query 0 among the keys. Each later batch entry has 7 less.
    offset: int | None = None
    # The length of the packed documents, or if negative the largest of their random lengths.
    documents: int = 0
    # Key padding at one end, and with `holes` also here and there.
    padding: bool = False
    holes: bool = False
    # The dimensions that a mask or bias has in full, out of "bhq"; "k" for the keys alone.
    mask: str = ""
    bias: str = ""
    bias_f32: bool = False
    cap: float = 0.0
    dropout: float = 0.0
    scale: float | None = None
    # Moves all the scores by about this much.
    shift: float = 0.0
    # "packed" for views of one [batch, position, head, size] buffer of Q, K and V, or "heads" for dense heads.
    layout: str = "packed"
    # "hopper", "ampere" (mma.sync), "decode" (split-KV, forward only), or one of PyTorch's: "cudnn", "flash".
    engine: str = "hopper"
    # Overrides for tuning: a define or a choice of the launch, as `NAME` or `kernel.NAME`.
    tuning: dict[str, int] = field(default_factory=dict)

    @property
    def head(self) -> int:
        return next(size for size in (64, 128, 256) if size >= self.size)

    @property
    def softmax_scale(self) -> float:
        return self.size**-0.5 if self.scale is None else self.scale

    @property
    def is_peer(self) -> bool:
        return self.engine in ("cudnn", "flash")

    @property
    def has_bias_gradient(self) -> bool:
        return self.bias != "" and self.engine != "decode"

    def tuned(self, kernel: str, name: str, default: int) -> int:
        return self.tuning.get(f"{kernel.split('_')[-1]}.{name}", self.tuning.get(name, default))


def parse(text: str) -> Case:
    """Reads `BATCHxHEADS/KEY_HEADSxQUERIES[/KEYS]xSIZE,setting,setting=value,...`, where the shape is optional."""
    case = Case(text=text)
    names = {each.name for each in fields(Case)}
    for word in filter(None, text.split(",")):
        name, _, value = word.partition("=")
        if name[0].isdigit():
            (batch,), heads, lengths, (size,) = ([int(number) for number in part.split("/")] for part in name.split("x"))
            case = replace(
                case, batch=batch, heads=heads[0], key_heads=heads[-1], queries=lengths[0], keys=lengths[-1], size=size
            )
        elif name in names:
            setting: Any = value if value.isalpha() else ast.literal_eval(value or "True")
            case = replace(case, **{name: setting})
        elif name.split(".")[-1].isupper():
            case.tuning[name] = int(value)
        else:
            raise ValueError(f"{text}: there is no setting {name!r}")
    if case.size % 8 or case.size > 256 or case.heads % case.key_heads:
        raise ValueError(f"{text}: the size must be a multiple of 8 up to 256, and the key heads must divide the heads")
    return case


def features(case: Case) -> dict[str, int]:
    return {
        "F16": case.f16,
        "HEAD": case.head,
        "CAUSAL": case.causal,
        "WINDOW": case.before >= 0 or case.after >= 0,
        "OFFSET": case.offset is not None,
        "DOCUMENTS": case.documents != 0,
        "PADDING": case.padding,
        "MASK": case.mask != "",
        "BIAS": case.bias != "",
        "BIAS_F32": case.bias_f32,
        "SOFT_CAP": case.cap != 0,
        "DROPOUT": case.dropout != 0,
        "ANY_SCALE": case.softmax_scale <= 0,
    }


def by_head(case: Case, **choices: tuple[int, int, int]) -> dict[str, int]:
    """Picks from each define's values for the head sizes 64, 128 and 256."""
    return {name: values[(64, 128, 256).index(case.head)] for name, values in choices.items()}


def tile_sizes(case: Case) -> dict[str, dict[str, int]]:
    """The kernels that the case needs, each with its own defines."""
    chosen: dict[str, dict[str, int]] = {"document_spans": {}} if case.documents else {}
    if case.padding:
        chosen["padding_spans"] = {}
    if case.engine == "hopper":
        # A third warpgroup hides more of the softmax, but leaves too few registers for the costlier features.
        groups = 3 if case.queries > 256 and not (case.mask or case.bias or case.dropout or case.cap) else 2
        debugging = {"WATCHDOG": 0}
        chosen["hopper_forward"] = debugging | by_head(
            case, GROUPS=(groups, 2, 2), KEY_TILE=(128, 128, 64), STAGES=(4, 2, 2), QUERY_STAGES=(2, 2, 1)
        )
        chosen["hopper_backward"] = debugging | by_head(
            case, KEY_TILE=(128, 128, 64), KEY_STAGES=(2, 1, 1), STAGES=(3, 2, 2), DS_STAGES=(4, 3, 2), SHARE_STAGES=(3, 3, 1)
        )
        chosen["row_terms"] = {"KEY_TILE": chosen["hopper_backward"]["KEY_TILE"]}
    elif case.engine == "ampere":
        block = {"WARPS": 4, "BLOCKS": 2}
        chosen["ampere_forward"] = block | by_head(case, SLABS=(2, 2, 1), KEY_TILE=(64, 64, 32)) | {"SPLIT_KV": 0}
        chosen["ampere_dq"] = block | by_head(case, SLABS=(2, 2, 1), KEY_TILE=(64, 32, 16))
        chosen["ampere_dkv"] = block | by_head(case, SLABS=(2, 1, 1), QUERY_TILE=(32, 64, 16))
        chosen["row_terms"] = {}
    elif case.engine == "decode":
        chosen["ampere_forward"] = by_head(case, KEY_TILE=(64, 32, 16)) | {"WARPS": 1, "BLOCKS": 1, "SLABS": 1, "SPLIT_KV": 1}
        chosen["merge_splits"] = {}
    if case.engine != "decode" and case.heads > case.key_heads:
        chosen["sum_parts"] = {}
    if case.has_bias_gradient:
        chosen["bias_gradient"] = by_head(case, KEY_TILE=(64, 64, 32)) | {"WARPS": 4}
    return chosen


def kernels(case: Case, architecture: str = "sm_90a") -> dict[str, Kernel]:
    if case.is_peer:
        return {}
    result = {}
    for name, sizes in tile_sizes(case).items():
        defines = features(case) | {define: case.tuned(name, define, value) for define, value in sizes.items()}
        result[name] = Kernel(name, architecture, tuple((define, int(value)) for define, value in defines.items()))
    return result
