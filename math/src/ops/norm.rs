//! Layer norm and RMS norm, over the last axis, and group norm, over channels. All are one set of expressions,
//! but for group norm on 16-bit images whose channels lie innermost.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::{Combine, Term};
use hotloop_kernels::ops::group_norm::GroupNorm;
use hotloop_kernels::{DType, View};

use crate::Tensor;
use crate::autograd::attach;
use crate::dispatch::apply_n;
use crate::stages::{Reader, Stages, Value};
use crate::tensor::require;

/// While the squared mean is at most this many times the variance, what rounding left out of it is negligible.
const LARGEST_MEAN: f64 = 4096.0;

impl Tensor {
    /// Gives the last axis mean 0 and variance 1, then multiplies by `weight` and adds `bias`, which are
    /// vectors of its size. `epsilon` is added to the variance. The result keeps this tensor's type.
    #[track_caller]
    pub fn layer_norm(&self, weight: Option<&Tensor>, bias: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
        self.row_norm(Norm { name: "layer_norm", centred: true, epsilon: epsilon as f32 }, [weight, bias])
    }

    /// Divides the last axis by its root mean square, then multiplies by `weight`, a vector of its size.
    /// `epsilon` is added to the mean square. The result keeps this tensor's type.
    #[track_caller]
    pub fn rms_norm(&self, weight: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
        self.row_norm(Norm { name: "rms_norm", centred: false, epsilon: epsilon as f32 }, [weight, None])
    }

    /// Cuts the channels of `[batch, channels, ...]` into `groups`, and gives each group of each sample mean 0 and
    /// variance 1. `weight` and `bias` have an element for each channel; the rest is as in
    /// [`layer_norm`](Tensor::layer_norm).
    #[track_caller]
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        epsilon: f64,
    ) -> Result<Tensor> {
        let (norm, shape) =
            (Norm { name: "group_norm", centred: true, epsilon: epsilon as f32 }, self.shape());
        require!(
            self,
            norm.name,
            self.rank() >= 2 && groups > 0 && shape[1].is_multiple_of(groups),
            "expected [batch, channels, ...] in {groups} groups, found shape {shape:?}"
        );
        let grouped = self.unflatten(1, [groups, shape[1] / groups])?;
        let per_channel = [&grouped.shape()[1..3], &vec![1; self.rank() - 2]].concat();
        let vectors = norm.vectors(self, [weight, bias], shape[1], &per_channel)?;
        let sizes = [shape[0], shape[2..].iter().product(), shape[1]];
        let channels_last = Vec::from_iter([0].into_iter().chain(2..self.rank()).chain([1]));
        match GroupNorm::new(self.dtype(), sizes, groups, norm.epsilon) {
            Some(op) if sizes[1] > 1 && shape[1] > 1 && self.strides()[1] == 1 => {
                let pixels = self.permute(&channels_last[..])?.reshape(sizes)?;
                pixels.normalise_groups(op, vectors)?.transpose(1, 2)?.reshape(shape)
            }
            _ => norm.forward(&grouped, 2, vectors)?.reshape(shape),
        }
    }

    /// Runs `op` on `[samples, pixels, channels]`.
    #[track_caller]
    fn normalise_groups(&self, op: GroupNorm, [weight, bias]: [Option<Tensor>; 2]) -> Result<Tensor> {
        let (layout, channels) = (View::dense(self.dtype(), self.shape())?, [self.shape()[2]]);
        let vector = |given: Option<Tensor>, absent: i32| match given {
            Some(given) => given.reshape(channels)?.laid_out_as(&View::dense(DType::F32, &channels)?),
            None => Tensor::full_on(self.device(), &channels, absent.into(), DType::F32)?.contiguous(),
        };
        let inputs = [&self.laid_out_as(&layout)?, &vector(weight, 1)?, &vector(bias, 0)?];
        let [normed, statistics] = apply_n(op, &inputs)?;
        let mut output = [normed];
        attach(&mut output, &inputs, move |back| {
            let Some(gradient) = &back.gradients[0] else { return Ok(Vec::new()) };
            let operands = [&back.inputs[0], &back.inputs[1], &gradient.laid_out_as(&layout)?, &statistics];
            let [input, of_samples] = apply_n(op.gradient(), &operands)?;
            let sums = of_samples.sum_over(0)?;
            Ok(vec![Some(input), Some(sums.index(0, 1)?), Some(sums.index(0, 0)?)])
        });
        let [output] = output;
        Ok(output)
    }

    #[track_caller]
    fn row_norm(&self, norm: Norm, vectors: [Option<&Tensor>; 2]) -> Result<Tensor> {
        require!(self, norm.name, self.rank() > 0, "a scalar has no axis to normalise");
        let width = self.size(-1)?;
        let vectors = norm.vectors(self, vectors, width, &[width])?;
        norm.forward(&self.as_rows()?, 1, vectors)?.reshape(self.shape())
    }
}

#[derive(Clone, Copy)]
struct Norm {
    name: &'static str,
    /// Whether the mean is subtracted.
    centred: bool,
    epsilon: f32,
}

/// `x` less each of `centre` in turn.
fn deviation<'a>(at: &'a Reader, x: Value, centre: &[Value]) -> Term<'a> {
    centre.iter().fold(at.get(x), |x, &part| x - at.get(part))
}

fn shrunk_square<'a>(at: &'a Reader, value: Term<'a>, shrink: Value) -> Term<'a> {
    (value * at.get(shrink)) * (value * at.get(shrink))
}

fn times<'a>(at: &'a Reader, value: Term<'a>, weight: Option<Value>) -> Term<'a> {
    weight.map_or(value, |weight| value * at.get(weight))
}

impl Norm {
    /// Checks the arguments, and gives the weight and the bias, which have `len` elements, as f32 of `shape`.
    #[track_caller]
    fn vectors(
        self,
        x: &Tensor,
        given: [Option<&Tensor>; 2],
        len: usize,
        shape: &[usize],
    ) -> Result<[Option<Tensor>; 2]> {
        let Norm { name, epsilon, .. } = self;
        require!(x, name, x.dtype().is_float(), "needs floats, not {}", x.dtype());
        let fits = (0.0..f32::INFINITY).contains(&epsilon);
        require!(x, name, fits, "epsilon is {epsilon}; it must be finite and not negative");
        let mut vectors = [None, None];
        for (vector, given) in vectors.iter_mut().zip(given) {
            let Some(given) = given else { continue };
            let (own, found) = (x.shape(), given.shape());
            require!(
                x,
                name,
                found == [len],
                "shape {own:?} does not fit a weight or bias of shape {found:?}"
            );
            *vector = Some(given.cast(DType::F32)?.reshape(shape)?);
        }
        Ok(vectors)
    }

    /// Adds the stages that measure `x`, with `count` elements along their axes. Returns what is to be subtracted in
    /// turn, and the factor after that.
    #[track_caller]
    fn statistics(
        self,
        stages: &mut Stages,
        x: Value,
        dtype: DType,
        count: usize,
    ) -> Result<(Vec<Value>, Value)> {
        // Centre first: E[x^2] - E[x]^2 cancels to noise once the mean is large.
        let mut centre = Vec::new();
        if self.centred {
            centre.push(stages.reduce(Combine::Mean, |at| at.get(x))?);
        }
        // Deviations are multiplied by this, so that their squares overflow as late as possible. A power of two
        // serves if what then underflows is negligible beside epsilon, and it leaves room for deviations of 1e25.
        let (epsilon, tiny) = (f64::from(self.epsilon), f64::from(f32::MIN_POSITIVE));
        let least = (count as f64 * tiny / epsilon).sqrt();
        let shrink = if least < 1e-7 || count == 0 {
            Value::Number(least.max(1e-20).log2().ceil().exp2())
        } else {
            let floor = epsilon.sqrt().max(tiny);
            stages.reduce(Combine::Min, |at| 1.0 / deviation(at, x, &centre).abs().max(floor))?
        };
        let variance =
            stages.reduce(Combine::Mean, |at| shrunk_square(at, deviation(at, x, &centre), shrink))?;
        // Only f32 values can vary by so little that the mean needs more digits than it has.
        if self.centred && dtype == DType::F32 {
            let offset = stages.reduce(Combine::Mean, |at| deviation(at, x, &centre))?;
            centre.push(stages.map(DType::F32, |at| {
                let is_negligible =
                    shrunk_square(at, at.get(centre[0]), shrink).lt(at.get(variance) * LARGEST_MEAN);
                is_negligible.select(0.0, at.get(offset))
            })?);
        }
        let scale = stages.map(DType::F32, |at| {
            let variance = centre.get(1).map_or(at.get(variance), |&residue| {
                (at.get(variance) - shrunk_square(at, at.get(residue), shrink)).max(0.0)
            });
            // Squares that overflow even so give NaN. A factor of 0 would give zeros, and nothing would show it.
            let shrink = variance.lt(f64::INFINITY).select(at.get(shrink), f64::NAN);
            shrink / (variance + shrink * epsilon * shrink).sqrt()
        })?;
        Ok((centre, scale))
    }

    /// Normalises over the axes from `first` on. The weight and the bias broadcast to `input`.
    #[track_caller]
    fn forward(self, input: &Tensor, first: usize, vectors: [Option<Tensor>; 2]) -> Result<Tensor> {
        let (dtype, count) = (input.dtype(), input.shape()[first..].iter().product());
        let mut stages = Stages::new(self.name, input, first);
        let x = stages.input(input);
        let (centre, scale) = self.statistics(&mut stages, x, dtype, count)?;
        let [weight, bias] = vectors.each_ref().map(|vector| vector.as_ref().map(|own| stages.input(own)));
        let normed = stages.map(dtype, |at| {
            let weighted = times(at, deviation(at, x, &centre) * at.get(scale), weight);
            bias.map_or(weighted, |bias| weighted + at.get(bias))
        })?;
        let mut statistics = stages.run(&[&[normed, scale], &centre[..]].concat())?;

        let inputs = Vec::from_iter([input].into_iter().chain(vectors.iter().flatten()));
        Ok(statistics.remove(0).with_gradient(&inputs, move |back, index| {
            if index > usize::from(weight.is_some()) {
                return Ok(back.gradient.clone());
            }
            let mut stages = Stages::new(self.name, back.output, first);
            let g = stages.input(&if index == 0 {
                back.gradient.laid_out_as(&back.output.view)?
            } else {
                back.gradient.clone()
            });
            let (x, scale) = (stages.input(&back.inputs[0]), stages.input(&statistics[0]));
            let centre = Vec::from_iter(statistics[1..].iter().map(|part| stages.input(part)));
            let gradient = if index == 1 {
                stages.map(DType::F32, |at| at.get(g) * (deviation(at, x, &centre) * at.get(scale)))?
            } else {
                let weight = weight.map(|_| stages.input(&back.inputs[1]));
                let along = stages.reduce(Combine::Mean, |at| {
                    times(at, at.get(g), weight) * (deviation(at, x, &centre) * at.get(scale))
                })?;
                let mean =
                    self.centred.then(|| stages.reduce(Combine::Mean, |at| times(at, at.get(g), weight)));
                let mean = mean.transpose()?;
                stages.map(dtype, |at| {
                    let slope = times(at, at.get(g), weight);
                    let slope = mean.map_or(slope, |mean| slope - at.get(mean));
                    (slope - deviation(at, x, &centre) * at.get(scale) * at.get(along)) * at.get(scale)
                })?
            };
            Ok(stages.run(&[gradient])?.remove(0))
        }))
    }
}
