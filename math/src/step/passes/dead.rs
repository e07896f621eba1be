//! Drops the operations that no output, assignment or effect depends on.

use crate::step::list::List;

pub(in crate::step) fn run(mut list: List) -> List {
    if std::mem::replace(&mut list.is_live, true) {
        return list;
    }
    let mut needed = vec![false; list.values.len()];
    list.roots().for_each(|value| needed[value] = true);
    let mut is_kept = vec![false; list.nodes.len()];
    for (node, is_kept) in list.nodes.iter().zip(&mut is_kept).rev() {
        *is_kept = node.results.iter().any(|&value| needed[value]) || node.call.op().has_effects();
        node.inputs.iter().for_each(|&value| needed[value] |= *is_kept);
    }
    let mut is_kept = is_kept.into_iter();
    list.nodes.retain(|_| is_kept.next() == Some(true));
    list
}
