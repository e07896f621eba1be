//! Comparing two recordings of one closure, to find a host value that was frozen and has changed.

use hotloop_hl::{Buffer, Error, Result, Stream, error};

use super::list::{List, Node, Origin, ValueId};
use super::recorder::Recording;

fn changed(what: &str) -> Error {
    let advice = "what varies between runs must be an input, a `State` or a `Switch`";
    error!(Invalid, "the closure no longer does what was recorded: {what}; {advice}").during("step")
}

/// The error that names the first difference, if there is one.
pub(super) fn difference(old: &Recording, new: &Recording, stream: &Stream) -> Result<Option<Error>> {
    let (before, now) = (&old.list, &new.list);
    for (was, node) in before.nodes.iter().zip(&now.nodes) {
        let mut what = change_of((before, was), (now, node));
        for &value in &node.inputs {
            if what.is_none() && !same_source(old, new, value, stream)? {
                let name = node.call.op().name();
                what = Some(format!("a tensor or state that `{name}` reads is another, or has other values"));
            }
        }
        if let Some(what) = what {
            return Ok(Some(changed(&what).at(node.call.caller())));
        }
    }
    let common = before.nodes.len().min(now.nodes.len());
    for (list, verb) in [(before, "no longer"), (now, "now also")] {
        if let Some(Node { call, .. }) = list.nodes.get(common) {
            return Ok(Some(changed(&format!("it {verb} runs `{}`", call.op().name())).at(call.caller())));
        }
    }
    let mut same = before.outputs == now.outputs && before.roots().eq(now.roots());
    same &= before.written().zip(now.written()).all(|(before, now)| before.0.is(now.0));
    for value in now.roots() {
        same = same && same_source(old, new, value, stream)?;
    }
    Ok((!same).then(|| changed("it returns or assigns other values")))
}

fn change_of((old, before): (&List, &Node), (new, now): (&List, &Node)) -> Option<String> {
    let [was, is] = [before, now].map(|node| format!("{:?}", node.call.op()));
    let name = now.call.op().name();
    if before.call.op().name() != name
        || before.inputs != now.inputs
        || before.call.inputs() != now.call.inputs()
    {
        return Some(format!("`{}` became `{}`", old.describe(before), new.describe(now)));
    }
    if was == is {
        return None;
    }
    let between_words = |letter: char| !letter.is_alphanumeric() && !".-_".contains(letter);
    let mut words = was.split(between_words).zip(is.split(between_words));
    let (was, is) = words.find(|(was, is)| was != is).unwrap_or((&was, &is));
    Some(format!("a setting or number of `{name}` was {was}, and is now {is}"))
}

fn same_source(old: &Recording, new: &Recording, value: ValueId, stream: &Stream) -> Result<bool> {
    let contents = |buffer: &Buffer| -> Result<Vec<u8>> {
        let mut bytes = vec![0; buffer.len()];
        stream.read(buffer, 0, &mut bytes)?;
        Ok(bytes)
    };
    Ok(match (&old.list.values[value].origin, &new.list.values[value].origin) {
        (Origin::State(before), Origin::State(now)) => old.list.states[*before].is(&new.list.states[*now]),
        (Origin::Constant(before), Origin::Constant(now)) => {
            // Reading them waits for the device, so that comes last.
            std::sync::Arc::ptr_eq(before, now)
                || old.sources.get(&value).zip(new.sources.get(&value)).is_some_and(|(old, new)| old.is(new))
                || contents(before)? == contents(now)?
        }
        (before, now) => std::mem::discriminant(before) == std::mem::discriminant(now),
    })
}
