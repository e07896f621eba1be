//! The graphs that cuDNN's fused attention engines recognise, and the process's cache of their plans.
//!
//! The engines match operation by operation, so even a product with 1 has to stay.

use std::sync::Arc;

use hotloop_hl::{Device, Result, error};

use super::Sizes;
use super::graph::{Compiled, Extents, Graph, Layout, Value};
use crate::cache::{Cache, or_refusal};
use crate::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_FLOAT as F32, CUDNN_DATA_INT32};
use crate::cudnn::sys::cudnnPointwiseMode_t::*;
use crate::cudnn::sys::cudnnReduceTensorOp_t::{
    CUDNN_REDUCE_TENSOR_ADD as SUM, CUDNN_REDUCE_TENSOR_MAX as MAX,
};
use crate::cudnn::{Handle, data_type};

/// The tensors in device memory. The first [`STRIDED`] are `[batch, heads, positions, size]`.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    Q,
    K,
    V,
    Output,
    OutputGradient,
    QGradient,
    KGradient,
    VGradient,
    /// Dense f32, one for each query.
    Stats,
    /// What is added to each key's scores, in rows of [`bias_stride`].
    Bias,
    /// Scratch, as large as the statistics.
    Means,
    /// For each item of the batch, an i32: the number of queries, and that of keys. See [`needs_lengths`].
    QueryLengths,
    KeyLengths,
    /// Zeroed scratch: an f32 for each element of the queries.
    Sums,
}

pub(super) const STRIDED: usize = Slot::Stats as usize;
pub(super) const SLOTS: usize = Slot::Sums as usize + 1;

/// The elements between rows of the bias, which keep each row aligned.
pub(super) fn bias_stride(keys: usize) -> usize {
    keys.next_multiple_of(128)
}

/// Whether the backward pass needs cuDNN's padding mask, though nothing is padded.
///
/// Without one, the places past the end of the last tile of keys score 0. Their weights, `exp(0 - statistic)`, overflow
/// once the real scores are all under -89, or about -11 in f16, and make the gradient NaN. A causal mask hides them
/// already, unless there are more queries than keys. cuDNN 9.26 is reported to do the same beside a single query.
pub(super) fn needs_lengths(Sizes { queries, keys, .. }: Sizes, causal: bool) -> bool {
    queries == 1 || !keys.is_multiple_of(128) && (!causal || queries > keys)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    Forward,
    /// Adds up the queries' gradient with atomics.
    Backward,
    /// Keeps the gradient of every score in the workspace instead.
    DeterministicBackward,
}

/// All that a plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub device: Device,
    pub pass: Pass,
    pub sizes: Sizes,
    pub causal: bool,
    /// The bits of an f32.
    pub scale: u32,
    pub strides: [[usize; 4]; STRIDED],
}

impl Problem {
    /// The plan, or cuDNN's refusal.
    pub fn plan(&self, handle: &Handle) -> Result<Arc<Compiled>> {
        static PLANS: Cache<Problem, Result<Arc<Compiled>>> = Cache::new("plans for attention", 1024);
        let compile = || {
            log::debug!("planning {self:?}");
            let graph = if self.pass == Pass::Forward { self.forward() } else { self.backward() };
            let plan = graph.and_then(|graph| graph.compile(handle, self.pass != Pass::Backward));
            let pass = if self.pass == Pass::Forward { "forward" } else { "backward" };
            Ok(or_refusal(self.device, plan.map(Arc::new))?
                .map_err(|why| error!(Unavailable, "cuDNN refuses the {pass} pass: {}", why.message())))
        };
        PLANS.get(*self, compile)?
    }

    fn layout(&self, slot: Slot) -> Layout {
        let Sizes { batch, heads, key_heads, queries, keys, size, .. } = self.sizes;
        let shape = match slot {
            Slot::K | Slot::V | Slot::KGradient | Slot::VGradient => [batch, key_heads, keys, size],
            Slot::Q | Slot::Output | Slot::OutputGradient | Slot::QGradient => [batch, heads, queries, size],
            Slot::Stats | Slot::Means => return Layout::dense([batch, heads, queries, 1]),
            Slot::QueryLengths | Slot::KeyLengths => return Layout::dense([batch, 1, 1, 1]),
            Slot::Sums => return Layout::dense([batch, heads, queries, size]),
            Slot::Bias => {
                // cuDNN 9.14 accepts a query axis of size 1 too, but then its gradients are wrong.
                let row = bias_stride(keys);
                return Layout { shape: [batch, 1, queries, keys], strides: [row, row, 0, 1] };
            }
        };
        Layout { shape, strides: self.strides[slot as usize] }
    }

    fn real(&self, graph: &mut Graph, slot: Slot) -> Result<Value> {
        let of = match slot {
            Slot::Stats | Slot::Means | Slot::Sums => F32,
            Slot::QueryLengths | Slot::KeyLengths => CUDNN_DATA_INT32,
            _ => data_type(self.sizes.dtype),
        };
        graph.real(slot as usize, of, self.layout(slot))
    }

    fn transposed(&self, graph: &mut Graph, slot: Slot) -> Result<Value> {
        graph.real(slot as usize, data_type(self.sizes.dtype), self.layout(slot).transposed())
    }

    fn scores(
        &self,
        graph: &mut Graph,
        q: Value,
        kt: Value,
        extents: Extents,
        scale: Value,
    ) -> Result<Value> {
        let products = graph.product(q, kt, extents, F32)?;
        let scores = graph.map(CUDNN_POINTWISE_MUL, &[products, scale])?;
        if !self.sizes.padded {
            return Ok(scores);
        }
        let bias = self.real(graph, Slot::Bias)?;
        graph.map(CUDNN_POINTWISE_ADD, &[scores, bias])
    }

    fn masked(&self, graph: &mut Graph, x: Value) -> Result<Value> {
        if !self.causal {
            return Ok(x);
        }
        let positions = [graph.positions(x, 2)?, graph.positions(x, 3)?];
        let allowed = graph.test(CUDNN_POINTWISE_CMP_GE, &positions)?;
        graph.only(x, allowed)
    }

    /// `x` behind the padding mask, if there are `lengths` of the queries and the keys.
    fn within(graph: &mut Graph, x: Value, lengths: [Option<Value>; 2]) -> Result<Value> {
        let [Some(queries), Some(keys)] = lengths else { return Ok(x) };
        let (query, key) = (graph.positions(x, 2)?, graph.positions(x, 3)?);
        let each = [
            graph.test(CUDNN_POINTWISE_CMP_LT, &[query, queries])?,
            graph.test(CUDNN_POINTWISE_CMP_LT, &[key, keys])?,
        ];
        let allowed = graph.test(CUDNN_POINTWISE_LOGICAL_AND, &each)?;
        graph.only(x, allowed)
    }

    fn forward(&self) -> Result<Graph> {
        let mut built = Graph::default();
        let graph = &mut built;
        let (q, kt, v) =
            (self.real(graph, Slot::Q)?, self.transposed(graph, Slot::K)?, self.real(graph, Slot::V)?);
        let (output, stats) = (self.real(graph, Slot::Output)?, self.real(graph, Slot::Stats)?);
        let scale = graph.constant(f32::from_bits(self.scale))?;

        let scores = self.scores(graph, q, kt, [None; 3], scale)?;
        let scores = self.masked(graph, scores)?;
        let max = graph.reduce_rows(MAX, scores)?;
        let shifted = graph.map(CUDNN_POINTWISE_SUB, &[scores, max])?;
        let exponentials = graph.map(CUDNN_POINTWISE_EXP, &[shifted])?;
        let total = graph.reduce_rows(SUM, exponentials)?;
        let log_total = graph.map(CUDNN_POINTWISE_LOG, &[total])?;
        graph.map_into(CUDNN_POINTWISE_ADD, &[max, log_total], stats)?;
        let weights = graph.inner(data_type(self.sizes.dtype), scores.layout.shape)?;
        graph.map_into(CUDNN_POINTWISE_DIV, &[exponentials, total], weights)?;
        graph.product_into(weights, v, [None; 3], output)?;
        Ok(built)
    }

    /// Writes the transpose of `weights` times `rows` to `slot`, summed over the heads of each group.
    fn per_key(
        &self,
        graph: &mut Graph,
        weights: Value,
        rows: Value,
        extents: Extents,
        slot: Slot,
    ) -> Result<Value> {
        let narrow = data_type(self.sizes.dtype);
        let (weights, out) = (graph.transpose(weights, narrow)?, self.real(graph, slot)?);
        if self.sizes.group() == 1 {
            return graph.product_into(weights, rows, extents, out);
        }
        let each_head = graph.product(weights, rows, extents, narrow)?;
        graph.reduce_into(SUM, each_head, out)
    }

    fn backward(&self) -> Result<Graph> {
        let mut built = Graph::default();
        let graph = &mut built;
        let (q, kt, vt) =
            (self.real(graph, Slot::Q)?, self.transposed(graph, Slot::K)?, self.transposed(graph, Slot::V)?);
        let (output, gradient) = (self.real(graph, Slot::Output)?, self.real(graph, Slot::OutputGradient)?);
        let (stats, means) = (self.real(graph, Slot::Stats)?, self.real(graph, Slot::Means)?);
        let (scale, one) = (graph.constant(f32::from_bits(self.scale))?, graph.constant(1.0)?);
        let mut lengths =
            |slot| needs_lengths(self.sizes, self.causal).then(|| self.real(graph, slot)).transpose();
        let (queries, keys) = (lengths(Slot::QueryLengths)?, lengths(Slot::KeyLengths)?);

        let terms = graph.map(CUDNN_POINTWISE_MUL, &[gradient, output])?;
        let dots = graph.reduce_rows(SUM, terms)?;
        graph.map_into(CUDNN_POINTWISE_MUL, &[dots, one], means)?;

        let scores = self.scores(graph, q, kt, [queries, keys, None], scale)?;
        let logs = graph.map(CUDNN_POINTWISE_SUB, &[scores, stats])?;
        let logs = Self::within(graph, logs, [queries, keys])?;
        let logs = self.masked(graph, logs)?;
        let weights = graph.map(CUDNN_POINTWISE_EXP, &[logs])?;
        self.per_key(graph, weights, gradient, [keys, None, queries], Slot::VGradient)?;

        let slopes = graph.product(gradient, vt, [queries, keys, None], F32)?;
        let slopes = graph.map(CUDNN_POINTWISE_SUB, &[slopes, means])?;
        let slopes = graph.map(CUDNN_POINTWISE_MUL, &[slopes, weights])?;
        let slopes = graph.map(CUDNN_POINTWISE_MUL, &[slopes, scale])?;
        self.per_key(graph, slopes, q, [keys, None, queries], Slot::KGradient)?;

        let k = graph.transpose(kt, F32)?;
        let dq = self.real(graph, Slot::QGradient)?;
        if self.pass == Pass::DeterministicBackward {
            graph.product_into(slopes, k, [queries, None, keys], dq)?;
        } else {
            let sums = self.real(graph, Slot::Sums)?;
            graph.product_into(slopes, k, [queries, None, keys], sums)?;
            graph.map_into(CUDNN_POINTWISE_IDENTITY, &[sums], dq)?;
        }
        Ok(built)
    }
}
