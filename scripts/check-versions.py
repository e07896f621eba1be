"""Compares the output of `hotloop doctor --json`, on standard input, with what the installation says of itself."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

# These tell only their major and minor numbers, or number their patches differently from their packages.
COARSE = {"driver", "CUDA runtime", "NVRTC", "CUPTI"}


def wheel_versions() -> dict[Path, str]:
    """The version of the NVIDIA wheel that each library file came from."""
    wheels = (wheel for wheel in metadata.distributions() if wheel.name.startswith("nvidia"))
    return {Path(file.locate()).resolve(): wheel.version for wheel in wheels for file in wheel.files or [] if ".so" in file.name}


def installed_version(name: str, path: Path, wheels: dict[Path, str]) -> str:
    """The version according to nvidia-smi, the wheel, or the name of the file or of its toolkit."""
    if name == "driver":
        return re.findall(r"CUDA Version: ([\d.]+)", subprocess.check_output(["nvidia-smi"], text=True))[0]
    if path in wheels:
        return wheels[path]
    # CUPTI's files are named for a year.
    return re.findall(r"cuda-([\d.]+)" if name == "CUPTI" else r"\.so\.([\d.]+)$", str(path))[0]


def main() -> bool:
    """Prints a line for each device and library, and returns whether all is right."""
    report, wheels = json.load(sys.stdin), wheel_versions()
    right = bool(report["ok"]) and report["no_gpu"] is None
    for device in report["devices"]:
        print(f"{device['device']:14}{device['name']}: {device['error'] or 'runs a kernel'}")
    for library in report["libraries"]:
        name = library["name"]
        if not library["ok"]:
            print(f"{name:14}{library['error']}")
            right = False
            continue
        expected = installed_version(name, Path(library["path"]).resolve(), wheels)
        parts = 2 if name in COARSE else 3
        same = library["version"].split(".")[:parts] == expected.split(".")[:parts]
        print(f"{name:14}{library['version']:10}{'=' if same else 'IS NOT'} {expected:12}{library['path']}")
        right &= same
    return right


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
