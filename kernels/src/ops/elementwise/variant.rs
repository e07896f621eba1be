//! The CUDA source of one elementwise operation. Sizes, strides and constants stay arguments of the kernel.

use std::fmt::Write;

use smallvec::SmallVec;

use super::Combine;
use super::expr::{Class, Id, Node};
use super::printer::{Operands, Printed, Value, class_type, combiner, print, with_functions};
use crate::DType;
use crate::cuda::{Source, THREADS, c_type};

/// How the elements of one thread lie in an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    Same,
    /// Side by side and aligned, so one instruction moves them.
    Packed,
    Strided,
}

/// All that the source depends on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub nodes: SmallVec<[(Node, Class); 6]>,
    pub results: SmallVec<[(Id, DType); 2]>,
    /// For the inputs, the ramps and the outputs.
    pub access: SmallVec<[Access; 8]>,
    /// Inputs, constants, axes, kept axes, and elements for each thread.
    pub counts: [u32; 5],
    pub wide_index: bool,
    /// With whether neighbours in memory lie along a kept axis.
    pub reduce: Option<(Combine, bool)>,
}

impl Operands for &Variant {
    fn input(&mut self, (position, dtype): (usize, DType), name: &str, _: &Printed) -> Value {
        let (piece, from) = self.piece(position, dtype);
        match self.access[position] {
            Access::Same => Value::Scalar(format!("*{from}")),
            _ => Value::Filled(format!("{piece}::read({from}, p.step({position})).widen({name});")),
        }
    }

    fn ramp(&mut self, position: usize) -> Value {
        let operand = self.counts[0] as usize + position;
        match self.access[operand] {
            Access::Same => Value::Scalar(format!("p.base({operand}) + at.of[{operand}]")),
            Access::Packed => Value::Each(format!("p.base({operand}) + at.of[{operand}] + i")),
            Access::Strided => {
                Value::Each(format!("p.base({operand}) + (at.of[{operand}] + i * p.step({operand}))"))
            }
        }
    }

    fn constant(&mut self, slot: usize) -> String {
        format!("p.constant({slot})")
    }
}

impl Variant {
    /// The type that moves a thread's elements of `operand`, and the address of the first.
    fn piece(&self, operand: usize, dtype: DType) -> (String, String) {
        let (element, is_packed) = (c_type(dtype), self.access[operand] == Access::Packed);
        (format!("Piece<{element}, {is_packed}>"), format!("at.address<{element}>(p, {operand})"))
    }

    pub fn source(mut self: &Self) -> Source {
        let [_, constants, rank, kept, vector] = self.counts;
        let source = with_functions(Source::new(), &self.nodes, 1, vector as usize)
            .text(if self.wide_index { "typedef u64 Index;" } else { "typedef u32 Index;" })
            .constant("THREADS", THREADS)
            .constant("OPERANDS", self.access.len())
            .constant("CONSTANTS", constants)
            .constant("RANK", rank)
            .constant("KEPT", kept)
            .constant("REDUCES", self.reduce.is_some())
            .constant("KEPT_IS_INNER", self.reduce.is_none_or(|(_, kept_is_inner)| kept_is_inner))
            .text(include_str!("operands.cu"));
        let printed = print(&self.nodes, &mut self);
        let mut body = printed.text.clone();

        let Some((combine, _)) = self.reduce else {
            // All reads come first, so an output may be an input's memory.
            for (operand, &(id, dtype)) in (self.access.len() - self.results.len()..).zip(&self.results) {
                let ((piece, to), value) = (self.piece(operand, dtype), printed.value(id));
                let _ = writeln!(body, "{piece}::write({to}, p.step({operand}), 0, AT_EACH({value}));");
            }
            let evaluate = format!("INLINE void evaluate(const Params &p, const Offsets &at) {{\n{body}}}");
            return source.text(&evaluate).text(include_str!("map.cu"));
        };
        let (id, dtype) = self.results[0];
        let (class, value) = (Class::of(dtype), printed.value(id));
        let (functor, start) = combiner(combine, class);
        source
            .element("Output", dtype)
            .constant("IS_MEAN", combine == Combine::Mean)
            .text(&format!("typedef {} Value;\ntypedef {functor} Combine;\n#define START ({start})", class_type(class)))
            .text(&format!(
                "INLINE void evaluate(const Params &p, const Offsets &at, Value (&out)[V]) {{\n{body}EACH out[i] = {value};\n}}"
            ))
            .text(include_str!("reduce.cu"))
    }
}
