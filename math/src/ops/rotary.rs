//! Rotary position embeddings (RoPE).

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::Builder;

use crate::Tensor;
use crate::formula::{Formula, map};
use crate::tensor::require;

const NAME: &str = "rotary";

#[derive(Clone, Debug)]
enum Frequencies {
    Base(f64),
    Given(Tensor),
}

/// Rotary position embeddings (RoPE): turns pairs of elements along the last axis, each by its position times the pair's
/// frequency.
///
/// ```
/// # use hotloop_math::{Rotary, Tensor};
/// let q = Tensor::normal([2, 4, 3, 16], 0.0, 1.0)?; // [batch, heads, len, size]
/// let ids = Tensor::from_slice(&[0i64, 1, 2, 0, 0, 1], [2, 1, 3])?;
/// assert_eq!(Rotary::new(1e4).width(8).forward(&q, &ids)?.shape(), q.shape());
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    frequencies: Frequencies,
    width: Option<usize>,
    interleaved: bool,
}

impl Rotary {
    /// Pair `i` has the frequency `base^(-2 i / width)`. The base is usually 10000.
    pub fn new(base: f64) -> Self {
        Rotary { frequencies: Frequencies::Base(base), width: None, interleaved: false }
    }

    /// With a vector of floats that has each pair's frequency, as a RoPE scaling gives them. The width is twice its length.
    pub fn with_frequencies(frequencies: &Tensor) -> Self {
        Rotary { frequencies: Frequencies::Given(frequencies.detach()), width: None, interleaved: false }
    }

    /// Turns only the first `width` elements, and leaves the rest.
    #[must_use]
    pub fn width(self, width: usize) -> Self {
        Self { width: Some(width), ..self }
    }

    /// Pairs element `2 i` with `2 i + 1`, as GPT-J does. At first `i` is paired with `i + width / 2`, as in Llama's
    /// published weights.
    #[must_use]
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// `positions` are a vector along `x`'s second last axis, or have all of its axes but the last, where any size may be 1.
    /// For `[batch, heads, len, size]`, position ids are `[batch, 1, len]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, positions: &Tensor) -> Result<Tensor> {
        // Broadcasting would take `[batch, len]` for `[heads, len]` whenever the sizes allow.
        let (fits, own, found) =
            (positions.rank() < 2 || positions.rank() + 1 == x.rank(), x.shape(), positions.shape());
        require!(
            x,
            NAME,
            fits,
            "positions of shape {found:?} are ambiguous for shape {own:?}; give them each axis but the last"
        );
        self.turn(x, positions)
    }

    #[track_caller]
    fn turn(&self, x: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let size = x.size(-1)?;
        let width = match &self.frequencies {
            Frequencies::Given(given) => self.width.unwrap_or(2 * given.len()),
            Frequencies::Base(_) => self.width.unwrap_or(size),
        };
        require!(x, NAME, width <= size, "a width of {width} does not fit in {x:?}");
        require!(
            x,
            NAME,
            x.dtype().is_float() && width % 2 == 0,
            "needs floats with an even last axis or width, not {width} of {x:?}"
        );
        positions.view.broadcast_to(&x.shape()[..x.rank() - 1]).map_err(x.blame(NAME))?;
        let frequencies = match &self.frequencies {
            Frequencies::Given(given) => {
                let fits = given.dtype().is_float() && given.shape() == [width / 2];
                require!(
                    x,
                    NAME,
                    fits,
                    "a width of {width} needs {} floats as its frequencies, not {given:?}",
                    width / 2
                );
                given.clone()
            }
            &Frequencies::Base(base) => {
                require!(
                    x,
                    NAME,
                    base > 0.0 && (base as f32).is_normal(),
                    "the base is {base:?}; it must be a finite f32 above 0"
                );
                let pairs = Tensor::arange_on(x.device(), width / 2, DType::F32)?;
                map(NAME, [&pairs], DType::F32, |[pair]| (pair * 0.0 + base).pow(pair * -2.0 / width as f64))?
            }
        };
        let positions = positions.detach().cast(DType::F32)?.reshape([positions.shape(), &[1]].concat())?;
        // A pair's two elements get an axis of their own.
        let pair_axis = if self.interleaved { -1 } else { -2 };
        let angles = positions.mul(frequencies)?.unsqueeze(pair_axis)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let turned = turned(x, [&cos, &sin], width, pair_axis, 1.0)?;
        Ok(turned.with_gradient(&[x], move |back, _| {
            self::turned(back.gradient, [&cos, &sin], width, pair_axis, -1.0)
        }))
    }
}

#[track_caller]
fn turned(
    x: &Tensor,
    [cos, sin]: [&Tensor; 2],
    width: usize,
    pair_axis: isize,
    direction: f64,
) -> Result<Tensor> {
    let (x, sizes) = (x.detach(), if pair_axis == -1 { [width / 2, 2] } else { [2, width / 2] });
    let part = x.slice(-1, ..width)?;
    let pairs = part.unflatten(-1, sizes)?;
    let (first, second) = (pairs.slice(pair_axis, ..1)?, pairs.slice(pair_axis, 1..)?);
    let builder = Builder::new();
    let mut formula = Formula::new(NAME, &builder, pairs.shape(), x.device());
    formula.in_order(pairs.view.order());
    let is_first = formula.position(pairs.rank().wrapping_add_signed(pair_axis))?.eq(0);
    let (cos, sin) = (formula.input(cos)?, formula.input(sin)?);
    let sin = sin * is_first.select(-direction, direction);
    let turned = formula.input(&first)? * is_first.select(cos, sin)
        + formula.input(&second)? * is_first.select(sin, cos);
    let turned = formula.run(turned, x.dtype())?.reshape(part.shape())?;
    if width == x.size(-1)? { Ok(turned) } else { x.with_slice(-1, 0, &turned) }
}

impl Tensor {
    /// [`Rotary::new(base)`](Rotary::new) over the whole last axis, with `positions` that broadcast to the axes before it.
    /// For `[batch, heads, len, size]`, they are `Tensor::arange(len, DType::I64)`.
    #[track_caller]
    pub fn rotary(&self, positions: &Tensor, base: f64) -> Result<Tensor> {
        Rotary::new(base).turn(self, positions)
    }
}
