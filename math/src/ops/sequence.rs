//! Reductions over padded sequences of different lengths.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::{Builder, Combine};
use hotloop_kernels::ops::indices::CheckIndices;

use crate::Tensor;
use crate::dispatch::apply_n;
use crate::formula::{Formula, map, reduce};
use crate::tensor::require;

impl Tensor {
    /// From `[batch, steps, ...]` floats, the `[batch, ...]` largest values over the first `lengths[b]` steps of
    /// each sequence. An empty sequence gives 0, and ties share the gradient.
    ///
    /// A length outside `0..=steps` is an error at the next host read or wait, and the update is skipped.
    ///
    /// ```
    /// # use hotloop_math::Tensor;
    /// let padded = Tensor::from_slice(&[1.0f32, 2.0, 9.0, 3.0, 4.0, 5.0], [2, 3])?;
    /// let lengths = Tensor::from_slice(&[2i64, 3], [2])?;
    /// assert_eq!(padded.sequence_max(&lengths)?.to_vec::<f32>()?, [2.0, 5.0]);
    /// assert_eq!(padded.sequence_mean(&lengths)?.to_vec::<f32>()?, [1.5, 4.0]);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn sequence_max(&self, lengths: &Tensor) -> Result<Tensor> {
        const NAME: &str = "sequence_max";
        let (lengths, within) = self.check_lengths(NAME, lengths)?;
        if self.shape()[1] == 0 {
            return self.sum_over(1)?.cast(self.dtype());
        }
        let largest = reduce(NAME, [self, &within], self.dtype(), (Combine::Max, &[1]), |[x, within]| {
            within.select(x, f64::NEG_INFINITY)
        })?;
        let result =
            map(NAME, [&largest, &lengths], self.dtype(), |[largest, len]| len.select(largest, 0.0))?;
        // The padding takes no share, even where the largest value is -inf.
        let result = result.with_gradient(&[self], move |back, _| {
            let x = &back.inputs[0];
            let wins = map(NAME, [x, back.output, &within], DType::Bool, |[x, y, within]| x.eq(y) * within)?;
            let operands = [&wins, back.gradient, &wins.sum_as(&[1], DType::F32)?];
            map(NAME, operands, x.dtype(), |[wins, g, ties]| wins.select(g / ties, 0.0))
        });
        result.reading_data().squeeze(1)
    }

    /// As [`sequence_max`](Tensor::sequence_max), for the f32 mean. An empty sequence gives 0.
    #[track_caller]
    pub fn sequence_mean(&self, lengths: &Tensor) -> Result<Tensor> {
        const NAME: &str = "sequence_mean";
        let (lengths, within) = self.check_lengths(NAME, lengths)?;
        // Dividing the terms by a power of two is exact, and their sum then cannot overflow.
        let shrink = 1.0 / self.shape()[1].next_power_of_two() as f64;
        let sum = reduce(NAME, [self, &within], DType::F32, (Combine::Sum, &[1]), |[x, within]| {
            within.select(x * shrink, 0.0)
        })?;
        let mean = map(NAME, [&sum, &lengths], DType::F32, |[sum, len]| sum / (len.max(1) * shrink))?;
        let mean = mean.with_gradient(&[self], move |back, _| {
            let x = &back.inputs[0];
            map(NAME, [back.gradient, &lengths, &within], x.dtype(), |[g, len, within]| {
                within.select(g / len, 0.0)
            })
        });
        mean.reading_data().squeeze(1)
    }

    /// For these `[batch, steps, ...]` sequences: their checked lengths as `[batch, 1, 1...]`, and whether each
    /// step is within its sequence as `[batch, steps, 1...]`.
    #[track_caller]
    pub(crate) fn check_lengths(&self, name: &'static str, lengths: &Tensor) -> Result<(Tensor, Tensor)> {
        require!(self, name, self.dtype().is_float(), "needs floats, not {}", self.dtype());
        require!(self, name, lengths.dtype().is_integer(), "lengths are integers, not {}", lengths.dtype());
        require!(
            self,
            name,
            self.rank() >= 2 && lengths.shape() == &self.shape()[..1],
            "[batch, steps, ...] sequences of shape {:?} do not fit lengths of shape {:?}",
            self.shape(),
            lengths.shape()
        );
        require!(self, name, lengths.device() == self.device(), "the lengths are on {}", lengths.device());
        let (steps, mut shape) = (self.shape()[1], vec![1; self.rank()]);
        shape[0] = lengths.len();
        let message = "length {1} of sequence {0} is outside 0..={2}";
        let check = CheckIndices { name, message, bound: steps, inclusive: true, ignore: None };
        let [lengths, _] = apply_n(check, &[&lengths.as_indices()?])?;
        let lengths = lengths.maximum(0)?.reshape(&shape)?;
        shape[1] = steps;
        let builder = Builder::new();
        let mut formula = Formula::new(name, &builder, &shape, self.device());
        let within = formula.input(&lengths)?.gt(formula.position(1)?);
        let within = formula.run(within, DType::Bool)?;
        Ok((lengths, within))
    }
}
