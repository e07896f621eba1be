"""The tests run on the CPU, or on the device that HOTLOOP_TEST_DEVICE names."""

import os

import pytest
import torch

if device := os.environ.get("HOTLOOP_TEST_DEVICE"):
    torch.set_default_device(device)
    # PyTorch's convolutions would be the less exact side.
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def traces(monkeypatch):
    """Gains an element with each trace."""
    found, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: found.append(1) or export(*args, **kwargs))
    return found
