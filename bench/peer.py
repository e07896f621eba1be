"""Times the workloads of `hotloop bench` in PyTorch, by the same method, and prints one JSON line for each.

On a GPU each step runs under bf16 autocast with fused AdamW, and is replayed as one CUDA graph. On the CPU it is eager f32.
The published Llamas come from `transformers` and `peft`, with no graph; their `compile` is of each block and of the loss.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ROUNDS = 5
ROUND_SECONDS = 0.1


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(30000, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(ids))[0][:, -1])


class Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(64, 256, batch_first=True), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[1][0])


class GruLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input, self.recurrent, self.head = nn.Linear(64, 768), nn.Linear(256, 768), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.input(x)
        state = projected.new_zeros(len(x), 256)
        for step in projected.unbind(1):
            (xr, xz, xn), (hr, hz, hn) = step.chunk(3, -1), self.recurrent(state).chunk(3, -1)
            new = (xn + (xr + hr).sigmoid() * hn).tanh()
            state = new + (xz + hz).sigmoid() * (state - new)
        return self.head(state)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, is_gpt: bool = True) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_gpt
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        gelu = nn.GELU("tanh" if is_gpt else "none")
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, context: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.linear(self.blocks(functional.embedding(ids, self.tokens) + self.positions), self.tokens)


class Vit(nn.Module):
    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, width, 16, 16), nn.Linear(width, 1000)
        self.token, self.positions = (nn.Parameter(0.02 * torch.randn(1, rows, width)) for rows in (1, 197))
        self.blocks = nn.Sequential(*(Block(width, 12, is_gpt=False) for _ in range(12)), nn.LayerNorm(width))

    def forward(self, images: Tensor) -> Tensor:
        x = torch.cat([self.token.expand(len(images), -1, -1), self.patches(images).flatten(2).transpose(1, 2)], 1)
        return self.head(self.blocks(x + self.positions)[:, 0])


class BertBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), nn.Dropout(0.1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (12, -1)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.dropout(self.out(mixed)))
        return self.second_norm(x + self.dropout(self.mlp(x)))


class Bert(nn.Module):
    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.tokens, self.positions, self.segments = (nn.Embedding(rows, width) for rows in (30522, 512, 2))
        self.first = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1))
        self.blocks = nn.ModuleList(BertBlock(width) for _ in range(12))
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 2))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.first(self.tokens(ids) + self.segments(torch.zeros_like(ids)) + self.positions.weight[: ids.shape[1]])
        mask = (ids != 0)[:, None, None]
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x[:, 0])


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight).to(x.dtype)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * turns[0] + torch.cat([-second, first], -1) * turns[1]).to(x.dtype)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norms = nn.ParameterList(torch.ones(width) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        normed = rms_norm(x, self.norms[0])
        q, k, v = (linear(normed).unflatten(-1, (-1, turns.shape[-1])) for linear in (self.q, self.k, self.v))
        q, k, v = (part.transpose(1, 2) for part in (rotate(q, turns), rotate(k, turns), v))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        normed = rms_norm(x, self.norms[1])
        gate = self.gate(normed)
        return x + self.down(gate * gate.sigmoid() * self.up(normed))


class Llama(nn.Module):
    def __init__(self, vocabulary: int, context: int, layers: int, width: int, head: int, hidden: int) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.blocks = nn.ModuleList(LlamaBlock(width, hidden) for _ in range(layers))
        self.norm = nn.Parameter(torch.ones(width))
        angles = torch.arange(context)[:, None, None] * (10000 ** (-torch.arange(0, head, 2) / head)).repeat(2)
        self.turns = nn.Buffer(torch.stack([angles.cos(), angles.sin()]))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(rms_norm(x, self.norm))


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(conv_norm(inputs, outputs, 3, stride), nn.ReLU(), conv_norm(outputs, outputs, 3, 1))
        self.shortcut = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


@dataclass
class Workload:
    model: nn.Module
    inputs: Tensor
    labels: Tensor
    clip: bool = False


def mlp() -> Workload:
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return Workload(model, torch.randn(256, 784), torch.randint(10, (256,)))


def cnn() -> Workload:
    model = nn.Sequential()
    for before, after in [(1, 32), (32, 64)]:
        model.extend([nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)])
    model.extend([nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, 10)])
    model.to(memory_format=torch.channels_last)
    return Workload(model, torch.randn(256, 1, 28, 28).to(memory_format=torch.channels_last), torch.randint(10, (256,)))


def lstm() -> Workload:
    return Workload(Lstm(), torch.randint(30000, (64, 100)), torch.randint(2, (64,)))


def gpt(batch: int, vocabulary: int, context: int, layers: int, width: int, heads: int) -> Workload:
    inputs, labels = torch.randint(vocabulary, (2, batch, context))
    return Workload(Gpt(vocabulary, context, layers, width, heads), inputs, labels, clip=True)


def llama() -> Workload:
    inputs, labels = torch.randint(32000, (2, 16, 512))
    return Workload(Llama(32000, 512, 6, 768, 64, 2048), inputs, labels, clip=True)


def resnet18() -> Workload:
    blocks = (ResidualBlock(*pair) for pair in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    model = nn.Sequential(conv_norm(3, 64, 3, 1), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    model.to(memory_format=torch.channels_last)
    return Workload(model, torch.randn(256, 3, 32, 32).to(memory_format=torch.channels_last), torch.randint(10, (256,)))


def from_timm(name: str) -> Workload:
    import timm

    model = timm.create_model(name).to(memory_format=torch.channels_last)
    return Workload(model, torch.randn(64, 3, 224, 224).to(memory_format=torch.channels_last), torch.randint(1000, (64,)))


def bert() -> Workload:
    tokens = torch.randint(1, 30522, (32, 128)) * (torch.arange(128) < torch.randint(32, 129, (32, 1)))
    return Workload(Bert(), tokens, torch.randint(2, (32,)))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "mlp": mlp,
    "cnn": cnn,
    "lstm": lstm,
    "gru": lambda: Workload(Gru(), torch.randn(128, 64, 64), torch.randint(10, (128,))),
    "gru-loop": lambda: Workload(GruLoop(), torch.randn(128, 64, 64), torch.randint(10, (128,))),
    "gpt-mini": lambda: gpt(64, 256, 256, 6, 384, 6),
    "gpt2": lambda: gpt(16, 50304, 1024, 12, 768, 12),
    "gpt-odd": lambda: gpt(64, 256, 300, 6, 432, 6),
    "llama": llama,
    "resnet18": resnet18,
    "resnet50": lambda: from_timm("resnet50"),
    "convnext": lambda: from_timm("convnext_tiny"),
    "vit": lambda: Workload(Vit(), torch.randn(64, 3, 224, 224), torch.randint(1000, (64,))),
    "bert": bert,
}


# The layers, the width, the MLP's width, and whether the head is tied.
LLAMA_1B, LLAMA_8B = (16, 2048, 8192, True), (32, 4096, 14336, False)
# The sizes, the sequences of 2048 tokens, and whether only LoRA trains.
TUNED = {"llama-1b": (LLAMA_1B, 4, False), "lora-1b": (LLAMA_1B, 4, True), "lora-8b": (LLAMA_8B, 2, True)}
SAMPLED = 256


def published_llama(sizes: tuple[int, int, int, bool], dtype: torch.dtype, device: str) -> Any:
    import transformers

    layers, width, hidden, is_tied = sizes
    config = transformers.LlamaConfig(
        vocab_size=128256,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rope_theta=500000.0,
        rms_norm_eps=1e-5,
        tie_word_embeddings=is_tied,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def make_tuning_step(name: str, mode: str, on_gpu: bool, fp8: bool) -> Callable[[], None]:
    import peft

    (sizes, batch, is_lora), device = TUNED[name], "cuda" if on_gpu else "cpu"
    model = published_llama(sizes, torch.bfloat16 if is_lora and on_gpu else torch.float32, device)
    if is_lora:
        peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if fp8:
        from torchao import float8

        float8.convert_to_float8_training(model.model, config=float8.Float8LinearConfig(emulate=not on_gpu))
    trained = [param for param in model.parameters() if param.requires_grad]
    adamw = torch.optim.AdamW(trained, lr=1e-3, fused=True)
    inputs, labels = torch.randint(model.config.vocab_size, (2, batch, 2048), device=device)

    def head_loss(hidden: Tensor) -> Tensor:
        return functional.cross_entropy(model.lm_head(hidden).flatten(0, 1), labels.flatten())

    loss_of = head_loss if mode == "eager" else compiled(head_loss, mode)
    for block in model.model.layers if mode != "eager" else []:
        block.forward = compiled(block.forward, mode)

    def step() -> None:
        adamw.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = loss_of(model.model(inputs, use_cache=False).last_hidden_state)
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        adamw.step()

    return step


def measure_sampling(mode: str, on_gpu: bool) -> dict[str, float]:
    """The time from one token to the next. With a static cache, `transformers` compiles the step and replays it as a graph."""
    device = "cuda" if on_gpu else "cpu"
    model = published_llama(LLAMA_1B, torch.bfloat16 if on_gpu else torch.float32, device).eval()
    prompt = torch.arange(SAMPLED, device=device)[None]
    settings = {
        "do_sample": True,
        "top_k": 0,
        "eos_token_id": None,
        "cache_implementation": None if mode == "eager" else "static",
    }

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        assert len(model.generate(prompt, max_new_tokens=tokens, **settings)[0].tolist()) == SAMPLED + tokens
        return time.perf_counter() - start

    # The first round compiles.
    rounds = [(seconds(SAMPLED) - seconds(1)) / (SAMPLED - 1) for _ in range(1 + ROUNDS)]
    return {"step_ms": 1e3 * statistics.median(rounds[1:])} | peak_memory(on_gpu)


def compiled(function: Callable[..., Tensor], mode: str) -> Callable[..., Tensor]:
    return torch.compile(function, mode=None if mode == "compile" else "max-autotune-no-cudagraphs")


def make_step(workload: Workload, mode: str, on_gpu: bool) -> Callable[[], None]:
    """One training step, as a replay of its graph on a GPU."""
    device = "cuda" if on_gpu else "cpu"
    model, inputs, labels = workload.model.to(device), workload.inputs.to(device), workload.labels.to(device)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True, capturable=on_gpu)

    def loss_of(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            return functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())

    loss = loss_of if mode == "eager" else compiled(loss_of, mode)

    def step() -> None:
        adamw.zero_grad()
        loss(inputs, labels).backward()
        if workload.clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()

    return as_graph(step) if on_gpu else step


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(_keeps_its_tensors: object = step) -> None:
        graph.replay()

    return replay


def measure(step: Callable[[], None], on_gpu: bool) -> dict[str, float]:
    """The median time of a step, and the most memory that has been allocated."""

    def seconds_each(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    seconds_each(1)
    estimate = seconds_each(2)
    steps = 2 if estimate > 1 else max(10, int(ROUND_SECONDS / estimate))
    seconds_each(steps)
    step_ms = 1e3 * statistics.median(seconds_each(steps) for _ in range(ROUNDS))
    return {"step_ms": step_ms} | peak_memory(on_gpu)


def peak_memory(on_gpu: bool) -> dict[str, float]:
    return {"peak_mib": torch.cuda.max_memory_allocated() / 2**20} if on_gpu else {}


def run(name: str, mode: str, on_gpu: bool, fp8: bool) -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if name == "decode-1b":
        figures = measure_sampling(mode, on_gpu)
    elif name in TUNED:
        figures = measure(make_tuning_step(name, mode, on_gpu, fp8), on_gpu)
    else:
        figures = measure(make_step(WORKLOADS[name](), mode, on_gpu), on_gpu)
    peer = f"PyTorch {torch.__version__}" + (" with torchao's fp8" if fp8 else "")
    print(json.dumps({"workload": name, "peer": peer, "mode": mode, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, *TUNED, "decode-1b"])
    parser.add_argument("--modes", nargs="+", choices=["eager", "compile", "max-autotune"], default=["eager"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fp8", action="store_true", help="for llama-1b: torchao's fp8 in all linear layers but the head")
    arguments = parser.parse_args()
    if arguments.fp8 and arguments.workloads != ["llama-1b"]:
        parser.error("--fp8 is for llama-1b")
    for name, mode in itertools.product(arguments.workloads, arguments.modes):
        # In one process, a later workload would be compiled for changing shapes, and its peak would count the earlier ones.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run, name, mode, arguments.device == "cuda", arguments.fp8).result()


if __name__ == "__main__":
    main()
