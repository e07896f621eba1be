//! Gradients. Each tracked result points to a node, which holds the rule that carries its gradient
//! back to its inputs.

mod assemble;
mod backward;
mod deferred;
mod gradients;
mod role;
mod weights;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use deferred::Form;
pub use gradients::Gradients;
pub(crate) use gradients::loss_weight;
use hotloop_hl::{Result, error};
pub(crate) use role::{Divisor, Note, Role};
use smallvec::SmallVec;
pub use weights::{MARKS, MOST_WEIGHTS};

use crate::region::Region;
use crate::site::{Caller, Label, caller};
use crate::tensor::require;
use crate::{Modes, Tensor};

/// What a gradient rule is given. None of these tensors is tracked.
#[derive(Debug)]
#[non_exhaustive]
pub struct Backward<'a> {
    /// The gradient of the loss with respect to the output.
    pub gradient: &'a Tensor,
    /// The operation's inputs.
    pub inputs: &'a [Tensor],
    /// The operation's output.
    pub output: &'a Tensor,
}

/// What the rule of an operation with several outputs is given, to find all its inputs' gradients at once.
pub(crate) struct JointBackward<'a> {
    /// For each output; none where the loss does not depend on it.
    pub gradients: &'a [Option<Tensor>],
    pub inputs: &'a [Tensor],
    pub outputs: &'a [Tensor],
    /// For each input, whether its gradient is wanted.
    pub needed: &'a [bool],
}

type Rule = dyn Fn(&JointBackward) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// One output of a node.
#[derive(Clone)]
pub(crate) struct Edge {
    node: Arc<Node>,
    output: usize,
    /// Its number of elements.
    len: usize,
}

struct Node {
    /// Later nodes have larger ids, so falling order visits each before its inputs.
    id: u64,
    /// For each input.
    parents: SmallVec<[Option<Edge>; 3]>,
    inputs: Vec<Tensor>,
    outputs: SmallVec<[Tensor; 1]>,
    /// None for a leaf.
    rule: Option<Box<Rule>>,
    role: Role,
    form: Form,
    /// For a view: the tensor behind it that is none.
    base: Option<deferred::Key>,
    /// Whether a sum, a mean or a divisor lies below it, with only linear operations between.
    shows_weight: bool,
    /// The first node below it, itself included, that reads a tensor with no gradient: data. None if it depends on
    /// tracked tensors and plain numbers alone.
    first_layer: Option<u64>,
    /// Whether an input comes from a result of `backward`.
    uses_gradient: bool,
    region: Region,
    label: Label,
    caller: Caller,
}

impl Node {
    #[track_caller]
    fn leaf() -> Node {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Node {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            parents: SmallVec::new(),
            inputs: Vec::new(),
            outputs: SmallVec::new(),
            rule: None,
            role: Role::Other,
            form: Form::Other,
            base: None,
            shows_weight: false,
            first_layer: None,
            uses_gradient: false,
            region: Region::current(),
            label: Label::current(),
            caller: caller(),
        }
    }
}

// In a loop, because dropping a long chain by recursion overflows the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let mut edges = std::mem::take(&mut self.parents);
        while let Some(edge) = edges.pop() {
            if let Some(mut node) = edge.and_then(|edge| Arc::into_inner(edge.node)) {
                edges.append(&mut node.parents);
            }
        }
    }
}

/// Something that gradients are wanted for, across many tensors: all the reads of one parameter.
#[derive(Clone)]
pub struct Leaf(Arc<Node>);

impl Leaf {
    /// A leaf that no tensor stands for yet.
    pub fn new() -> Leaf {
        Leaf(Arc::new(Node::leaf()))
    }

    /// `value`, with its gradient going to this leaf. All values of one leaf have one shape.
    pub fn track(&self, value: &Tensor) -> Tensor {
        Tensor { edge: Some(Edge { node: self.0.clone(), output: 0, len: value.len() }), ..value.bare() }
    }
}

impl Default for Leaf {
    fn default() -> Self {
        Self::new()
    }
}

/// Gives `outputs` the rule for their inputs' gradients, if any input is tracked.
///
/// A gradient that the rule returns is summed over broadcast axes, and converted to its input's type.
#[track_caller]
pub(crate) fn attach(
    outputs: &mut [Tensor],
    inputs: &[&Tensor],
    rule: impl Fn(&JointBackward) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) {
    attach_as(Form::Other, outputs, inputs, rule)
}

/// As [`attach`], for a node that has a form.
#[track_caller]
pub(crate) fn attach_as(
    form: Form,
    outputs: &mut [Tensor],
    inputs: &[&Tensor],
    rule: impl Fn(&JointBackward) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) {
    if inputs.iter().all(|input| input.edge.is_none() && input.note.is_none()) || !Modes::current().gradients
    {
        return;
    }
    let gradient = inputs.iter().find(|input| input.is_gradient());
    if inputs.iter().all(|input| input.edge.is_none()) {
        // A note and not a node, so that a running sum of gradients holds on to nothing.
        outputs.iter_mut().for_each(|output| output.note = gradient.and_then(|own| own.note.clone()));
        return;
    }
    let mut node = Node::leaf();
    node.parents = inputs.iter().map(|input| input.edge.clone()).collect();
    node.inputs = inputs.iter().map(|input| input.detach()).collect();
    node.outputs = outputs.iter().map(Tensor::bare).collect();
    node.rule = Some(Box::new(rule));
    node.set_form(form);
    let first_layer =
        |parent: &Option<Edge>| parent.as_ref().map_or(Some(node.id), |edge| edge.node.first_layer);
    (node.first_layer, node.uses_gradient) =
        (node.parents.iter().filter_map(first_layer).min(), gradient.is_some());
    let node = Arc::new(node);
    for (output, tensor) in outputs.iter_mut().enumerate().filter(|(_, tensor)| tensor.dtype().is_float()) {
        (tensor.edge, tensor.note) = (Some(Edge { node: node.clone(), output, len: tensor.len() }), None);
    }
}

impl Tensor {
    /// The same values, as something that [`backward`](Tensor::backward) finds the gradient for.
    #[track_caller]
    pub fn tracked(&self) -> Result<Tensor> {
        require!(
            self,
            "tracked",
            self.dtype().is_float(),
            "only floats have gradients, not {}",
            self.dtype()
        );
        Ok(Leaf::new().track(self))
    }

    /// The same values, with no gradient flowing through them.
    #[inline]
    pub fn detach(&self) -> Tensor {
        self.bare().noted_as(self)
    }

    /// Whether a gradient would flow through this tensor.
    pub fn is_tracked(&self) -> bool {
        self.edge.is_some()
    }

    /// Declares this tensor a function of `inputs`, with `rule` giving the gradient of the input at an index.
    ///
    /// The rule is called only for inputs that need it. What it returns is summed over broadcast axes
    /// and converted to the input's type. This replaces any gradient that the tensor had.
    #[track_caller]
    #[inline]
    pub fn with_gradient(
        mut self,
        inputs: &[&Tensor],
        rule: impl Fn(&Backward, usize) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Tensor {
        self.edge = None;
        attach(std::slice::from_mut(&mut self), inputs, move |joint| {
            let Some(gradient) = &joint.gradients[0] else { return Ok(Vec::new()) };
            let back = Backward { gradient, inputs: joint.inputs, output: &joint.outputs[0] };
            joint
                .needed
                .iter()
                .enumerate()
                .map(|(index, needed)| needed.then(|| rule(&back, index)).transpose())
                .collect()
        });
        self
    }
}

/// What `backward` fails with when a gradient has to pass through an operation that has none.
pub(crate) fn no_gradient(name: &str) -> hotloop_hl::Error {
    error!(Invalid, "{name} has no gradient; give it one with `with_gradient`, or `detach` its result")
}
