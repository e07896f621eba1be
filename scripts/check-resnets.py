"""Compares `hotloop predict` on timm's published ResNets with timm itself, from a photograph's file to its logits.

    python scripts/check-resnets.py HOTLOOP [IMAGE...]

Needs timm, scikit-learn for its two photographs, and the Hugging Face Hub. Probabilities give logits only up to a
constant, so both sides' are centred.
"""

import json
import subprocess
import sys
from pathlib import Path

import sklearn.datasets
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

# JPEG decoders and resizers differ in a pixel's last bit or two.
TOLERANCE = 0.05


def difference(hotloop: str, name: str, path: str) -> float:
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(transform(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))[None])[0]
    command = [hotloop, "predict", "--weights", hf_hub_download(f"timm/{name}", "model.safetensors"), "--data", path, "--json"]
    row = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    found = torch.tensor(list(row["probabilities"].values())).log()
    worst = float((found - found.mean() - expected + expected.mean()).abs().max())
    print(
        f"{name}, {Path(path).name}: class {row['prediction']} for timm's {int(expected.argmax())}; logits that span "
        f"{expected.max() - expected.min():.1f} differ by up to {worst:.2g}"
    )
    return worst


def main() -> None:
    paths = sys.argv[2:] or sorted(map(str, Path(sklearn.datasets.__file__).with_name("images").glob("*.jpg")))
    found = [difference(sys.argv[1], name, path) for name in ("resnet18.a1_in1k", "resnet50.a1_in1k") for path in paths]
    sys.exit(0 if found and all(worst < TOLERANCE for worst in found) else f"some logits differ by {TOLERANCE} or more")


if __name__ == "__main__":
    main()
