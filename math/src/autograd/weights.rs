//! The weights of a loss: by how much its gradient counts when a batch is cut into parts.
//!
//! A loss is read as a sum of terms, by walking down from it through the operations that are linear. A term that
//! averages weighs what it averaged over. Terms whose weights stay in proportion, however the batch is cut, share
//! a group, and the gradient of each group is weighted by itself. What is taken for granted on the way goes into
//! marks, which must be the same in all parts.

use hotloop_hl::{Result, ensure};
use hotloop_kernels::DType;

use super::role::{Divisor, Role};
use super::{Edge, Node};
use crate::Tensor;
use crate::formula::map;
use crate::site::Caller;

/// The most groups that a loss can have.
pub const MOST_WEIGHTS: usize = 8;
/// How many marks a loss has: three for each of its first terms, and one for all that need no data.
pub const MARKS: usize = 3 * MOST_WEIGHTS + 1;
/// A node is visited once for each path to it, and paths can double with each operation.
const MOST_VISITS: usize = 1 << 16;

/// A number times some divisors.
#[derive(Clone)]
pub(super) struct Weight {
    factor: f64,
    divisors: Vec<Divisor>,
    /// The user's own keeps its sign, so that the update can refuse one that is negative.
    is_given: bool,
}

/// A place in the walk.
#[derive(Clone)]
pub(super) struct Visit {
    pub edge: Edge,
    /// The visit above, and which of its node's inputs this is.
    pub from: (usize, usize),
    /// None unless the walk ends here.
    pub group: Option<usize>,
}

#[derive(Clone)]
pub(super) struct Weights {
    /// One for each group, and at least one.
    pub groups: Vec<Weight>,
    /// 0 where the loss has no such term, or an empty one.
    pub marks: [f32; MARKS],
    /// The loss first, and each visit after the one above it. Empty if there is one group.
    pub visits: Vec<Visit>,
    /// Whether the groups account for the whole loss.
    is_clear: bool,
}

/// What the walk has passed between the loss and a node.
#[derive(Clone)]
struct Path {
    /// How much of each element reaches the loss, but for factors and divisors.
    share: f64,
    /// The product of the means' counts; none before the first mean.
    averaged: Option<f64>,
    divisors: Vec<Divisor>,
    /// The product of the plain numbers that divide it.
    plain_divisor: f64,
    is_reduced: bool,
    is_joined: bool,
    is_empty: bool,
}

/// One end of the walk; or several alike that one line of code has made, as a loop does.
struct Term {
    path: Path,
    /// Of each.
    elements: f64,
    visits: Vec<usize>,
    caller: Caller,
    first_layer: Option<u64>,
    /// Whether its elements are the losses of samples of different sizes.
    is_ragged: bool,
}

impl Weight {
    fn new(factor: f64, divisors: Vec<Divisor>) -> Weight {
        Weight { factor, divisors, is_given: false }
    }

    pub fn given(weight: Divisor) -> Weight {
        Weight { factor: 1.0, divisors: vec![weight], is_given: true }
    }

    /// As an f32 scalar beside the f32 scalar `like`.
    #[track_caller]
    pub fn tensor(&self, like: &Tensor) -> Result<Tensor> {
        self.divisors.iter().try_fold(like.full_like(self.factor)?, |weight, divisor| {
            let on_device = |scalar: &Tensor| scalar.reshape([])?.to_device(like.device());
            let value = on_device(&divisor.value)?;
            let count = divisor.unfloored.as_ref().map_or(Ok(value.clone()), on_device)?;
            map("weight", [&weight, &value, &count], DType::F32, |[weight, value, count]| {
                count.eq(0.0).select(0.0, weight * if self.is_given { value } else { value.abs() })
            })
        })
    }
}

impl Path {
    fn average(&mut self, count: usize) {
        (self.share, self.is_reduced) = (self.share / count as f64, true);
        self.averaged = Some(self.averaged.unwrap_or(1.0) * count as f64);
    }

    /// The path to the input at `position` of `node`; none if that input only scales the others.
    fn through(&self, node: &Node, position: usize) -> Option<Path> {
        let (mut path, output) = (self.clone(), node.outputs[0].len());
        path.is_empty |= output == 0;
        match node.role {
            Role::Sum { .. } => path.is_reduced = true,
            Role::Mean(count) => path.average(count),
            Role::Rearranged => {}
            Role::Joined => path.is_joined = true,
            Role::Divided(number) => path.plain_divisor *= number.abs(),
            _ => path.share *= output as f64 / node.inputs[position].len() as f64,
        }
        if matches!(node.role, Role::Product | Role::Quotient) {
            // Below a reduction, a vector of one element may be a batch of one.
            path.divisors.extend(node.divisor(!self.is_reduced));
            return (node.scaled_input() == Some(position)).then_some(path);
        }
        Some(path)
    }

    fn ends_at(&self, node: &Node) -> bool {
        match node.role {
            _ if !node.shows_weight => true,
            Role::MeanLoss { .. } => true,
            // The mean above is one of samples, whatever each of them sums over.
            Role::Sum { over_first_axis } => !over_first_axis && self.averaged.is_some(),
            Role::Joined => self.averaged.is_some() && node.is_ragged(),
            Role::Product | Role::Quotient => node.scaled_input().is_none(),
            _ => false,
        }
    }
}

impl Node {
    /// The input in which this product or quotient is linear, if the other depends on no data through a gradient.
    fn scaled_input(&self) -> Option<usize> {
        let parent = |input: usize| self.parents.get(input).and_then(Option::as_ref).map(|edge| &edge.node);
        let scales = |input: usize| parent(input).is_none_or(|node| node.first_layer.is_none());
        let candidates = if matches!(self.role, Role::Product) { 0..2 } else { 0..1 };
        let mut linear = candidates.filter(|&input| parent(input).is_some() && scales(1 - input));
        linear.clone().find(|&input| parent(input).is_some_and(|node| node.shows_weight)).or(linear.next())
    }

    /// For a scalar: the size of the first larger tensor that it comes from, and the line that reduced that.
    fn extent(&self) -> (usize, Option<Caller>) {
        let mut chain =
            std::iter::successors(Some(self), |node| Some(&node.parents.iter().flatten().next()?.node));
        let larger = |node: &Node| {
            Some((node.inputs.iter().map(Tensor::len).find(|&len| len != 1)?, Some(node.caller)))
        };
        chain.find_map(larger).unwrap_or((1, None))
    }

    /// Whether it joins scalars that one line has made from tensors of different sizes.
    fn is_ragged(&self) -> bool {
        if !matches!(self.role, Role::Joined) || self.inputs.iter().any(|input| input.len() != 1) {
            return false;
        }
        let (sizes, lines): (Vec<_>, Vec<_>) =
            self.parents.iter().flatten().map(|edge| edge.node.extent()).unzip();
        sizes.iter().any(|&size| size != sizes[0]) && lines.iter().flatten().is_sorted_by(|a, b| a == b)
    }
}

impl Term {
    fn at(edge: &Edge, mut path: Path, visit: usize) -> Term {
        let node = &edge.node;
        let elements = match &node.role {
            Role::MeanLoss { rows, counted: Some(count) } => {
                path.divisors.push(Divisor::clone(count));
                *rows
            }
            Role::MeanLoss { rows, counted: None } => {
                path.average(*rows);
                *rows
            }
            _ if !path.is_reduced => node.extent().0,
            _ => edge.len,
        };
        let elements = if path.is_empty { 0.0 } else { elements as f64 };
        Term {
            path,
            elements,
            visits: vec![visit],
            caller: node.caller,
            first_layer: node.first_layer,
            is_ragged: node.is_ragged(),
        }
    }

    fn has_divisors_of(&self, other: &Term) -> bool {
        let (own, other) = (&self.path.divisors, &other.path.divisors);
        own.len() == other.len() && own.iter().zip(other).all(|(own, other)| own.is(other))
    }

    fn is_like(&self, other: &Term) -> bool {
        let traits =
            |term: &Term| (term.caller, term.elements, term.path.share.to_bits(), term.first_layer.is_some());
        traits(self) == traits(other) && self.has_divisors_of(other)
    }

    fn is_counted(&self) -> bool {
        !self.path.divisors.is_empty()
    }

    fn is_shown(&self) -> bool {
        self.is_counted() || self.path.averaged.is_some()
    }

    fn all_elements(&self) -> f64 {
        self.elements * self.visits.len() as f64
    }

    fn weight(&self) -> Weight {
        match self.path.averaged {
            // A divisor may then be a mean of nothing.
            _ if self.elements == 0.0 => Weight::new(0.0, Vec::new()),
            _ if self.is_counted() => {
                Weight::new(self.path.averaged.unwrap_or(1.0), self.path.divisors.clone())
            }
            Some(_) => Weight::new(self.all_elements(), Vec::new()),
            None => Weight::new(1.0, Vec::new()),
        }
    }

    /// How much of it and of its line's other terms reaches the loss, which is 1 for a mean; its size beside that of
    /// its group's `lead`; and whatever else its weight takes for granted.
    fn marks(&self, lead: &Term, terms: &[Term]) -> [f64; 3] {
        let alike = terms.iter().filter(|other| other.caller == self.caller);
        let count = alike.map(|other| other.visits.len()).sum::<usize>() as f64;
        if self.is_counted() {
            return [count, 1.0, 1.0];
        }
        let is_mean = self.is_shown() && (self.path.share * self.all_elements() - 1.0).abs() < 1e-9;
        let rest = if is_mean { 1.0 } else { self.path.plain_divisor } + f64::from(self.is_ragged);
        [self.path.share * self.elements * count, self.all_elements() / lead.all_elements(), rest]
    }
}

/// Makes one term of those that a loop has made. Two with first layers of their own stay apart: they are more likely
/// two tasks, whose sizes may be equal by chance.
fn merged(ends: Vec<Term>) -> Vec<Term> {
    let mut kinds: Vec<Vec<Term>> = Vec::new();
    for term in ends {
        match kinds.iter_mut().find(|kind| kind[0].is_like(&term)) {
            Some(kind) => kind.push(term),
            None => kinds.push(vec![term]),
        }
    }
    for kind in &mut kinds {
        if !matches!(&kind[..], [first, second] if first.first_layer != second.first_layer && !first.path.is_joined)
        {
            let visits = Vec::from_iter(kind.drain(1..).flat_map(|term| term.visits));
            kind[0].visits.extend(visits);
        }
    }
    kinds.into_iter().flatten().collect()
}

/// Returns the visits, the terms, and the visits of the factors that have gradients of their own.
fn walk(loss: &Edge) -> (Vec<Visit>, Vec<Term>, Vec<usize>) {
    let start = Path {
        share: 1.0,
        averaged: None,
        divisors: Vec::new(),
        plain_divisor: 1.0,
        is_reduced: false,
        is_joined: false,
        is_empty: false,
    };
    let (mut visits, mut terms, mut factors) = (Vec::new(), Vec::<Term>::new(), Vec::new());
    let mut stack = vec![(loss, (0, 0), Some(start))];
    while let Some((edge, from, path)) = stack.pop() {
        let (node, own) = (&edge.node, visits.len());
        visits.push(Visit { edge: edge.clone(), from, group: None });
        match path {
            None => factors.push(own),
            Some(path) if path.ends_at(node) || own >= MOST_VISITS => terms.push(Term::at(edge, path, own)),
            Some(path) => {
                stack.extend(node.parents.iter().enumerate().rev().filter_map(|(input, parent)| {
                    Some((parent.as_ref()?, (own, input), path.through(node, input)))
                }))
            }
        }
    }
    (visits, merged(terms), factors)
}

impl Weights {
    /// A loss whose one weight is known.
    pub fn given(weight: Weight) -> Weights {
        Weights { groups: vec![weight], marks: [0.0; MARKS], visits: Vec::new(), is_clear: true }
    }

    pub fn of(loss: &Edge) -> Weights {
        let (mut visits, terms, factors) = walk(loss);
        // A penalty on the parameters is the same in all parts, so any weight is right for it.
        let has_data = terms.iter().any(|term| term.first_layer.is_some());
        let (penalties, mut terms): (Vec<Term>, Vec<Term>) =
            terms.into_iter().partition(|term| has_data && term.first_layer.is_none() && !term.is_counted());
        terms.sort_by_key(|term| !term.is_shown());

        let (mut leads, mut marks, mut is_clear) = (Vec::<&Term>::new(), [0.0; MARKS], true);
        let mut mark = |place: usize, value: f64| marks[place] += value as f32;
        for (index, term) in terms.iter().enumerate() {
            // Means with one first layer are taken to grow together, which spares a backward pass for each.
            let is_full = leads.len() == MOST_WEIGHTS;
            let fits = |lead: &&Term| {
                term.has_divisors_of(lead)
                    && (term.is_counted() || lead.first_layer == term.first_layer || is_full)
            };
            let group = leads.iter().position(fits).unwrap_or_else(|| {
                is_clear &= !is_full;
                leads.extend((!is_full).then_some(term));
                leads.len() - 1
            });
            term.visits.iter().for_each(|&visit| visits[visit].group = Some(group));
            if term.elements > 0.0 {
                let own = term.marks(leads[group], &terms);
                (0..3).for_each(|which| mark(3 * (index % MOST_WEIGHTS) + which, own[which]));
            }
        }
        if penalties.iter().all(|penalty| !penalty.path.is_empty) {
            penalties.iter().for_each(|penalty| mark(MARKS - 1, penalty.all_elements()));
        }
        if leads.len() < 2 {
            let lead = leads.first().map_or(Weight::new(1.0, Vec::new()), |lead| lead.weight());
            return Weights { marks, ..Weights::given(lead) };
        }

        // A factor's gradient holds the values of the terms that it scales, so it needs their weight.
        let mut below: Vec<u32> = visits.iter().map(|visit| visit.group.map_or(0, |own| 1 << own)).collect();
        (1..visits.len()).rev().for_each(|visit| below[visits[visit].from.0] |= below[visit]);
        for factor in factors {
            let scaled = below[visits[factor].from.0].max(1);
            is_clear &= scaled.is_power_of_two();
            visits[factor].group = Some(scaled.trailing_zeros() as usize);
        }
        // A penalty inside a mean is absent from an empty part, as are the terms nearest to it.
        for &visit in penalties.iter().flat_map(|penalty| &penalty.visits) {
            let mut above = std::iter::successors(Some(visit), |&own| (own > 0).then(|| visits[own].from.0));
            let nearest = above.find_map(|own| (below[own] > 0).then(|| below[own].trailing_zeros()));
            visits[visit].group = Some(nearest.unwrap_or(0) as usize);
        }
        Weights { groups: leads.iter().map(|lead| lead.weight()).collect(), marks, visits, is_clear }
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.is_clear,
            "the loss has more than {MOST_WEIGHTS} terms with counts of their own, or a learned factor on several \
             such terms, so its parts cannot be weighted; give one weight with `with_weight`"
        );
        Ok(())
    }
}
