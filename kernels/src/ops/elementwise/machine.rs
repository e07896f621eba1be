//! Evaluates an expression on the CPU, one cache-sized block of elements at a time.
//!
//! Each node has a register of one block, and is one vectorised loop from registers to its own.

use half::f16;
use smallvec::SmallVec;

use super::Elementwise;
use super::expr::{Binary, Class, Expr, Id, Node, Unary};
use super::nest::Nest;
use crate::cpu::convert::{Wide, round_bf16};
use crate::cpu::{LINE, math, pieces, prefetch, slice, slice_mut};
use crate::{DType, View};

pub(super) const BLOCK: usize = 512;

/// Turns a range of positions in the loop nest into runs of evenly spaced elements of one operand.
pub(super) struct Walk {
    /// Sizes and strides, innermost first, merged as far as this operand allows. Never empty.
    axes: Vec<(usize, usize)>,
}

impl Walk {
    /// `axes` are the nest's, outermost first, in the order that positions count them.
    pub fn new(nest: &Nest, operand: usize, axes: impl DoubleEndedIterator<Item = usize>) -> Walk {
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for axis in axes.rev().filter(|&axis| nest.sizes[axis] > 1) {
            let (size, stride) = (nest.sizes[axis], nest.stride(operand, axis));
            match merged.last_mut() {
                Some((inner, step)) if *inner * *step == stride => *inner *= size,
                _ => merged.push((size, stride)),
            }
        }
        if merged.is_empty() {
            merged.push((1, 0));
        }
        Walk { axes: merged }
    }

    fn is_constant(&self) -> bool {
        matches!(self.axes[..], [(_, 0)])
    }

    /// After how many positions an operand that is broadcast over the outer axes repeats, if that is within a block.
    fn period(&self) -> Option<usize> {
        let ((_, 0), inner) = self.axes.split_last()? else { return None };
        Some(inner.iter().map(|&(size, _)| size).product()).filter(|&period| period <= BLOCK)
    }

    /// The offset of `position`, and its place in its run.
    #[inline(always)]
    fn locate(&self, position: usize) -> (usize, usize) {
        if let [(_, stride)] = self.axes[..] {
            return (position * stride, position);
        }
        let (mut rest, mut offset) = (position, 0);
        for &(size, stride) in &self.axes {
            offset += rest % size * stride;
            rest /= size;
        }
        (offset, position % self.axes[0].0)
    }

    /// Calls `run` with each run's offset and stride, and its part of `0..len`.
    #[inline(always)]
    fn runs(&self, start: usize, len: usize, mut run: impl FnMut(usize, usize, std::ops::Range<usize>)) {
        let (size, stride) = self.axes[0];
        let (next_size, next_stride) = self.axes.get(1).copied().unwrap_or((1, 0));
        let mut done = 0;
        while done < len {
            // Rows along the second axis follow one another without a new division.
            let (mut offset, mut within) = self.locate(start + done);
            for _ in (start + done) / size % next_size..next_size {
                let count = (size - within).min(len - done);
                run(offset, stride, done..done + count);
                done += count;
                if done == len {
                    return;
                }
                (offset, within) = (offset - within * stride + next_stride, 0);
            }
        }
    }

    /// # Safety
    /// The positions are inside the nest, and `address` holds the operand as `dtype`.
    #[inline(always)]
    unsafe fn load<T: Wide>(&self, dtype: DType, address: usize, start: usize, to: &mut [T]) {
        self.runs(
            start,
            to.len(),
            #[inline(always)]
            // SAFETY: the caller's promise.
            |offset, stride, part| unsafe {
                T::load(dtype, address + offset * dtype.size(), stride, &mut to[part])
            },
        );
    }

    /// # Safety
    /// As for `load`, and nothing else uses these elements.
    #[inline(always)]
    pub unsafe fn store<T: Wide>(&self, dtype: DType, address: usize, start: usize, from: &[T]) {
        self.runs(
            start,
            from.len(),
            #[inline(always)]
            // SAFETY: the caller's promise.
            |offset, stride, part| unsafe {
                T::store(dtype, address + offset * dtype.size(), stride, &from[part])
            },
        );
    }
}

/// An expression and the walks of its inputs and ramps.
pub(super) struct Code {
    expr: Expr,
    walks: Vec<Walk>,
    inputs: usize,
    ramp_starts: Vec<usize>,
    /// Nodes that are the same at every position, and so are evaluated once.
    constant: Vec<bool>,
    /// The period of each float input that has one. Its register holds a block and a period more, loaded once.
    periods: Vec<Option<usize>>,
    /// The words from one register to the next.
    spacing: usize,
    /// How many positions of the next block are prefetched before each node that computes.
    share: usize,
}

impl Code {
    pub fn new(op: &Elementwise, nest: &Nest, inputs: &[View], axes: &[usize]) -> Code {
        let operands = 0..inputs.len() + op.ramps.len();
        let walks: Vec<_> = operands.map(|operand| Walk::new(nest, operand, axes.iter().copied())).collect();
        let mut constant: Vec<bool> = Vec::new();
        for &(node, _) in &op.expr.nodes {
            constant.push(match node {
                Node::Input(position, _) => walks[position as usize].is_constant(),
                Node::Ramp(_) => false,
                _ => node.operands().iter().all(|&id| constant[id as usize]),
            });
        }
        let ramp_starts = op.ramps.iter().map(View::offset).collect();
        let len = nest.sizes.iter().product::<usize>();
        let periods = walks.iter().map(|walk| walk.period().filter(|_| len >= 2 * BLOCK)).collect();
        // Registers that are whole pages apart would all fall into the same sets of the cache.
        let spacing = len.min(BLOCK) * 49 / 32;
        let computes =
            |(own, constant): &(&(Node, _), &bool)| !**constant && !matches!(own.0, Node::Input(..));
        let steps = op.expr.nodes.iter().zip(&constant).filter(computes).count();
        let share = BLOCK.div_ceil(steps.max(1)).next_multiple_of(LINE / size_of::<f32>());
        Code {
            expr: op.expr.clone(),
            walks,
            inputs: inputs.len(),
            ramp_starts,
            constant,
            periods,
            spacing,
            share,
        }
    }
}

/// The registers of one task.
pub(super) struct Machine<'a> {
    code: &'a Code,
    inputs: &'a [usize],
    registers: Vec<std::mem::MaybeUninit<u64>>,
    /// The address of each node's block: its register, or an f32 input's own memory.
    values: Vec<usize>,
    /// How much of the constant nodes' registers is filled.
    filled: usize,
    /// The address and the element size of each operand that is prefetched.
    ahead: SmallVec<[(usize, usize); 4]>,
}

#[inline(always)]
fn map1<A: Copy, T>(out: &mut [T], a: &[A], f: impl Fn(A) -> T) {
    for (out, &a) in out.iter_mut().zip(a) {
        *out = f(a);
    }
}

#[inline(always)]
fn map2<A: Copy, T>(out: &mut [T], a: &[A], b: &[A], f: impl Fn(A, A) -> T) {
    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = f(a, b);
    }
}

#[inline(always)]
fn select<T: Copy>(out: &mut [T], condition: &[f32], a: &[T], b: &[T]) {
    for (((out, &condition), &a), &b) in out.iter_mut().zip(condition).zip(a).zip(b) {
        // An `if` would become a choice between two addresses, which does not vectorise.
        *out = std::hint::select_unpredictable(condition != 0.0, a, b);
    }
}

#[inline(always)]
fn compare<T: Copy + PartialOrd>(function: Binary, out: &mut [f32], a: &[T], b: &[T]) {
    match function {
        Binary::Eq => map2(out, a, b, |a, b| f32::from(a == b)),
        Binary::Lt => map2(out, a, b, |a, b| f32::from(a < b)),
        _ => map2(out, a, b, |a, b| f32::from(a <= b)),
    }
}

/// Wraps each function in a closure that is inlined, so that it takes on the loop's instruction set.
macro_rules! map_each {
    ($function:expr, $out:ident, $a:ident, $($name:pat => $f:path),+) => {
        match $function {
            $($name => map1($out, $a, #[inline(always)] |x| $f(x)),)+
        }
    };
}

#[inline(always)]
fn unary(function: Unary, out: &mut [f32], a: &[f32]) {
    use Unary::*;
    map_each!(function, out, a,
        Abs => f32::abs, Exp => math::exp, Ln => math::ln, Ln1p => math::ln_1p, Sqrt => f32::sqrt, Tanh => math::tanh,
        Sigmoid => math::sigmoid, Erf => math::erf, Sin => f32::sin, Cos => f32::cos, Floor => f32::floor
    );
}

#[inline(always)]
fn float_binary(function: Binary, out: &mut [f32], a: &[f32], b: &[f32]) {
    match function {
        Binary::Add => map2(out, a, b, |a, b| a + b),
        Binary::Sub => map2(out, a, b, |a, b| a - b),
        Binary::Mul => map2(out, a, b, |a, b| a * b),
        Binary::Div | Binary::Quotient => map2(out, a, b, |a, b| a / b),
        Binary::Max => map2(out, a, b, math::max),
        Binary::Min => map2(out, a, b, math::min),
        Binary::Pow => map2(out, a, b, f32::powf),
        Binary::Eq | Binary::Lt | Binary::Le => compare(function, out, a, b),
    }
}

#[inline(always)]
fn int_binary(function: Binary, out: &mut [i64], a: &[i64], b: &[i64]) {
    match function {
        Binary::Add => map2(out, a, b, i64::wrapping_add),
        Binary::Sub => map2(out, a, b, i64::wrapping_sub),
        Binary::Mul => map2(out, a, b, i64::wrapping_mul),
        Binary::Max => map2(out, a, b, i64::max),
        Binary::Min => map2(out, a, b, i64::min),
        _ => map2(out, a, b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
    }
}

#[inline(always)]
fn cast_to_float<T: Copy>(dtype: DType, out: &mut [f32], a: &[T], float: impl Fn(T) -> f32) {
    match dtype {
        DType::Bf16 => map1(out, a, |a| round_bf16(float(a))),
        DType::F16 => map1(out, a, |a| f16::from_f32(float(a)).to_f32()),
        DType::Bool => map1(out, a, |a| f32::from(float(a) != 0.0)),
        _ => map1(out, a, float),
    }
}

#[inline(always)]
fn cast_to_int<T: Copy>(dtype: DType, out: &mut [i64], a: &[T], int: impl Fn(T) -> i64) {
    match dtype {
        DType::U8 => map1(out, a, |a| (int(a) as u8).into()),
        DType::I8 => map1(out, a, |a| (int(a) as i8).into()),
        DType::U16 => map1(out, a, |a| (int(a) as u16).into()),
        DType::I32 => map1(out, a, |a| (int(a) as i32).into()),
        _ => map1(out, a, int),
    }
}

impl<'a> Machine<'a> {
    pub fn new(code: &'a Code, inputs: &'a [usize]) -> Self {
        let nodes = code.expr.nodes.len();
        let registers = Box::new_uninit_slice(nodes * code.spacing).into_vec();
        let mut machine =
            Machine { code, inputs, registers, values: vec![0; nodes], filled: 0, ahead: SmallVec::new() };
        for &(node, _) in &code.expr.nodes {
            if let Node::Input(position, dtype) = node {
                machine.look_ahead(&code.walks[position as usize], dtype, inputs[position as usize]);
            }
        }
        machine
    }

    /// Has the next block of a dense operand prefetched while one is evaluated.
    pub fn look_ahead(&mut self, walk: &Walk, dtype: DType, address: usize) {
        if matches!(walk.axes[..], [(len, 1)] if len > BLOCK) {
            self.ahead.push((address, dtype.size()));
        }
    }

    /// The last evaluated block of node `id`.
    ///
    /// # Safety
    /// `T` is the node's class, and `len` is at most that block's length.
    #[inline(always)]
    pub unsafe fn value<T>(&self, id: Id, len: usize) -> &[T] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.values[id as usize], len) }
    }

    /// Evaluates every node at `len` positions from `start`.
    ///
    /// # Safety
    /// The positions are inside the nest, `len` is at most [`BLOCK`], and the inputs' addresses are valid.
    #[inline(always)]
    pub unsafe fn evaluate(&mut self, start: usize, len: usize) {
        let Code { expr, walks, spacing, share, .. } = self.code;
        let registers = self.registers.as_mut_ptr().expose_provenance();
        let mut parts = pieces(start + BLOCK..start + 2 * BLOCK, *share);
        for (id, &(node, class)) in expr.nodes.iter().enumerate() {
            if self.code.constant[id] && len <= self.filled {
                continue;
            }
            // A part at a time: a whole block's prefetches would stall until most were served, with no work beside them.
            if (!matches!(node, Node::Input(..)) || id + 1 == expr.nodes.len())
                && let Some(part) = parts.next()
            {
                for &(address, size) in &self.ahead {
                    (address + part.start * size..address + part.end * size).step_by(LINE).for_each(prefetch);
                }
            }
            let mut own = registers + id * spacing * size_of::<u64>();
            // SAFETY: a node writes only its own register, and reads earlier nodes as their classes.
            unsafe {
                let (floats, ints) = (|| slice_mut::<f32>(own, len), || slice_mut::<i64>(own, len));
                let (float, int) = (|id| self.value::<f32>(id, len), |id| self.value::<i64>(id, len));
                match (node, class) {
                    (Node::Input(position, dtype), _) => {
                        let (walk, address) = (&walks[position as usize], self.inputs[position as usize]);
                        let ((size, stride), (offset, within)) = (walk.axes[0], walk.locate(start));
                        let period = self.code.periods[position as usize].unwrap_or(0);
                        match class {
                            Class::Float if period > 0 => {
                                if self.filled == 0 {
                                    walk.load::<f32>(dtype, address, 0, slice_mut(own, BLOCK + period));
                                }
                                own += 4 * (start % period);
                            }
                            _ if dtype == DType::F32 && stride == 1 && within + len <= size => {
                                own = address + 4 * offset
                            }
                            Class::Float => walk.load(dtype, address, start, floats()),
                            Class::Int => walk.load(dtype, address, start, ints()),
                        }
                    }
                    (Node::Ramp(position), _) => {
                        let (first, out) = (self.code.ramp_starts[position as usize], ints());
                        walks[self.code.inputs + position as usize].runs(
                            start,
                            len,
                            |offset, stride, part| {
                                for (index, out) in out[part].iter_mut().enumerate() {
                                    *out = (first + offset + index * stride) as i64;
                                }
                            },
                        );
                    }
                    (Node::Constant(slot), Class::Float) => {
                        floats().fill(f32::from_bits(expr.constants[slot as usize] as u32))
                    }
                    (Node::Constant(slot), Class::Int) => ints().fill(expr.constants[slot as usize] as i64),
                    (Node::Unary(function, a), _) => unary(function, floats(), float(a)),
                    (Node::Binary(function, a, b), Class::Int) => {
                        int_binary(function, ints(), int(a), int(b))
                    }
                    (Node::Binary(function, a, b), Class::Float) => match expr.class(a) {
                        Class::Float => float_binary(function, floats(), float(a), float(b)),
                        Class::Int => compare(function, floats(), int(a), int(b)),
                    },
                    (Node::Select(test, a, b), Class::Float) => {
                        select(floats(), float(test), float(a), float(b))
                    }
                    (Node::Select(test, a, b), Class::Int) => select(ints(), float(test), int(a), int(b)),
                    (Node::Cast(dtype, a), _) => match (expr.class(a), class) {
                        (Class::Float, Class::Float) => cast_to_float(dtype, floats(), float(a), |a| a),
                        (Class::Int, Class::Float) => cast_to_float(dtype, floats(), int(a), |a| a as f32),
                        (Class::Float, Class::Int) => cast_to_int(dtype, ints(), float(a), |a| a as i64),
                        (Class::Int, Class::Int) => cast_to_int(dtype, ints(), int(a), |a| a),
                    },
                    (Node::Uniform(seed, position), _) => {
                        hotloop_hl::random::uniform_at(int(seed), int(position), floats())
                    }
                }
            }
            self.values[id] = own;
        }
        self.filled = self.filled.max(len);
    }
}
