//! The dropout layer.

use crate::{Modes, Result, Tensor};

/// In training, zeroes each element with some probability and scales the others. In evaluation it does nothing.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    probability: f64,
}

impl Dropout {
    /// A layer that zeroes elements with `probability`, from 0 to 1.
    #[track_caller]
    pub fn new(probability: f64) -> Result<Dropout> {
        crate::check("dropout", || {
            hotloop_hl::ensure!(
                (0.0..=1.0).contains(&probability),
                "the probability is {probability}, outside 0 to 1"
            );
            Ok(Dropout { probability })
        })
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        input.dropout(if Modes::current().training { self.probability } else { 0.0 })
    }
}
