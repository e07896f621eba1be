"""Draws the README's chart from the JSON lines of `hotloop bench --json` and `peer.py`, given on standard input."""

import json
import sys
from collections.abc import Iterable

LEFT, ROW, WIDTH, BAR = 110, 30, 740, 380
STYLE = (
    "text { font: 14px sans-serif; fill: #24292f } .bar { fill: #d9480f } line { stroke: #24292f; stroke-dasharray: 3 }"
    " .page { fill: #fff }"
)


def times(lines: Iterable[str]) -> dict[str, tuple[float, float]]:
    """For each workload, Hotloop's milliseconds and those of PyTorch's fastest mode."""
    results = [json.loads(line) for line in lines if line.startswith("{")]
    rows = {}
    for own in (own for own in results if "peer" not in own):
        is_fp8 = own.get("precision") == "fp8"
        peers = [peer for peer in results if "peer" in peer and peer["workload"] == own["workload"]]
        # fp8 stands against all that PyTorch has, and bf16 against its bf16.
        best = min(peer["step_ms"] for peer in peers if is_fp8 or "fp8" not in peer["peer"])
        rows[own["workload"] + " fp8" * is_fp8] = own["step_ms"], best
    return rows


def chart(rows: dict[str, tuple[float, float]]) -> str:
    unit, height = BAR / max(peer / own for own, peer in rows.values()), ROW * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"><style>{STYLE}</style>',
        f'<rect class="page" width="{WIDTH}" height="{height}"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Steps a second, as a multiple of those of PyTorch</text>',
    ]
    for index, (name, (own, peer)) in enumerate(rows.items(), 1):
        top, length = ROW * index + 4, unit * peer / own
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 16}" text-anchor="end">{name}</text>',
            f'<rect class="bar" x="{LEFT}" y="{top}" width="{length:.1f}" height="22"/>',
            f'<text x="{LEFT + length + 8:.1f}" y="{top + 16}">{peer / own:.2f}x ({own:.3g} against {peer:.3g} ms)</text>',
        ]
    level = f"{LEFT + unit:.1f}"
    parts += [
        f'<line x1="{level}" x2="{level}" y1="{ROW}" y2="{height - ROW + 4}"/>',
        f'<text x="{level}" y="{height - 10}" text-anchor="middle">PyTorch</text></svg>',
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    print(chart(times(sys.stdin)))
