"""The tests run on the CPU, or on the device that HOTLOOP_TEST_DEVICE names."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hotloop
from hotloop import _trace
from hotloop._native import Rank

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


@pytest.fixture
def on_two_ranks(monkeypatch):
    device, local = torch.get_default_device(), threading.local()
    ranks = Rank.of_threads(device.index, 2)
    monkeypatch.setattr(hotloop._ranks, "own", lambda _: local.rank)

    def run(body, rank):
        local.rank = ranks[rank]
        try:
            with device:
                body(rank)
        finally:
            local.rank.close()

    def on_both(body):
        with ThreadPoolExecutor(2) as threads:
            errors = [own.exception() for own in [threads.submit(run, body, rank) for rank in range(2)]]
        # The first cause, and not its echo.
        for error in sorted(filter(None, errors), key=lambda own: isinstance(own, hotloop.Error)):
            raise error

    return on_both
