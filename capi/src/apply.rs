//! Tensor operations, by name: a new one needs no new symbol.

use std::ffi::c_char;
use std::ptr::NonNull;

use hotloop::parallel::{self, Reduction};
use hotloop::sparse::{Pruning, SparseMatrix};
use hotloop::{ConvNdOptions, ConvOptions, CrossEntropy, DType, PoolOptions, Resize, Result, Scalar, Tensor};
use hotloop_hl::{ensure, error};

use crate::arguments::{array, text, whole};
use crate::device::device_at;
use crate::status::{Status, call, place_for};
use crate::tensor::{TensorHandle, dtype_of, handle_of, tensors};
use crate::worker::placed;

fn axis(number: f64) -> Result<isize> {
    whole(number)
}

fn all_whole<T: TryFrom<i64>>(numbers: &[f64]) -> Result<Vec<T>> {
    numbers.iter().copied().map(whole).collect()
}

fn sizes(numbers: &[f64]) -> Result<Vec<usize>> {
    all_whole(numbers)
}

fn axes(numbers: &[f64]) -> Result<Vec<isize>> {
    all_whole(numbers)
}

/// A whole number leaves an integer tensor its type.
fn scalar(number: f64, tensor: &Tensor) -> Scalar {
    match whole::<i64>(number) {
        Ok(exact) if !tensor.dtype().is_float() => exact.into(),
        _ => number.into(),
    }
}

/// From the size, the stride, the padding, and perhaps the switch `ceil_mode`.
fn window(numbers: &[f64]) -> Result<PoolOptions> {
    let [size, stride, padding] = [0, 1, 2].map(|position| whole::<usize>(numbers[position]));
    ensure!(matches!(numbers[3..], [] | [0.0 | 1.0]), "ceil_mode is 0 or 1");
    Ok(PoolOptions::new(size?).stride(stride?).padding(padding?).ceil_mode(numbers[3..] == [1.0]))
}

pub fn conv_options(stride: usize, padding: usize, dilation: usize, groups: usize) -> ConvOptions {
    ConvOptions::new().stride(stride).padding(padding).dilation(dilation).groups(groups)
}

/// The same on each of the `N` axes.
fn conv_nd_options<const N: usize>(window: [f64; 3], groups: f64) -> Result<ConvNdOptions<N>> {
    let [stride, padding, dilation] = window.map(whole::<usize>);
    Ok(ConvNdOptions::new()
        .stride([stride?; N])
        .padding([padding?; N])
        .dilation([dilation?; N])
        .groups(whole(groups)?))
}

/// The operations that have the name and the form of a method of `Tensor`.
fn method(name: &str, inputs: &[Tensor], numbers: &[f64]) -> Result<Option<Tensor>> {
    macro_rules! forms {
        ($([$($method:ident)+] $form:tt)+) => {
            $($(if name == stringify!($method) {
                forms!(@form $method $form);
            })+)+
        };
        (@form $method:ident (x)) => { if let ([x], []) = (inputs, numbers) { return x.$method().map(Some); } };
        (@form $method:ident (x, y)) => { if let ([x, y], []) = (inputs, numbers) { return x.$method(y).map(Some); } };
        (@form $method:ident (x, number)) => {
            if let ([x], &[number]) = (inputs, numbers) { return x.$method(scalar(number, x)).map(Some); }
        };
        (@form $method:ident (x, axis)) => {
            if let ([x], &[number]) = (inputs, numbers) { return x.$method(axis(number)?).map(Some); }
        };
        (@form $method:ident (x, $list:ident..)) => {
            if let [x] = inputs { return x.$method(&$list(numbers)?[..]).map(Some); }
        };
    }
    forms! {
        [neg abs square sqrt rsqrt recip exp ln ln_1p floor sin cos tanh sigmoid softplus silu gelu gelu_tanh relu] (x)
        [erf exp_m1 asin acos atan] (x)
        [sum prod mean variance log_sum_exp max min contiguous tracked global_avg_pool2d global_max_pool2d] (x)
        [add sub mul div pow maximum minimum eq ne lt le gt ge] (x, y)
        [add sub mul div pow maximum minimum eq ne lt le gt ge full_like] (x, number)
        [matmul prelu gather_rows cross_entropy binary_cross_entropy mean_squared_error mean_absolute_error] (x, y)
        [softmax log_softmax argmax argmin cumsum sample_categorical flatten unsqueeze flip] (x, axis)
        [sum_over prod_over mean_over variance_over log_sum_exp_over max_over min_over squeeze permute] (x, axes..)
        [sum_keepdim prod_keepdim mean_keepdim variance_keepdim log_sum_exp_keepdim max_keepdim min_keepdim] (x, axes..)
        [reshape broadcast_to] (x, sizes..)
    }
    Ok(None)
}

fn apply(name: &str, inputs: &[Tensor], numbers: &[f64]) -> Result<Tensor> {
    if let Some(result) = method(name, inputs, numbers)? {
        return Ok(result);
    }
    if let Some(result) = crate::attention::apply(name, inputs, numbers) {
        return result;
    }
    if let (Some(equation), []) = (name.strip_prefix("einsum "), numbers) {
        return Tensor::einsum(equation, &Vec::from_iter(inputs));
    }
    match (name, inputs, numbers) {
        ("full", [], &[value, ref shape @ ..]) => Tensor::full(sizes(shape)?, value, DType::F32),
        ("uniform", [], &[low, high, ref shape @ ..]) => Tensor::uniform(sizes(shape)?, low, high),
        ("normal", [], &[mean, deviation, ref shape @ ..]) => Tensor::normal(sizes(shape)?, mean, deviation),
        ("arange", [], &[len]) => Tensor::arange(whole(len)?, DType::I64),
        ("detach", [x], []) => Ok(x.detach()),
        ("cast", [x], &[dtype]) => x.cast(dtype_of(whole(dtype)?)?),
        ("to_device", [x], &[device]) => x.to_device(device_at(whole(device)?)?),
        ("clamp", [x], &[low, high]) => x.clamp(scalar(low, x), scalar(high, x)),
        ("leaky_relu", [x], &[slope]) => x.leaky_relu(slope),
        ("huber_loss", [x, targets], &[delta]) => x.huber_loss(targets, delta),
        ("one_hot", [labels], &[classes, dtype]) => labels.one_hot(whole(classes)?, dtype_of(whole(dtype)?)?),
        ("pad", [x], &[along, before, after, value]) => {
            x.pad(axis(along)?, [whole(before)?, whole(after)?], scalar(value, x))
        }
        ("pad_reflect", [x], &[along, before, after]) => {
            x.pad_reflect(axis(along)?, [whole(before)?, whole(after)?])
        }
        ("pad_replicate", [x], &[along, before, after]) => {
            x.pad_replicate(axis(along)?, [whole(before)?, whole(after)?])
        }
        ("resize_nearest", [x], &[along, len]) => x.resize(axis(along)?, whole(len)?, Resize::NEAREST),
        ("resize_linear", [x], &[along, len]) => x.resize(axis(along)?, whole(len)?, Resize::LINEAR),
        ("resize_cubic", [x], &[along, len]) => x.resize(axis(along)?, whole(len)?, Resize::CUBIC),
        ("adaptive_avg_pool", [x], &[along, len]) => x.adaptive_avg_pool(axis(along)?, whole(len)?),
        ("adaptive_max_pool", [x], &[along, len]) => x.adaptive_max_pool(axis(along)?, whole(len)?),
        ("vector_norm_keepdim", [x], &[order, ref along @ ..]) => {
            x.vector_norm_keepdim(order, &axes(along)?[..])
        }
        ("top_k", [x], &[along, k]) => Ok(x.top_k(axis(along)?, whole(k)?)?.0),
        ("top_k_positions", [x], &[along, k]) => Ok(x.top_k(axis(along)?, whole(k)?)?.1),
        ("embedding", [table, ids], &[padding]) => table.embedding(ids, Some(whole(padding)?)),
        ("upsample_nearest2d", [x], &[factor]) => x.upsample_nearest2d(whole::<usize>(factor)?),
        ("select", [condition, then, otherwise], []) => condition.select(then, otherwise),
        ("transpose", [x], &[first, second]) => x.transpose(axis(first)?, axis(second)?),
        ("slice", [x], &[along, start, end]) => x.slice(axis(along)?, whole::<usize>(start)?..whole(end)?),
        ("slice_by", [x], &[along, start, end, step]) => {
            x.slice_by(axis(along)?, whole::<usize>(start)?..whole(end)?, whole(step)?)
        }
        ("index", [x], &[along, position]) => x.index(axis(along)?, whole(position)?),
        ("concat", _, &[along]) => Tensor::concat(inputs, axis(along)?),
        ("stack", _, &[along]) => Tensor::stack(inputs, axis(along)?),
        ("gather", [x, indices], &[along]) => x.gather(axis(along)?, indices),
        ("scatter", [x, indices, values], &[along]) => x.scatter(axis(along)?, indices, values),
        ("scatter_add", [x, indices, values], &[along]) => x.scatter_add(axis(along)?, indices, values),
        ("scatter_max", [x, indices, values], &[along]) => x.scatter_max(axis(along)?, indices, values),
        ("ctc_loss", [x, labels, steps, counts], &[blank]) => {
            x.ctc_loss(labels, [steps, counts], whole(blank)?)
        }
        ("linear", [x, weight, bias @ ..], []) if bias.len() < 2 => x.linear(weight, bias.first()),
        ("conv2d", [x, weight, bias @ ..], &[stride, padding, dilation, groups]) if bias.len() < 2 => {
            let options = conv_options(whole(stride)?, whole(padding)?, whole(dilation)?, whole(groups)?);
            x.conv2d(weight, bias.first(), options)
        }
        ("conv1d", [x, weight, bias @ ..], &[stride, padding, dilation, groups]) if bias.len() < 2 => {
            x.conv1d(weight, bias.first(), conv_nd_options([stride, padding, dilation], groups)?)
        }
        ("conv3d", [x, weight, bias @ ..], &[stride, padding, dilation, groups]) if bias.len() < 2 => {
            x.conv3d(weight, bias.first(), conv_nd_options([stride, padding, dilation], groups)?)
        }
        ("max_pool2d", [x], [_, _, _] | [_, _, _, _]) => x.max_pool2d(window(numbers)?),
        ("avg_pool2d", [x], [_, _, _] | [_, _, _, _]) => x.avg_pool2d(window(numbers)?),
        ("cross_entropy", [logits, labels], &[ignored, smoothing]) => {
            CrossEntropy::new().ignore(whole(ignored)?).smoothing(smoothing).mean(logits, labels)
        }
        ("cross_entropy", [logits, labels, weights], &[ignored]) => {
            CrossEntropy::new().ignore(whole(ignored)?).weighted_mean(logits, labels, weights)
        }
        ("prune_strips", [x], []) => SparseMatrix::prune(x, Pruning::Strip),
        ("prune_tiles", [x], []) => SparseMatrix::prune(x, Pruning::Tile),
        ("all_sum", [x], []) => parallel::all_reduce(x, Reduction::Sum),
        ("all_max", [x], []) => parallel::all_reduce(x, Reduction::Max),
        ("all_min", [x], []) => parallel::all_reduce(x, Reduction::Min),
        ("all_gather", [x], []) => parallel::all_gather(x),
        ("broadcast", [x], &[root]) => parallel::broadcast(x, whole(root)?),
        _ => Err(error!(
            Invalid,
            "there is no operation {name:?} of {} tensor(s) and {} number(s)",
            inputs.len(),
            numbers.len()
        )),
    }
}

/// Applies the operation called `name` to tensors and numbers: "relu" to one tensor, "add" to two or to one and
/// a number, "reshape" to one and the sizes. docs/embedding.md lists them all. `result` may point into `inputs`.
///
/// # Safety
/// The pointers hold as much as they are said to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_apply(
    name: *const c_char,
    inputs: *const *mut TensorHandle,
    input_count: usize,
    numbers: *const f64,
    number_count: usize,
    result: *mut *mut TensorHandle,
) -> Status {
    // SAFETY: the caller's promise. `result` is no reference, since the inputs may be read from where it points.
    call(|| unsafe {
        let result = place_for(NonNull::new(result))?;
        placed()?;
        let (name, inputs) = (text(name, "the operation's name")?, tensors(inputs, input_count)?);
        result.write(handle_of(apply(name, &inputs, array(numbers, number_count, "the numbers")?)?));
        Ok(())
    })
}
