"""Trains a model with Hotloop, and a copy of it with PyTorch's own loop."""

import copy

import torch
from torch.testing import assert_close

import hotloop


class Pair:
    """`loss(model, *batch)` is the loss, and `optimizer(model)` makes an optimizer."""

    def __init__(self, model, loss, optimizer=None, **settings):
        optimizer = optimizer or (lambda model: torch.optim.AdamW(model.parameters(), lr=1e-2))
        self.ours, self.theirs, self.loss, self.settings = model, copy.deepcopy(model), loss, settings
        self.models = self.ours, self.theirs
        self.optimizers = optimizer(self.ours), optimizer(self.theirs)
        self.step = hotloop.compile(lambda *batch: loss(model, *batch), self.optimizers[0], **settings)

    def eager(self, *batch):
        self.theirs.zero_grad()
        with torch.autocast(torch.get_default_device().type, torch.bfloat16, self.settings.get("precision") == "bf16"):
            loss = self.loss(self.theirs, *batch)
        loss.backward()
        if norm := self.settings.get("clip_norm"):
            torch.nn.utils.clip_grad_norm_(self.theirs.parameters(), norm)
        self.optimizers[1].step()
        return loss.detach()

    def train(self, *batch, steps=2):
        for _ in range(steps):
            assert_close(self.step(*batch), self.eager(*batch), rtol=1e-4, atol=1e-5)
        self.check()

    def check(self):
        assert_close(self.ours.state_dict(), self.theirs.state_dict(), rtol=1e-4, atol=2e-5)
        ours, theirs = (optimizer.state_dict()["state"] for optimizer in self.optimizers)
        # With a default device, PyTorch puts its counts of steps there.
        assert_close(ours, theirs, rtol=1e-3, atol=1e-5, check_device=False)

    def check_gradients(self, share):
        """After one step of SGD with momentum, whose first velocity is the gradient."""
        ours, theirs = (optimizer.state_dict()["state"] for optimizer in self.optimizers)
        assert ours.keys() == theirs.keys()
        ours, theirs = (torch.cat([own[key]["momentum_buffer"].flatten() for key in theirs]) for own in (ours, theirs))
        assert (ours - theirs).norm() <= share * theirs.norm()
