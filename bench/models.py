"""Times unchanged PyTorch models under `hotloop.compile` and under `torch.compile`, and prints one JSON line for each.

Both sides have bf16 autocast and AdamW, random weights and inputs, and a process with empty caches. The peer has fused AdamW,
channels-last images and the whole step in a CUDA graph. The time of a step is taken as in `peer.py`. With `--together`, all
workloads of a side take their first step at once, and are then timed one at a time. That saves the peer minutes, but slows each
first step and disturbs Hotloop's autotuner.
"""

import argparse
import contextlib
import copy
import functools
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import peer
import torch
from torch import Tensor, nn
from torch.nn import functional

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


@dataclass
class Workload:
    model: Any
    # From the model and the batch.
    loss: Callable[..., Tensor]
    batch: list[Tensor]
    clip_norm: float | None = None


def from_transformers(kind: str, head: str, **config: Any) -> Any:
    import transformers

    return getattr(transformers, kind + head)(getattr(transformers, kind + "Config")(**config))


def by_keyword(model: Any, clip_norm: float | None = None, **batch: Tensor) -> Workload:
    def loss(model: Any, *tensors: Tensor) -> Tensor:
        return model(**dict(zip(batch, tensors, strict=True))).loss

    model.config.use_cache = False
    return Workload(model, loss, list(batch.values()), clip_norm)


def classifier(model: nn.Module, inputs: Tensor, classes: int) -> Workload:
    labels = torch.randint(classes, inputs.shape[:1])
    return Workload(model, lambda model, x, y: functional.cross_entropy(model(x), y), [inputs, labels])


def padding(batch: int, length: int) -> Tensor:
    return (torch.arange(length) < torch.randint(length // 4, length + 1, (batch, 1))).long()


def lora_1b() -> Workload:
    import peft

    ids = torch.randint(128256, (4, 2048))
    model = peer.published_llama(peer.LLAMA_1B, torch.bfloat16, DEVICE)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    return by_keyword(model, 1.0, input_ids=ids, labels=ids)


def gpt2() -> Workload:
    model = from_transformers("GPT2", "LMHeadModel", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    # Left unset, it logs a warning, at which `torch.compile` would cut its graph.
    model.loss_type = "ForCausalLM"
    ids = torch.randint(50257, (16, 1024))
    return by_keyword(model, 1.0, input_ids=ids, labels=ids)


def bert() -> Workload:
    model, mask = from_transformers("Bert", "ForSequenceClassification", attention_probs_dropout_prob=0.0), padding(32, 128)
    ids = torch.randint(1, 30522, mask.shape) * mask
    return by_keyword(model, input_ids=ids, attention_mask=mask, labels=torch.randint(2, (32,)))


def t5() -> Workload:
    model, mask = from_transformers("T5", "ForConditionalGeneration", decoder_start_token_id=0), padding(16, 512)
    ids = torch.randint(1, 32128, mask.shape) * mask
    return by_keyword(model, 1.0, input_ids=ids, attention_mask=mask, labels=torch.randint(1, 32128, (16, 128)))


def whisper() -> Workload:
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = from_transformers("Whisper", "ForConditionalGeneration", d_model=768, **sizes)
    return by_keyword(model, 1.0, input_features=torch.randn(8, 80, 3000), labels=torch.randint(51865, (8, 128)))


def from_timm(name: str) -> Workload:
    import timm

    return classifier(timm.create_model(name), torch.randn(64, 3, 224, 224), 1000)


def unet() -> Workload:
    import diffusers

    blocks = ["DownBlock2D", "DownBlock2D", "AttnDownBlock2D"], ["AttnUpBlock2D", "UpBlock2D", "UpBlock2D"]
    model = diffusers.UNet2DModel(
        block_out_channels=[128, 256, 256], down_block_types=blocks[0], up_block_types=blocks[1], attention_head_dim=64
    )
    batch = [torch.randn(32, 3, 64, 64), torch.randint(1000, (32,)), torch.randn(32, 3, 64, 64)]
    return Workload(model, lambda model, x, times, noise: functional.mse_loss(model(x, times).sample, noise), batch, 1.0)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "lora-1b": lora_1b,
    "gpt2": gpt2,
    "bert": bert,
    "t5": t5,
    "whisper": whisper,
    "vit": lambda: from_timm("vit_base_patch16_224"),
    "swin": lambda: from_timm("swin_tiny_patch4_window7_224"),
    "resnet50": lambda: from_timm("resnet50"),
    "efficientnet": lambda: from_timm("efficientnet_b0"),
    "unet": unet,
    "gru": lambda: classifier(peer.Gru(), torch.randn(128, 64, 64), 10),
}


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def hotloop_step(workload: Workload) -> functools.partial[Any]:
    import hotloop

    model, loss = workload.model, workload.loss
    adamw = torch.optim.AdamW(trained(model), lr=1e-4)
    step = hotloop.compile(lambda *batch: loss(model, *batch), adamw, clip_norm=workload.clip_norm, precision="bf16")
    return functools.partial(step, *workload.batch)


def compiled_step(workload: Workload) -> Callable[[], Any]:
    torch.backends.cudnn.benchmark = True
    model = workload.model.to(memory_format=torch.channels_last)
    batch = [own.to(memory_format=torch.channels_last) if own.ndim == 4 else own for own in workload.batch]
    adamw = torch.optim.AdamW(trained(model), lr=1e-4, fused=True, capturable=ON_GPU)

    @torch.compile
    def loss() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            return workload.loss(model, *batch)

    def step() -> None:
        loss().backward()
        if workload.clip_norm:
            nn.utils.clip_grad_norm_(adamw.param_groups[0]["params"], workload.clip_norm)
        adamw.step()
        adamw.zero_grad()

    return step


def repeats(workload: Workload) -> bool:
    """Whether two compilations give the same weights and buffers after three steps."""
    models = [copy.deepcopy(workload.model) for _ in range(2)]
    for model in models:
        torch.manual_seed(0)
        step = hotloop_step(Workload(model, workload.loss, workload.batch, workload.clip_norm))
        for _ in range(3):
            step()
    return all(map(torch.equal, *(model.state_dict().values() for model in models)))


def run(name: str, side: str, turn: Connection) -> None:
    with tempfile.TemporaryDirectory() as caches:
        for variable in "HOTLOOP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
            os.environ[variable] = os.path.join(caches, variable)
        torch.manual_seed(0)
        with torch.device(DEVICE):
            workload = WORKLOADS[name]()
        workload.model.train()
        step = (hotloop_step if side == "hotloop" else compiled_step)(workload)
        synchronize = torch.get_device_module(DEVICE).synchronize
        synchronize()
        start = time.perf_counter()
        step()
        synchronize()
        figures = {"first_step_s": time.perf_counter() - start}
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        turn.send("ready")
        turn.recv()
        figures |= peer.measure(peer.as_graph(step) if ON_GPU and side == "compile" else step, ON_GPU)
        if side == "hotloop":
            if ON_GPU:
                figures["peak_mib"] += step.func.peak_memory() / 2**20  # type: ignore[attr-defined]
            del step
            figures["repeats"] = repeats(workload)
    print(json.dumps({"workload": name, "side": side, "torch": torch.__version__, **figures}), flush=True)


def run_together(names: list[str], side: str) -> bool:
    """Gives each workload a process. Returns whether all succeeded."""
    context, jobs = multiprocessing.get_context("spawn"), []
    for name in names:
        ours, theirs = context.Pipe()
        jobs.append((context.Process(target=run, args=(name, side, theirs)), ours))
        jobs[-1][0].start()
        theirs.close()
    for _, turn in jobs:
        # A process that has failed has printed why.
        with contextlib.suppress(EOFError):
            turn.recv()
    for process, turn in jobs:
        with contextlib.suppress(BrokenPipeError):
            turn.send("go")
        process.join()
    return not any(process.exitcode for process, _ in jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--sides", nargs="+", choices=["hotloop", "compile"], default=["hotloop", "compile"])
    parser.add_argument("--together", action="store_true")
    arguments = parser.parse_args()
    groups = [arguments.workloads] if arguments.together else [[name] for name in arguments.workloads]
    outcomes = [run_together(names, side) for names in groups for side in arguments.sides]
    raise SystemExit(not all(outcomes))


if __name__ == "__main__":
    main()
