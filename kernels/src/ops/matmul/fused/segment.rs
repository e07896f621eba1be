//! A matrix of products and an expression of it, and the ways in which that takes in its neighbours.

use super::super::Matmul;
use super::FusedMatmul;
use super::pair::{Pair, Read};
use super::tiling::{STRIP_ROWS, TILE_ROWS};
use crate::ops::elementwise::fused::Member;
use crate::ops::elementwise::{Builder, Combine, Elementwise, Term, place};
use crate::{DType, Dims, View};

/// Where an epilogue finds an input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    /// The first or the second product, as a row-major matrix.
    Product(usize),
    Value(usize),
}

/// What becomes of a result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Stored,
    ColumnSum,
    RowSum,
    Summary(Summary),
}

/// A few f32 that spare a reader one pass over a stored result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Summary {
    /// The norm of each row of each piece. Together they have the result's norm.
    Norms,
    /// The largest magnitude in each strip of each piece of a bf16 result, or NaN.
    Maxima,
}

/// An axis of a matmul's left operand.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Axis {
    Rows,
    Inner,
}

/// Along `axis`, the left operands are zeros from position `live - passed` on, where `live` is an f32 on the device.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Zeros {
    pub axis: Axis,
    pub live: Read,
    pub passed: usize,
}

/// One or two products, each summed over pairs of operands in f32, and an epilogue with any number of results.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub(super) sizes: [usize; 2],
    pub(super) pairs: Vec<Pair>,
    /// What the products are rounded to before the epilogue sees them.
    pub(super) product: DType,
    /// Its shape is the rows' axes and then the columns'.
    pub(super) epilogue: Elementwise,
    pub(super) reads: Vec<(Source, View)>,
    pub(super) results: Vec<(usize, Kind)>,
    pub(super) zeros: Option<Zeros>,
    pub(super) names: Vec<&'static str>,
}

/// The shape whose axes are those of both, cut wherever the other has a cut; none if the cuts do not nest.
fn common_shape(a: &[usize], b: &[usize]) -> Option<Dims> {
    let cuts = |shape: &[usize]| Vec::from_iter((0..=shape.len()).map(|at| shape[at..].iter().product()));
    let mut all: Vec<usize> = [cuts(a), cuts(b)].concat();
    all.sort_unstable();
    all.dedup();
    all.windows(2).rev().map(|pair| pair[1].is_multiple_of(pair[0]).then(|| pair[1] / pair[0])).collect()
}

/// An epilogue under construction. Equal operands are read once.
struct Composer<'a> {
    builder: &'a Builder,
    shape: Dims,
    reads: Vec<(Source, View)>,
    ramps: Vec<View>,
    results: Vec<(Term<'a>, DType)>,
}

impl<'a> Composer<'a> {
    fn new(builder: &'a Builder, shape: Dims) -> Self {
        Composer { builder, shape, reads: Vec::new(), ramps: Vec::new(), results: Vec::new() }
    }

    fn cut(&self, view: &View) -> Option<View> {
        view.reshape(&self.shape).ok()?
    }

    fn read(&mut self, source: Source, view: View) -> Term<'a> {
        let dtype = view.dtype();
        self.builder.input(place(&mut self.reads, (source, view)), dtype)
    }

    fn ramp(&mut self, view: View) -> Term<'a> {
        self.builder.ramp(place(&mut self.ramps, view))
    }

    /// The results of `segment`, whose products are numbered from `first`, at the places that `reading` would take them
    /// from if they were stored.
    fn emit(
        &mut self,
        segment: &Segment,
        first: usize,
        reading: Option<&View>,
    ) -> Option<Vec<(Term<'a>, DType)>> {
        let stored = View::dense(reading.map_or(DType::U8, View::dtype), &self.shape).ok()?;
        let adapt = |view: &View| {
            let view = view.reshape(stored.shape()).ok()??;
            reading
                .filter(|own| **own != stored)
                .map_or(Some(view.clone()), |own| view.read_through(&stored, own))
        };
        let mut inputs = Vec::new();
        for (source, view) in &segment.reads {
            let source =
                if let Source::Product(which) = source { Source::Product(first + which) } else { *source };
            inputs.push(self.read(source, adapt(view)?));
        }
        let ramps = segment.epilogue.ramps().iter().map(|view| Some(self.ramp(adapt(view)?)));
        let ramps = ramps.collect::<Option<Vec<_>>>()?;
        let terms = segment.epilogue.emit(self.builder, &inputs, &ramps);
        Some(terms.into_iter().zip(segment.epilogue.result_types()).collect())
    }

    fn take_in(&mut self, segment: &Segment, first: usize) -> Option<()> {
        let results = self.emit(segment, first, None)?;
        self.results.extend(results);
        Some(())
    }

    /// `segment` with this epilogue, whose results it already names.
    fn finish(self, segment: Segment) -> Segment {
        let epilogue =
            Elementwise::new("matmul", &self.shape, self.builder, &self.results).with_ramps(self.ramps);
        Segment { epilogue, reads: self.reads, ..segment }.keeping(|_| true)
    }
}

impl Segment {
    /// A call that has a [`Pair`] and no batch, or of a [`FusedMatmul`] that stores the results of one segment.
    pub fn of(member @ Member { call, inputs, results }: Member) -> Option<Segment> {
        if let Some(FusedMatmul { segments, .. }) = call.op_as() {
            let [segment] = &segments[..] else { return None };
            let is_stored = segment.results.iter().all(|result| result.1 == Kind::Stored);
            return is_stored
                .then(|| segment.renamed(|position, _| inputs[position], |position| results[position]));
        }
        let (pair, first) = Pair::of(member)?;
        let extras = Vec::from_iter(inputs.iter().copied().zip(call.inputs().iter().cloned()).skip(first));
        let adding = Matmul::adding(DType::Bf16, extras.len(), false);
        Segment::new(pair, call.op_as().unwrap_or(&adding), &extras, results)
    }

    /// The product of `pair` with the epilogue of `op`, which reads `extras` and writes the values `results`.
    pub fn new(pair: Pair, op: &Matmul, extras: &[Read], results: &[usize]) -> Option<Segment> {
        let views = pair.factors().map(|own| own.view()).chain(extras.iter().map(|extra| &extra.1));
        let views = Vec::from_iter(views.cloned());
        let ([1, rows @ (1..), _], [.., columns @ (1..)]) =
            (views[0].dims().ok()?, views[1].dims::<3>().ok()?)
        else {
            return None;
        };
        let mut types = views[2..].iter().map(View::dtype).chain(op.epilogue.result_types());
        let product = if types.any(|dtype| dtype == DType::F32) { DType::F32 } else { pair.dtype() };
        let (epilogue, read) = op.epilogue(&views, product).ok()?;
        let sources =
            [Source::Product(0)].into_iter().chain(extras.iter().map(|extra| Source::Value(extra.0)));
        Some(Segment {
            sizes: [rows, columns],
            pairs: vec![pair],
            product,
            epilogue,
            reads: sources.zip(read).collect(),
            results: results.iter().map(|&value| (value, Kind::Stored)).collect(),
            zeros: None,
            names: Vec::new(),
        })
    }

    /// The same epilogue on the sum of this product and those of more `pairs`, which have its sizes and type.
    pub fn plus(mut self, pairs: impl IntoIterator<Item = Pair>) -> Option<Segment> {
        let [rows, columns] = self.sizes;
        for pair in pairs {
            let (k, dtype) = (*pair.a.view().shape().get(2).filter(|&&k| k > 0)?, pair.a.view().dtype());
            let fits =
                pair.factors().map(|own| own.view()).zip([[1, rows, k], [1, k, columns]]).all(
                    |(view, shape)| view.shape() == shape && view.dtype() == dtype && Matmul::accepts(view),
                );
            (fits && pair.dtype() == self.dtype()).then(|| self.pairs.push(pair))?;
        }
        Some(self)
    }

    /// Promises that along `axis` the left operands are zeros from position `live - passed` on, so that a plan can skip
    /// them. `live` is an f32 scalar. The inner positions count through the pairs in order.
    pub fn with_zeros(self, axis: Axis, live: Read, passed: usize) -> Option<Segment> {
        let fits = live.1.dtype() == DType::F32 && live.1.len() == 1;
        fits.then_some(Segment { zeros: Some(Zeros { axis, live, passed }), ..self })
    }

    /// With `other`'s product as a second one, for a gated unit such as SwiGLU. Both have one size and first operand.
    pub fn beside(&self, other: &Segment) -> Option<Segment> {
        let is_plain = |own: &Segment| own.products() == 1 && own.zeros.is_none();
        let is_alike = (self.sizes, self.product) == (other.sizes, other.product);
        if !(is_alike && is_plain(self) && is_plain(other) && self.operands()[0] == other.operands()[0]) {
            return None;
        }
        let mut joined = self.clone();
        for Pair { a, b: [b, _] } in other.pairs.iter().cloned() {
            match joined.pairs.iter_mut().find(|own| own.a == a && own.b[1].is_none()) {
                Some(shared) => shared.b[1] = b,
                None => joined.pairs.push(Pair { a, b: [None, b] }),
            }
        }
        joined.results.extend(&other.results);
        joined.names.extend(&other.names);
        let builder = Builder::new();
        let mut composer =
            Composer::new(&builder, common_shape(self.epilogue.shape(), other.epilogue.shape())?);
        composer.take_in(self, 0)?;
        composer.take_in(other, 1)?;
        Some(composer.finish(joined))
    }

    /// With an [`Elementwise`] that reads its results as part of its epilogue: a map, or a sum along rows or columns.
    pub fn then(&self, Member { call, inputs, results }: Member) -> Option<Segment> {
        let op = call.op_as::<Elementwise>().filter(|op| op.positions() == self.sizes[0] * self.sizes[1])?;
        let result_at = |value: usize| self.results.iter().position(|result| result.0 == value);
        let fed = &call.inputs()[inputs.iter().position(|&value| result_at(value).is_some())?];
        let order = if op.reduces() { fed } else { &call.outputs()[0] }.order();
        let kind = self.kind_of(op, &call.outputs()[0], &order)?;
        let shape = Dims::from_iter(order.iter().map(|&axis| op.shape()[axis]));

        let builder = Builder::new();
        let mut composer = Composer::new(&builder, common_shape(self.epilogue.shape(), &shape)?);
        composer.take_in(self, 0)?;
        let (mut terms, mut ramps) = (Vec::new(), Vec::new());
        for (&value, view) in inputs.iter().zip(call.inputs()) {
            let view = composer.cut(&view.permute(&order).ok()?)?;
            terms.push(match result_at(value) {
                Some(at) if self.results[at].1 == Kind::Stored => composer.emit(self, 0, Some(&view))?[at].0,
                Some(_) => return None,
                None => composer.read(Source::Value(value), view),
            });
        }
        for view in op.ramps() {
            ramps.push(composer.ramp(composer.cut(&view.permute(&order).ok()?)?));
        }
        composer.results.extend(op.emit(&builder, &terms, &ramps).into_iter().zip(op.result_types()));
        let mut joined = self.clone();
        joined.results.extend(results.iter().map(|&value| (value, kind)));
        joined.names.push(op.label());
        Some(composer.finish(joined))
    }

    /// What `op` does with the matrix, if its axes in `order` are the matrix's.
    fn kind_of(&self, op: &Elementwise, output: &View, order: &[usize]) -> Option<Kind> {
        let Some((combine, axes)) = op.reduction() else { return Some(Kind::Stored) };
        let is_sum = combine == Combine::Sum && output.dtype().is_float();
        let long =
            Vec::from_iter(order.iter().filter(|&&axis| op.shape()[axis] > 1).map(|own| axes.contains(own)));
        let kind = if long.iter().rev().is_sorted() && output.len() == self.sizes[1] {
            Kind::ColumnSum
        } else {
            (long.is_sorted() && output.len() == self.sizes[0]).then_some(Kind::RowSum)?
        };
        (is_sum && output.is_dense_in(order.iter().copied())).then_some(kind)
    }

    /// With one more output: a `summary` of the stored float result `value`.
    pub fn with_summary(&self, value: usize, summary: Summary) -> Option<Segment> {
        let (at, builder) =
            (self.results.iter().position(|own| *own == (value, Kind::Stored))?, Builder::new());
        let mut composer = Composer::new(&builder, self.epilogue.shape().into());
        composer.take_in(self, 0)?;
        let (term, dtype) = composer.results[at];
        let (term, name) = match summary {
            Summary::Norms => dtype.is_float().then(|| (term.cast(dtype), "norm"))?,
            // Rounding keeps the order, so the plans round only the largest.
            Summary::Maxima => (dtype == DType::Bf16).then_some((term, "amax"))?,
        };
        composer.results.push((term, DType::F32));
        let mut joined = self.clone();
        joined.results.push((value, Kind::Summary(summary)));
        joined.names.push(name);
        Some(composer.finish(joined))
    }

    /// With only the results for whose values `is_needed` holds, and what they read.
    pub fn keeping(&self, is_needed: impl Fn(usize) -> bool) -> Segment {
        let kept = Vec::from_iter((0..self.results.len()).filter(|&at| is_needed(self.results[at].0)));
        let (epilogue, inputs) = self.epilogue.only(&kept);
        let reads = inputs.into_iter().map(|position| self.reads[position].clone()).collect();
        Segment {
            epilogue,
            reads,
            results: kept.iter().map(|&at| self.results[at]).collect(),
            ..self.clone()
        }
    }

    /// With an epilogue that only stores the first product.
    pub(super) fn bare(&self) -> Segment {
        let epilogue = Elementwise::cast("matmul", &self.sizes, self.product, self.product);
        let reads =
            Vec::from_iter(View::dense(self.product, &self.sizes).map(|view| (Source::Product(0), view)));
        Segment { epilogue, reads, results: vec![(0, Kind::Stored)], ..self.clone() }
    }

    /// With other numbers for what it reads, and for its results.
    pub(super) fn renamed(
        &self,
        mut input: impl FnMut(usize, &View) -> usize,
        mut result: impl FnMut(usize) -> usize,
    ) -> Segment {
        let mut own = self.clone();
        let pairs = own.pairs.iter_mut().flat_map(Pair::reads_mut);
        for (value, view) in pairs.chain(own.zeros.iter_mut().map(|zeros| &mut zeros.live)) {
            *value = input(*value, view);
        }
        for (source, view) in &mut own.reads {
            if let Source::Value(value) = source {
                *value = input(*value, view);
            }
        }
        own.results.iter_mut().for_each(|(value, _)| *value = result(*value));
        own
    }

    /// The rows and the columns.
    pub fn sizes(&self) -> [usize; 2] {
        self.sizes
    }

    /// The left and the right operand of the pair with the most inner positions.
    pub fn operands(&self) -> [&Read; 2] {
        let longest = self.pairs.iter().rev().max_by_key(|pair| pair.inner()).unwrap_or(&self.pairs[0]);
        [&longest.a.matrix, &longest.factors().nth(1).unwrap_or(&longest.a).matrix]
    }

    /// The values of the results.
    pub fn results(&self) -> impl Iterator<Item = usize> {
        self.results.iter().map(|result| result.0)
    }

    /// The matmuls' arithmetic.
    pub fn flops(&self) -> u64 {
        let inner: usize = self.pairs.iter().map(|pair| pair.inner() * pair.b.iter().flatten().count()).sum();
        (2 * inner as u64).saturating_mul((self.sizes[0] * self.sizes[1]) as u64)
    }

    /// The type that all pairs are multiplied as.
    pub(super) fn dtype(&self) -> DType {
        self.pairs[0].dtype()
    }

    pub(super) fn products(&self) -> usize {
        1 + usize::from(self.pairs.iter().any(|pair| pair.b[1].is_some()))
    }

    /// Whether the epilogue only stores the product.
    pub(super) fn is_bare(&self) -> bool {
        let is_whole = |(source, view): &(Source, View)| {
            *source == Source::Product(0) && view.is_dense() && view.offset() == 0
        };
        self.epilogue.is_copy() && self.results[0].1 == Kind::Stored && is_whole(&self.reads[0])
    }

    /// The columns of 128 bytes of products, which a GPU finishes at a time.
    pub(super) fn piece_columns(&self) -> usize {
        128 / self.product.size()
    }

    pub(super) fn outputs(&self) -> impl Iterator<Item = (Kind, DType)> {
        self.results.iter().map(|result| result.1).zip(self.epilogue.result_types())
    }

    pub(super) fn output_view(&self, (kind, dtype): (Kind, DType)) -> hotloop_hl::Result<View> {
        let ([rows, columns], pieces) = (self.sizes, self.sizes[1].div_ceil(self.piece_columns()));
        match kind {
            Kind::Stored => View::dense(dtype, &[1, rows, columns]),
            Kind::ColumnSum => View::dense(DType::F32, &[rows.div_ceil(TILE_ROWS), 1, columns]),
            Kind::RowSum | Kind::Summary(Summary::Norms) => View::dense(DType::F32, &[pieces, 1, rows]),
            Kind::Summary(Summary::Maxima) => {
                View::dense(DType::F32, &[pieces, 1, rows.div_ceil(STRIP_ROWS)])
            }
        }
    }
}
