"""Epilogues as a compiler would hand them over: named operands and a scalar body. `text` prints one for epilogue.cuh."""

from dataclasses import dataclass

INPUTS = ["PerElement", "PerColumn", "PerRow"]
SUMS = ["ColumnSum", "RowSum"]
# What a body may call, besides CUDA's own functions. This sigmoid flushes results below 2^-126 to zero, and so takes 4
# instructions where `__fdividef(1, 1 + __expf(-x))` takes 10.
FUNCTIONS = """
INLINE f32 sigmoid(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + x));
    return x;
}"""


@dataclass(frozen=True)
class Operand:
    """`kind` is a type of epilogue.cuh. The dtype `half` stands for that of the matmul's operands."""

    kind: str
    name: str
    dtype: str = "half"


@dataclass(frozen=True)
class Epilogue:
    """The body sees `product`, or `gate` and `up`, its operands by name, and its place `p`."""

    operands: tuple[Operand, ...]
    body: str
    gated: bool = False
    # Whether the products reach the body in f32.
    wide: bool = False
    # What TMA can do in the body's place: 1 to store, and 2 to add.
    direct: int = 0
    # The input and the output that are one tensor.
    in_place: tuple[str, str] | None = None
    constants: tuple[float, ...] = ()

    @property
    def products(self) -> list[str]:
        return ["gate", "up"] if self.gated else ["product"]

    def text(self, half: str) -> str:
        types, parameters = [], [f"f32 {name}" for name in self.products]
        for slot, operand in enumerate(self.operands):
            types.append(f"{operand.kind}<{operand.dtype.replace('half', half)}, {slot}>()")
            value = "f32 &" if operand.kind not in INPUTS else "i64 " if operand.dtype == "i64" else "f32 "
            parameters.append(value + operand.name)
        signature = f"INLINE void evaluate(const Place &p, {', '.join(parameters)})"
        return f"#define OPERANDS {', '.join(types)}\n{FUNCTIONS}\n{signature} {{ {self.body} }}\n"


OUT, WIDE_OUT = Operand("Stored", "out"), Operand("Stored", "out", "f32")
BIAS, D_BIAS = Operand("PerColumn", "bias"), Operand("ColumnSum", "d_bias", "f32")

# GELU's tanh form at `x`, as the equal sigmoid, and its derivative.
GELU = "const f32 square = x * x, s = sigmoid(x * (square * 0.0713548163f + 1.59576912f)), gelu = x * s;"
GELU_SLOPE = "(s + gelu * (1 - s) * (square * 0.214064449f + 1.59576912f))"

EPILOGUES = {
    "none": Epilogue((OUT,), "out = product;", direct=1),
    "f32": Epilogue((WIDE_OUT,), "out = product;", wide=True, direct=1),
    "accumulate": Epilogue(
        (Operand("PerElement", "old", "f32"), WIDE_OUT), "out = old + product;", wide=True, direct=2, in_place=("old", "out")
    ),
    "bias": Epilogue((BIAS, OUT), "out = product + bias;"),
    "residual": Epilogue((BIAS, Operand("PerElement", "residual"), OUT), "out = product + bias + residual;"),
    "residual_f32": Epilogue((BIAS, Operand("PerElement", "residual", "f32"), WIDE_OUT), "out = product + bias + residual;"),
    # Stores the pre-activation, for `gelu_gradient`.
    "gelu": Epilogue((BIAS, OUT, Operand("Stored", "x")), f"x = product + bias; {GELU} out = gelu;"),
    "gelu_gradient": Epilogue((Operand("PerElement", "x"), OUT, D_BIAS), f"{GELU} d_bias = out = product * {GELU_SLOPE};"),
    # Stores the derivative, for `times_slope`.
    "gelu_slope": Epilogue(
        (BIAS, OUT, Operand("Stored", "slope")), f"const f32 x = product + bias; {GELU} out = gelu, slope = {GELU_SLOPE};"
    ),
    "times_slope": Epilogue((Operand("PerElement", "slope"), OUT, D_BIAS), "d_bias = out = product * slope;"),
    "swiglu_only": Epilogue((OUT,), "out = gate * sigmoid(gate) * up;", gated=True),
    "swiglu": Epilogue(
        (OUT, Operand("Stored", "kept_gate"), Operand("Stored", "kept_up")),
        "out = gate * sigmoid(gate) * up, kept_gate = gate, kept_up = up;",
        gated=True,
    ),
    "swiglu_gradient": Epilogue(
        (Operand("PerElement", "gate"), Operand("PerElement", "up"), Operand("Stored", "d_gate"), Operand("Stored", "d_up")),
        "const f32 s = sigmoid(gate), silu = gate * s; d_gate = product * up * (s + silu * (1 - s)), d_up = product * silu;",
    ),
    # Like attention's D = rowsum(dO * O), where dO is made.
    "row_dots": Epilogue(
        (Operand("PerElement", "other"), OUT, Operand("RowSum", "dots", "f32")), "out = product, dots = product * other;"
    ),
}

# Every kind of operand, with a constant and the element's place.
MIXED = (
    Operand("PerRow", "scale", "f32"),
    Operand("PerRow", "label", "i64"),
    Operand("PerColumn", "bias", "f32"),
    Operand("PerElement", "keep", "flag"),
    OUT,
    Operand("Stored", "positive", "flag"),
    D_BIAS,
    Operand("ColumnSum", "squares", "f32"),
    Operand("RowSum", "total", "f32"),
)
MIXED_BODY = (
    "out = (product * scale + bias) * keep * __uint_as_float(p.constant(0)) - (label == p.column);"
    "positive = bias * scale > 0, d_bias = total = out, squares = out * out;"
)
EPILOGUES["mixed"] = Epilogue(MIXED, MIXED_BODY, constants=(1.25,))
EPILOGUES["mixed_wide"] = Epilogue(MIXED, MIXED_BODY, wide=True, constants=(1.25,))
