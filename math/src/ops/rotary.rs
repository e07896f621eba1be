//! Rotary position embeddings (RoPE).

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::Builder;

use crate::Tensor;
use crate::formula::{Formula, map};
use crate::tensor::require;

impl Tensor {
    /// Rotates the last axis by angles that grow with `positions`, which broadcast to the axes before it.
    ///
    /// As in Llama's published weights, element `i` is paired with element `i + size / 2`, and turned by
    /// `position * base^(-2 i / size)`; `base` is usually 10000. For `[batch, heads, len, size]`, the positions
    /// are `Tensor::arange(len, DType::I64)`.
    #[track_caller]
    pub fn rotary(&self, positions: &Tensor, base: f64) -> Result<Tensor> {
        let size = self.size(-1)?;
        require!(
            self,
            "rotary",
            self.dtype().is_float() && size % 2 == 0,
            "needs floats with an even last axis, not {self:?}"
        );
        require!(
            self,
            "rotary",
            base > 0.0 && (base as f32).is_normal(),
            "the base is {base:?}; it must be a finite f32 above 0"
        );
        let rows = &self.shape()[..self.rank() - 1];
        positions.view.broadcast_to(rows).map_err(self.blame("rotary"))?;

        let pairs = Tensor::arange_on(self.device(), size / 2, DType::F32)?;
        let rates =
            map("rotary", [&pairs], DType::F32, |[pair]| (pair * 0.0 + base).pow(pair * -2.0 / size as f64))?;
        let angles = positions
            .detach()
            .cast(DType::F32)?
            .reshape([positions.shape(), &[1, 1]].concat())?
            .mul(rates)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let turned = self.turned(&cos, &sin, 1.0)?;
        Ok(turned.with_gradient(&[self], move |back, _| back.gradient.turned(&cos, &sin, -1.0)))
    }

    #[track_caller]
    fn turned(&self, cos: &Tensor, sin: &Tensor, direction: f64) -> Result<Tensor> {
        let (rows, size) = self.shape().split_at(self.rank() - 1);
        let halves = self.detach().reshape([rows, &[2, size[0] / 2]].concat())?;
        let (first, second) = (halves.slice(-2, ..1)?, halves.slice(-2, 1..)?);
        let builder = Builder::new();
        let mut formula = Formula::new("rotary", &builder, halves.shape(), self.device());
        let own = formula.input(&halves)?;
        let partner =
            formula.position(rows.len())?.eq(0).select(-formula.input(&second)?, formula.input(&first)?);
        let turned = own * formula.input(cos)? + partner * formula.input(sin)? * direction;
        formula.run(turned, self.dtype())?.reshape(self.shape())
    }
}
