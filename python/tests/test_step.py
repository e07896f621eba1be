"""A step behaves as PyTorch's loop does."""

import copy
import dataclasses
import functools
import gc
import io
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from beside import Pair
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hotloop


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def normed():
    return nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 3))


def batch(size=6):
    return torch.randn(size, 5), torch.randint(3, (size,))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0.2}, {"params": model[2].parameters()}]


@pytest.mark.parametrize(
    "kind, options",
    [
        (optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-3}),
        (optim.AdamW, {"amsgrad": True, "maximize": True}),
        (optim.AdamW, {"fused": True}),
        (optim.Adam, {}),
        (optim.Adam, {"amsgrad": True, "betas": (0.0, 0.5)}),
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ],
)
def test_optimizers_with_groups_and_clipping(kind, options):
    Pair(mlp(), classify, lambda model: kind(groups(model), lr=0.01, **options), clip_norm=0.3).train(*batch(), steps=4)


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize(
    "schedule", [lambda own: lr_scheduler.CosineAnnealingLR(own, 6), lambda own: lr_scheduler.OneCycleLR(own, 0.1, 8)]
)
def test_schedulers_move_rates_and_momenta(kind, schedule):
    pair = Pair(mlp(), classify, lambda model: kind(groups(model), lr=0.01))
    schedulers = [schedule(optimizer) for optimizer in pair.optimizers]
    for _ in range(6):
        pair.train(*batch(), steps=1)
        for scheduler in schedulers:
            scheduler.step()


def test_weights_and_moments_stay_in_their_memory():
    pair = Pair(normed(), classify)
    early = pair.ours.state_dict()
    pair.train(*batch())
    moment = pair.optimizers[0].state[pair.ours[0].weight]["exp_avg"]
    pair.train(*batch())
    assert_close(early, pair.theirs.state_dict())
    assert_close(moment, pair.optimizers[1].state[pair.theirs[0].weight]["exp_avg"])


def test_parameter_that_is_a_view_with_gaps():
    pair = Pair(mlp(), classify)
    pair.ours[0].weight.data = torch.zeros(8, 10)[:, 1::2].copy_(pair.ours[0].weight.data)
    pair.train(*batch())


@pytest.mark.parametrize(
    "make", [lambda own: optim.AdamW(own.parameters()), lambda own: optim.SGD(own.parameters(), 0.1, 0.9, 0.5)]
)
def test_state_resumes_in_both_directions(make):
    pair, data = Pair(mlp(), classify, make), batch()
    pair.train(*data)
    # Only PyTorch goes on, and Hotloop takes over from it; then the other way round.
    for source, advance in (1, pair.eager), (0, pair.step):
        advance(*data)
        file = io.BytesIO()
        torch.save([pair.models[source].state_dict(), pair.optimizers[source].state_dict()], file)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        pair.models[1 - source].load_state_dict(weights)
        pair.optimizers[1 - source].load_state_dict(state)
        pair.train(*data)


def test_eager_updates_between_steps():
    pair, data = Pair(mlp(), classify), batch()
    pair.train(*data)
    classify(pair.ours, *data).backward()
    pair.optimizers[0].step()
    pair.eager(*data)
    pair.train(*data)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_edits_between_steps_are_seen(precision):
    model, data = mlp(), batch()
    step = hotloop.compile(lambda x, y: classify(model, x, y), optim.SGD(model.parameters(), 0.1), precision=precision)
    step(*data)
    # Through `.data`, which leaves no mark on the tensor.
    model[2].weight.data.zero_()
    model[2].bias.data.zero_()
    assert step(*data).item() == pytest.approx(torch.tensor(3.0).log().item(), rel=1e-2 if precision == "bf16" else 1e-6)


def test_replaced_memory_modules_and_groups():
    pair, data = Pair(mlp(), classify), batch()
    pair.train(*data)
    extra = nn.Linear(3, 3)
    for model in pair.models:
        model[0].weight.data = model[0].weight.data * 2
    pair.train(*data)
    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        model.append(copy.deepcopy(extra))
        optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.1})
    pair.train(*data)


def test_eval_freezing_and_new_shapes_trace_once_each(traces):
    pair = Pair(normed(), classify)
    for _ in range(2):
        for training, frozen, size in (True, False, 6), (False, False, 6), (True, True, 6), (True, False, 4):
            for model in pair.models:
                model.train(training)
                model[0].weight.requires_grad_(not frozen)
            pair.train(*batch(size), steps=1)
    assert len(traces) == 4


def test_tied_and_unused_weights():
    model = nn.ModuleDict({"in": nn.Embedding(7, 4, padding_idx=1), "out": nn.Linear(4, 7), "unused": nn.Linear(2, 2)})
    model["out"].weight = model["in"].weight
    ids = torch.tensor([0, 1, 1, 5, 6])
    Pair(model, lambda model, x, y: F.cross_entropy(model["out"](model["in"](x)), y)).train(ids, ids)


def test_uneven_parts_give_the_whole_batch():
    pair, (x, y) = Pair(mlp(), classify, clip_norm=0.5), batch(9)
    y[[0, 4, 5]] = -100
    for _ in range(2):
        pair.step.accumulate(x[:2], y[:2])
        pair.step.accumulate(x[2:7], y[2:7])
        pair.check()
        pair.step(x[7:], y[7:])
        pair.eager(x, y)
        pair.check()


def test_parts_with_class_weights_and_smoothing():
    weights, (x, y) = torch.tensor([0.5, 2, 1]), batch(9)
    pair = Pair(mlp(), lambda model, x, y: F.cross_entropy(model(x), y, weights, label_smoothing=0.2))
    y[4] = -100
    pair.step.accumulate(x[:2], y[:2])
    pair.step(x[2:], y[2:])
    pair.eager(x, y)
    pair.check()


def test_parts_of_a_masked_mean():
    def loss(model, x, mask):
        return (model(x).square().sum(-1) * mask).sum() / mask.sum().clamp(min=1)

    pair, x, mask = Pair(mlp(), loss), torch.randn(6, 5), torch.tensor([1.0, 0, 0, 1, 1, 1])
    pair.step.accumulate(x[:3], mask[:3])
    pair.step(x[3:], mask[3:])
    pair.eager(x, mask)
    pair.check()


def test_python_values_are_not_frozen():
    settings, scale, table = SimpleNamespace(shift=0.0), 1.0, torch.ones(3)
    pair = Pair(mlp(), lambda model, x, y: F.cross_entropy(model(x) * scale * table, y, label_smoothing=settings.shift))
    data = batch()
    pair.train(*data)
    scale = 2.0
    pair.train(*data)
    settings.shift = 0.25
    pair.train(*data)
    table.mul_(torch.tensor([1.0, 2, 3]))
    pair.train(*data)
    table = torch.full((3,), 0.5)
    pair.train(*data)


def test_values_behind_classes_slots_helpers_and_arrays_are_not_frozen():
    class Constants:
        scale = 1.0

    @dataclasses.dataclass(slots=True)
    class Slotted:
        scale: float = 1.0

    class Model(nn.Linear):
        gain = 1.0

        def forward(self, x):
            return self.scaled(super().forward(x)) * self.gain

        def scaled(self, x):
            return x * self.settings.inner * self.stages[0].scale

    model, slotted, inherited, array, chosen = Model(5, 3), Slotted(), Constants(), numpy.ones(3, "float32"), {1}
    model.settings, model.stages, x = SimpleNamespace(inner=1.0, outer=1.0), [SimpleNamespace(scale=1.0)], batch()[0]

    def loss(x):
        scale = Constants.scale * slotted.scale * inherited.scale * model.settings.outer * len(chosen)
        return (model(x) * torch.tensor(array)).square().sum() * scale

    step = hotloop.compile(loss, optim.SGD(model.parameters(), 0.0))
    owners = {
        "scale": [Constants, slotted, inherited, *model.stages],
        "gain": [Model],
        "inner": [model.settings],
        "outer": [model.settings],
    }
    changes = [
        functools.partial(setattr, owner, name, 3.0 - len(type(owner).__name__) / 10) for name in owners for owner in owners[name]
    ]
    for change in [step.synchronize, *changes, lambda: array.fill(2), lambda: chosen.add(2)]:
        change()
        assert_close(step(x), loss(x))


def test_small_tails_keep_their_digits():
    x = nn.Parameter(torch.linspace(-3, 9, 49))
    optimizer = optim.SGD([x], 0.0, 0.5)
    found = hotloop.compile(lambda: (x.erfc().log().sum(), x.erfc()), optimizer)()[1]
    x.erfc().log().sum().backward()
    assert_close((found, optimizer.state[x]["momentum_buffer"]), (x.erfc(), x.grad), rtol=1e-4, atol=0)


def test_integers_are_compared_with_fractions():
    weight, ids = nn.Parameter(torch.ones(1)), torch.arange(-3, 4)

    def loss(ids):
        return weight.sum(), ids < 1.5, ids >= -0.5, ids == 2.5, ids.clamp(min=0.5), ids.to(torch.uint8) - 5, ids / 1

    assert_close(hotloop.compile(loss, optim.SGD([weight], 0.0))(ids), loss(ids))


def test_first_call_that_differs_is_not_replayed():
    def loss(model, x):
        if not model.is_ready:
            model.centre.copy_(x.mean(0))
            model.is_ready = True
        return model(x - model.centre).square().mean()

    model = mlp()
    model.is_ready = False
    model.register_buffer("centre", torch.zeros(5))
    pair = Pair(model, loss)
    for _ in range(3):
        pair.train(torch.randn(6, 5), steps=1)


def test_input_mask_that_is_expanded_to_its_own_shape():
    def loss(model, x, mask):
        return F.scaled_dot_product_attention(model(x), model(x), model(x), mask.expand(4, 4)).square().mean()

    Pair(mlp(), loss).train(torch.randn(2, 4, 5), torch.eye(4, dtype=torch.bool).flip(0) | (torch.rand(4, 4) < 0.5))


def test_value_that_keeps_changing_is_named():
    model, scale = mlp(), 0
    step = hotloop.compile(lambda x: model(x).sum() * scale, optim.SGD(model.parameters()))
    while scale < 8:
        step(torch.ones(1, 5))
        scale += 1
    with pytest.warns(UserWarning, match="scale keeps changing"):
        step(torch.ones(1, 5))


def test_keywords_nested_arguments_and_several_results():
    model, (x, y) = mlp(), batch()

    def loss(data, *, labels, sign):
        logits = model(data["x"][0]) * sign
        return F.cross_entropy(logits, labels), {"logits": logits, "best": logits.argmax(-1)}, None

    step = hotloop.compile(loss, optim.SGD(model.parameters(), 0.1))
    for sign in 1, -1:
        expected = loss({"x": [x]}, labels=y, sign=sign)
        first = step({"x": [x.t().contiguous().t()]}, labels=y, sign=sign)
        step({"x": [x]}, labels=y, sign=sign)
        assert_close(first, expected)


def test_views_and_in_place_operators():
    def loss(model, x):
        out = model(x)
        padded = x.new_zeros(6, 5)
        window = padded[1:, :3]
        padded[:, 1:4] = out
        padded[::2, ::2] *= 3
        padded.t()[0].fill_(2)
        padded[padded < -0.5] = 0.25
        padded[torch.tensor([0, 2]), torch.tensor([4, 4])] = out[0, :2]
        with torch.no_grad():
            model.seen.mul_(0.5).add_(out.mean(0))
            model.seen[0] += 1
        return (window.square().sum() + (padded * x).sum() + (out * model.seen.clone() * out.data).sum()) / 10

    model = mlp()
    model.register_buffer("seen", torch.ones(3))
    Pair(model, loss).train(torch.randn(6, 5))


def test_checkpoint_repeats_its_work():
    def loss(model, x, y):
        return F.cross_entropy(model[2](checkpoint(lambda x: model[1](model[0](x)).sin(), x, use_reentrant=False)), y)

    pair, plain, data = (
        Pair(mlp(), loss),
        Pair(mlp(), lambda model, x, y: F.cross_entropy(model[2](model[:2](x).sin()), y)),
        batch(),
    )
    pair.train(*data)
    assert pair.step.listing(*data).count("matmul") == plain.step.listing(*data).count("matmul") + 1


def test_bf16_follows_autocast():
    pair, data = Pair(normed(), classify, lambda model: optim.SGD(model.parameters(), 0.1), precision="bf16"), batch(32)
    for _ in range(3):
        assert_close(pair.step(*data), pair.eager(*data), rtol=2e-2, atol=0)
    assert_close(pair.ours.state_dict(), pair.theirs.state_dict(), rtol=2e-2, atol=5e-3)
    assert all("bf16" in line for line in pair.step.listing(*data).splitlines() if "matmul" in line)


@pytest.mark.parametrize(("precision", "width", "has_fp8"), [("fp8", 2688, True), ("fp8", 768, False), ("bf16", 2688, False)])
def test_fp8_takes_the_large_matmuls(precision, width, has_fp8):
    layer = nn.Linear(width, width)
    step = hotloop.compile(lambda x: layer(x).square().mean(), optim.SGD(layer.parameters(), 0.1), precision=precision)
    assert ("to_fp8" in step.listing(torch.zeros(2688, width))) == has_fp8


def test_random_numbers_follow_the_seed():
    weight = nn.Parameter(torch.ones(20_000))

    def loss():
        drawn = [F.dropout(weight, 0.25), torch.rand(20_000), torch.randn_like(weight), torch.empty_like(weight).bernoulli_(0.3)]
        return weight.sum(), torch.stack([*drawn, torch.randint(2, 7, (20_000,)).float()])

    step, runs = hotloop.compile(loss, optim.SGD([weight], 0.0)), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        runs.append([step()[1], step()[1]])
    assert torch.equal(runs[0][1], runs[1][1])
    assert (runs[0][0] != runs[0][1]).any(1).all() and (runs[0][0] != runs[2][0]).any(1).all()
    assert_close(runs[0][0].mean(1), torch.tensor([1, 0.5, 0, 0.3, 4]), rtol=0, atol=0.04)
    assert_close(runs[0][0].var(1), torch.tensor([1 / 3, 1 / 12, 1, 0.21, 2]), rtol=0.05, atol=0)


@pytest.mark.parametrize("spoil, message", [(lambda x, y: (x, y + 3), "label"), (lambda x, y: (x / 0, y), "finite")])
def test_bad_data_changes_nothing(spoil, message):
    pair, data = Pair(normed(), classify), batch()
    pair.train(*data)
    with pytest.raises(hotloop.DataError, match=message):
        pair.step(*spoil(*data))
        pair.step.synchronize()
    pair.check()
    pair.train(*data)


def test_replay_runs_no_python_of_the_model_and_frees_the_gil():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(512, 256)
    step, calls, woken = hotloop.compile(lambda x: model(x).mean(), optim.SGD(model.parameters())), [], threading.Event()
    step(x)
    seen, inside = [], []

    def profile(frame, event, function):
        calls.append(frame.f_code.co_filename)
        if getattr(function, "__qualname__", "") == "Step.run":
            inside[:] = [event == "c_call"]
            woken.set()

    def look():
        while not seen and woken.wait():
            woken.clear()
            seen.extend(filter(None, inside))

    # With so long an interval, the other thread runs only where the GIL is released.
    thread, interval = threading.Thread(target=look, daemon=True), sys.getswitchinterval()
    thread.start()
    sys.setswitchinterval(100)
    sys.setprofile(profile)
    try:
        for _ in range(500):
            if not seen:
                step(x)
    finally:
        sys.setprofile(None)
        sys.setswitchinterval(interval)
    assert seen
    assert not [file for file in calls if file.endswith(("linear.py", "_lower.py"))]


def test_step_serves_any_thread():
    pair, data = Pair(mlp(), classify), batch()
    pair.train(*data)
    thread = threading.Thread(target=pair.step, args=data)
    thread.start()
    thread.join()
    pair.eager(*data)
    pair.train(*data)


def test_interrupted_recording_leaves_the_step_usable(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    pair, data = Pair(mlp(), classify), batch()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(hotloop.ops.RULES, "tanh", hotloop.ops.Rule(interrupt, False))
        pair.step(*data)
    pair.train(*data)


@pytest.mark.filterwarnings("ignore:.*keeps changing")
def test_tensors_that_only_old_traces_read_are_freed():
    model = nn.Linear(4, 4)
    step, storages = hotloop.compile(lambda x: (model(x) * model.scale).mean(), optim.SGD(model.parameters())), []
    for _ in range(20):
        model.scale = torch.ones(4)
        storages.append(StorageWeakRef(model.scale.untyped_storage()))
        step(torch.ones(2, 4))
    step.synchronize()
    gc.collect()
    assert [own.expired() for own in storages] == [True] * 12 + [False] * 8


def test_constants_from_numpy_and_compiled_functions_are_traced():
    model, x, table = nn.Linear(4, 4), torch.randn(3, 4), numpy.arange(4, dtype="float32")
    sine = torch.compile(lambda y: y.sin(), backend="eager")

    def loss(x):
        scale = torch.from_numpy(table) * torch.FloatTensor([4, 3, 2, 1])
        return (sine(model(x)) * scale.to(x.device)).sum()

    step = hotloop.compile(loss, optim.SGD(model.parameters(), lr=0.1))
    for _ in range(2):
        expected = loss(x).detach()
        assert_close(step(x), expected)
        table += 1


def test_changing_shapes_leave_a_bounded_number_of_objects(monkeypatch):
    monkeypatch.setattr(hotloop._step, "MOST_SIGNATURES", 2)
    monkeypatch.setattr(hotloop._capture, "MOST_CACHED", 10)
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4))
    step, counts = hotloop.compile(lambda x: model(x).mean(), optim.SGD(model.parameters())), []
    for first in (2, 42):
        for rows in range(first, first + 40):
            step(torch.ones(rows, 4))
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 400


def test_a_memory_limit_recomputes_and_keeps_every_bit(caplog):
    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(*(own for _ in range(12) for own in (nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU(), nn.Dropout())))
        step, x = hotloop.compile(lambda x: model(x).square().mean(), optim.SGD(model.parameters())), torch.randn(16384, 32)
        step(x)
        return model.state_dict(), step.memory(x)

    (expected, report), device = trained(), torch.get_default_device()
    gc.collect()
    hotloop.set_memory_limit(0.04, device)
    try:
        with caplog.at_level("INFO", "hotloop"):
            found, fitted = trained()
    finally:
        hotloop.set_memory_limit(None, device)
    assert "recomputes" not in report and "recomputes" in fitted and fitted in caplog.text
    assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="above 0"):
        hotloop.set_memory_limit(0, device)


def test_dropped_step_frees_the_model():
    pair = Pair(mlp(), classify, lambda model: optim.Adam(model.parameters(), amsgrad=True))
    pair.train(*batch())
    pair.step.synchronize()
    storage = weakref.ref(pair.ours[0].weight.untyped_storage())
    del pair
    gc.collect()
    assert storage() is None


@pytest.mark.skipif(torch.get_default_device().type != "cuda", reason="needs a GPU")
def test_ordered_with_the_current_stream():
    pair, (x, y) = Pair(mlp(), classify), batch()
    pair.train(x, y)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        late.copy_(x)
        loss, bias = pair.step(late, y) * 1, pair.ours[0].bias.clone()
        assert not stream.query(), "the step has waited on the host"
    torch.cuda.synchronize()
    assert_close((loss, bias), (pair.eager(x, y), pair.theirs[0].bias))
