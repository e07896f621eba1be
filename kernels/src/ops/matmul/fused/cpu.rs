//! The CPU plan of a fused matmul: each segment's products into the workspace, and then its epilogue.

use std::panic::Location;
use std::sync::Arc;

use half::bf16;
use hotloop_hl::Result;

use super::super::Matrix;
use super::super::cpu::{Operand, multiply};
use super::pair::Factor;
use super::segment::{Axis, Kind, Segment, Source, Summary};
use super::tiling::{STRIP_ROWS, TILE_ROWS};
use crate::cpu::{slice, slice_mut};
use crate::op::Scratch;
use crate::ops::elementwise::{self, Builder, Elementwise};
use crate::ops::fp8::Recode;
use crate::{Call, CpuFrame, CpuPlan, DType, Op, View, Views};

/// One pair's share of one product.
struct Share {
    product: usize,
    inner: usize,
    operands: [Widened; 2],
}

/// A factor as f32.
struct Widened {
    /// Those of its codes and their scale, or of its floats.
    positions: Vec<usize>,
    /// For codes: where their values lie in the workspace, and what puts them there.
    decode: Option<(usize, CpuPlan)>,
    operand: Operand,
}

impl Widened {
    fn new(Factor { matrix: (position, view), codes }: &Factor, scratch: &mut Scratch) -> Result<Widened> {
        let Some((format, (scale, scale_view))) = codes else {
            return Ok(Widened {
                positions: vec![*position],
                decode: None,
                operand: Operand::new(view, scratch)?,
            });
        };
        let inputs = [View::dense(DType::U8, &[view.len()])?, scale_view.clone()];
        let call = Call::new(Arc::new(Recode(*format)), Views::from(&inputs[..]), Location::caller())?;
        let values = view.packed_as(DType::Bf16)?;
        let decode = Some((scratch.take(values.byte_end()), Recode(*format).prepare_cpu(&call)?));
        Ok(Widened { positions: vec![*position, *scale], decode, operand: Operand::new(&values, scratch)? })
    }

    /// # Safety
    /// The frame is that of the operation.
    unsafe fn matrix(&self, frame: &CpuFrame) -> Result<Matrix> {
        let inputs = Vec::from_iter(self.positions.iter().map(|&position| frame.inputs[position]));
        // SAFETY: these are the factor's inputs, and its own parts of the workspace.
        unsafe {
            let Some((offset, decode)) = &self.decode else { return self.operand.widened(frame, inputs[0]) };
            decode.run(&frame.part(&inputs, &[frame.workspace + offset], 0))?;
            self.operand.widened(frame, frame.workspace + offset)
        }
    }
}

struct Plan {
    segment: Segment,
    shares: Vec<Share>,
    /// Where the products lie in the workspace, and the terms of the results that are sums.
    products: Vec<usize>,
    terms: Vec<Option<usize>>,
    /// None if the product is the result, and is written there.
    epilogue: Option<CpuPlan>,
}

/// The epilogue on f32 products, which it rounds itself, with the terms of its sums stored as f32.
fn epilogue(segment: &Segment) -> Result<CpuPlan> {
    let widened = |(source, view): &(Source, View)| match source {
        Source::Product(_) => view.with_dtype(DType::F32),
        Source::Value(_) => Ok(view.clone()),
    };
    let views = segment.reads.iter().map(widened).collect::<Result<Vec<_>>>()?;
    let (builder, ramps) = (Builder::new(), segment.epilogue.ramps());
    let inputs = Vec::from_iter(views.iter().enumerate().map(|(at, view)| builder.input(at, view.dtype())));
    let terms = segment.epilogue.emit(
        &builder,
        &inputs,
        &Vec::from_iter((0..ramps.len()).map(|at| builder.ramp(at))),
    );
    let types = segment.outputs().map(|(kind, dtype)| if kind == Kind::Stored { dtype } else { DType::F32 });
    let results = Vec::from_iter(terms.into_iter().zip(types));
    let op =
        Elementwise::new("matmul", segment.epilogue.shape(), &builder, &results).with_ramps(ramps.to_vec());
    Ok(elementwise::cpu::plan(&op, &views, &op.outputs(&views)?))
}

impl Plan {
    fn new(segment: &Segment, scratch: &mut Scratch) -> Result<Plan> {
        let (mut shares, bytes) = (Vec::new(), 4 * segment.sizes[0] * segment.sizes[1]);
        let is_direct = segment.is_bare() && segment.product == DType::F32;
        let products = (0..segment.products()).filter(|_| !is_direct).map(|_| scratch.take(bytes)).collect();
        let terms =
            segment.outputs().map(|(kind, _)| (kind != Kind::Stored).then(|| scratch.take(bytes))).collect();
        // The pairs take turns at the rest of the workspace.
        let start = scratch.len;
        for pair in &segment.pairs {
            for (product, b) in pair.b.iter().enumerate().filter_map(|(which, b)| Some((which, b.as_ref()?)))
            {
                let mut own = Scratch { len: start };
                let operands = [Widened::new(&pair.a, &mut own)?, Widened::new(b, &mut own)?];
                shares.push(Share { product, inner: pair.inner(), operands });
                scratch.len = scratch.len.max(own.len);
            }
        }
        let epilogue = (!is_direct).then(|| epilogue(segment)).transpose()?;
        Ok(Plan { segment: segment.clone(), shares, products, terms, epilogue })
    }

    /// # Safety
    /// The frame is that of the operation, and `products` are matrices of the segment's size.
    unsafe fn multiply(&self, frame: &CpuFrame, products: &[usize]) -> Result<()> {
        let [rows, columns] = self.segment.sizes;
        let live_along = |axis: Axis| {
            let zeros = self.segment.zeros.as_ref().filter(|zeros| zeros.axis == axis);
            // SAFETY: this input is one f32.
            let live = zeros
                .map(|own| (unsafe { slice::<f32>(frame.inputs[own.live.0], 1) }[0] as usize, own.passed));
            live.map_or(usize::MAX, |(live, passed)| live.saturating_sub(passed))
        };
        let (live_rows, mut live_inner) = (rows.min(live_along(Axis::Rows)), live_along(Axis::Inner));
        let mut written = [0; 2];
        for Share { product, inner, operands: [a, b] } in &self.shares {
            let k = live_inner.min(*inner);
            live_inner -= k;
            if k > 0 && live_rows > 0 {
                let (out, add) = (Matrix::rows(products[*product], columns), written[*product] > 0);
                // SAFETY: the operands are these inputs, and the product is the caller's promise.
                unsafe {
                    let (a, b) = (a.matrix(frame)?, b.matrix(frame)?);
                    multiply([live_rows, columns, k], out, add, a, b, frame.in_pool);
                }
                written[*product] = live_rows * columns;
            }
        }
        for (&product, written) in products.iter().zip(written) {
            // SAFETY: the caller's promise.
            let whole = unsafe { slice_mut(product, rows * columns) };
            whole[written..].fill(0f32);
        }
        Ok(())
    }

    /// # Safety
    /// The frame is that of the operation.
    unsafe fn run(&self, frame: &CpuFrame) -> Result<()> {
        let Segment { sizes: [rows, columns], reads, results, .. } = &self.segment;
        let Some(epilogue) = &self.epilogue else {
            // SAFETY: the result is an f32 matrix.
            return unsafe { self.multiply(frame, &[frame.outputs[results[0].0]]) };
        };
        let products = Vec::from_iter(self.products.iter().map(|offset| frame.workspace + offset));
        let input = |(source, view): &(Source, View)| match *source {
            Source::Product(which) => products[which] + 4 * view.offset(),
            Source::Value(position) => frame.inputs[position],
        };
        let output = |((position, _), terms): (&(usize, Kind), &Option<usize>)| {
            terms.map_or(frame.outputs[*position], |offset| frame.workspace + offset)
        };
        let (inputs, outputs) = (
            Vec::from_iter(reads.iter().map(input)),
            Vec::from_iter(results.iter().zip(&self.terms).map(output)),
        );
        // SAFETY: each address holds the view that the epilogue was planned for.
        unsafe {
            self.multiply(frame, &products)?;
            epilogue.run(&frame.part(&inputs, &outputs, 0))?;
        }
        for (&(position, kind), terms) in
            results.iter().zip(outputs).filter(|(result, _)| result.1 != Kind::Stored)
        {
            let view = self.segment.output_view((kind, DType::F32))?;
            // SAFETY: these are the terms that were just written, and their output.
            let (terms, parts) = unsafe {
                (slice::<f32>(terms, rows * columns), slice_mut(frame.outputs[position], view.len()))
            };
            parts.fill(0f32);
            for (row, terms) in terms.chunks(*columns).enumerate() {
                if kind == Kind::ColumnSum {
                    parts[row / TILE_ROWS * columns..]
                        .iter_mut()
                        .zip(terms)
                        .for_each(|(sum, term)| *sum += term);
                    continue;
                }
                for (piece, terms) in terms.chunks(self.segment.piece_columns()).enumerate() {
                    if kind == Kind::Summary(Summary::Maxima) {
                        let part = &mut parts[piece * rows.div_ceil(STRIP_ROWS) + row / STRIP_ROWS];
                        // The bits of magnitudes order as they do, with NaN above all.
                        let bits = terms.iter().map(|&term| bf16::from_f32(term).to_f32().abs().to_bits());
                        *part = f32::from_bits(bits.fold(part.to_bits(), u32::max));
                        continue;
                    }
                    let norm = || match terms.iter().map(|&term| f64::from(term).powi(2)).sum::<f64>().sqrt()
                    {
                        norm if norm.is_finite() => norm.min(f32::MAX.into()) as f32,
                        norm => norm as f32,
                    };
                    parts[piece * rows + row] =
                        if kind == Kind::RowSum { terms.iter().sum() } else { norm() };
                }
            }
        }
        Ok(())
    }
}

pub(super) fn plan(segments: &[Segment]) -> Result<CpuPlan> {
    let (mut plans, mut workspace) = (Vec::new(), 0);
    for segment in segments {
        let mut scratch = Scratch::default();
        plans.push(Plan::new(segment, &mut scratch)?);
        workspace = scratch.len.max(workspace);
    }
    // SAFETY: this is the operation's frame.
    Ok(CpuPlan::new(workspace, move |frame| plans.iter().try_for_each(|plan| unsafe { plan.run(frame) })))
}
