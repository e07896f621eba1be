"""Trains a decoder from random weights for one pass over a text: by default, in fp8, and with bf16 state.

    python scripts/check-precision.py HOTLOOP TEXT [--seeds N] [--tokenizer FILE] [--plot FILE.svg]

Needs a GPU with fp8, `numpy`, `safetensors` and `tokenizers`. It fails if a held-out loss is further from the default's than 1%,
or than the spread of the default's seeds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCABULARY, WIDTH, HIDDEN, LAYERS = 8192, 2048, 4096, 2
VARIANTS = {"default": [], "fp8": ["--precision", "fp8"], "bf16 state": ["--state", "bf16"]}
COLOURS = ["#57606a", "#cf222e", "#0969da"]
# A curve's point is the mean of so many steps.
WINDOW = 16


def make_tokenizer(text: Path, path: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train([str(text)], trainers.BpeTrainer(vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False))
    tokenizer.save(str(path))


def make_model(folder: Path) -> None:
    matrices, norms = {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH)}, ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        matrices |= {f"{layer}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
        matrices |= {f"{layer}.mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj"] = (WIDTH, HIDDEN)
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": 0.02 * random.standard_normal(shape, np.float32) for name, shape in matrices.items()}
    save_file(weights | {f"{name}.weight": np.ones(WIDTH, np.float32) for name in norms}, folder / "model.safetensors")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 16, **sizes}))


def train(command: list[str], out: Path) -> tuple[float, list[float]]:
    """The held-out loss, and the training loss of each step."""
    result = subprocess.run([*command, "--out", str(out), "--json"], stdout=subprocess.PIPE, check=True)
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return json.loads(result.stdout)["loss"], [line["loss"] for line in lines if "loss" in line]


def plot(curves: dict[str, list[float]]) -> str:
    means = {name: np.reshape(own[: len(own) // WINDOW * WINDOW], (-1, WINDOW)).mean(1) for name, own in curves.items()}
    low, high, steps = int(means["default"].min()), int(means["default"].max()) + 1, len(curves["default"])
    parts = ['<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 330" font-family="sans-serif" font-size="12">']
    parts.append('<rect width="640" height="330" fill="white"/><text x="8" y="14">training loss</text>')

    def height(loss: float) -> float:
        return 300 - 270 * (loss - low) / (high - low)

    for loss in range(low, high + 1):
        parts.append(
            f'<path d="M30 {height(loss):.0f}H630" stroke="#d0d7de"/><text x="14" y="{height(loss) + 4:.0f}">{loss}</text>'
        )
    parts += [f'<text x="{30 + 600 * step / steps:.0f}" y="318">{step or "step 0"}</text>' for step in range(0, steps - 20, 100)]
    for index, (name, own) in enumerate(means.items()):
        points = " ".join(f"{30 + 600 * (at + 0.5) * WINDOW / steps:.0f},{height(loss):.1f}" for at, loss in enumerate(own))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{COLOURS[index]}"/>')
        parts.append(f'<text x="540" y="{48 + 16 * index}" fill="{COLOURS[index]}">{name}</text>')
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hotloop")
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="of the default, which order the rows")
    parser.add_argument("--tokenizer", type=Path, help="where the tokenizer is kept between runs")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = options.tokenizer or folder / "trained.json"
        if not tokenizer.exists():
            make_tokenizer(options.text, tokenizer)
        (folder / "tokenizer.json").write_bytes(tokenizer.read_bytes())
        make_model(folder)
        command = [options.hotloop, "train", "--model", name, "--data", str(options.text), "--epochs", "1"]
        command += ["--context", "512", "--batch", "16", "--lr", "0.0005"]
        runs = VARIANTS | {f"default, seed {seed}": ["--seed", str(seed)] for seed in range(1, options.seeds)}
        with ThreadPoolExecutor(len(runs)) as pool:
            results = dict(zip(runs, pool.map(lambda run: train(command + runs[run], folder / run), runs), strict=True))
    usual = [loss for run, (loss, _) in results.items() if run.startswith("default")]
    for run, (loss, _) in results.items():
        print(f"{run}: held-out loss {loss:.4f}, {100 * (loss / usual[0] - 1):+.2f}%")
    if options.plot:
        options.plot.write_text(plot({run: results[run][1] for run in VARIANTS}))
    allowed = max(0.01 * usual[0], max(usual) - min(usual))
    sys.exit(any(abs(results[run][0] - usual[0]) > allowed for run in VARIANTS))


if __name__ == "__main__":
    main()
