"""The tests run on the CPU, or on the device that HOTLOOP_TEST_DEVICE names."""

import os

import pytest
import torch

from hotloop import _trace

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
    found, capture = [], _trace.capture
    monkeypatch.setattr(_trace, "capture", lambda run: found.append(1) or capture(run))
    return found
