"""cuBLASLt's own fused epilogues, most of which PyTorch does not offer, as baselines."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_void_p

import torch
from gemm_launch import Step, Tensors
from gemm_plan import Case
from torch import Tensor

BIAS, GELU_AUX_BIAS, DGELU_BGRAD = 4, 164, 208
# For ours that have a counterpart: cuBLASLt's epilogue, and which operands are its bias, its auxiliary matrix and C.
COUNTERPARTS = {
    "bias": (BIAS, "bias", None, None),
    "residual": (BIAS, "bias", None, "residual"),
    "gelu": (GELU_AUX_BIAS, "bias", "x", None),
    "gelu_gradient": (DGELU_BGRAD, "d_bias", "x", None),
}
WORKSPACE_BYTES = 32 << 20


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")


def call(name: str, *arguments: object) -> None:
    status = library()[f"cublasLt{name}"](*arguments)
    if status != 0:
        raise RuntimeError(f"cublasLt{name}: status {status}")


def create(kind: str, *arguments: object) -> c_void_p:
    made = c_void_p()
    call(f"{kind}Create", byref(made), *arguments)
    return made


@functools.cache
def context() -> tuple[c_void_p, Tensor]:
    """A handle and its workspace."""
    return create(""), torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def layout(matrix: Tensor) -> c_void_p:
    """Of a row-major matrix, which cuBLASLt sees as its transpose."""
    dtype = {torch.float16: 2, torch.bfloat16: 14}[matrix.dtype]
    return create("MatrixLayout", dtype, *map(c_int64, [matrix.shape[1], matrix.shape[0], matrix.stride(0)]))


def fused_matmul(case: Case, tensors: Tensors) -> list[Step]:
    """Runs the first choice of cuBLASLt's heuristic, or nothing if it has none."""
    (pair,), operands, (handle, workspace) = tensors.pairs, tensors.operands, context()
    epilogue, bias, auxiliary, addend = COUNTERPARTS[case.fuse]
    compute_f32, scale_f32 = 68, 0
    operation, preference = create("MatmulDesc", compute_f32, scale_f32), create("MatmulPreference")
    transposes_b, transposes_a = case.gemm == "forward", case.gemm == "weight"
    # By their numbers in cublasLtMatmulDescAttributes_t.
    attributes: dict[int, c_int | c_int64 | c_void_p] = {3: c_int(transposes_b), 4: c_int(transposes_a), 7: c_int(epilogue)}
    attributes[8] = address(operands[bias])
    if auxiliary:
        attributes |= {11: address(operands[auxiliary]), 12: c_int64(operands[auxiliary].stride(0))}
    for number, value in attributes.items():
        call("MatmulDescSetAttribute", operation, number, byref(value), c_int64(ctypes.sizeof(value)))
    most_workspace = 1
    call("MatmulPreferenceSetAttribute", preference, most_workspace, byref(c_int64(WORKSPACE_BYTES)), c_int64(8))

    b, a = pair.b[0].T if transposes_b else pair.b[0], pair.a.T if transposes_a else pair.a
    matrices = [b, a, operands[addend or "out"], operands["out"]]
    layouts, choice, found = list(map(layout, matrices)), (c_int64 * 12)(), c_int()
    library().cublasLtMatmulAlgoGetHeuristic(handle, operation, *layouts, preference, 1, choice, byref(found))
    first, second, c, d = zip(map(address, matrices), layouts, strict=True)

    def launch() -> None:
        alpha, beta, stream = c_float(1), c_float(addend is not None), c_void_p(torch.cuda.current_stream().cuda_stream)
        rest = (choice, address(workspace), c_int64(WORKSPACE_BYTES), stream)
        call("Matmul", handle, operation, byref(alpha), *first, *second, byref(beta), *c, *d, *rest)

    return [launch] if found.value else []
