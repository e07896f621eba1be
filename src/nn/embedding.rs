//! The embedding layer.

use crate::{Param, Params, Result, Tensor};

/// Looks integers up in a `[count, width]` table. Its gradient repeats bit for bit.
#[derive(Clone, Debug)]
pub struct Embedding {
    params: Params,
    weight: Param,
}

impl Embedding {
    /// A table of `count` rows, drawn from the standard normal distribution.
    #[track_caller]
    pub fn new(params: Params, count: usize, width: usize) -> Result<Embedding> {
        let weight = params.shaped("weight", &[count, width], |shape| Tensor::normal(shape, 0.0, 1.0))?;
        Ok(Embedding { params, weight })
    }

    /// The table.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The row of each of `ids`, along a new last axis.
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let _scope = self.params.scope();
        self.weight.rows(ids)
    }
}
