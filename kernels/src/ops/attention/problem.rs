//! What an attention is asked for: its settings, its optional inputs and its sizes.

use hotloop_hl::{Result, ensure, error};

use crate::{DType, View};

/// How results lie in memory: `[batch, position, head, size]`.
pub(super) const ORDER: [usize; 4] = [0, 2, 1, 3];

/// The inputs of the backward pass that come before those of the forward pass.
pub(super) const SAVED: usize = 3;

/// Positions fit in an i32 with room for an offset and a window, which count as no more than twice this.
pub(super) const LONGEST: usize = 1 << 28;

/// The kernels of a GPU, fastest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum AttentionKernel {
    /// wgmma and TMA, on compute capability 9.0.
    #[default]
    Hopper,
    /// `mma.sync`, on compute capability 8.0 and later.
    Ampere,
    /// f32 arithmetic with no tensor cores: for any card, type and head size.
    Simt,
}

/// The inputs that may follow the queries, keys and values, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extras<T> {
    /// Dense bool `[batch, keys]`: which keys are real.
    pub padding: Option<T>,
    /// Dense i64 `[batch, keys]`. A run of equal ids is a document, and no query attends outside its own.
    pub documents: Option<T>,
    /// Dense i64 `[]` or `[batch]`: the position of query 0 among the keys.
    pub offsets: Option<T>,
    /// Bool `[batch, heads, queries, keys]`, where any size may be 1: which scores count.
    pub mask: Option<T>,
    /// Shaped as a mask, in f32 or the queries' type. It is added to the scores.
    pub bias: Option<T>,
    /// Dense i64 `[2]`: the seed and the position of the dropout's random numbers.
    pub generator: Option<T>,
}

impl<T> Default for Extras<T> {
    fn default() -> Self {
        Extras { padding: None, documents: None, offsets: None, mask: None, bias: None, generator: None }
    }
}

impl<T> Extras<T> {
    /// Those that are there.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.padding, &self.documents, &self.offsets, &self.mask, &self.bias, &self.generator]
            .into_iter()
            .flatten()
    }

    /// With the next of `values` in place of each that is there.
    pub fn filled<U>(&self, values: impl IntoIterator<Item = U>) -> Extras<U> {
        let mut values = values.into_iter();
        let mut next = |own: &Option<T>| own.as_ref().and_then(|_| values.next());
        Extras {
            padding: next(&self.padding),
            documents: next(&self.documents),
            offsets: next(&self.offsets),
            mask: next(&self.mask),
            bias: next(&self.bias),
            generator: next(&self.generator),
        }
    }
}

/// From `[batch, heads, positions, size]` queries, keys and values, and the [`Extras`]: the result, and f32
/// `[batch, heads, queries, 2]` statistics. Nothing is empty.
///
/// A score is scaled, soft-capped, biased and masked, in that order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Whether a query attends to no key after its own position.
    pub causal: bool,
    /// A sliding window: a query attends to no key that is further than this from its own position.
    pub reach: Option<usize>,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// Scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// With a generator: the share of weights that is dropped, in 65,536ths.
    pub dropped: u32,
    /// Which inputs there are.
    pub extras: Extras<()>,
    /// No GPU kernel that comes before this one is used.
    pub kernel: AttentionKernel,
}

impl Attention {
    /// How many random numbers dropout sets aside. Each 16 x 16 square of scores takes 32 Philox blocks of four, and the
    /// first of those begins at a multiple of four.
    pub fn draws([batch, heads, queries, keys]: [usize; 4]) -> usize {
        [queries.div_ceil(16), keys.div_ceil(16), 128]
            .into_iter()
            .fold(batch * heads, usize::wrapping_mul)
            .wrapping_add(3)
    }

    /// What the weights that dropout keeps are multiplied by.
    pub(super) fn keep_scale(&self) -> f32 {
        if self.dropped < 1 << 16 { 65536.0 / (65536 - self.dropped) as f32 } else { 0.0 }
    }
}

/// From the result, the statistics, the result's gradient (laid out as the result) and then the inputs of
/// an [`Attention`]: the gradients of the queries, the keys and the values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionBackward {
    /// The operation whose gradients these are.
    pub forward: Attention,
    /// Gives the three as one dense `[batch, position, 3, head, size]` output.
    pub packed: bool,
    /// Gives the bias's gradient as a last output, in f32.
    pub of_bias: bool,
}

impl AttentionBackward {
    /// For each of the three gradients: which output holds it, and its `[batch, heads, positions, size]` view.
    pub(super) fn gradients(self, outputs: &[View]) -> Result<[(usize, View); 3]> {
        let place = |part: usize| -> Result<(usize, View)> {
            if !self.packed {
                return Ok((part, outputs[part].clone()));
            }
            let (whole, axes) = (&outputs[0], [0, 3, 1, 4]);
            let (shape, strides) =
                (axes.map(|axis| whole.shape()[axis]), axes.map(|axis| whole.strides()[axis]));
            Ok((0, View::strided(whole.dtype(), &shape, &strides, part * whole.strides()[2])?))
        };
        Ok([place(0)?, place(1)?, place(2)?])
    }
}

/// The strides of a view of four axes, with 0 where it is broadcast.
pub(super) fn steps(view: &View) -> [usize; 4] {
    std::array::from_fn(|axis| if view.shape()[axis] > 1 { view.strides()[axis] } else { 0 })
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub dtype: DType,
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
}

impl Sizes {
    /// Checks the inputs of a forward pass.
    pub fn of(op: &Attention, inputs: &[View]) -> Result<Sizes> {
        let count = 3 + op.extras.iter().count();
        ensure!(inputs.len() == count, "expected {count} inputs, found {}", inputs.len());
        let (q, k, v, dtype) = (inputs[0].shape(), inputs[1].shape(), inputs[2].shape(), inputs[0].dtype());
        let (&[batch, heads, queries, size], &[_, key_heads, keys, _]) = (q, k) else {
            return Err(error!(
                Invalid,
                "expected [batch, heads, positions, size], found shapes {q:?} and {k:?}"
            ));
        };
        let [of_keys, of_values] = [1, 2].map(|input| inputs[input].dtype());
        let is_one_type = dtype.is_float() && [of_keys, of_values] == [dtype; 2];
        ensure!(is_one_type, "needs one float type, not {dtype}, {of_keys} and {of_values}");
        ensure!(k == v, "keys {k:?} and values {v:?} differ in shape");
        ensure!(k == [batch, key_heads, keys, size], "queries {q:?} and keys {k:?} differ in batch or size");
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} query heads cannot share {key_heads} key heads evenly"
        );
        ensure!(queries.max(keys) <= LONGEST, "{} positions are more than {LONGEST}", queries.max(keys));

        let expect =
            |view: Option<&View>, fits: &dyn Fn(DType, &[usize]) -> bool, what: std::fmt::Arguments| {
                let Some(view) = view.filter(|view| !fits(view.dtype(), view.shape())) else { return Ok(()) };
                Err(error!(Invalid, "{what}, not {}{:?}", view.dtype(), view.shape()))
            };
        let (extras, rows, scores) =
            (op.extras.filled(&inputs[3..]), [batch, keys], [batch, heads, queries, keys]);
        let spreads = |shape: &[usize]| {
            shape.len() == 4 && shape.iter().zip(scores).all(|(&own, all)| own == 1 || own == all)
        };
        expect(
            extras.padding,
            &|own, shape| own == DType::Bool && shape == rows,
            format_args!("the padding mask must be bool{rows:?}"),
        )?;
        expect(
            extras.documents,
            &|own, shape| own.is_integer() && shape == rows,
            format_args!("the documents' ids must be integers of shape {rows:?}"),
        )?;
        expect(
            extras.offsets,
            &|own, shape| {
                own.is_integer() && matches!(*shape, [] | [1]) || own.is_integer() && shape == [batch]
            },
            format_args!("the offset must be an integer of shape [] or [{batch}]"),
        )?;
        expect(
            extras.mask,
            &|own, shape| own == DType::Bool && spreads(shape),
            format_args!("the mask must be bools that broadcast to {scores:?}"),
        )?;
        expect(
            extras.bias,
            &|own, shape| [dtype, DType::F32].contains(&own) && spreads(shape),
            format_args!("the bias must be floats that broadcast to {scores:?}"),
        )?;
        Ok(Sizes { dtype, batch, heads, key_heads, queries, keys, size })
    }

    /// The query heads that share a key head, in grouped-query attention (GQA).
    pub fn group(self) -> usize {
        self.heads / self.key_heads
    }

    /// The arithmetic of so many matmuls over the scores that count. What only the device knows is taken to hide none.
    pub fn flops(self, op: &Attention, matmuls: u128) -> u64 {
        let (queries, keys) = (self.queries as u128, self.keys as u128);
        let side = queries.min(keys);
        let is_triangle = op.causal && op.extras.offsets.is_none();
        let scores =
            if is_triangle { side * (side + 1) / 2 + (queries - side) * keys } else { queries * keys };
        let window = op.reach.map_or(keys, |reach| 1 + reach as u128 * if op.causal { 1 } else { 2 });
        let each = scores.min(queries.saturating_mul(window));
        (2 * matmuls * each * (self.batch * self.heads * self.size) as u128).try_into().unwrap_or(u64::MAX)
    }
}
