//! The KV cache: one layer's keys and values of the positions so far.

use hotloop::{DType, Result, State, Tensor};

/// The keys and the values, each `[batch, key heads, capacity, head size]`. Entries beyond a sequence's position are
/// finite, and causal attention hides them.
#[derive(Clone)]
pub struct LayerCache([State; 2]);

impl LayerCache {
    pub fn new(shape: [usize; 4], dtype: DType) -> Result<LayerCache> {
        Ok(LayerCache([State::zeros(shape, dtype)?, State::zeros(shape, dtype)?]))
    }

    /// Starts anew with the keys and values of whole prompts.
    pub fn fill(&self, prompts: [&Tensor; 2]) -> Result<()> {
        let fill = |(state, own): (&State, &Tensor)| {
            state.assign(&own.pad(2, [0, state.shape()[2] - own.size(2)?], 0)?)
        };
        self.0.iter().zip(prompts).try_for_each(fill)
    }

    /// Stores one key and value of each sequence at its entry of `positions`, and returns all.
    pub fn append(&self, new: [&Tensor; 2], positions: &Tensor) -> Result<[Tensor; 2]> {
        let (batch, capacity) = (positions.len(), self.0[0].shape()[2]);
        let is_new =
            Tensor::arange(capacity, DType::I64)?.unsqueeze(1)?.eq(positions.reshape([batch, 1, 1, 1])?)?;
        let append = |index: usize| -> Result<Tensor> {
            let all = is_new.select(new[index], self.0[index].get()?)?;
            self.0[index].assign(&all).map(|()| all)
        };
        Ok([append(0)?, append(1)?])
    }
}
