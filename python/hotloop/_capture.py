"""Runs a function on fake tensors while PyTorch notes its ATen calls, before autograd and autocast see them.

That is the core of `torch.export`, and models are told that they are exported, since they then avoid branches on data. `export`
itself would first import PyTorch's whole compiler, look up the module of each call, and replace `min` and `max` in all threads.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._export.utils import _compiling_state_context
from torch._functorch import config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# PyTorch traces with settings of the whole process.
TRACING = threading.RLock()
# PyTorch keeps about 2 KB for each operator and shape that it has traced, and never drops them itself.
MOST_CACHED = 20_000
# Without these, PyTorch's own kernels give a result's strides, on any machine.
BACKENDS = torch.backends.mkldnn, torch.backends.nnpack, torch.backends.cudnn
# Made once, since PyTorch keeps a context variable of each patch for good.
WITHOUT_ADDRESSES = config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)


class Stop(BaseException):
    """Ends a capture."""


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Takes the lock, and turns the backends off."""
    with TRACING, contextlib.ExitStack() as stack:
        for backend in BACKENDS:
            stack.callback(backend.set_flags, *backend.set_flags(False))
        yield


def capture(run: Callable[[], None]) -> None:
    """Calls `run`, which reads the graph of the current proxy mode as it grows. No module is made of that graph."""

    def stopped() -> NoReturn:
        run()
        raise Stop

    with tracing(), contextlib.ExitStack() as stack, contextlib.suppress(Stop):
        if FakeTensorMode.cache_info().size > MOST_CACHED:
            FakeTensorMode.cache_clear()
        # A size that depends on data becomes a symbol, so that the trace can go on and find more. Code that takes an address,
        # for a kernel that the graph would miss, gets an error.
        with WITHOUT_ADDRESSES:
            fake = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, export=True)
        # The loss function may leave gradients turned off.
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        with fake, _NonStrictTorchFunctionHandler(), _compiling_state_context(), enable_python_dispatcher():
            make_fx(stopped, pre_dispatch=True)()
