"""Several ranks train as one does on the whole batch. Run as a program, this file is one rank of a launcher's job."""

import copy
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close

import hotloop
from hotloop._capture import TRACING

SHARES = [slice(0, 7), slice(7, 9)]


def make(seed):
    """Each rank starts with its own weights. Only rank 1 uses `extra`, and no rank `unused`."""
    torch.manual_seed(seed)
    model = nn.ModuleDict({name: nn.Linear(5, 5) for name in ("frozen", "head", "extra", "unused")})
    model["frozen"].requires_grad_(False)
    model.register_buffer("shift", torch.randn(1, 5).expand(9, 5))
    return model


def batch():
    x = torch.arange(45.0).sin().view(9, 5)
    return x, torch.tensor([0, 4, -100, 2, 2, -100, 1, 3, 0])


def logits(model, x, is_extra):
    hidden = model["frozen"](x + model.shift[0]).tanh()
    return model["head"](model["extra"](hidden) if is_extra else hidden)


def train(rank, model, first):
    """Holds `model` against a copy of `first`, which is rank 0's, that PyTorch trains on the whole batch."""
    (x, y), whole, share = batch(), copy.deepcopy(first), SHARES[rank]
    ours, theirs = (optim.AdamW(own.parameters(), lr=0.05) for own in (model, whole))
    step = hotloop.compile(lambda x, y: F.cross_entropy(logits(model, x, rank == 1), y), ours, clip_norm=0.5)
    for turn in range(4):
        if turn == 2:
            with pytest.raises(hotloop.DataError):
                step(x[share], y[share] + 5 * rank * (y[share] >= 0))
                step.synchronize()
        if turn == 3:
            step.accumulate(x[share][:1], y[share][:1])
        step(x[share][turn // 3 :], y[share][turn // 3 :])
        theirs.zero_grad()
        F.cross_entropy(torch.cat([logits(whole, x[own], other == 1) for other, own in enumerate(SHARES)]), y).backward()
        nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
        # While the other rank traces, PyTorch's optimizer would take itself to be compiled.
        with TRACING:
            theirs.step()
    step.synchronize()
    assert_close(model.state_dict(), whole.state_dict(), rtol=1e-4, atol=2e-5)
    found, expected = ours.state_dict()["state"], theirs.state_dict()["state"]
    assert_close({key: found[key] for key in expected}, expected, rtol=1e-3, atol=1e-5, check_device=False)
    assert all(found[key]["step"] == 0 for key in found.keys() - expected.keys())


def catch_bad_data(rank, model, also=lambda step, optimizer: None):
    """Rank 1 runs ahead of its GPU and rank 0 lags behind, so they would find an error at different times."""
    (x, y), is_gpu, optimizer = batch(), torch.get_default_device().type == "cuda", optim.AdamW(model.parameters())
    step = hotloop.compile(lambda x, y: F.cross_entropy(logits(model, x, True), y), optimizer)
    # A CPU raises at once, so there a bad part would be the error of one rank alone.
    bad_update, bad_part, failed = 1, 4 if is_gpu else None, []
    for turn in range(7):
        try:
            for call, bad in (step.accumulate, bad_part), (step, bad_update):
                if rank == 1 and is_gpu:
                    torch.cuda._sleep(10_000_000)
                time.sleep(0.03 * (rank == 0 or bad_part == turn))
                call(x, y.abs() if turn == bad and rank == 1 else y)
                also(step, optimizer)
        except hotloop.DataError:
            failed.append(turn)
    step.synchronize()
    return failed, max(own["step"].item() for own in optimizer.state_dict()["state"].values())


def check_bad_data(rank, model):
    """A GPU's error costs the next turn too, unless that is waited for."""
    is_gpu = torch.get_default_device().type == "cuda"
    late, at_once = (([2, 5], 3), ([1, 4], 5)) if is_gpu else [([1], 6)] * 2
    assert catch_bad_data(rank, model) == late
    for saver in range(2):
        assert catch_bad_data(rank, model, lambda _, optimizer, saves=rank == saver: saves and optimizer.state_dict()) == late
    assert catch_bad_data(rank, model, lambda step, _: step.synchronize()) == at_once


def test_threads_with_uneven_shares(on_two_ranks):
    models, first = [make(0), make(1)], make(0)
    on_two_ranks(lambda rank: train(rank, models[rank], first))
    assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


def test_ranks_raise_for_bad_data_in_the_same_call(on_two_ranks):
    models = [make(0), make(1)]
    on_two_ranks(lambda rank: check_bad_data(rank, models[rank]))
    assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(torch.get_default_device().type != "cuda", reason="needs a GPU")
def test_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    subprocess.run([*launcher, "--local-addr", "127.0.0.1", "--master-port", "29640", __file__], check=True, timeout=120)


def test_processes_on_a_cpu_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    model = nn.Linear(4, 4, device="cpu")
    with pytest.raises(hotloop.UnsupportedError, match="2 processes on the CPU"):
        hotloop.compile(lambda x: model(x).sum(), optim.SGD(model.parameters()))(torch.randn(3, 4, device="cpu"))


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    # NCCL takes two ranks on one GPU only if they seem to be on different machines.
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    torch.set_default_device("cuda")
    train(rank, make(rank), make(0))
    check_bad_data(rank, make(rank))
    # PyTorch's own groups still work beside Hotloop's.
    torch.distributed.init_process_group("nccl")
    torch.distributed.all_reduce(total := torch.ones(1))
    assert total.item() == 2
    torch.distributed.destroy_process_group()
