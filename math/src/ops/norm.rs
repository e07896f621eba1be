//! Layer norm and RMS norm, over the last axis, and group norm, over channels.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::Combine;
use hotloop_kernels::ops::norm::{RowNorm, RowNormBackward};

use crate::Tensor;
use crate::dispatch::apply_n;
use crate::formula::{map, reduce};
use crate::tensor::require;

impl Tensor {
    /// Gives the last axis mean 0 and variance 1, then multiplies by `weight` and adds `bias`, which are
    /// vectors of its size. `epsilon` is added to the variance. The result keeps this tensor's type.
    #[track_caller]
    pub fn layer_norm(&self, weight: Option<&Tensor>, bias: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
        self.row_norm("layer_norm", RowNorm { centred: true, epsilon: epsilon as f32 }, [weight, bias])
    }

    /// Divides the last axis by its root mean square, then multiplies by `weight`, a vector of its size.
    /// `epsilon` is added to the mean square. The result keeps this tensor's type.
    #[track_caller]
    pub fn rms_norm(&self, weight: Option<&Tensor>, epsilon: f64) -> Result<Tensor> {
        self.row_norm("rms_norm", RowNorm { centred: false, epsilon: epsilon as f32 }, [weight, None])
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
        const NAME: &str = "group_norm";
        let shape = self.shape();
        require!(self, NAME, self.dtype().is_float(), "needs floats, not {}", self.dtype());
        self.check_epsilon(NAME, epsilon as f32)?;
        let fits = self.rank() >= 2 && groups > 0 && shape[1].is_multiple_of(groups);
        require!(
            self,
            NAME,
            fits,
            "expected [batch, channels, ...] in {groups} groups, found shape {shape:?}"
        );
        for found in weight.into_iter().chain(bias).map(Tensor::shape) {
            let fits = found == &shape[1..2];
            require!(self, NAME, fits, "shape {shape:?} does not fit a weight or bias of shape {found:?}");
        }
        let grouped = self.unflatten(1, [groups, shape[1] / groups])?;
        let mut normed =
            grouped.standardised(NAME, Vec::from_iter(2..grouped.rank()), epsilon)?.reshape(shape)?;
        let per_channel = [&shape[1..2], &vec![1; self.rank() - 2]].concat();
        if let Some(weight) = weight {
            normed = normed.mul(weight.reshape(&per_channel)?)?;
        }
        if let Some(bias) = bias {
            normed = normed.add(bias.reshape(&per_channel)?)?;
        }
        normed.cast(self.dtype())
    }

    /// The f32 values with mean 0 and variance 1 over `axes`, whatever the layout.
    #[track_caller]
    fn standardised(&self, name: &'static str, axes: Vec<usize>, epsilon: f64) -> Result<Tensor> {
        if self.is_empty() {
            return self.cast(DType::F32);
        }
        let (pivot, means) = (self.pivot(&axes)?, (Combine::Mean, &axes[..]));
        // The mean is the pivot plus this offset: more digits than one f32 has.
        let offset = reduce(name, [self, &pivot], DType::F32, means, |[x, pivot]| x - pivot)?;
        let shrink = match RowNorm::shrink(epsilon as f32, self.len() / pivot.len()) {
            Some(shrink) => Tensor::full_on(self.device(), &[], shrink.into(), DType::F32)?,
            None => reduce(name, [self, &pivot], DType::F32, (Combine::Min, &axes), |[x, pivot]| {
                1.0 / (x - pivot).abs().max(epsilon.sqrt().max(f32::MIN_POSITIVE.into()))
            })?,
        };
        let variance = reduce(
            name,
            [self, &pivot, &offset, &shrink],
            DType::F32,
            means,
            |[x, pivot, offset, shrink]| {
                let shrunk = (x - pivot - offset) * shrink;
                shrunk * shrunk
            },
        )?;
        let scale = map(name, [&variance, &shrink], DType::F32, |[variance, shrink]| {
            RowNorm::scale(variance, shrink, epsilon as f32)
        })?;
        let normed = map(name, [self, &pivot, &offset, &scale], DType::F32, |[x, pivot, offset, scale]| {
            (x - pivot - offset) * scale
        })?;
        Ok(normed.with_gradient(&[self], move |back, _| {
            let (g, y, means) = (back.gradient, back.output, (Combine::Mean, &axes[..]));
            let slope = reduce(name, [g], DType::F32, means, |[g]| g)?;
            let product = reduce(name, [g, y], DType::F32, means, |[g, y]| g * y)?;
            map(
                name,
                [g, y, &slope, &product, &scale],
                back.inputs[0].dtype(),
                |[g, y, slope, product, scale]| (g - slope - y * product) * scale,
            )
        }))
    }

    #[track_caller]
    fn check_epsilon(&self, name: &str, epsilon: f32) -> Result<()> {
        let fits = (0.0..f32::INFINITY).contains(&epsilon);
        require!(self, name, fits, "epsilon is {epsilon}; it must be finite and not negative");
        Ok(())
    }

    #[track_caller]
    fn row_norm(&self, name: &'static str, op: RowNorm, vectors: [Option<&Tensor>; 2]) -> Result<Tensor> {
        require!(self, name, self.rank() > 0, "a scalar has no axis to normalise");
        self.check_epsilon(name, op.epsilon)?;
        let (mut inputs, width) = (vec![self.as_rows()?], &self.shape()[self.rank() - 1..]);
        for (vector, absent) in vectors.into_iter().zip([1, 0]) {
            let found = vector.map_or(width, Tensor::shape);
            require!(
                self,
                name,
                found == width,
                "shape {:?} does not fit a weight or bias of shape {found:?}",
                self.shape()
            );
            inputs.push(match vector {
                Some(vector) => vector.cast(DType::F32)?.contiguous()?,
                None => Tensor::full_on(self.device(), width, absent.into(), DType::F32)?,
            });
        }
        let inputs = Vec::from_iter(&inputs);
        let [normed, means, residues, scales] = apply_n(op, &inputs)?;
        let normed = normed.with_gradient(&inputs, move |back, index| match index {
            0 => {
                let gradient = back.gradient.contiguous()?;
                let operands = [&back.inputs[0], &back.inputs[1], &means, &residues, &scales, &gradient];
                apply_n(RowNormBackward { centred: op.centred }, &operands).map(|[gradient]| gradient)
            }
            1 if RowNorm::needs_residue(op.centred, back.output.dtype()) => {
                let operands = [back.gradient, &back.inputs[0], &means, &residues, &scales];
                map(name, operands, DType::F32, |[g, x, mean, residue, scale]| {
                    g * ((x - mean - residue) * scale)
                })
            }
            1 => {
                let operands = [back.gradient, &back.inputs[0], &means, &scales];
                map(name, operands, DType::F32, |[g, x, mean, scale]| g * ((x - mean) * scale))
            }
            _ => Ok(back.gradient.clone()),
        });
        normed.reshape(self.shape())
    }
}
