"""Times ResNet-50 on a folder of JPEGs, in `hotloop train` and in PyTorch with a `DataLoader`. Prints one JSON line for each.

python3 bench/images.py make FOLDER       # JPEGs with the sizes of ImageNet's, and about their bytes
python3 bench/images.py hotloop FOLDER
python3 bench/images.py pytorch FOLDER [--mode compile]

Both decode on all cores, take random resized crops and flips at 224 x 224, and train in bf16 with AdamW. PyTorch's step is a
CUDA graph, as in `peer.py`. `images_per_s` is of the median epoch, leaving out the first.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CLASSES, BATCH = 16, 64
SIZES = [(500, 375), (500, 333), (375, 500), (500, 375), (333, 500), (400, 300), (640, 480), (500, 500)]


def make_image(path: Path, seed: int) -> None:
    """Noise at several scales, which compresses as a photograph does."""
    import numpy
    from PIL import Image

    draw, (width, height) = numpy.random.default_rng(seed), SIZES[seed % len(SIZES)]

    def noise(scale: int, colours: int) -> Image.Image:
        pixels = draw.integers(256, size=(height // scale, width // scale, colours), dtype=numpy.uint8)
        return Image.fromarray(pixels.squeeze()).resize((width, height)).convert("RGB")

    image = Image.blend(Image.blend(noise(40, 3), noise(5, 3), 0.3), noise(1, 1), 0.12)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=94)


def make(folder: Path, count: int) -> dict[str, float]:
    parts = {"train": count, "val": BATCH}
    paths = [folder / part / str(index % CLASSES) / f"{index}.jpg" for part, size in parts.items() for index in range(size)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(make_image, paths, itertools.count(), chunksize=16))
    return {"images": count, "mean_kib": statistics.mean(path.stat().st_size for path in paths) / 1024}


def train_with_hotloop(command: str, folder: Path, epochs: int) -> dict[str, float]:
    settings = ["--image-size", "224", "--batch", str(BATCH), "--epochs", str(epochs), "--json"]
    printed = subprocess.check_output([command, "train", "--model", "resnet50", "--data", folder, *settings], text=True)
    result = json.loads(printed.splitlines()[-1])
    return {"images_per_s": 1e3 * BATCH * result["epoch_steps"] / result["epoch_ms"]}


def train_with_pytorch(folder: Path, epochs: int, mode: str) -> dict[str, float]:
    import peer
    import torch
    import torchvision
    from torchvision.transforms import v2

    torch.backends.cudnn.benchmark = True
    # Workers hand over bytes, and the GPU normalises them.
    crop = v2.Compose([v2.PILToTensor(), v2.RandomResizedCrop(224, scale=(0.35, 1)), v2.RandomHorizontalFlip()])
    data = torchvision.datasets.ImageFolder(folder / "train", crop)
    # All epochs are one pass, so that the workers never wait for an epoch to end.
    sampler = torch.utils.data.RandomSampler(data, num_samples=epochs * len(data))
    loader = torch.utils.data.DataLoader(data, BATCH, sampler=sampler, num_workers=len(os.sched_getaffinity(0)), pin_memory=True)
    model = torchvision.models.resnet50(num_classes=CLASSES).to(memory_format=torch.channels_last)
    images = torch.randn(BATCH, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (BATCH,), device="cuda")
    step, ends = peer.make_step(peer.Workload(model, images, labels), mode, on_gpu=True), []
    mean, deviation = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device="cuda")[:, :, None, None]
    for count, (pixels, classes) in enumerate(loader, 1):
        torch.div(pixels.cuda(non_blocking=True) - mean, deviation, out=images)
        labels.copy_(classes, non_blocking=True)
        step()
        if count % (len(data) // BATCH) == 0:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
    return {"images_per_s": len(data) / statistics.median(end - start for start, end in itertools.pairwise(ends))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["make", "hotloop", "pytorch"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", type=int, default=64, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--mode", choices=["eager", "compile"], default="eager")
    parser.add_argument("--command", default="hotloop")
    given = parser.parse_args()
    match given.job:
        case "make":
            result = make(given.folder, given.batches * BATCH)
        case "hotloop":
            result = train_with_hotloop(given.command, given.folder, given.epochs)
        case _:
            result = train_with_pytorch(given.folder, given.epochs, given.mode)
    print(json.dumps({"job": given.job, **result}))


if __name__ == "__main__":
    main()
