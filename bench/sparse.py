"""Times the matmuls of bench/sparse.rs as a bare cusparseLtMatmul with a searched plan, and through PyTorch.

It prints one JSON line for each size. With --wait, it starts timing when standard input ends.
"""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MATMULS = [(8192, 8192, 8192), (4096, 4096, 4096), (3072, 16384, 768)]
ROUNDS = 7
CALLS = 10
BF16, BY_ROW, SUM_IN_F32 = 14, 2, 2

# PyTorch has opened it.
library = ctypes.CDLL("libcusparseLt.so.0")
structs: list[Tensor] = []


def call(name: str, *arguments: Any) -> None:
    status = getattr(library, "cusparseLt" + name)(*arguments)
    if status != 0:
        raise RuntimeError(f"cusparseLt{name} failed with status {status}")


def address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def struct() -> ctypes.c_void_p:
    structs.append(torch.zeros(1024, dtype=torch.uint8))
    return address(structs[-1])


def bare(handle: ctypes.c_void_p, packed: Tensor, x: Tensor, m: int) -> tuple[Callable[[], object], int]:
    """Returns the planned call, and the number of the algorithm that the library's search chose."""
    n, k = x.shape
    a, b, c, matmul, selection, plan = (struct() for _ in range(6))

    def layout(rows: int, columns: int) -> list[Any]:
        return [*map(ctypes.c_int64, (rows, columns, columns)), 16, BF16, BY_ROW]

    call("StructuredDescriptorInit", handle, a, *layout(m, k), 0)
    call("DenseDescriptorInit", handle, b, *layout(n, k))
    call("DenseDescriptorInit", handle, c, *layout(m, n))
    call("MatmulDescriptorInit", handle, matmul, 0, 1, a, b, c, c, SUM_IN_F32)
    call("MatmulAlgSelectionInit", handle, selection, matmul, 0)
    call("MatmulPlanInit", handle, plan, matmul, selection)
    size, chosen = ctypes.c_size_t(), ctypes.c_int()
    call("MatmulGetWorkspace", handle, plan, ctypes.byref(size))
    out = x.new_empty(m, n)
    # The search may choose an algorithm that needs more.
    workspace = x.new_empty(size.value + 8 * m * n)
    one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))

    def run(name: str) -> None:
        call(name, handle, plan, one, address(packed), address(x), zero, *map(address, (out, out, workspace)), None, 0)

    run("MatmulSearch")
    call("MatmulAlgGetAttribute", handle, selection, 0, ctypes.byref(chosen), ctypes.c_size_t(4))
    return lambda: run("Matmul"), chosen.value


def milliseconds(bodies: dict[str, Callable[[], object]]) -> dict[str, float]:
    rounds: dict[str, list[float]] = {name: [] for name in bodies}
    for _ in range(ROUNDS):
        for name, body in bodies.items():
            body()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                body()
            torch.cuda.synchronize()
            rounds[name].append((time.perf_counter() - start) * 1e3 / CALLS)
    return {name: round(statistics.median(times), 4) for name, times in rounds.items()}


def measure(handle: ctypes.c_void_p, m: int, n: int, k: int) -> None:
    whole, x = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
    fours = whole.view(-1, 4)
    packed = torch._cslt_compress(fours.scatter(1, fours.abs().argsort(1)[:, :2], 0).view(m, k))
    planned, algorithm = bare(handle, packed, x, m)
    times = milliseconds(
        {
            "torch_dense_ms": lambda: whole @ x.t(),
            "bare_ms": planned,
            "torch_sparse_ms": lambda: torch._cslt_sparse_mm(packed, x.t(), alg_id=algorithm),
        }
    )
    print(json.dumps({"matmul": [m, n, k], **times, "algorithm": algorithm}), flush=True)


def main() -> None:
    torch.zeros(1, device="cuda")
    handle = struct()
    call("Init", handle)
    if "--wait" in sys.argv:
        sys.stdin.read()
    for sizes in MATMULS:
        measure(handle, *sizes)


if __name__ == "__main__":
    main()
