//! Training data: a file's documents as tokens, and rows packed from them.

mod read;
mod record;
mod rows;
mod store;

use std::path::Path;
use std::sync::Arc;

use hotloop::Result;
pub use rows::Rows;
use store::Store;

use crate::Tokenizer;

/// At most so many documents are held out, or so many tokens of a single one.
const MOST_HELD_OUT: [usize; 2] = [1000, 1 << 20];

/// At least two neighbouring tokens of the store.
#[derive(Clone, Copy, Debug)]
struct Document {
    start: u64,
    len: usize,
    /// Of its record; 0 for a plain text.
    line: u64,
}

/// Tokenized documents, in which each token is marked as counting in the loss or not.
///
/// The tokens lie in a temporary file, at four bytes each. Memory holds 24 bytes for each document.
#[derive(Clone, derive_more::Debug)]
#[debug("{} documents of {name}", list.len())]
pub struct Documents {
    name: String,
    store: Arc<Store>,
    list: Vec<Document>,
    /// The date that the chat template wrote into them, if it did.
    date: Option<String>,
}

impl Documents {
    /// Reads JSON lines, of which each is a document, or else plain text, which is one. A bad record is an error with
    /// its line.
    ///
    /// | A record's keys | What counts in the loss |
    /// |---|---|
    /// | `messages`, and optionally `tools` | The assistant's turns, each with its end-of-turn token |
    /// | `prompt` and `completion` | The completion, and an end token that is added |
    /// | `text` | All of it |
    ///
    /// The first row that matches applies, and a warning names a record's other keys. A file is read as JSON lines if it
    /// begins with `{"` or is named `.jsonl`, `.ndjson` or `.json`. It may be gzipped, and have a byte-order mark, any
    /// line ends and blank lines.
    pub fn read(path: impl AsRef<Path>, tokenizer: &Tokenizer) -> Result<Documents> {
        let (name, mut store) = (path.as_ref().display().to_string(), Store::new()?);
        let list = read::read(path.as_ref(), tokenizer, &mut store)?;
        if list.is_empty() {
            return Err(error!(Data, "{name}: the file has no token to predict"));
        }
        Ok(Documents { name, store: Arc::new(store), list, date: tokenizer.date() })
    }

    /// How many documents there are.
    pub fn count(&self) -> usize {
        self.list.len()
    }

    /// The least context that takes every document whole.
    pub fn longest(&self) -> usize {
        self.list.iter().map(|document| document.len - 1).max().unwrap_or(0)
    }

    /// The documents to train on, and a tenth to judge the result by: at least one and at most 1,000, spread evenly. Of
    /// a plain text it is the last tenth, up to about a million tokens.
    pub fn hold_out(self) -> Result<[Documents; 2]> {
        let (train, held_out) = match self.list[..] {
            [whole @ Document { line: 0, len: 3.., .. }] => {
                let labels = (whole.len / 10).clamp(1, MOST_HELD_OUT[1]);
                let rest = Document { len: whole.len - labels, ..whole };
                (
                    vec![rest],
                    vec![Document { start: whole.start + rest.len as u64 - 1, len: labels + 1, ..whole }],
                )
            }
            [_] => {
                return Err(error!(
                    Data,
                    "{}: one document is too few to hold some out; give validation data", self.name
                ));
            }
            _ => {
                let (all, held) = (self.count(), (self.count() / 10).clamp(1, MOST_HELD_OUT[0]));
                let part = |is_held: bool| {
                    let chosen =
                        (0..all).filter(|index| ((index + 1) * held / all > index * held / all) == is_held);
                    Vec::from_iter(chosen.map(|index| self.list[index]))
                };
                (part(false), part(true))
            }
        };
        let Documents { name, store, date, .. } = self;
        let held_out = Documents {
            name: format!("the held-out part of {name}"),
            store: store.clone(),
            list: held_out,
            date: date.clone(),
        };
        Ok([Documents { name, store, list: train, date }, held_out])
    }
}
