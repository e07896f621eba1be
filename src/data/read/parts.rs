//! Picking the inputs and labels of the training and test parts, by name, from a folder or an archive.

use super::file::{Input, extension};
use super::message::{listed, refuse};
use super::samples::Samples;
use crate::Result;

const TRAIN: &[&str] = &["train", "training"];
const TEST: &[&str] = &["test", "testing", "t10k"];
const INPUTS: &[&str] = &["x", "images", "inputs", "features"];
const LABELS: &[&str] = &["y", "labels", "targets"];
/// Words that tell of a file's format, not of what it holds.
const FORMAT: &[&str] = &["npy", "gz", "ubyte", "idx", "idx1", "idx2", "idx3", "idx4"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Train,
    Test,
}

/// What an array's name says of it.
#[derive(PartialEq, Eq)]
pub struct Role {
    pub part: Part,
    pub is_labels: bool,
    /// The name's other words, which the arrays of one data set share.
    pub family: Vec<String>,
}

/// The words of the last component of `name`, in lower case; none if that is hidden.
fn words(name: &str) -> Vec<String> {
    let name = name.rsplit('/').next().filter(|name| !name.starts_with('.')).unwrap_or_default();
    name.split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

fn has(words: &[String], any: &[&str]) -> bool {
    words.iter().any(|word| any.contains(&&**word))
}

impl Part {
    pub fn of(name: &str) -> Option<Part> {
        let words = words(name);
        (has(&words, TRAIN) != has(&words, TEST))
            .then(|| if has(&words, TEST) { Part::Test } else { Part::Train })
    }
}

impl Role {
    pub fn of(name: &str) -> Option<Role> {
        let mut family = words(name);
        let (is_inputs, is_labels) = (has(&family, INPUTS), has(&family, LABELS));
        family.retain(|word| {
            ![TRAIN, TEST, INPUTS, LABELS, FORMAT].iter().any(|known| known.contains(&&**word))
        });
        let part = Part::of(name).or(family.is_empty().then_some(Part::Train))?;
        (is_inputs != is_labels).then_some(Role { part, is_labels, family })
    }
}

/// The index of the only name that `fits`, if there is one.
pub fn find(place: &str, names: &[String], what: &str, fits: impl Fn(&str) -> bool) -> Result<Option<usize>> {
    let mut found = Vec::from_iter((0..names.len()).filter(|&index| fits(&names[index])));
    found.sort_by_key(|&index| names[index].len());
    let Some((&first, others)) = found.split_first() else { return Ok(None) };
    // A file that lies beside the archive it came from is the same file.
    let plain = |index: usize| words(&names[index]).into_iter().filter(|word| word != "gz");
    match others.iter().find(|&&other| !plain(other).eq(plain(first))) {
        Some(&other) => refuse!(place, "both {:?} and {:?} could be the {what}", names[first], names[other]),
        None => Ok(Some(first)),
    }
}

/// Reads the arrays among `names`, one at a time. `open` is given an index into them.
pub fn read(
    place: &str,
    names: &[String],
    mut open: impl FnMut(usize) -> Result<Input>,
    samples: &mut Samples,
) -> Result<()> {
    for (part, word, idx_word) in [(Part::Train, "train", "train"), (Part::Test, "test", "t10k")] {
        let find = |is_labels: bool, what: &str| {
            let fits = |name: &str| {
                Role::of(name).is_some_and(|role| (role.part, role.is_labels) == (part, is_labels))
            };
            find(place, names, &format!("{word} {what}"), fits)
        };
        let missing = match (find(false, "inputs")?, find(true, "labels")?) {
            (Some(inputs), Some(labels)) => {
                let (inputs, labels) = (open(inputs)?, open(labels)?);
                samples.add_arrays(&inputs.array()?, &labels.array()?)?;
                continue;
            }
            (None, None) if part == Part::Test => continue,
            (None, _) => format!("x_{word} or {idx_word}-images-idx3-ubyte"),
            (_, None) => format!("y_{word} or {idx_word}-labels-idx1-ubyte"),
        };
        refuse!(place, "{missing} is missing; there is {}", listed(names));
    }
    Ok(())
}

/// The one file to predict from among `names`: the only one, the test part's inputs, or else the training part's.
pub fn to_predict(place: &str, names: &[String]) -> Result<usize> {
    if names.len() == 1 {
        return Ok(0);
    }
    for part in [Part::Test, Part::Train] {
        let fits = |name: &str| match Role::of(name) {
            Some(role) => role.part == part && !role.is_labels,
            None => is_table(name) && Part::of(name) == Some(part),
        };
        if let Some(index) = find(place, names, "inputs", fits)? {
            log::info!("{place}: reading the inputs in {}", names[index]);
            return Ok(index);
        }
    }
    refuse!(place, "x_test, x or test.csv is missing; there is {}", listed(names))
}

pub fn is_table(name: &str) -> bool {
    matches!(&*extension(name), "csv" | "tsv")
}
