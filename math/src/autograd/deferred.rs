//! The gradients of a tensor that a loop uses at every turn.
//!
//! By its rule, each use gives a gradient of the whole tensor's size, however little of that it read. So where many uses are
//! of one [`Kind`], their terms wait and are summed together: slices are joined, and matmuls, lookups and biases each become
//! one operation over all turns. The graph alone decides this, so eager and recorded code agree.

use std::collections::BTreeMap;
use std::sync::Arc;

use hotloop_hl::Result;
use hotloop_kernels::{DType, Dims, View};
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::assemble::assemble;
use super::{Edge, Node};
use crate::Tensor;

/// Up to so many uses are better left to their rules, whose work fuses with what is around it.
const FEW: usize = 8;
/// A term of this many bytes takes about as long to copy as its own operations take to launch.
const SMALL: usize = 4 << 20;
/// Terms wait until they hold this many bytes, beyond twice those of their sum.
const MOST_BYTES: usize = 32 << 20;

/// What a node does with its inputs, where their gradients can wait.
#[derive(Clone, Default)]
pub(crate) enum Form {
    #[default]
    Other,
    Reshape,
    Permute(Vec<usize>),
    /// Each output is a slice, and begins where the one before it ends.
    Slices {
        axis: usize,
        start: usize,
        step: usize,
    },
    /// Of `[batch, m, k]` and `[batch, k, n]`.
    Matmul,
    /// Of the rows at these indices.
    Lookup(Box<Tensor>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Slice,
    Matmul,
    Lookup,
    Broadcast,
}

/// A node's id, and one of its outputs.
pub(super) type Key = (u64, usize);

/// Where a tensor's elements lie in the one that it is a view of, if that were dense.
#[derive(Clone)]
struct Window {
    base: Edge,
    shape: Dims,
    view: View,
}

/// The terms of one tensor's gradient.
struct Pending {
    base: Edge,
    shape: Dims,
    /// The node that gave the first, which their sum is labelled as.
    user: Arc<Node>,
    /// The two operands of each term, by its kind and its place. A slice's and a broadcast's are the same.
    terms: IndexMap<(Kind, View), Vec<[Tensor; 2]>, FxBuildHasher>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Deferred {
    uses: FxHashMap<(Key, Kind), usize>,
    /// Whether any of those is many. Most graphs have none.
    has_many: bool,
    windows: FxHashMap<Key, Window>,
    pending: BTreeMap<Key, Pending>,
    /// Those that hold too much to wait longer.
    full: Vec<Pending>,
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.len() * tensor.dtype().size()
}

impl Edge {
    fn key(&self) -> Key {
        (self.node.id, self.output)
    }

    /// The tensor that this one is a view of, through any number of others; or else this one.
    fn base(&self) -> Key {
        self.node.base.unwrap_or(self.key())
    }
}

impl Node {
    pub(super) fn set_form(&mut self, form: Form) {
        let is_view = matches!(form, Form::Reshape | Form::Permute(_) | Form::Slices { .. });
        (self.base, self.form) = (self.parents[0].as_ref().filter(|_| is_view).map(Edge::base), form);
    }

    /// How the input at `position` is used, if its gradient may be worth deferring.
    fn kind(&self, position: usize) -> Option<Kind> {
        let (input, output) = (&self.inputs[position], &self.outputs[0]);
        let is_light = |operands: usize| operands <= SMALL + input.len();
        match self.form {
            _ if input.is_empty() || output.is_empty() => None,
            Form::Slices { .. } => Some(Kind::Slice),
            Form::Matmul if position < 2 => {
                let operands = bytes(output) + bytes(&self.inputs[1 - position]);
                (input.shape()[0] == 1 && is_light(operands)).then_some(Kind::Matmul)
            }
            Form::Lookup(_) => is_light(bytes(output)).then_some(Kind::Lookup),
            _ => (input.len() < output.len() && is_light(bytes(output))).then_some(Kind::Broadcast),
        }
    }

    /// What this view of its input makes of `whole`, which has that input's shape; none if strides cannot express it.
    fn view(&self, whole: &View, output: usize) -> Result<Option<View>> {
        let shape = self.outputs[output].shape();
        match self.form {
            Form::Permute(ref axes) => whole.permute(axes).map(Some),
            Form::Slices { axis, start, step } => {
                whole.slice(axis, start + output * shape[axis], shape[axis], step).map(Some)
            }
            _ => whole.reshape(shape),
        }
    }
}

impl Window {
    fn whole(base: &Edge, shape: &[usize]) -> Result<Window> {
        Ok(Window { base: base.clone(), shape: shape.into(), view: View::dense(DType::F32, shape)? })
    }
}

impl Deferred {
    /// For each node of the graph, before any gradient is passed back.
    pub fn count(&mut self, node: &Node) {
        for (position, parent) in node.parents.iter().enumerate() {
            if let Some((parent, kind)) = parent.as_ref().and_then(|edge| Some((edge, node.kind(position)?)))
            {
                let uses = self.uses.entry((parent.base(), kind)).or_default();
                *uses += 1;
                self.has_many |= *uses > FEW;
            }
        }
    }

    /// The input at `position` and its use, if that is one of many.
    fn one_of_many<'a>(&self, node: &'a Node, position: usize) -> Option<(&'a Edge, Kind)> {
        let (parent, kind) =
            (node.parents[position].as_ref().filter(|_| self.has_many)?, node.kind(position)?);
        (*self.uses.get(&(parent.base(), kind))? > FEW).then_some((parent, kind))
    }

    /// Takes the gradient of the input at `position` over from the node's rule, if it can wait.
    pub fn takes(&mut self, node: &Arc<Node>, position: usize, gradients: &[Option<Tensor>]) -> Result<bool> {
        let Some((parent, kind)) = self.one_of_many(node, position) else { return Ok(false) };
        let shape = node.inputs[position].shape();
        let operands = match (kind, &node.form, gradients) {
            // With a gradient for each of several slices, nothing is padded.
            (Kind::Slice, ..) if gradients.len() == 1 || gradients.iter().any(Option::is_none) => {
                for (output, gradient) in gradients.iter().enumerate() {
                    let Some(gradient) = gradient else { continue };
                    let slice = Edge { node: node.clone(), output, len: gradient.len() };
                    self.add(node, kind, (&slice, gradient.shape()), [gradient.clone(), gradient.clone()])?;
                }
                return Ok(true);
            }
            (Kind::Matmul, _, [Some(gradient)]) => {
                let (gradient, other) = (gradient.squeeze(0)?, node.inputs[1 - position].squeeze(0)?);
                if position == 0 { [gradient.t()?, other.t()?] } else { [other, gradient] }
            }
            (Kind::Lookup, Form::Lookup(indices), [Some(gradient)]) => {
                [indices.in_one_line()?, gradient.reshape([&[indices.len()], &shape[1..]].concat())?]
            }
            _ => return Ok(false),
        };
        self.add(node, kind, (parent, shape), operands).map(|()| true)
    }

    /// Takes a gradient that a rule gave, if it has yet to be summed over its first axes, and that can wait.
    pub fn takes_sum(&mut self, node: &Arc<Node>, position: usize, gradient: &Tensor) -> Result<bool> {
        let input = &node.inputs[position];
        let kept = &input.shape()[input.shape().iter().take_while(|&&size| size == 1).count()..];
        let are_rows = gradient.len() > input.len()
            && gradient.rank() >= input.rank()
            && gradient.shape().ends_with(kept);
        let Some((parent, Kind::Broadcast)) = are_rows.then(|| self.one_of_many(node, position)).flatten()
        else {
            return Ok(false);
        };
        let rows = gradient.bare().reshape([gradient.len() / input.len(), input.len()])?;
        self.add(node, Kind::Broadcast, (parent, input.shape()), [rows.clone(), rows]).map(|()| true)
    }

    /// Adds a term to the gradient of the tensor that `target` is a view of.
    fn add(
        &mut self,
        user: &Arc<Node>,
        kind: Kind,
        target: (&Edge, &[usize]),
        operands: [Tensor; 2],
    ) -> Result<()> {
        let Window { base, shape, view } = self.window(target.0, target.1)?;
        let (key, most) = (base.key(), MOST_BYTES + 8 * base.len);
        let blank = || Pending { base, shape, user: user.clone(), terms: IndexMap::default(), bytes: 0 };
        let pending = self.pending.entry(key).or_insert_with(blank);
        pending.bytes +=
            bytes(&operands[0]) + if operands[0].is(&operands[1]) { 0 } else { bytes(&operands[1]) };
        pending.terms.entry((kind, view)).or_default().push(operands);
        if pending.bytes > most {
            self.full.extend(self.pending.remove(&key));
        }
        Ok(())
    }

    /// Each view is worked out once, since a loop may also cut each slice from the one before.
    fn window<'a>(&mut self, mut edge: &'a Edge, mut shape: &'a [usize]) -> Result<Window> {
        let mut views = Vec::new();
        let mut window = loop {
            match (self.windows.get(&edge.key()), edge.node.parents.first()) {
                (Some(known), _) => break known.clone(),
                (None, Some(Some(parent))) if edge.node.base.is_some() => {
                    views.push(edge);
                    (shape, edge) = (edge.node.inputs[0].shape(), parent);
                }
                _ => break Window::whole(edge, shape)?,
            }
        };
        for edge in views.into_iter().rev() {
            window = match edge.node.view(&window.view, edge.output)? {
                Some(view) => Window { view, ..window },
                None => Window::whole(edge, edge.node.outputs[edge.output].shape())?,
            };
            self.windows.insert(edge.key(), window.clone());
        }
        Ok(window)
    }

    /// A tensor and a sum of its terms that is due before the node with the id `next` passes its gradients back.
    pub fn due(&mut self, next: Option<u64>) -> Result<Option<(Edge, Tensor)>> {
        let is_next = |last: &std::collections::btree_map::OccupiedEntry<Key, _>| Some(last.key().0) >= next;
        let due = self.full.pop().or_else(|| Some(self.pending.last_entry().filter(is_next)?.remove()));
        let Some(Pending { base, shape, user, terms, .. }) = due else { return Ok(None) };
        let sum = user.on_its_behalf(|| {
            let mut parts = Vec::new();
            for ((kind, place), terms) in terms {
                match kind {
                    Kind::Slice => parts.extend(terms.into_iter().map(|[slice, _]| (place.clone(), slice))),
                    _ => parts.push((place.clone(), kind.sum(&place, &terms)?.reshape(place.shape())?)),
                }
            }
            let sum = assemble(&shape, parts)?;
            // As for any leaf with several uses.
            if base.node.rule.is_none() { sum.cast(DType::F32) } else { Ok(sum) }
        })?;
        Ok(Some((base, sum)))
    }
}

impl Kind {
    /// The f32 sum of `terms` that go to `place`. Their operands are joined along their first axes.
    fn sum(self, place: &View, terms: &[[Tensor; 2]]) -> Result<Tensor> {
        let joined = |side: usize| Tensor::concat(&Vec::from_iter(terms.iter().map(|term| &term[side])), 0);
        match self {
            // Laid out as the place is, so that a weight's gradient needs no transposing.
            Kind::Matmul if place.strides()[1] < place.strides()[2] => {
                joined(1)?.t()?.matmul_in_f32(&joined(0)?)?.t()
            }
            Kind::Matmul => joined(0)?.t()?.matmul_in_f32(&joined(1)?),
            Kind::Lookup => joined(1)?.cast(DType::F32)?.scatter_add_rows(&joined(0)?, place.shape()[0]),
            Kind::Slice | Kind::Broadcast => joined(0)?.sum_as(&[0], DType::F32),
        }
    }
}
