//! Batch normalisation of images, for the layer that owns its parameters.

use hotloop_hl::Result;
use hotloop_kernels::ops::batch_norm::Statistics;
use hotloop_kernels::ops::elementwise::Combine;
use hotloop_kernels::{DType, View};

use crate::autograd::attach;
use crate::dispatch::apply_n;
use crate::formula::{map, reduce};
use crate::tensor::require;
use crate::{Modes, State, Tensor, transaction};

/// What batch normalisation keeps beside its weight and bias.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchNorm {
    /// The f32 `[channels]` mean that evaluation uses.
    pub running_mean: State,
    /// The f32 `[channels]` variance that evaluation uses.
    pub running_variance: State,
    /// A batch's share of the new running values.
    pub momentum: f64,
    /// What is added to the variance before its root is taken.
    pub epsilon: f64,
}

/// A `[channels]` vector as something that broadcasts over images.
#[track_caller]
fn per_channel(vector: &Tensor) -> Result<Tensor> {
    vector.reshape([vector.len(), 1, 1])
}

impl BatchNorm {
    /// With these running statistics, a momentum of 0.1 and an epsilon of 1e-5.
    pub fn new(running_mean: State, running_variance: State) -> BatchNorm {
        BatchNorm { running_mean, running_variance, momentum: 0.1, epsilon: 1e-5 }
    }

    /// Normalises each channel of `[batch, channels, height, width]`, multiplies by `weight` and adds `bias`.
    ///
    /// While [training](Modes::training) it uses the batch's statistics, and moves the running ones.
    #[track_caller]
    pub fn forward(&self, input: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        const NAME: &str = "batch_norm";
        const GRADIENT: &str = "batch_norm_gradient";
        let (momentum, epsilon, dtype) = (self.momentum, self.epsilon, input.dtype());
        let channels = self.running_mean.shape().iter().product();
        require!(input, NAME, dtype.is_float(), "needs floats, not {dtype}");
        require!(input, NAME, (0.0..=1.0).contains(&momentum), "momentum is {momentum}, outside 0 to 1");
        require!(
            input,
            NAME,
            epsilon.is_finite() && epsilon >= 0.0,
            "epsilon is {epsilon}, which is negative or not finite"
        );
        require!(
            input,
            NAME,
            input.rank() == 4 && input.shape()[1] == channels,
            "expected [batch, {channels}, height, width], found shape {:?}",
            input.shape()
        );
        for shape in [weight.shape(), bias.shape(), self.running_variance.shape()] {
            require!(
                input,
                NAME,
                shape == [channels],
                "a vector of shape {shape:?} does not fit {channels} channels"
            );
        }
        if !Modes::current().training || input.is_empty() {
            let scale = self.running_variance.get()?.add(epsilon)?.rsqrt()?.mul(weight)?;
            let centred = input.cast(DType::F32)?.sub(per_channel(&self.running_mean.get()?)?)?;
            return centred.mul(per_channel(&scale)?)?.add(per_channel(bias)?)?.cast(dtype);
        }

        let input = input.channels_last(dtype)?;
        let weight = weight.laid_out_as(&View::dense(DType::F32, &[channels])?)?;
        let running = [&self.running_mean, &self.running_variance];
        let [statistics @ .., new_mean, new_variance] = apply_n::<5>(
            Statistics { epsilon: epsilon as f32, momentum: momentum as f32 },
            &[&input, &weight, &running[0].get()?, &running[1].get()?],
        )?;
        let provisional = transaction::provisional(&running)?;
        running[0].assign(&new_mean)?;
        running[1].assign(&new_variance)?;
        let (mean, scale) = (per_channel(&statistics[0])?, per_channel(&statistics[2])?);
        let operands = [&input, &mean, &scale, &per_channel(bias)?];
        let mut output = [map(NAME, operands, dtype, |[x, mean, scale, bias]| (x - mean) * scale + bias)?];
        attach(&mut output, &[&input, &weight, bias], move |back| {
            let _while_the_graph_lives = &provisional;
            let Some(gradient) = &back.gradients[0] else { return Ok(Vec::new()) };
            let (gradient, input) = (gradient.channels_last(dtype)?, &back.inputs[0]);
            let (sums, inverse) = ((Combine::Sum, &[0, 2, 3][..]), per_channel(&statistics[1])?);
            let weight = reduce(
                GRADIENT,
                [&gradient, input, &mean, &inverse],
                DType::F32,
                sums,
                |[g, x, mean, inverse]| g * (x - mean) * inverse,
            )?;
            let (bias, share) = (
                gradient.reduced(GRADIENT, sums.0, sums.1, DType::F32)?,
                channels as f64 / input.len() as f64,
            );
            let slope =
                map(GRADIENT, [&weight, &inverse], DType::F32, |[weight, inverse]| weight * inverse * share)?;
            let operands = [&gradient, input, &mean, &scale, &bias, &slope];
            let input = back.needed[0].then(|| {
                map(NAME, operands, dtype, |[g, x, mean, scale, total, slope]| {
                    (g - total * share - (x - mean) * slope) * scale
                })
            });
            Ok(vec![input.transpose()?, Some(weight.flatten(0)?), Some(bias.flatten(0)?)])
        });
        let [output] = output;
        Ok(output)
    }
}
