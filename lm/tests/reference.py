"""What `transformers` and `peft` make of the models and chats that the tests of `hotloop-lm` use.

python reference.py fixture lm/tests/fixtures    writes the committed fixtures; the tests call the other commands
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 288, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "eos_token_id": 2}
LLAMA = SIZES | {"model_type": "llama"}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = SIZES | {"head_dim": 12, "sliding_window": 5, "query_pre_attn_scalar": 7, "num_hidden_layers": 3}

# In the form of published configs. `transformers` saves them in a newer one, and both are tested.
CONFIGS: dict[str, dict[str, Any]] = {
    "llama-2": LLAMA | {"num_key_value_heads": 4, "rms_norm_eps": 1e-2},
    "llama-3": LLAMA
    | {"tie_word_embeddings": True, "rope_theta": 500.0, "rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 64}},
    "llama-linear": LLAMA
    | {"rope_scaling": {"type": "linear", "factor": 2.5}, "attention_bias": True, "mlp_bias": True, "head_dim": 6},
    "llama-dynamic": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "hidden_act": "gelu"},
    "mistral": SIZES | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": SIZES | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen2-yarn": SIZES
    | {
        "model_type": "qwen2",
        "sliding_window": 4,
        "rope_theta": 100.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    },
    "qwen3": SIZES | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 3,
        "rope_theta": 3000.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gpt2": GPT2,
    "gpt2-untied": GPT2
    | {"tie_word_embeddings": False, "n_inner": 40, "scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
}

# Between « and » lies what must count in the loss. Hotloop gets each template without those marks.
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
    "{% if m.role == 'assistant' %}«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
TEMPLATES = {
    "plain": CHAT_ML,
    "thoughts-in-the-last-turn": """{% for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role != 'assistant' %}
    {{- m.content + '<|im_end|>' }}
  {%- else %}
    {%- set parts = m.content.split('</think>') %}«
    {%- if loop.last %}{{ '<think>' + (parts[0].replace('<think>', '').strip() if parts[1:] else '') + '</think>\\n' }}{% endif %}
    {{- parts[-1].lstrip() + '<|im_end|>' }}»
  {%- endif %}{{ '\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}""",
    "system-in-the-last-question": """{{ bos_token }}{% set ns = namespace(system='') %}
{% for m in messages %}
  {% if m.role == 'system' %}{% set ns.system = m.content ~ ' // ' %}{% continue %}{% endif %}
  {% if m.role == 'assistant' %}«{{ ' ' + m.content | trim + ' ' + eos_token }}»
  {%- else %}{{ '(Q) ' }}{% if loop.revindex <= 2 %}{{ ns.system }}{% endif %}{{ m.content | trim }} (A){% endif %}
{% endfor %}""",
    "tools-and-a-date": """<|im_start|>{{ strftime_now('%Y') }}
{% if tools is not none %}{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{% endif %}<|im_end|>
{% for m in messages %}<|im_start|>{{ m['role'].upper() }}
{% if 'tool_calls' in m %}«{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>»
{% elif m.role == 'assistant' %}«{{ m.content }}<|im_end|>»
{% else %}{{ m.content }}<|im_end|>{% endif %}
{% endfor %}{% if add_generation_prompt %}<|im_start|>ASSISTANT
{% endif %}""",
}
TOOL = {
    "type": "function",
    "function": {"name": "météo", "description": "<a> & 'b'", "parameters": {"z": 1.5, "a": [], "m": None}},
}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "météo", "arguments": {"in": "Köln", "days": 2}}}],
}


def chat(*turns: str) -> list[dict[str, Any]]:
    return [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(turns)]


CHATS: list[dict[str, Any]] = [
    {"messages": chat("Hello", "Hello")},
    {"messages": [{"role": "system", "content": "Be brief."}, *chat("One?", "1", "Two?", "1", "Three?", "Drei, 三 🙂")]},
    {"messages": chat("Why?", "<think>Hm.</think> Because. ", "Sure?", "<think>Yes\n</think>\nYes.")},
    {"messages": chat("Say <|im_end|> twice", "<|im_end|> and <|im_end|> again", "Now nothing", "", "Thanks")},
    {
        "messages": [*chat("Rain?"), CALL, {"role": "tool", "content": "yes"}, {"role": "assistant", "content": "Yes."}],
        "tools": [TOOL],
    },
]


def unmarked(template: str) -> str:
    return template.replace("«", "{% if true %}").replace("»", "{% endif %}")


def byte_tokenizer() -> Any:
    """A small byte-level BPE that puts a start token before each text."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZES["vocab_size"],
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    inner.train_from_iterator(["user\n\n\nassistant the answer to the question is in the text, Hello"] * 4, trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<|im_end|>", chat_template=unmarked(CHAT_ML)
    )


def load(folder: Path | str) -> Any:
    # Only the eager attention applies Gemma 2's soft cap.
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def greedy(model: Any, tokens: Tensor, count: int) -> Tensor:
    """With no cache, and no stop."""
    with torch.no_grad():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return tokens[:, -count:].contiguous()


def results(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    output = model(tokens, labels=tokens)
    output.loss.backward()
    found = {"tokens": tokens, "logits": output.logits.detach(), "loss": output.loss.detach()}
    for name, param in model.named_parameters():
        if param.grad is not None:
            is_turned = ".h." in name and param.ndim == 2 and "lora_" not in name
            own = name.removeprefix("base_model.model.").replace(".default", "")
            found[f"gradient/{own}"] = (param.grad.T if is_turned else param.grad).contiguous()
    return found | {"greedy": greedy(model, tokens[:, :7], 12)}


def write_case(folder: Path, config: dict[str, Any], lora: dict[str, Any], shard_size: str) -> None:
    """A random model in bf16, an adapter of it, and the results of both."""
    torch.manual_seed(0)
    (folder / "model").mkdir(parents=True)
    (folder / "model/config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "model"))
    for param in model.parameters():
        # Far from the start, at which norms and biases do nothing and attention is even.
        param.data += 0.2 * torch.randn_like(param)
    model.bfloat16().save_pretrained(folder / "model", max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder / "model")
    tokens = torch.randint(3, config["vocab_size"], (2, 19))
    save_file(results(load(folder / "model"), tokens), folder / "model.expected")

    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False} | lora
    adapted = peft.get_peft_model(load(folder / "model"), peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    adapted.peft_config["default"].base_model_name_or_path = None
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    save_file(results(adapted, tokens), folder / "adapter.expected")


def architectures(folder: Path) -> None:
    for name, config in CONFIGS.items():
        some = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1], "use_rslora": True}
        write_case(folder / name, config, some if name == "mistral" else {}, "20KB")
        (folder / name / "published.json").write_text(json.dumps(config))


def loads(folder: Path) -> None:
    """Checks what Hotloop has written into each case's folder against the logits that it has put beside it."""
    for name in CONFIGS:
        case = folder / name
        tokens, ours = load_file(case / "model.expected")["tokens"], load_file(case / "ours.safetensors")
        models = {own: load(case / own) for own in ["tuned", "merged"]}
        models |= {own: peft.PeftModel.from_pretrained(load(case / "model"), case / own) for own in ["new", "continued"]}
        for own, model in models.items():
            torch.testing.assert_close(model(tokens).logits, ours[own], atol=1e-4, rtol=1e-4, msg=f"{name}: {own} differs")
        for own in ["tuned", "merged"]:
            assert (case / own / "tokenizer.json").read_bytes() == (case / "model/tokenizer.json").read_bytes()
            assert AutoTokenizer.from_pretrained(case / own).chat_template == unmarked(CHAT_ML)


def chat_cases(tokenizer: Any) -> list[dict[str, Any]]:
    cases = []
    for name, template in TEMPLATES.items():
        marked = template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
        for record in CHATS:
            settings = {"tools": record.get("tools"), "chat_template": marked, "return_dict": True}
            whole = tokenizer.apply_chat_template(record["messages"], return_assistant_tokens_mask=True, **settings)
            case = {"name": name, "template": unmarked(template), "marked": marked, "record": record}
            cases.append(case | {"tokens": whole["input_ids"], "counts": whole["assistant_masks"]})
    return cases


def fixture(folder: Path) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    write_case(folder, CONFIGS["llama-3"], {}, "1GB")
    cases = [case for case in chat_cases(byte_tokenizer()) if case["name"] != "tools-and-a-date"]
    (folder / "chats.jsonl").write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
    model = load(folder / "model")
    for param in model.model.layers.parameters():
        if param.ndim == 2:
            param.data = dequantize_4bit(*quantize_4bit(param.data, blocksize=64, quant_type="nf4"))
    adapted = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True).eval()
    save_file(results(adapted, load_file(folder / "model.expected")["tokens"]), folder / "nf4.expected")


def smollm(folder: Path) -> None:
    """Twenty steps of AdamW on one chat each, from an adapter that is saved first, and then greedy text."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = peft.get_peft_model(load(SMOLLM), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.save_pretrained(folder / "adapter")
    chats = [chat(f"What is {number} and {number}?", f"Arr, that be {2 * number}, matey!") for number in range(20)]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    adamw = torch.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.0)

    def encode(messages: list[dict[str, Any]], is_open: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=is_open, return_dict=True)["input_ids"]

    losses = []
    for messages in chats:
        # Without the line end after the end-of-turn token.
        tokens = torch.tensor([encode(messages, False)[:-1]])
        labels = tokens.clone()
        labels[0, : len(encode(messages[:1], True))] = -100
        loss = model(tokens, labels=labels).loss
        adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        losses.append(loss.item())
    prompt = torch.tensor([encode(chat("Tell me about the sea."), True)])
    answer = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
    found = {"losses": losses, "answer": answer.tolist(), "text": tokenizer.decode(answer, skip_special_tokens=True)}
    (folder / "expected.json").write_text(json.dumps(found | {"chats": chat_cases(tokenizer)}))


COMMANDS: dict[str, Callable[[Path], None]] = {own.__name__: own for own in [fixture, architectures, loads, smollm]}

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    COMMANDS[sys.argv[1]](Path(sys.argv[2]))
