"""Values and gradients on PyTorch's own sample inputs. HOTLOOP_SAMPLES is the most that each operator gets."""

import os
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import hotloop

MOST = int(os.environ.get("HOTLOOP_SAMPLES", "8"))
FAMILIES = {
    "elementwise": """
        abs acos asin atan cos erf erfc exp exp2 expm1 log log1p log2 log10 neg reciprocal rsqrt sin sqrt square tan tanh sign isnan
        isinf isfinite logical_not logical_and logical_or logical_xor floor ceil trunc round sigmoid eq ne lt le gt ge add sub rsub
        mul div.no_rounding_mode div.floor_rounding div.trunc_rounding remainder fmod pow __rpow__ __rdiv__ maximum minimum where
        masked_fill clamp clamp_min clamp_max lerp addcmul addcdiv nan_to_num F.relu F.relu6 F.silu F.mish F.logsigmoid F.hardsigmoid
        F.hardswish F.hardtanh F.gelu F.leaky_relu F.prelu F.elu F.celu F.selu F.softplus F.softsign F.glu F.threshold
        sinh cosh atanh atan2""",
    "view": """
        view reshape flatten unflatten squeeze unsqueeze expand expand_as permute transpose t T mT movedim narrow select split
        split_with_sizes chunk unbind cat stack repeat tile repeat_interleave flip roll tril triu diagonal unfold clone contiguous
        zeros_like ones_like full_like new_zeros new_full fill meshgrid.variadic_tensors F.pad.constant F.pad.reflect F.pad.replicate
        F.pad.circular F.pixel_shuffle F.pixel_unshuffle F.unfold""",
    "index": """
        __getitem__ index_put index_select index_add gather scatter scatter_add scatter_reduce.amax scatter_reduce.amin
        scatter_reduce.sum scatter_reduce.mean index_reduce.amax take_along_dim F.embedding F.embedding_bag masked_scatter histc""",
    "reduce": """
        sum mean prod amax amin max.reduction_with_dim max.reduction_no_dim min.reduction_with_dim logsumexp any all var std var_mean
        linalg.vector_norm argmax argmin softmax log_softmax cumsum topk sort F.normalize F.cosine_similarity
        argsort cumprod searchsorted""",
    "matmul": "matmul mm bmm mv dot addmm baddbmm addmv outer einsum cdist F.bilinear F.linear F.scaled_dot_product_attention",
    "norm": "F.layer_norm F.rms_norm F.group_norm F.batch_norm F.instance_norm",
    "conv": "F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d F.conv_transpose3d",
    "pool": """
        F.max_pool1d F.max_pool2d F.avg_pool1d F.avg_pool2d F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d
        F.max_pool3d F.avg_pool3d F.adaptive_max_pool1d F.adaptive_max_pool2d F.interpolate.nearest F.interpolate.nearest-exact
        F.interpolate.linear F.interpolate.bilinear F.interpolate.bicubic F.interpolate.trilinear _upsample_bilinear2d_aa""",
    "loss": """
        F.cross_entropy F.nll_loss F.mse_loss F.l1_loss F.huber_loss F.smooth_l1_loss F.binary_cross_entropy
        F.binary_cross_entropy_with_logits F.kl_div F.ctc_loss""",
}
INTEGERS = """
    add mul div.floor_rounding div.trunc_rounding remainder fmod abs clamp sum cumsum cumprod gather scatter bitwise_not F.one_hot"""
BOOLS = "bitwise_and bitwise_or bitwise_xor bitwise_not eq any all sum where tril"
CASES = [(name, torch.float32) for names in FAMILIES.values() for name in names.split()]
CASES += [(name, torch.int64) for name in INTEGERS.split()] + [(name, torch.bool) for name in BOOLS.split()]
OPERATORS = {op.full_name.replace("nn.functional.", "F."): op for op in op_db}

# What an operator's samples may be refused for. Any other refusal fails.
REFUSED = {
    "__getitem__": "depends on data",
    "masked_fill": "is on cpu",
    "narrow": "depends on|ended early",
    "repeat_interleave": "self_Tensor",
    "scatter": "reduce",
    "F.pad.circular": "negative",
    "F.layer_norm": "epsilon is -",
    "F.rms_norm": "epsilon is -",
    "F.group_norm": "epsilon is -",
    "F.batch_norm": "(momentum|epsilon) is -",
    "F.conv_transpose2d": "not below the stride",
    "F.conv_transpose3d": "not below the stride",
    "F.embedding_bag": "the option|embedding_renorm|the mode max",
    "histc": "depends on data",
    "index_put": "mask that depends on data",
    "F.embedding": "the option|embedding_renorm",
    "F.instance_norm": "track_running_stats",
    "F.max_pool1d": "dilation|with_indices",
    "F.max_pool2d": "dilation|with_indices",
    "F.max_pool3d": "dilation|with_indices",
    "F.avg_pool2d": "divisor_override",
    "F.avg_pool3d": "divisor_override",
    "F.one_hot": "depends on|ended early",
}


class Sample(nn.Module):
    """One call on copies of a sample's tensors. Its path tells which sample a refusal is for."""

    def __init__(self, op, sample, differentiates):
        super().__init__()
        self.op, self.sample, self.params = op, sample, []

        def copied(tensor):
            own = tensor.detach().clone()
            if tensor.requires_grad and differentiates:
                self.params.append(own.requires_grad_())
            return own

        self.arguments = tree_map_only(torch.Tensor, copied, ((sample.input, *sample.args), sample.kwargs))

    def forward(self):
        results = tree_leaves(self.op(*self.arguments[0], **self.arguments[1]))
        floats = [own for own in results if own.is_floating_point() and self.params]
        # The factors are worked out on the host, and differ between elements.
        return sum((own * torch.arange(own.numel()).cos().view(own.shape)).sum() for own in floats), results


def reference(op, sample):
    """The sample for Hotloop, with PyTorch's results and gradients. One that is not finite would stop an update."""
    own = Sample(op, sample, True)
    loss, results = own()
    gradients = None
    if getattr(loss, "requires_grad", False) and loss.isfinite():
        gradients = torch.autograd.grad(loss, own.params, materialize_grads=True)
        gradients = gradients if all(gradient.isfinite().all() for gradient in gradients) else None
    return Sample(op, sample, gradients is not None), results, gradients or []


def is_comparable(sample):
    tensors = [own for own in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(own, torch.Tensor)]
    types = [own.dtype for own in tensors] + [own for own in sample.kwargs.values() if isinstance(own, torch.dtype)]
    return not sample.kwargs.get("dropout_p") and torch.float64 not in types


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name, dtype", CASES, ids=lambda own: str(own).removeprefix("torch."))
def test_operator(name, dtype):
    op, device = OPERATORS[name], torch.get_default_device().type
    samples = list(
        filter(is_comparable, op.sample_inputs(device, dtype, requires_grad=dtype.is_floating_point and op.supports_autograd))
    )
    # A prime stride, since samples come in nested loops over their options.
    samples = [samples[index * 101 % len(samples)] for index in range(MOST)] if len(samples) > MOST else samples
    # The wrappers that seed a random operator cannot be traced.
    call = getattr(nn.functional, name[2:]) if name == "F.scaled_dot_product_attention" else op.op
    cases = {str(index): reference(call, sample) for index, sample in enumerate(samples)}

    def run():
        modules, anchor = nn.ModuleDict({key: own[0] for key, own in cases.items()}), torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([anchor, *(param for own in modules.values() for param in own.params)], lr=0.0, momentum=0.5)

        def loss():
            losses, results = zip(*(own() for own in modules.values()), strict=True)
            return sum(losses, anchor.sum()), results

        return hotloop.compile(loss, optimizer)()[1], optimizer.state

    while True:
        assert cases, "every sample was refused"
        try:
            found, state = run()
            break
        except hotloop.UnsupportedError as error:
            assert all(re.search(REFUSED.get(name, "^$"), problem.what) for problem in error.problems), error
            refused = {problem.module.removeprefix("modules.") for problem in error.problems} & cases.keys()
            assert refused, error
            cases = {key: own for key, own in cases.items() if key not in refused}
    for (own, results, gradients), ours in zip(cases.values(), found, strict=True):
        options = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True, "msg": lambda text, own=own: f"{text}\n{own.sample.summary()}"}
        if name in ("F.cross_entropy", "F.nll_loss"):
            # A mean over no labels.
            results = [own.nan_to_num(0) for own in results]
        # A step's results are all on its device.
        assert_close(ours, [own.to(device) for own in results], **options)
        # The first velocity is the gradient.
        assert_close([state[param].get("momentum_buffer", torch.zeros_like(param)) for param in own.params], gradients, **options)
