//! The verifier, which runs after each pass in tests and debug builds: shapes, types, single assignment, and the
//! order of effects.

use std::sync::Arc;

use hotloop_hl::{Result, ensure};
use hotloop_kernels::{DType, Op};

use super::list::{List, Node, Origin};

/// The operations that no pass may drop, repeat or reorder, in their order.
pub(super) fn effects(list: &List) -> Vec<Arc<dyn Op>> {
    list.nodes.iter().map(|node| node.call.op()).filter(|op| op.has_effects()).cloned().collect()
}

/// Checks a list whose [`effects`] were `expected` when it was recorded.
pub(super) fn verify(list: &List, expected: &[Arc<dyn Op>]) -> Result<()> {
    // For each value that exists so far, its type if that is known.
    let known = |origin: &Origin| match origin {
        Origin::Node => None,
        Origin::State(state) => Some(Some(list.states[*state].dtype())),
        _ => Some(None),
    };
    let mut defined = Vec::from_iter(list.values.iter().map(|value| known(&value.origin)));
    for node in &list.nodes {
        let blame =
            |error: hotloop_hl::Error| hotloop_hl::error!(Invalid, "in `{}`, {error}", list.describe(node));
        verify_node(list, node, &mut defined).map_err(blame)?;
    }
    let outputs = list.outputs.iter().map(|(value, view)| (*value, view));
    for (value, view) in outputs.chain(list.written().map(|(state, value)| (value, state.view()))) {
        ensure!(defined[value].is_some(), "nothing writes v{value}, which is returned or assigned");
        ensure!(view.byte_end() <= list.values[value].len, "v{value} is too small for {view:?}");
    }
    let found = effects(list);
    let is_same = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| Arc::ptr_eq(a, b));
    ensure!(is_same, "the effects are {found:?}, not {expected:?}");
    Ok(())
}

fn verify_node(list: &List, node: &Node, defined: &mut [Option<Option<DType>>]) -> Result<()> {
    let call = &node.call;
    let counts = (call.inputs().len(), call.op().updates() + call.outputs().len());
    ensure!((node.inputs.len(), node.results.len()) == counts, "the values do not match the call's operands");
    for (&value, view) in node.inputs.iter().zip(call.inputs()) {
        let Some(dtype) = defined[value] else {
            return Err(hotloop_hl::error!(Invalid, "v{value} is read before it is written"));
        };
        ensure!(dtype.is_none_or(|dtype| dtype == view.dtype()), "v{value} is read as another type");
        ensure!(view.byte_end() <= list.values[value].len, "v{value} is read past its end");
    }
    for result in node.outputs() {
        ensure!(defined[result.value].is_none(), "v{} is written twice", result.value);
        ensure!(
            result.view.byte_end() <= list.values[result.value].len,
            "v{} is written past its end",
            result.value
        );
        defined[result.value] = Some(Some(result.view.dtype()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use hotloop_hl::{Device, Worker};
    use hotloop_kernels::View;

    use super::*;
    use crate::step::recorder::record_body;

    #[test]
    fn each_kind_of_broken_list_is_named() -> Result<()> {
        let (_worker, input) = (Worker::on(Device::CPU).bind()?, [View::dense(DType::F32, &[4])?]);
        let body =
            |x: &[crate::Tensor]| Ok(vec![x[0].exp()?.cast(DType::I32)?.neg()?.cast(DType::F32)?.sum()?]);
        let list = record_body(Device::CPU, &input, Default::default(), body)?.list;
        verify(&list, &[])?;
        type Damage = fn(&mut List);
        let cases: [(Damage, &str); 7] = [
            (|list| list.nodes.swap(0, 1), "read before it is written"),
            (|list| list.nodes.insert(1, list.nodes[0].clone()), "written twice"),
            (|list| list.nodes[2].inputs[0] = list.nodes[0].results[0], "another type"),
            (|list| list.values[0].len -= 1, "read past its end"),
            (|list| list.values[1].len -= 1, "written past its end"),
            (|list| list.nodes[0].inputs.push(0), "do not match"),
            (|list| drop(list.nodes.pop()), "nothing writes"),
        ];
        for (damage, text) in cases {
            let mut broken = list.clone();
            damage(&mut broken);
            assert!(verify(&broken, &[]).is_err_and(|error| error.message().contains(text)), "{text}");
        }
        let lost = [list.nodes[0].call.op().clone()];
        assert!(verify(&list, &lost).is_err_and(|error| error.message().contains("the effects")));
        Ok(())
    }
}
