//! Comparing two recordings of one closure, to find a host value that was frozen and has changed.

use hotloop_hl::{Buffer, Result, Stream, error};

use super::list::{List, Node, Origin, ValueId};
use super::recorder::Recording;

pub(super) fn compare(old: &Recording, new: &Recording, stream: &Stream) -> Result<()> {
    let (old, new) = (&old.list, &new.list);
    let changed = |what: String| {
        let advice = "what varies between runs must be an input, a `State` or a `Switch`";
        error!(Invalid, "the closure no longer does what was recorded: {what}; {advice}").during("step")
    };
    for (before, now) in old.nodes.iter().zip(&new.nodes) {
        let text = |list: &List, node: &Node| format!("{} as {:?}", list.describe(node), node.call.op());
        if text(old, before) != text(new, now) {
            return Err(
                changed(format!("`{}` became `{}`", text(old, before), text(new, now))).at(now.call.caller())
            );
        }
        for &value in &now.inputs {
            if !same_source(old, new, value, stream)? {
                return Err(changed(format!("an operand of `{}` has other values", new.describe(now)))
                    .at(now.call.caller()));
            }
        }
    }
    if old.nodes.len() != new.nodes.len() {
        return Err(changed(format!("{} operations became {}", old.nodes.len(), new.nodes.len())));
    }
    let mut same = old.outputs == new.outputs && old.roots().eq(new.roots());
    same &= old.writes.iter().zip(&new.writes).all(|(before, now)| before.0.is(&now.0));
    for value in new.roots() {
        same = same && same_source(old, new, value, stream)?;
    }
    if same { Ok(()) } else { Err(changed("it returns or assigns other values".to_owned())) }
}

fn same_source(old: &List, new: &List, value: ValueId, stream: &Stream) -> Result<bool> {
    let contents = |buffer: &Buffer| -> Result<Vec<u8>> {
        let mut bytes = vec![0; buffer.len()];
        stream.read(buffer, 0, &mut bytes)?;
        Ok(bytes)
    };
    Ok(match (&old.values[value].origin, &new.values[value].origin) {
        (Origin::State(before), Origin::State(now)) => before.is(now),
        (Origin::Constant(before), Origin::Constant(now)) => {
            std::sync::Arc::ptr_eq(before, now) || contents(before)? == contents(now)?
        }
        (before, now) => std::mem::discriminant(before) == std::mem::discriminant(now),
    })
}
