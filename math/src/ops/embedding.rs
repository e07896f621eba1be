//! Looking tokens up in a table that has a row for padding.

use hotloop_hl::Result;

use crate::Tensor;
use crate::tensor::require;

impl Tensor {
    /// As [`gather_rows`](Tensor::gather_rows) of this `[count, width]` table, but the row `padding_idx` gets no gradient.
    #[track_caller]
    pub fn embedding(&self, ids: &Tensor, padding_idx: Option<usize>) -> Result<Tensor> {
        let ([count, _], rows) = (self.dims()?, self.gather_rows(ids)?);
        let Some(padding) = padding_idx else { return Ok(rows) };
        require!(self, "embedding", padding < count, "the padding's row is {padding}, outside 0..{count}");
        let is_padding = ids.eq(padding)?.unsqueeze(-1)?;
        Ok(rows.detach().with_gradient(&[&rows], move |back, _| is_padding.select(0.0, back.gradient)))
    }
}
