//! Low-rank adaptation (LoRA) of a linear layer.

use hotloop_hl::ensure;

use super::{Dropout, Linear, default_init};
use crate::{DType, Param, Params, Result, Tensor};

/// A [`Linear`] layer plus a trainable change of low rank: `base(x) + scale * B(A(dropout(x)))`.
///
/// `lora_A.weight` is `[rank, inputs]` and `lora_B.weight` is `[outputs, rank]`, as `peft` has them. `B` starts at zero,
/// so the layer starts as its base. Freeze that, or make it part of a [base model](Params::as_base).
///
/// ```
/// use hotloop::{Linear, Lora, Params, Precision, Tensor};
///
/// let params = Params::new(Precision::F32);
/// let base = Linear::new(params.at("head"), 8, 3)?;
/// params.set_frozen(true);
/// let layer = Lora::new(params.at("head"), base, 2)?.scale(2.0);
/// assert_eq!(layer.forward(&Tensor::normal([5, 8], 0.0, 1.0)?)?.shape(), [5, 3]);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lora {
    params: Params,
    base: Linear,
    a: Param,
    b: Param,
    scale: f64,
    dropout: Option<Dropout>,
}

impl Lora {
    /// Adapts `base` with a change of `rank`, at a scale of 1 and with no dropout.
    #[track_caller]
    pub fn new(params: Params, base: Linear, rank: usize) -> Result<Lora> {
        crate::check("lora", || {
            ensure!(rank > 0, "the rank is 0");
            let &[outputs, inputs] = base.weight().shape() else {
                return Err(hotloop_hl::error!(Invalid, "{:?} is not a matrix", base.weight()));
            };
            let a = params.shaped("lora_A.weight", &[rank, inputs], |shape| default_init(shape, inputs))?;
            let b =
                params.shaped("lora_B.weight", &[outputs, rank], |shape| Tensor::zeros(shape, DType::F32))?;
            Ok(Lora { params, base, a, b, scale: 1.0, dropout: None })
        })
    }

    /// Sets what the change is multiplied by. In `peft`'s terms that is `lora_alpha` over the rank.
    #[must_use]
    pub fn scale(self, scale: f64) -> Lora {
        Lora { scale, ..self }
    }

    /// Applies `dropout` to the change's input.
    #[must_use]
    pub fn dropout(self, dropout: Dropout) -> Lora {
        Lora { dropout: Some(dropout), ..self }
    }

    /// The layer that is adapted.
    pub fn base(&self) -> &Linear {
        &self.base
    }

    /// The f32 weight of a plain layer that computes the same.
    #[track_caller]
    pub fn merged_weight(&self) -> Result<Tensor> {
        self.base.weight().master()?.scaled_add(1.0, &self.b.master()?.matmul(&self.a.master()?)?, self.scale)
    }

    /// Applies the layer to `[..., inputs]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let change = {
            let _scope = self.params.at("lora").scope();
            let dropped = self.dropout.map(|dropout| dropout.forward(input)).transpose()?;
            // Scaled where it is narrow.
            self.b.linear(&self.a.linear(dropped.as_ref().unwrap_or(input), None)?.mul(self.scale)?, None)?
        };
        // The large matmul comes last, so that the sum can be its epilogue.
        self.base.forward(input)?.add(change)
    }
}
