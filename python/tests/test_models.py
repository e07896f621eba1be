"""A tiny form of each model beside eager PyTorch, in f32 and with dropout off."""

import re

import pytest
import torch
import torch.nn.functional as F
from beside import Pair
from pytest import importorskip
from torch import nn

MODELS = {}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def case(*variants):
    def register(make):
        for variant in variants or [()]:
            variant = variant if isinstance(variant, tuple) else (variant,)
            MODELS["-".join([make.__name__, *map(str, variant)])] = lambda variant=variant: make(*variant)
        return make

    return register


def pretrained_kind(kind, head, **config):
    transformers = importorskip("transformers")
    return getattr(transformers, kind + head)(getattr(transformers, kind + "Config")(**config))


def by_keyword(model, **batch):
    return model, lambda model, *tensors: model(**dict(zip(batch, tensors, strict=True))).loss, list(batch.values())


def tokens(length=7):
    """Ids, and a mask that pads the second row."""
    return torch.randint(3, 50, (2, length)), (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()


def decoder(kind):
    if kind == "GPT2":
        drops = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return pretrained_kind(kind, "LMHeadModel", vocab_size=50, n_embd=16, n_layer=2, n_head=4, n_positions=16, **drops)
    window = {"sliding_window": 3} if kind == "Mistral" else {}
    return pretrained_kind(kind, "ForCausalLM", vocab_size=50, num_key_value_heads=2, head_dim=8, **window, **SIZES)


@case(*((kind, tuned) for kind in ("Llama", "Qwen3", "GPT2") for tuned in ("all", "lora")), ("Qwen2", "all"), ("Mistral", "all"))
def causal(kind, tuned):
    model, (ids, mask) = decoder(kind), tokens()
    if tuned == "all":
        return by_keyword(model, input_ids=ids, labels=ids)
    peft = importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=kind == "GPT2")
    return by_keyword(peft.get_peft_model(model, config), input_ids=ids, attention_mask=mask, labels=ids.where(mask > 0, -100))


@case("all", "lora")
def checkpointed(tuned):
    model, loss, batch = causal("Llama", tuned)
    model.gradient_checkpointing_enable()
    return model, loss, batch


@case("Bert", "Roberta")
def masked(kind):
    model, (ids, mask) = pretrained_kind(kind, "ForMaskedLM", vocab_size=50, **SIZES, **NO_DROPOUT), tokens()
    return by_keyword(model, input_ids=ids.where(mask > 0, model.config.pad_token_id), attention_mask=mask, labels=ids)


@case("relu", "gated-gelu")
def t5(mlp):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4, "feed_forward_proj": mlp}
    model = pretrained_kind("T5", "ForConditionalGeneration", vocab_size=50, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    (ids, mask), (labels, counted) = tokens(), tokens(5)
    return by_keyword(model, input_ids=ids, attention_mask=mask, labels=labels.where(counted > 0, -100))


@case()
def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    lengths = {"num_mel_bins": 6, "max_source_positions": 8, "max_target_positions": 8}
    model = pretrained_kind("Whisper", "ForConditionalGeneration", vocab_size=50, d_model=16, **lengths, **sizes, **ids)
    return by_keyword(model, input_features=torch.randn(2, 6, 16), labels=tokens()[0])


@case()
def clip():
    text, vision = SIZES | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 49}, SIZES | {"image_size": 8, "patch_size": 4}
    model, (ids, mask) = pretrained_kind("CLIP", "Model", text_config=text, vision_config=vision, projection_dim=8), tokens()
    ids[:, 4] = 49
    return model, lambda model, *batch: model(*batch, return_loss=True).loss, [ids, torch.randn(2, 3, 8, 8), mask]


VISION = {
    "ViT": SIZES | {"image_size": 16, "patch_size": 4},
    "Swin": {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2, "drop_path_rate": 0.0},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 0.5},
}  # fmt: skip


@case(*VISION)
def vision(kind):
    model = pretrained_kind(kind, "ForImageClassification", num_labels=5, **VISION[kind])
    return by_keyword(model, pixel_values=torch.randn(4, 3, 16, 16), labels=torch.randint(5, (4,)))


TIMM = {
    "test_resnet": {},
    "test_convnext": {},
    "test_efficientnet": {},
    "vit_tiny_patch16_224": {"img_size": 64, "embed_dim": 12, "depth": 2},
    "mobilenetv3_small_050": {},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "window_size": 4, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "drop_path_rate": 0.0},
}  # fmt: skip


@case(*TIMM)
def timm(name):
    model = importorskip("timm").create_model(name, num_classes=5, **TIMM[name])
    return model, lambda model, x, y: F.cross_entropy(model(x), y), [torch.randn(4, 3, 64, 64), torch.randint(5, (4,))]


def from_torchvision(name):
    models = importorskip("torchvision").models
    if name == "resnet":
        return models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1], num_classes=5, width_per_group=8)
    if name == "convnext":
        blocks = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 1)]
        return models.ConvNeXt(blocks, layer_scale=0.5, num_classes=5)
    if name == "efficientnet":
        blocks = [models.efficientnet.FusedMBConvConfig(2, 3, 2, 8, 8, 1), models.efficientnet.MBConvConfig(4, 5, 2, 8, 16, 2)]
        return models.EfficientNet(blocks, dropout=0.0, stochastic_depth_prob=0.0, num_classes=5)
    if name == "mobilenet":
        block = models.mobilenetv3.InvertedResidualConfig
        blocks = [block(8, 3, 16, 8, False, "RE", 1, 1, 1), block(8, 5, 24, 16, True, "HS", 2, 1, 1)]
        return models.MobileNetV3(blocks, 16, num_classes=5, dropout=0.0)
    if name == "swin":
        return models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [3, 3], stochastic_depth_prob=0.0, num_classes=5)
    model = models.VisionTransformer(32, 8, 2, 2, 12, 24, num_classes=5)
    # It starts as zeros, which pass no gradient on.
    nn.init.normal_(model.heads.head.weight, std=0.1)
    return model


@case("resnet", "convnext", "efficientnet", "mobilenet", "swin", "vit")
def torchvision(name):
    batch = [torch.randn(8, 3, 32, 32), torch.randint(5, (8,))]
    return from_torchvision(name), lambda model, x, y: F.cross_entropy(model(x), y), batch


@case()
def unet():
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    model = importorskip("diffusers").UNet2DModel(block_out_channels=[8, 16], layers_per_block=1, norm_num_groups=4, **blocks)
    batch = [torch.randn(2, 3, 8, 8), torch.tensor([3, 70]), torch.randn(2, 3, 8, 8)]
    return model, lambda model, x, times, noise: F.mse_loss(model(x, times).sample, noise), batch


@case()
def transformer():
    def loss(model, source, target, padding):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        out = model(
            source, target, tgt_mask=mask, tgt_is_causal=True, src_key_padding_mask=padding, memory_key_padding_mask=padding
        )
        return F.mse_loss(out, target.flip(1))

    model = nn.Transformer(16, 4, 1, 1, 24, dropout=0.0, batch_first=True)
    return model, loss, [torch.randn(2, 7, 16), torch.randn(2, 5, 16), tokens()[1] == 0]


@case(("LSTM", 1), ("LSTM", 2), ("GRU", 1), ("GRU", 2), ("RNN", 1))
def recurrent(kind, directions):
    def loss(model, x):
        out, last = model(x)
        last = torch.cat(last, 1) if kind == "LSTM" else last
        return (out - 0.3).square().mean() + last[-1].square().sum(1).mean()

    model = getattr(nn, kind)(3, 8, 2, batch_first=directions == 1, bidirectional=directions == 2)
    return model, loss, [torch.randn(4, 5, 3)]


@pytest.mark.parametrize("name", MODELS)
def test_model(name, traces):
    model, loss, batch = MODELS[name]()
    pair = Pair(model.train(), loss, lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), clip_norm=5.0)
    for step in range(5):
        assert pair.step(*batch).item() == pytest.approx(pair.eager(*batch).item(), abs=1e-3)
        if step == 0:
            pair.check_gradients(1e-4)
    assert len(traces) == 1
    torch.testing.assert_close(dict(pair.ours.named_buffers()), dict(pair.theirs.named_buffers()), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_comes_between_recurrent_layers(kind):
    # With a probability of 1 nothing is left to chance.
    model = kind(3, 4, 2, bias=kind is nn.LSTM, dropout=1.0, bidirectional=True)
    hidden = torch.randn(4, 2, 4)
    state = (hidden, hidden * 2) if kind is nn.LSTM else hidden
    Pair(
        model, lambda model, x: model(x, state)[0].square().mean(), lambda model: torch.optim.SGD(model.parameters(), 0.1)
    ).train(torch.randn(5, 2, 3))


IN_BF16 = "causal-Llama-lora causal-GPT2-all masked-Bert t5-gated-gelu vision-ResNet timm-swin_tiny_patch4_window7_224"
IN_BF16 += " unet recurrent-LSTM-1 recurrent-GRU-1"
# In so small a T5, one ReLU that bf16 turns on or off can move the gradient by a fifth, in PyTorch too. With a GPU's random
# numbers it misses the bound.
IN_BF16 += " t5-relu" if torch.get_default_device().type == "cpu" else ""


@pytest.mark.parametrize("name", IN_BF16.split())
def test_model_in_bf16(name):
    model, loss, batch = MODELS[name]()
    pair = Pair(model.train(), loss, lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), precision="bf16")
    for step in range(3):
        # oneDNN has no LSTM in bf16 on many CPUs.
        with torch.backends.mkldnn.flags(enabled=False):
            assert pair.step(*batch).item() == pytest.approx(pair.eager(*batch).item(), rel=2e-2)
        if step == 0:
            pair.check_gradients(0.1 if "ResNet" in name else 0.03)
    if name.startswith("recurrent"):
        assert re.search(r"^v\d+ bf16[^=]*= (lstm|gru)\(", pair.step.listing(*batch), re.MULTILINE)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("causal-Llama-all", (True, None, False, 2)),
        ("causal-Mistral-all", (True, 3, False, 2)),
        ("causal-Llama-lora", (True, None, True, 2)),
        ("causal-GPT2-lora", (True, None, True, "packed")),
        ("masked-Bert", (False, None, True, 4)),
    ],
)
def test_masks_become_the_kinds_that_skip_tiles(name, expected, monkeypatch):
    from hotloop._native import Tensor

    seen, attention = set(), Tensor.attention

    def spy(q, kv, masks, *rest):
        assert masks.mask is None and masks.bias is None
        seen.add((masks.causal, masks.window, masks.padding is not None, kv[0].shape[1] if kv else "packed"))
        return attention(q, kv, masks, *rest)

    monkeypatch.setattr(Tensor, "attention", spy)
    model, loss, batch = MODELS[name]()
    Pair(model, loss).step.listing(*batch)
    assert seen == {expected}
