"""Sharded ranks train as ranks that hold everything. Run as a program, this file is one rank of a launcher's job."""

import copy
import os
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close

import hotloop
from hotloop._capture import TRACING

# Their product is just large enough to be sharded, and divides among no number of ranks.
TOKENS, WIDTH = 257, 259
SEEDING = threading.Lock()


class Model(nn.Module):
    """With tied, frozen, bf16 and channels-last weights."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(TOKENS, WIDTH), nn.LayerNorm(WIDTH)
        self.trained, self.frozen, self.narrow = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv = nn.Conv2d(WIDTH, 29, 3, padding=1).to(memory_format=torch.channels_last)
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.head.weight = self.table.weight
        self.frozen.requires_grad_(False)
        self.narrow.bfloat16().requires_grad_(False)

    def forward(self, tokens):
        x = self.frozen(self.trained(self.norm(self.table(tokens))).tanh())
        x = x + self.narrow(x.bfloat16()) + self.conv(x[:, :, None, None]).mean((1, 2, 3))[:, None]
        return F.cross_entropy(self.head(x * 0.05).float(), tokens)


def make(seed):
    with SEEDING:
        torch.manual_seed(seed)
        return Model()


def share(rank, turn):
    """Rank 1 alone meets a new shape."""
    return torch.arange(3 - rank * (turn % 2)) * 7 + 50 * rank + turn


def optimizer_of(model, **options):
    return optim.AdamW([own for own in model.parameters() if own.dtype == torch.float32], lr=1e-3, **options)


def train(rank, shard, precision="f32", **options):
    model = make(rank)
    optimizer = optimizer_of(model, **options)
    step = hotloop.compile(model, optimizer, clip_norm=0.5, precision=precision, shard=shard)
    losses = [step(share(rank, turn)) for turn in range(3)]
    step.synchronize()
    return model, optimizer, step, losses


def assert_equal(found, expected):
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


def check_same_bits(rank, precision="f32", **options):
    whole, theirs, _, expected = train(rank, "none", precision, **options)
    for shard in ("state", "all"):
        model, optimizer, _, losses = train(rank, shard, precision, **options)
        assert_equal(losses, expected)
        assert_equal(model.state_dict(), whole.state_dict())
        assert_equal(optimizer.state_dict()["state"], theirs.state_dict()["state"])
        assert optimizer.state[model.trained.weight]["exp_avg"].numel() < WIDTH * WIDTH * 0.51
        for layer in (model.trained, model.frozen, model.narrow, model.head):
            assert (layer.weight.numel() < WIDTH * WIDTH * 0.51) == (shard == "all")


@pytest.mark.parametrize(("precision", "options"), [("f32", {}), ("bf16", {}), ("f32", {"amsgrad": True})])
def test_every_bit_is_kept(on_two_ranks, precision, options):
    on_two_ranks(lambda rank: check_same_bits(rank, precision, **options))


@pytest.mark.parametrize("shard", ["state", "all"])
def test_state_dicts_load_before_the_first_step_and_after_it(on_two_ranks, shard):
    def body(rank):
        whole, theirs, their_step, _ = train(rank, "none")
        weights, state = copy.deepcopy((whole.state_dict(), theirs.state_dict()))
        their_step(share(rank, 3))
        fresh = make(5)
        optimizer = optimizer_of(fresh)
        unused = fresh, optimizer, hotloop.compile(fresh, optimizer, clip_norm=0.5, shard=shard)
        trained = train(rank, shard)
        trained[2](share(rank, 4))
        for model, optimizer, step in (unused, trained[:3]):
            model.load_state_dict(weights)
            optimizer.load_state_dict(copy.deepcopy(state))
            step(share(rank, 3))
            assert_equal(model.state_dict(), whole.state_dict())

    on_two_ranks(body)


def test_parts_give_the_whole_batchs_update(on_two_ranks):
    def body(rank):
        model, whole = make(0), make(0)
        ours, theirs = (optim.SGD([own.trained.weight, own.table.weight], lr=1) for own in (model, whole))
        for own in (model, whole):
            nn.ModuleList([own.norm, own.conv]).requires_grad_(False)
            own.trained.bias.requires_grad_(False)
        step = hotloop.compile(model, ours, shard="all")
        step.accumulate(share(rank, 1))
        step(share(rank, 2))
        whole(torch.cat([share(other, turn) for other in range(2) for turn in (1, 2)])).backward()
        # While the other rank traces, PyTorch's optimizer would take itself to be compiled.
        with TRACING:
            theirs.step()
        assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=2e-4, check_device=False)

    on_two_ranks(body)


def test_a_model_is_sharded_as_it_moves_and_is_whole_while_gathered(on_two_ranks):
    def body(rank):
        model, whole, tokens = hotloop.shard(make(rank), torch.get_default_device()), make(0), share(0, 0)
        step = hotloop.compile(model, optimizer_of(model))
        step(tokens)
        with hotloop.gathered(model), torch.no_grad():
            assert model.frozen.weight.equal(whole.frozen.weight)
            model.trained.weight.mul_(-3)
            expected = model(tokens)
            with pytest.raises(hotloop.Error, match="inside gathered"):
                step(tokens)
        assert model.trained.weight.ndim == 1
        assert_close(step(tokens), expected, rtol=1e-3, atol=0)
        state = model.state_dict()
        assert state["head.weight"] is state["table.weight"]

    on_two_ranks(body)


@pytest.mark.parametrize(("is_sharded", "is_trained"), [(False, True), (True, True), (True, False)])
def test_ranks_that_read_different_matrices_get_an_error(on_two_ranks, is_sharded, is_trained):
    def body(rank):
        model = make(0)
        layers = nn.ModuleList([model.trained, model.frozen]).requires_grad_(is_trained)
        if is_sharded:
            hotloop.shard(model, torch.get_default_device())
        optimizer = optimizer_of(model) if is_trained else optim.SGD(model.norm.parameters())
        step = hotloop.compile(lambda x: layers[rank](model.norm(x)).mean(), optimizer, shard="all")
        try:
            step(torch.ones(2, WIDTH))
        except hotloop.Error as error:
            errors.append(str(error))

    errors = []
    on_two_ranks(body)
    assert len(errors) == 2 and any("must read the same" in own for own in errors), errors


@pytest.mark.parametrize("shard", ["state", "all"])
def test_a_second_step_shards_as_the_first_does(on_two_ranks, shard):
    def body(rank):
        states = []
        for first in ("none", shard):
            model = make(0)
            optimizer = optimizer_of(model)
            for step in [hotloop.compile(model, optimizer), hotloop.compile(model, optimizer, shard=first)] * 2:
                step(share(rank, 0))
                step.synchronize()
            states.append(optimizer.state_dict()["state"])
        assert_equal(*states)

    on_two_ranks(body)


@pytest.mark.filterwarnings("ignore:6 tensors that the optimizer lacks")
def test_an_optimizer_saves_whole_states_of_what_another_step_has_sharded(on_two_ranks):
    def body(rank):
        model = make(0)
        other = optim.AdamW([model.trained.weight])
        for step in (hotloop.compile(model, optimizer_of(model), shard="all"), hotloop.compile(model, other)):
            step(share(rank, 0))
            step.synchronize()
        assert other.state_dict()["state"][0]["exp_avg"].shape == (WIDTH, WIDTH)

    on_two_ranks(body)


def test_a_model_is_copied_only_while_it_is_whole(on_two_ranks):
    def body(rank):
        model, whole = hotloop.shard(make(0), torch.get_default_device()), make(0)
        assert not vars(model.state_dict()["trained.weight"])
        for duplicate in (copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))):
            with pytest.raises(hotloop.Error, match="only inside"):
                duplicate(model)
            with hotloop.gathered(model):
                other = duplicate(model)
            assert_equal(other.state_dict(), whole.state_dict())
            assert_equal(copy.deepcopy(other)(share(0, 0)), whole(share(0, 0)))

    on_two_ranks(body)


def test_a_matrix_that_the_loss_function_changes_stays_whole(on_two_ranks):
    def body(rank):
        model = make(0)

        def loss(tokens):
            model.frozen.weight.mul_(0.5)
            return model(tokens)

        with pytest.raises(hotloop.UnsupportedError, match="in place"):
            hotloop.compile(loss, optimizer_of(model), shard="all")(share(rank, 0))
        assert model.trained.weight.ndim == 2
        step = hotloop.compile(loss, optim.AdamW(own for own in model.parameters() if own.requires_grad), shard="all")
        for turn in range(2):
            step(share(rank, turn))
        assert model.trained.weight.ndim == 1
        assert_equal(model.frozen.weight, make(0).frozen.weight / 4)

    on_two_ranks(body)


def test_a_refused_model_stays_whole(on_two_ranks):
    def body(rank):
        model = make(rank)
        with pytest.raises(hotloop.UnsupportedError, match="lgamma"):
            hotloop.compile(lambda tokens: model(tokens).lgamma(), optimizer_of(model), shard="all")(share(rank, 0))
        assert_equal(dict(model.named_parameters()), dict(make(rank).named_parameters()))

    on_two_ranks(body)


def test_one_process_holds_everything():
    model, optimizer, _, _ = train(0, "all")
    assert model.trained.weight.shape == optimizer.state_dict()["state"][3]["exp_avg"].shape == (WIDTH, WIDTH)
    with pytest.raises(ValueError, match='"none", "state" or "all"'):
        hotloop.compile(model, optimizer, shard="zero")


@pytest.mark.skipif(torch.get_default_device().type != "cuda", reason="needs a GPU")
def test_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    subprocess.run([*launcher, "--local-addr", "127.0.0.1", "--master-port", "29644", __file__], check=True, timeout=120)


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    # NCCL takes two ranks on one GPU only if they seem to be on different machines.
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    torch.set_default_device("cuda")
    check_same_bits(rank, "bf16")
