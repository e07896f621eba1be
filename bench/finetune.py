"""Times a whole fine-tuning job with LoRA, in `hotloop train` and in the `Trainer` of `transformers`. Prints one JSON line for each.

python3 bench/finetune.py make FOLDER --size 1b   # a random Llama with SmolLM2's tokenizer, and chats of mixed lengths
python3 bench/finetune.py hotloop FOLDER
python3 bench/finetune.py trainer FOLDER
python3 bench/finetune.py first-step FOLDER       # one step of `hotloop train`, beside reading the weights' bytes

Both take one epoch with their default batch, and count only the answers in the loss. `tokens_per_s` leaves out padding and
the first step, and `total_s` is from the start of the process to its end.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# The chats for training and for validation, and their lengths in tokens: log-normal, up to what a row of 2048 holds.
CHATS = {"train": 560, "validation": 8}
MEDIAN, SIGMA, LONGEST = 400, 0.8, 2040
# What the chat template adds to a question and an answer.
TEMPLATE_TOKENS = 33
RANK = 16


def make(folder: Path, size: str, tokenizer_name: str) -> None:
    import peer
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"1b": peer.LLAMA_1B, "8b": peer.LLAMA_8B}[size]
    model = peer.published_llama(sizes, torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
    model.save_pretrained(folder / "model", max_shard_size="5GB")
    tokenizer.save_pretrained(folder / "model")

    # Each of these words is one token.
    words = sorted(
        token[1:] for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()
    )
    draw = random.Random(0)

    def chat() -> str:
        length = max(6, min(LONGEST, round(MEDIAN * draw.lognormvariate(0, SIGMA))) - TEMPLATE_TOKENS)
        turns = {"user": length // 3, "assistant": length - length // 3}
        messages = [{"role": role, "content": " ".join(draw.choices(words, k=count))} for role, count in turns.items()]
        return json.dumps({"messages": messages}) + "\n"

    for part, count in CHATS.items():
        (folder / f"{part}.jsonl").write_text("".join(chat() for _ in range(count)))


def train_with_peft(folder: Path) -> dict[str, float]:
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")

    def encode(line: str) -> dict[str, list[int]]:
        messages = json.loads(line)["messages"]
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        asked = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False))
        return {"input_ids": ids, "labels": [-100] * asked + ids[asked:]}

    data = {part: [encode(line) for line in (folder / f"{part}.jsonl").read_text().splitlines()] for part in CHATS}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    # cuDNN's attention would plan again for each batch's length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)
    batch_tokens: list[int] = []
    step_ends: list[float] = []

    def collate(records: list[dict[str, list[int]]]) -> Any:
        batch_tokens.append(sum(len(record["input_ids"]) for record in records))
        return pad(records)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            step_ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as out:
        settings = transformers.TrainingArguments(
            out, num_train_epochs=1, learning_rate=4e-4, bf16=True, prediction_loss_only=True, disable_tqdm=True, report_to="none"
        )
        trainer = transformers.Trainer(model, settings, collate, data["train"], data["validation"], callbacks=[Clock()])
        trainer.train()
        rate = sum(batch_tokens[1:]) / (step_ends[-1] - step_ends[0])
        loss = trainer.evaluate()["eval_loss"]
        trainer.save_model()
    return {"steps": len(step_ends), "tokens_per_s": rate, "loss": loss, "peak_mib": torch.cuda.max_memory_allocated() / 2**20}


def timed(command: list[Any]) -> dict[str, Any]:
    """The JSON on the last line that the command prints, and how long it ran."""
    start = time.perf_counter()
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return json.loads(lines[-1]) | {"total_s": time.perf_counter() - start}


def train_with_hotloop(command: str, folder: Path, *length: str) -> dict[str, Any]:
    data = ["--data", folder / "train.jsonl", "--validation", folder / "validation.jsonl"]
    with tempfile.TemporaryDirectory() as out:
        return timed([command, "train", "--model", folder / "model", *data, "--lora", str(RANK), *length, "--out", out, "--json"])


def seconds_to_read(folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run(["cat", *(folder / "model").glob("*.safetensors")], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["make", "hotloop", "first-step", "trainer", "untimed-trainer"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=["1b", "8b"], default="1b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a name on the Hub")
    parser.add_argument("--command", default="hotloop")
    given = parser.parse_args()
    match given.job:
        case "make":
            make(given.folder, given.size, given.tokenizer)
        case "hotloop":
            print(json.dumps(train_with_hotloop(given.command, given.folder, "--epochs", "1")))
        case "first-step":
            read = {"read_s": seconds_to_read(given.folder)}
            print(json.dumps(train_with_hotloop(given.command, given.folder, "--steps", "1") | read))
        case "trainer":
            print(json.dumps(timed([sys.executable, __file__, "untimed-trainer", given.folder])))
        case "untimed-trainer":
            print(json.dumps(train_with_peft(given.folder)))


if __name__ == "__main__":
    main()
