//! A file's labels, and whether they are classes or a quantity.

use super::classes::Classes;
use super::columns::{Moments, rounded};
use super::message::{bad, quoted, refuse};
use super::number::unit;
use crate::data::preparation::Target;
use crate::data::{Task, i64_row, reserve};
use crate::{DType, Device, Error, Result, Tensor};

/// Up to this many different whole numbers can be classes whatever their values.
const FEW: usize = 20;

/// The labels of all parts, in order. Until the task is known, they are kept in both ways.
pub struct Labels {
    pub task: Option<Task>,
    /// With what they returned for each label; or why the labels are no classes.
    classes: Result<(Classes, Vec<u32>)>,
    /// Those that are numbers.
    numbers: Vec<f64>,
    /// Why the labels are no quantity.
    first_word: Option<Error>,
    len: usize,
}

impl Labels {
    pub fn new(task: Option<Task>) -> Labels {
        Labels { task, classes: Ok(Default::default()), numbers: Vec::new(), first_word: None, len: 0 }
    }

    pub fn number(&mut self, number: f64, written: &str, place: impl FnOnce() -> String) -> Result<()> {
        if self.task != Some(Task::Classify) {
            if !(number as f32).is_finite() {
                refuse!(place(), "expected a label, found {number:?}; label the sample or remove it");
            }
            reserve(&mut self.numbers, 1)?;
            self.numbers.push(rounded(number));
        }
        self.add(|classes| classes.number(number, written, place))
    }

    pub fn word(&mut self, word: &str, place: impl Fn() -> String) -> Result<()> {
        if self.task != Some(Task::Classify) && word.is_empty() {
            refuse!(place(), "expected a label, found an empty cell; label the sample or remove it");
        }
        let no_number = || bad(place(), format_args!("expected a number, found {}", quoted(word)));
        self.first_word.get_or_insert_with(no_number);
        self.add(|classes| classes.word(word, place))
    }

    fn add(&mut self, add: impl FnOnce(&mut Classes) -> Result<u32>) -> Result<()> {
        self.len += 1;
        let (Ok((classes, all)), None | Some(Task::Classify)) = (&mut self.classes, self.task) else {
            return Ok(());
        };
        match add(classes) {
            Ok(index) => reserve(all, 1).map(|()| all.push(index))?,
            Err(error) if self.task.is_some() => return Err(error),
            Err(error) => self.classes = Err(error),
        }
        Ok(())
    }

    /// Each sample's class and each class's name, where a small whole number is its own class's number.
    pub fn numbered(self) -> Result<(Tensor, Vec<String>)> {
        let (classes, all) = self.classes?;
        let (class_of, names) = classes.numbered()?;
        Ok((row_of(&class_of, &all)?, names))
    }

    /// The labels as a model takes them, and what they stand for. A quantity is standardised by the samples that
    /// `trains` picks.
    pub fn fit(self, name: &str, trains: impl Fn(usize) -> bool) -> Result<(Tensor, Target)> {
        if self.task.map_or_else(|| self.guess(name), Ok)? == Task::Classify {
            let (classes, all) = self.classes?;
            let (class_of, names) = classes.named()?;
            let mut is_learned = vec![false; names.len()];
            let trained = all.iter().enumerate().filter(|&(row, _)| trains(row));
            trained.for_each(|(_, &label)| is_learned[class_of[label as usize] as usize] = true);
            if let Some(class) = is_learned.iter().position(|is_learned| !is_learned) {
                log::warn!("{name}: the class {} has only held-out samples", quoted(&names[class]));
            }
            return Ok((row_of(&class_of, &all)?, Target::Classes(names)));
        }
        let mut moments = Moments::default();
        self.numbers
            .iter()
            .enumerate()
            .filter(|&(row, _)| trains(row))
            .for_each(|(_, &own)| moments.add(own));
        let target = Target::Quantity(moments.scale());
        let labels = self.matched(name, &target)?;
        if moments.scale().deviation == 0.0 {
            refuse!(
                name,
                "all training samples have the label {}, so there is nothing to learn",
                moments.scale().mean
            );
        }
        Ok((labels, target))
    }

    /// The labels as a model that was trained on `target` takes them.
    pub fn matched(self, name: &str, target: &Target) -> Result<Tensor> {
        match (target, self.first_word) {
            (Target::Classes(names), _) => {
                let (classes, all) = self.classes?;
                row_of(&classes.among(names)?, &all)
            }
            (Target::Quantity(_), Some(error)) => Err(error),
            (Target::Quantity(scale), None) => {
                let values = Vec::from_iter(self.numbers.iter().map(|&number| scale.standardise(number)));
                if let Some(row) = values.iter().position(|value| !value.is_finite()) {
                    refuse!(
                        name,
                        "the label {:?} is too far from those of the training part",
                        self.numbers[row]
                    );
                }
                let bytes = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
                Tensor::from_bytes(&bytes, DType::F32, [self.len], Device::CPU)
            }
        }
    }

    /// The task, where the labels leave no doubt of it.
    fn guess(&self, name: &str) -> Result<Task> {
        if 2 * self.numbers.len() <= self.len {
            return self.check_words(name).map(|()| Task::Classify);
        }
        let mut sorted = self.numbers.clone();
        sorted.sort_by(f64::total_cmp);
        let values = Vec::from_iter(sorted.chunk_by(|a, b| a == b));
        let (len, distinct, low, high) = (sorted.len(), values.len(), sorted[0], sorted[sorted.len() - 1]);
        let fractions = sorted.iter().filter(|number| number.fract() != 0.0).count();
        let lone = values.iter().filter(|same| same.len() == 1).count();
        let rarest = values.iter().map(|same| same.len()).min().unwrap_or(0);
        // Numbered from 0 or 1 with few numbers missing, as classes are.
        let is_numbering = (low == 0.0 || low == 1.0) && high - low < 1.25 * distinct as f64;
        let is_few = distinct <= FEW && 2 * distinct <= len;
        let is_signs = values.iter().all(|same| same[0].abs() == 1.0);
        Ok(match fractions {
            0 if is_few && (low >= 0.0 || is_signs) || is_numbering && distinct <= FEW => Task::Classify,
            0 if is_numbering && rarest > 1 && 10 * rarest >= len / distinct => Task::Classify,
            0 if !is_numbering && distinct > FEW && 4 * lone >= distinct => Task::Regress,
            // One fraction among a few whole numbers may be a slip.
            1 if !is_few => Task::Regress,
            2.. => Task::Regress,
            _ => refuse!(
                name,
                "the labels are {distinct} different numbers from {low} to {high}, which could be classes or a \
                 quantity; say which with --task classify or --task regress"
            ),
        })
    }

    /// Refuses words that are more likely a quantity with its unit, or the samples' names, than classes.
    fn check_words(&self, name: &str) -> Result<()> {
        let words = Vec::from_iter(self.classes.iter().flat_map(|(classes, _)| classes.words()));
        let Some(&(first, _)) = words.first().filter(|_| words.len() > FEW) else { return Ok(()) };
        let (problem, advice) =
            if words.iter().all(|(word, _)| unit(word).is_some_and(|own| Some(own) == unit(first))) {
                ("are numbers with a unit", "remove it to learn a quantity")
            } else if 2 * words.iter().filter(|(_, count)| *count == 1).count() > self.len {
                ("are words that hardly repeat", "name another column with --label")
            } else {
                return Ok(());
            };
        refuse!(name, "the labels {problem}, such as {}; {advice}, or add --task classify", quoted(first))
    }
}

fn row_of(class_of: &[i64], labels: &[u32]) -> Result<Tensor> {
    i64_row(labels.iter().map(|&label| class_of[label as usize]), Device::CPU)
}
