//! Cutting an operation down to some of its results.

use super::Elementwise;
use super::expr::{Id, Node};

impl Elementwise {
    /// The operation with only the results at `positions`, and the nodes, ramps and inputs that those need. Also the old
    /// position of each of its inputs.
    pub(crate) fn only(&self, positions: &[usize]) -> (Elementwise, Vec<usize>) {
        let mut is_needed = vec![false; self.expr.nodes.len()];
        positions.iter().for_each(|&at| is_needed[self.results[at].0 as usize] = true);
        for (id, (node, _)) in self.expr.nodes.iter().enumerate().rev() {
            let own = is_needed[id];
            node.operands().into_iter().for_each(|operand| is_needed[operand as usize] |= own);
        }

        let mut op = Elementwise { ramps: Vec::new(), ..self.clone() };
        op.expr.nodes.clear();
        let (mut ids, mut inputs) = (Vec::<Id>::new(), Vec::new());
        for (&(node, class), is_needed) in self.expr.nodes.iter().zip(is_needed) {
            ids.push(op.expr.nodes.len() as Id);
            let new = |old: Id| ids[old as usize];
            let node = match node {
                _ if !is_needed => continue,
                Node::Input(position, dtype) => {
                    inputs.push(position as usize);
                    Node::Input(inputs.len() as u32 - 1, dtype)
                }
                Node::Ramp(position) => {
                    op.ramps.push(self.ramps[position as usize].clone());
                    Node::Ramp(op.ramps.len() as u32 - 1)
                }
                Node::Constant(_) => node,
                Node::Unary(function, a) => Node::Unary(function, new(a)),
                Node::Binary(function, a, b) => Node::Binary(function, new(a), new(b)),
                Node::Select(test, a, b) => Node::Select(new(test), new(a), new(b)),
                Node::Cast(dtype, a) => Node::Cast(dtype, new(a)),
                Node::Uniform(seed, position) => Node::Uniform(new(seed), new(position)),
            };
            op.expr.nodes.push((node, class));
        }
        op.results =
            positions.iter().map(|&at| (ids[self.results[at].0 as usize], self.results[at].1)).collect();
        (op, inputs)
    }
}
