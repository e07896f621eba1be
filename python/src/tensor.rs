//! Tensor methods under their Rust names. A new one is a line here, and one in `hotloop/_native.pyi`.

use hotloop::{
    Attention, BatchNorm, ConvNdOptions, ConvOptions, CrossEntropy, DType, PoolOptions, Resize, Scalar,
    Worker, recurrent,
};
use pyo3::prelude::*;

use crate::error::{Result, call_back, invalid};
use crate::memory::State;
use crate::optimizer::Gradients;

type Own = hotloop::Tensor;
type Pair = [usize; 2];

#[pyclass(frozen, from_py_object, module = "hotloop._native")]
#[derive(Clone)]
pub struct Tensor(pub Own);

impl AsRef<Own> for Tensor {
    fn as_ref(&self) -> &Own {
        &self.0
    }
}

fn given(tensor: &Option<Tensor>) -> Option<&Own> {
    tensor.as_ref().map(AsRef::as_ref)
}

fn unwrapped(weights: Vec<[Tensor; 4]>) -> Vec<[Own; 4]> {
    weights.into_iter().map(|layer| layer.map(|weight| weight.0)).collect()
}

pub fn dtype_of(name: &str) -> hotloop::Result<DType> {
    use DType::{Bf16, Bool, F16, F32, I8, I32, I64, U8, U16};
    let found = [Bool, U8, I8, U16, I32, I64, F16, Bf16, F32].into_iter().find(|own| own.name() == name);
    found.ok_or_else(|| invalid(format!("there is no type called {name:?}")))
}

#[derive(Clone, Copy, FromPyObject)]
enum Number {
    Int(i64),
    Float(f64),
}

impl From<Number> for Scalar {
    fn from(number: Number) -> Scalar {
        match number {
            Number::Int(value) => value.into(),
            Number::Float(value) => value.into(),
        }
    }
}

#[derive(FromPyObject)]
enum Operand {
    Tensor(Tensor),
    Number(Number),
}

/// `$body`, with `$name` as a tensor or a scalar.
macro_rules! either {
    ($name:ident => $body:expr) => {
        match &$name {
            Operand::Tensor(Tensor($name)) => $body,
            Operand::Number(number) => {
                let $name = Scalar::from(*number);
                $body
            }
        }
    };
}

fn conv_options([stride, padding, dilation]: [Pair; 3], groups: usize) -> ConvOptions {
    ConvOptions::new().stride(stride).padding(padding).dilation(dilation).groups(groups)
}

fn conv_nd_options<const N: usize>(
    [stride, padding, dilation]: [[usize; N]; 3],
    groups: usize,
) -> ConvNdOptions<N> {
    ConvNdOptions::new().stride(stride).padding(padding).dilation(dilation).groups(groups)
}

fn pool_options([size, stride, padding]: [Pair; 3], ceil_mode: bool) -> PoolOptions {
    PoolOptions::new(size).stride(stride).padding(padding).ceil_mode(ceil_mode)
}

fn resize_by(filter: &str, align_corners: bool, scale: Option<f64>) -> hotloop::Result<Resize> {
    let how = match filter {
        "nearest" => Resize::NEAREST,
        "nearest-exact" => Resize::NEAREST_EXACT,
        "linear" => Resize::LINEAR,
        "cubic" => Resize::CUBIC,
        _ => return Err(invalid(format!("there is no filter called {filter:?}"))),
    };
    Ok(scale.into_iter().fold(how.align_corners(align_corners), Resize::scale))
}

/// A class has one block of methods, so this takes them all: those with no argument, those with one operand, those
/// over axes, other ones that give a tensor, and the rest.
macro_rules! methods {
    (
        unary: $($unary:ident)+;
        binary: $($binary:ident)+;
        over_axes: $($over:ident)+;
        |$x:ident| { $($name:ident($($argument:ident: $type:ty),*) => $body:expr;)+ }
        $($rest:tt)+
    ) => {
        #[pymethods]
        impl Tensor {
            $(fn $unary(&self) -> Result<Tensor> {
                Ok(Tensor(self.0.$unary()?))
            })+

            $(fn $binary(&self, other: Operand) -> Result<Tensor> {
                Ok(Tensor(either!(other => self.0.$binary(other))?))
            })+

            $(fn $over(&self, axes: Vec<i32>) -> Result<Tensor> {
                Ok(Tensor(self.0.$over(&axes[..])?))
            })+

            $(fn $name(&self, $($argument: $type),*) -> Result<Tensor> {
                let $x = &self.0;
                Ok(Tensor($body?))
            })+

            $($rest)+
        }
    };
}

methods! {
    unary: abs acos asin atan cos erf exp exp_m1 floor gelu gelu_tanh ln ln_1p mean neg recip relu rsqrt sigmoid silu sin softplus sqrt
        square sum t tanh;
    binary: add div eq ge gt le lt maximum minimum mul ne pow sub;
    over_axes: log_sum_exp_keepdim max_keepdim mean_keepdim min_keepdim permute prod_keepdim sum_keepdim variance_keepdim;
    |x| {
        cast(dtype: &str) => x.cast(dtype_of(dtype)?);
        select(then: Operand, otherwise: Operand) => either!(then => either!(otherwise => x.select(then, otherwise)));
        quotient(divisor: Tensor) => Own::map([x, &divisor.0], x.dtype(), |[a, b]| a.quotient(b));
        full_like(value: Number) => x.full_like(value);
        leaky_relu(slope: f64) => x.leaky_relu(slope);
        prelu(slope: Tensor) => x.prelu(&slope.0);
        dropout(probability: f64) => x.dropout(probability);

        reshape(shape: Vec<usize>) => x.reshape(shape);
        broadcast_to(shape: Vec<usize>) => x.broadcast_to(shape);
        transpose(first: i32, second: i32) => x.transpose(first, second);
        slice_by(axis: i32, start: usize, end: usize, step: usize) => x.slice_by(axis, start..end, step);
        with_slice(axis: i32, start: usize, part: Tensor) => x.with_slice(axis, start, &part.0);
        pad(axis: i32, sizes: Pair, value: Number) => x.pad(axis, sizes, value);
        pad_reflect(axis: i32, sizes: Pair) => x.pad_reflect(axis, sizes);
        pad_replicate(axis: i32, sizes: Pair) => x.pad_replicate(axis, sizes);
        flip(axis: i32) => x.flip(axis);
        contiguous() => x.contiguous();

        vector_norm_keepdim(order: f64, axes: Vec<i32>) => x.vector_norm_keepdim(order, &axes[..]);
        argmax(axis: i32) => x.argmax(axis);
        argmin(axis: i32) => x.argmin(axis);
        cumsum(axis: i32) => x.cumsum(axis);
        softmax(axis: i32) => x.softmax(axis);
        log_softmax(axis: i32) => x.log_softmax(axis);

        embedding(ids: Tensor, padding_idx: Option<usize>) => x.embedding(&ids.0, padding_idx);
        gather_rows(indices: Tensor) => x.gather_rows(&indices.0);
        scatter_add_rows(indices: Tensor, rows: usize) => x.scatter_add_rows(&indices.0, rows);
        gather(axis: i32, indices: Tensor) => x.gather(axis, &indices.0);
        scatter_add(axis: i32, indices: Tensor, values: Tensor) => x.scatter_add(axis, &indices.0, &values.0);
        scatter_max(axis: i32, indices: Tensor, values: Tensor) => x.scatter_max(axis, &indices.0, &values.0);
        one_hot(classes: usize, dtype: &str) => x.one_hot(classes, dtype_of(dtype)?);

        ctc_loss(labels: Tensor, lengths: [Tensor; 2], blank: usize) =>
            x.ctc_loss(&labels.0, lengths.each_ref().map(AsRef::as_ref), blank);

        matmul(other: Tensor) => x.matmul(&other.0);
        linear(weight: Tensor, bias: Option<Tensor>) => x.linear(&weight.0, given(&bias));
        layer_norm(weight: Option<Tensor>, bias: Option<Tensor>, epsilon: f64) =>
            x.layer_norm(given(&weight), given(&bias), epsilon);
        rms_norm(weight: Option<Tensor>, epsilon: f64) => x.rms_norm(given(&weight), epsilon);
        group_norm(groups: usize, weight: Option<Tensor>, bias: Option<Tensor>, epsilon: f64) =>
            x.group_norm(groups, given(&weight), given(&bias), epsilon);

        conv2d(weight: Tensor, bias: Option<Tensor>, window: [Pair; 3], groups: usize) =>
            x.conv2d(&weight.0, given(&bias), conv_options(window, groups));
        conv_transpose2d(weight: Tensor, bias: Option<Tensor>, window: [Pair; 3], groups: usize, extra: Pair) =>
            x.conv_transpose2d(&weight.0, given(&bias), conv_options(window, groups).output_padding(extra));
        conv1d(weight: Tensor, bias: Option<Tensor>, window: [[usize; 1]; 3], groups: usize) =>
            x.conv1d(&weight.0, given(&bias), conv_nd_options(window, groups));
        conv3d(weight: Tensor, bias: Option<Tensor>, window: [[usize; 3]; 3], groups: usize) =>
            x.conv3d(&weight.0, given(&bias), conv_nd_options(window, groups));
        max_pool2d(window: [Pair; 3], ceil_mode: bool) => x.max_pool2d(pool_options(window, ceil_mode));
        avg_pool2d(window: [Pair; 3], ceil_mode: bool, count_padding: bool) =>
            x.avg_pool2d(pool_options(window, ceil_mode).count_padding(count_padding));
        adaptive_avg_pool(axis: i32, len: usize) => x.adaptive_avg_pool(axis, len);
        resize(axis: i32, len: usize, filter: &str, align_corners: bool, scale: Option<f64>) =>
            x.resize(axis, len, resize_by(filter, align_corners, scale)?);
        upsample_nearest2d(factor: Pair) => x.upsample_nearest2d(factor);
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape().to_vec()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn is_tracked(&self) -> bool {
        self.0.is_tracked()
    }

    #[getter]
    fn strides(&self) -> Vec<usize> {
        self.0.strides().to_vec()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }

    fn detach(&self) -> Tensor {
        Tensor(self.0.detach())
    }

    /// `rule` maps this tensor's gradient to that of `input`.
    fn with_gradient(&self, input: Tensor, rule: Py<PyAny>) -> Tensor {
        Tensor(self.0.clone().with_gradient(&[&input.0], move |back, _| {
            call_back(|py| Ok(rule.bind(py).call1((Tensor(back.gradient.clone()),))?.extract::<Tensor>()?.0))
        }))
    }

    fn backward(&self) -> Result<Gradients> {
        Ok(Gradients(self.0.backward()?))
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8], dtype: &str, shape: Vec<usize>) -> Result<Tensor> {
        Ok(Tensor(Own::from_bytes(bytes, dtype_of(dtype)?, shape, Worker::device())?))
    }

    #[staticmethod]
    fn full(shape: Vec<usize>, value: Number, dtype: &str) -> Result<Tensor> {
        Ok(Tensor(Own::full(shape, value, dtype_of(dtype)?)?))
    }

    #[staticmethod]
    fn arange(len: usize, dtype: &str) -> Result<Tensor> {
        Ok(Tensor(Own::arange(len, dtype_of(dtype)?)?))
    }

    #[staticmethod]
    fn uniform(shape: Vec<usize>, low: f64, high: f64) -> Result<Tensor> {
        Ok(Tensor(Own::uniform(shape, low, high)?))
    }

    #[staticmethod]
    fn normal(shape: Vec<usize>, mean: f64, deviation: f64) -> Result<Tensor> {
        Ok(Tensor(Own::normal(shape, mean, deviation)?))
    }

    #[staticmethod]
    fn concat(parts: Vec<Tensor>, axis: i32) -> Result<Tensor> {
        Ok(Tensor(Own::concat(&parts, axis)?))
    }

    fn split(&self, axis: i32, sizes: Vec<usize>) -> Result<Vec<Tensor>> {
        Ok(self.0.split(axis, &sizes)?.into_iter().map(Tensor).collect())
    }

    fn high_and_low(&self) -> Result<(Tensor, Tensor)> {
        let [high, low] = self.0.high_and_low(hotloop::DType::Bf16)?;
        Ok((Tensor(high), Tensor(low)))
    }

    fn top_k(&self, axis: i32, k: usize) -> Result<(Tensor, Tensor)> {
        let (values, positions) = self.0.top_k(axis, k)?;
        Ok((Tensor(values), Tensor(positions)))
    }

    fn cross_entropy(
        &self,
        labels: Tensor,
        weights: Option<Tensor>,
        ignore: i64,
        smoothing: f64,
        mean: bool,
    ) -> Result<Tensor> {
        let (loss, logits, labels) = (CrossEntropy::new().ignore(ignore).smoothing(smoothing), &self.0, &labels.0);
        Ok(Tensor(match (given(&weights), mean) {
            (None, true) => loss.mean(logits, labels),
            (None, false) => loss.each(logits, labels),
            (Some(weights), true) => loss.weighted_mean(logits, labels, weights),
            (Some(weights), false) => loss.weighted_each(logits, labels, weights),
        }?))
    }

    fn batch_norm(&self, affine: [Tensor; 2], running: [State; 2], momentum: f64, epsilon: f64) -> Result<Tensor> {
        let ([weight, bias], [mean, variance]) = (affine, running);
        let mut norm = BatchNorm::new(mean.0, variance.0);
        (norm.momentum, norm.epsilon) = (momentum, epsilon);
        Ok(Tensor(norm.forward(&self.0, &weight.0, &bias.0)?))
    }

    /// With no keys and values, this tensor has all three.
    fn attention(&self, kv: Option<[Tensor; 2]>, masks: Masks, scale: f64, dropout: f64) -> Result<Tensor> {
        let mut own = Attention::new().causal(masks.causal).scale(scale).dropout(dropout);
        own = masks.window.into_iter().fold(own, Attention::window);
        own = given(&masks.padding).into_iter().fold(own, Attention::padding);
        own = given(&masks.mask).into_iter().fold(own, Attention::mask);
        own = given(&masks.bias).into_iter().fold(own, Attention::bias);
        Ok(Tensor(match kv {
            Some([k, v]) => own.forward(&self.0, &k.0, &v.0),
            None => own.forward_packed(&self.0),
        }?))
    }

    fn lstm(&self, weights: Vec<[Tensor; 4]>, bidirectional: bool, state: [Tensor; 2]) -> Result<[Tensor; 3]> {
        let state = Some(state.each_ref().map(AsRef::as_ref));
        Ok(recurrent::lstm(&self.0, &unwrapped(weights), bidirectional, state)?.map(Tensor))
    }

    fn gru(&self, weights: Vec<[Tensor; 4]>, bidirectional: bool, hidden: Tensor) -> Result<[Tensor; 2]> {
        Ok(recurrent::gru(&self.0, &unwrapped(weights), bidirectional, Some(&hidden.0))?.map(Tensor))
    }
}

#[derive(FromPyObject)]
struct Masks {
    causal: bool,
    window: Option<usize>,
    padding: Option<Tensor>,
    mask: Option<Tensor>,
    bias: Option<Tensor>,
}
