//! Writing one elementwise operation over tensors, positions and random numbers.

use std::sync::Arc;

use hotloop_hl::{Device, Generator, Result, Worker, error};
use hotloop_kernels::ops::elementwise::{Builder, Combine, Elementwise, Term};
use hotloop_kernels::{DType, Dims, Op, View, Views};
use smallvec::SmallVec;

use crate::Tensor;
use crate::dispatch::{dispatch, dispatch_repeated, only};
use crate::site::blame;
use crate::step::recorder;
use crate::tensor::Data;

/// An elementwise operation under construction.
pub(crate) struct Formula<'a> {
    name: &'static str,
    builder: &'a Builder,
    shape: &'a [usize],
    device: Device,
    views: Views,
    data: SmallVec<[&'a Data; 4]>,
    ramps: Vec<View>,
    order: Option<Dims>,
}

/// Random numbers that are set aside. Using one draw twice gives the same numbers.
#[derive(Clone)]
pub(crate) enum Draw {
    Now(Generator),
    /// The seed and position that each replay is given, and this draw's distance from there.
    Recorded(Box<[Tensor; 2]>, u64),
}

impl Draw {
    pub fn new(count: usize) -> Draw {
        recorder::draw(count as u64).unwrap_or_else(|| Draw::Now(Worker::draw(count as u64)))
    }

    /// The seed and the first position, as two i64, for an operation that makes its own numbers.
    #[track_caller]
    pub fn to_tensor(&self, device: Device) -> Result<Tensor> {
        let builder = Builder::new();
        let mut formula = Formula::new("dropout", &builder, &[2], device);
        let ((seed, start), is_first) = (formula.generator(self)?, formula.position(0)?.eq(0));
        formula.run(is_first.select(seed, start), DType::I64)
    }
}

impl<'a> Formula<'a> {
    #[inline]
    pub fn new(name: &'static str, builder: &'a Builder, shape: &'a [usize], device: Device) -> Self {
        Formula {
            name,
            builder,
            shape,
            device,
            views: Views::new(),
            data: SmallVec::new(),
            ramps: Vec::new(),
            order: None,
        }
    }

    /// The element of `tensor`, broadcast. The result is laid out as the first input that repeats nothing.
    #[track_caller]
    #[inline]
    pub fn input(&mut self, tensor: &'a Tensor) -> Result<Term<'a>> {
        let view = tensor.view.broadcast_to(self.shape).map_err(blame(self.name, self.device))?;
        if self.order.is_none() {
            self.order = order_to_follow(&view);
        }
        self.views.push(view);
        self.data.push(&tensor.data);
        Ok(self.builder.input(self.views.len() - 1, tensor.dtype()))
    }

    /// The [`input`](Self::input) of each of `tensors`.
    #[track_caller]
    #[inline]
    fn inputs<const N: usize>(&mut self, tensors: [&'a Tensor; N]) -> Result<[Term<'a>; N]> {
        const { assert!(N > 0, "an expression needs at least one input") };
        let mut terms = [self.input(tensors[0])?; N];
        for index in 1..N {
            terms[index] = self.input(tensors[index])?;
        }
        Ok(terms)
    }

    /// Lays the result's axes out in `order`, outermost first.
    pub fn in_order(&mut self, order: Dims) {
        self.order = Some(order);
    }

    /// The element's position along `axis`.
    pub fn position(&mut self, axis: usize) -> Result<Term<'a>> {
        let strides: Dims = (0..self.shape.len()).map(|own| usize::from(own == axis)).collect();
        Ok(self.ramp(View::strided(DType::U8, self.shape, &strides, 0)?))
    }

    /// The element's offset in `view`, which has the formula's shape.
    pub fn ramp(&mut self, view: View) -> Term<'a> {
        self.ramps.push(view);
        self.builder.ramp(self.ramps.len() - 1)
    }

    /// The seed and the first position of `draw`.
    #[track_caller]
    fn generator(&mut self, draw: &'a Draw) -> Result<(Term<'a>, Term<'a>)> {
        Ok(match draw {
            Draw::Now(generator) => {
                (self.builder.number(generator.seed as i64), self.builder.number(generator.offset as i64))
            }
            Draw::Recorded(generator, distance) => {
                let [seed, start] = &**generator;
                let order = self.order.clone();
                let terms = (self.input(seed)?, self.input(start)? + *distance as i64);
                self.order = order;
                terms
            }
        })
    }

    /// A number in (0, 1] for each element, in row-major order from `draw`.
    #[track_caller]
    pub fn uniform(&mut self, draw: &'a Draw) -> Result<Term<'a>> {
        let (seed, start) = self.generator(draw)?;
        let index = self.ramp(View::dense(DType::U8, self.shape).map_err(blame(self.name, self.device))?);
        Ok(seed.uniform_at(start + index))
    }

    /// Runs the operation that stores `result` as `dtype`.
    #[track_caller]
    #[inline]
    pub fn run(self, result: Term<'a>, dtype: DType) -> Result<Tensor> {
        // With an input, no ramp and a row-major result, the views and the expression decide the whole operation.
        if self.views.is_empty()
            || !self.ramps.is_empty()
            || self.order.as_ref().is_some_and(|order| !order.is_empty())
        {
            return self.finish(result, dtype, |op| op);
        }
        let is_same = |op: &Elementwise| op.name() == self.name && op.is_plainly(self.builder, result, dtype);
        let make = || Elementwise::new(self.name, self.shape, self.builder, &[(result, dtype)]);
        dispatch_repeated(is_same, make, &self.views, &self.data, self.device)
    }

    /// Runs the operation that combines `result` over `axes`, which keep size 1.
    #[track_caller]
    pub fn reduce(self, result: Term<'a>, dtype: DType, combine: Combine, axes: &[usize]) -> Result<Tensor> {
        self.finish(result, dtype, |op| op.reduced(combine, axes))
    }

    #[track_caller]
    #[inline]
    fn finish(
        self,
        result: Term<'a>,
        dtype: DType,
        close: impl FnOnce(Elementwise) -> Elementwise,
    ) -> Result<Tensor> {
        let op = Elementwise::new(self.name, self.shape, self.builder, &[(result, dtype)]);
        let op = close(op.with_ramps(self.ramps).in_order(self.order.unwrap_or_default()));
        only(dispatch(Arc::new(op), self.views, &self.data, &[], self.device)?)
    }
}

/// The order of `view`'s axes in memory, unless it repeats an element. An empty one stands for row-major.
#[inline]
pub(crate) fn order_to_follow(view: &View) -> Option<Dims> {
    let repeats = view.shape().iter().zip(view.strides()).any(|(&size, &stride)| size != 1 && stride == 0);
    (!repeats).then(|| if view.is_dense() { Dims::new() } else { view.order() })
}

/// The shape that all of `views` broadcast to.
#[inline]
pub(crate) fn common_shape<'a>(views: impl IntoIterator<Item = &'a View>) -> Result<Dims> {
    let mut shape = Dims::new();
    for view in views {
        if shape.is_empty() || shape[..] == *view.shape() {
            shape = Dims::from_slice(view.shape());
            continue;
        }
        let so_far = shape.clone();
        shape.insert_many(0, std::iter::repeat_n(1, view.rank().saturating_sub(so_far.len())));
        for (size, &own) in shape.iter_mut().rev().zip(view.shape().iter().rev()) {
            if *size == 1 {
                *size = own;
            } else if own != 1 && own != *size {
                return Err(error!(Invalid, "cannot broadcast {:?} with {:?}", &so_far[..], view.shape()));
            }
        }
    }
    Ok(shape)
}

/// Runs `expression` over `inputs`, broadcast together. The result has no gradient.
#[track_caller]
#[inline]
pub(crate) fn map<const N: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    dtype: DType,
    expression: impl for<'a> FnOnce([Term<'a>; N]) -> Term<'a>,
) -> Result<Tensor> {
    let shape = common_shape(inputs.map(|input| &input.view)).map_err(inputs[0].blame(name))?;
    let builder = Builder::new();
    let mut formula = Formula::new(name, &builder, &shape, inputs[0].device());
    let terms = formula.inputs(inputs)?;
    formula.run(expression(terms), dtype)
}

/// As [`map`], and then combines the values over `axes`, which keep size 1.
#[track_caller]
pub(crate) fn reduce<const N: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    dtype: DType,
    (combine, axes): (Combine, &[usize]),
    expression: impl for<'a> FnOnce([Term<'a>; N]) -> Term<'a>,
) -> Result<Tensor> {
    let (builder, shape) =
        (Builder::new(), common_shape(inputs.map(|input| &input.view)).map_err(inputs[0].blame(name))?);
    let mut formula = Formula::new(name, &builder, &shape, inputs[0].device());
    let terms = formula.inputs(inputs)?;
    formula.reduce(expression(terms), dtype, combine, axes)
}
