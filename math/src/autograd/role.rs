//! What operations tell the graph beside their gradient rules, so that a loss's [weights](super::weights) can be
//! read off it.

use std::sync::Arc;

use super::{Form, Node};
use crate::Tensor;

/// How a node's result follows from its inputs.
#[derive(Clone)]
pub(crate) enum Role {
    /// In any way that is not below.
    Other,
    /// It picks its input's elements.
    Rearranged,
    /// It joins them.
    Joined,
    /// It adds them, or scales them by plain numbers, after broadcasting.
    Linear,
    Product,
    Quotient,
    /// By this plain number.
    Divided(f64),
    /// The first axis is taken for the batch's.
    Sum {
        over_first_axis: bool,
    },
    /// Over this many elements for each result.
    Mean(usize),
    /// The mean of a loss for each of `rows`; or for those among them that `counted` counts.
    MeanLoss {
        rows: usize,
        counted: Option<Arc<Divisor>>,
    },
}

/// A scalar on the device that a sum is divided by.
#[derive(Clone)]
pub(crate) struct Divisor {
    pub value: Tensor,
    /// The value before it was raised to a floor, as a count is to keep it from 0.
    pub unfloored: Option<Tensor>,
    /// What decides the value: labels and the one among them that is ignored, or else the value itself.
    pub source: (Tensor, Option<i64>),
}

/// Where a tensor with no node comes from, if that matters to a loss that uses it.
pub(crate) enum Note {
    /// From a result of `backward`.
    Gradient,
    /// It is the larger of this scalar and a floor.
    Floored(Box<Tensor>),
    DividedBy(Box<Divisor>),
}

impl Divisor {
    pub fn of(tensor: &Tensor) -> Divisor {
        let unfloored = match tensor.note.as_deref() {
            Some(Note::Floored(count)) => Some(Tensor::clone(count)),
            _ => None,
        };
        Divisor { value: tensor.bare(), unfloored, source: (tensor.bare(), None) }
    }

    pub fn is(&self, other: &Divisor) -> bool {
        self.source.0.is(&other.source.0) && self.source.1 == other.source.1
    }
}

impl Tensor {
    /// The node of a result that has just been given its rule.
    fn fresh_node(&mut self) -> Option<&mut Node> {
        Arc::get_mut(&mut self.edge.as_mut()?.node)
    }

    /// For a result that has just been given its rule.
    #[inline]
    pub(crate) fn in_role(mut self, role: Role) -> Tensor {
        if let Some(node) = self.fresh_node() {
            let inherited = node.parents.iter().flatten().any(|edge| edge.node.shows_weight);
            node.role = role;
            node.shows_weight = match node.role {
                Role::Other => false,
                Role::Rearranged | Role::Joined | Role::Linear | Role::Divided(_) => inherited,
                Role::Product | Role::Quotient => inherited || node.divisor(true).is_some(),
                Role::Sum { .. } | Role::Mean(_) | Role::MeanLoss { .. } => true,
            };
            if node.is_of_weights() {
                node.first_layer = None;
            }
        }
        self
    }

    /// For a result that has just been given its rule.
    #[inline]
    pub(crate) fn in_form(mut self, form: Form) -> Tensor {
        if let Some(node) = self.fresh_node() {
            node.set_form(form);
        }
        self
    }

    /// For a result whose rule holds data that is not among its inputs, such as indices or labels.
    pub(crate) fn reading_data(mut self) -> Tensor {
        if let Some(node) = self.fresh_node().filter(|node| !node.is_of_weights()) {
            node.first_layer.get_or_insert(node.id);
        }
        self
    }

    /// For the larger of `count` and a floor.
    pub(crate) fn floor_of(self, count: &Tensor) -> Tensor {
        let note = || Note::Floored(Box::new(count.bare()));
        if self.len() == 1 { self.noted(note) } else { self }
    }

    /// For a quotient by `divisor`.
    pub(crate) fn divided_by(self, divisor: Option<&Tensor>) -> Tensor {
        match divisor.filter(|divisor| divisor.rank() == 0) {
            Some(divisor) => self.noted(|| Note::DividedBy(Box::new(Divisor::of(divisor)))),
            None => self,
        }
    }

    /// For the values of `source` in another type or shape, or times others.
    pub(crate) fn noted_as(self, source: &Tensor) -> Tensor {
        Tensor { note: self.note.or_else(|| source.note.clone().filter(|_| !source.is_gradient())), ..self }
    }

    fn noted(mut self, note: impl FnOnce() -> Note) -> Tensor {
        if self.edge.is_none() {
            self.note.get_or_insert_with(|| Arc::new(note()));
        }
        self
    }

    pub(super) fn is_gradient(&self) -> bool {
        matches!(self.note.as_deref(), Some(Note::Gradient))
    }

    /// The same values with no node and no note.
    pub(crate) fn bare(&self) -> Tensor {
        self.with_view(self.view.clone())
    }
}

impl Node {
    /// Whether it masks or shifts weights, element by element. What it reads is then no batch, since it has their
    /// shape. A first axis of 1 proves nothing.
    fn is_of_weights(&self) -> bool {
        let (shape, mut tracked) = (self.outputs[0].shape(), self.parents.iter().zip(&self.inputs));
        matches!(self.role, Role::Linear | Role::Product)
            && shape.first().is_some_and(|&size| size > 1)
            && tracked.all(|(parent, input)| {
                parent.as_ref().is_none_or(|edge| edge.node.first_layer.is_none() && input.shape() == shape)
            })
    }

    /// The scalar with no gradient that this product or quotient divides by. With `by_length`, any tensor of one
    /// element is a scalar.
    pub(super) fn divisor(&self, by_length: bool) -> Option<Divisor> {
        let mut untracked = (0..self.inputs.len()).filter(|&input| self.parents[input].is_none());
        let (position, operand) = untracked.next().map(|input| (input, &self.inputs[input]))?;
        match (&self.role, operand.note.as_deref()) {
            (Role::Product, Some(Note::DividedBy(divisor))) => Some(Divisor::clone(divisor)),
            (Role::Quotient, _) if position == 1 && operand.len() == 1 => {
                (by_length || operand.rank() == 0).then(|| Divisor::of(operand))
            }
            _ => None,
        }
    }
}
