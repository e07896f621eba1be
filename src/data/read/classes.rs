//! From labels as files spell them to classes counted from 0.
//!
//! The numbering depends only on which classes there are, never on the order of the samples.

use std::collections::{BTreeMap, HashMap};

use unicode_normalization::UnicodeNormalization;

use super::message::{listed, quoted, refuse};
use crate::Result;

const MOST_CLASSES: usize = 65_536;
/// A class is kept, and compared, in several forms.
const MOST_WORD_BYTES: usize = 1000;
const MOST_WARNINGS: usize = 5;
/// What programs write for a missing value.
pub const MISSING: &[&str] =
    &["nan", "n/a", "null", "<na>", "?", "#n/a", "#value!", "#ref!", "#div/0!", "#name?"];
/// What people write for one. Among words, these can be classes.
pub const MAYBE_MISSING: &[&str] = &["na", "none", "-", "missing", "unknown"];
/// What a row of sums below a table has in place of a label.
const SUMMARIES: &[&str] = &["total", "totals", "grand total", "sum", "average", "mean"];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Label {
    /// With the digits that it was written in, if it had leading zeros; and else 0.
    Number(i64, usize),
    Word(String),
}

/// One way in which a class is written.
struct Spelling {
    label: Label,
    count: usize,
    /// Where it was first seen.
    place: String,
}

#[derive(Default)]
pub struct Classes {
    spellings: Vec<Spelling>,
    known: HashMap<Label, u32>,
}

/// The form in which words are compared: letter case, spacing and the encoding of accents do not count.
pub fn folded(word: &str) -> String {
    Vec::from_iter(String::from_iter(word.nfkc()).to_lowercase().split_whitespace()).join(" ")
}

/// Whether `text` is digits with a leading zero, as codes are written.
fn is_padded(text: &str) -> bool {
    text.len() > 1 && text.starts_with('0') && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// What all spellings of a class or a category have in common.
pub fn word_key(word: &str) -> String {
    let word = word.strip_suffix('.').filter(|rest| !rest.is_empty()).unwrap_or(word);
    let word = if is_padded(word) {
        &word[word[..word.len() - 1].bytes().take_while(|&digit| digit == b'0').count()..]
    } else {
        word
    };
    // The classes of handwritten letters include both "A" and "a".
    if word.nfkc().nth(1).is_none() { word.nfkc().collect() } else { folded(word) }
}

/// What to say of a class that is none of a model's.
pub fn not_among(class: &str, names: &[String]) -> String {
    format!("{} is not a class that the model was trained on; those are {}", quoted(class), listed(names))
}

/// Whether a row of sums would begin with this cell.
pub fn is_summary(cell: &str) -> bool {
    SUMMARIES.iter().any(|word| cell.trim_end_matches(':').eq_ignore_ascii_case(word))
}

impl Label {
    fn key(&self) -> Label {
        match self {
            Label::Number(number, _) => Label::Number(*number, 0),
            Label::Word(word) => Label::Word(word_key(word)),
        }
    }

    fn name(&self) -> String {
        match self {
            Label::Number(number, digits) => format!("{number:0digits$}"),
            Label::Word(word) => word.clone(),
        }
    }

    fn is_among(&self, words: &[&str]) -> bool {
        matches!(self, Label::Word(word) if words.contains(&&*folded(word)))
    }
}

impl Spelling {
    fn fail<T>(&self, problem: &str) -> Result<T> {
        refuse!(&self.place, "{} {problem}", quoted(&self.label.name()))
    }
}

impl Classes {
    /// Notes a label that is a number, which was `written` so if its file has text. The result is an index into the classes that
    /// the methods below return.
    pub fn number(&mut self, number: f64, written: &str, place: impl FnOnce() -> String) -> Result<u32> {
        // Beyond 2^53, different whole numbers can be read as the same.
        if number.fract() != 0.0 || number.abs() >= 2f64.powi(53) {
            let wanted = "a whole number of up to 15 digits, or a word";
            refuse!(place(), "expected a class ({wanted}), found {number:?}");
        }
        let digits = if is_padded(written) { written.len().min(MOST_WORD_BYTES) } else { 0 };
        self.add(Label::Number(number as i64, digits), place)
    }

    /// As [`number`](Self::number), for a word.
    pub fn word(&mut self, word: &str, place: impl FnOnce() -> String) -> Result<u32> {
        match word {
            "" => refuse!(place(), "expected a class, found an empty cell"),
            _ if word.contains(char::is_control) => {
                let hint = if word.contains('\n') { "; is a quote not closed?" } else { "" };
                refuse!(place(), "expected a class, found {}{hint}", quoted(word))
            }
            _ if word.len() > MOST_WORD_BYTES => {
                refuse!(place(), "expected a class of up to {MOST_WORD_BYTES} bytes, found {}", quoted(word))
            }
            _ => self.add(Label::Word(word.into()), place),
        }
    }

    fn add(&mut self, label: Label, place: impl FnOnce() -> String) -> Result<u32> {
        let index = match self.known.get(&label) {
            Some(&index) => index,
            None if self.spellings.len() == MOST_CLASSES => {
                refuse!(place(), "there are more than {MOST_CLASSES} different labels")
            }
            None => {
                self.spellings.push(Spelling { label: label.clone(), count: 0, place: place() });
                *self.known.entry(label).or_insert(self.spellings.len() as u32 - 1)
            }
        };
        self.spellings[index as usize].count += 1;
        Ok(index)
    }

    /// Each spelling that is a word, and how often it came.
    pub fn words(&self) -> impl Iterator<Item = (&str, usize)> {
        self.spellings.iter().filter_map(|own| match &own.label {
            Label::Word(word) => Some((word.as_str(), own.count)),
            Label::Number(..) => None,
        })
    }

    /// As [`named`](Self::named), but small whole numbers are their own classes' numbers.
    pub fn numbered(self) -> Result<(Vec<i64>, Vec<String>)> {
        self.check()?;
        let is_sign = |spelling: &Spelling| matches!(spelling.label, Label::Number(-1 | 1, _));
        if let Some(negative) = self.spellings.iter().find(|spelling| spelling.label < Label::Number(0, 0))
            && !self.spellings.iter().all(is_sign)
        {
            return negative.fail("is a negative label, which is a class only where all labels are -1 or 1");
        }
        let own_number = |spelling: &Spelling| match spelling.label {
            Label::Number(number, _) if (0..MOST_CLASSES as i64).contains(&number) => Some(number),
            _ => None,
        };
        if let Some(numbers) = self.spellings.iter().map(own_number).collect::<Option<Vec<_>>>() {
            let names =
                (0..=numbers.iter().copied().max().unwrap_or(0)).map(|number| number.to_string()).collect();
            return Ok((numbers, names));
        }
        self.named()
    }

    /// The class of each spelling among those that a model was trained on.
    pub fn among(self, names: &[String]) -> Result<Vec<i64>> {
        let known = HashMap::<String, i64>::from_iter(names.iter().map(|name| word_key(name)).zip(0..));
        let class = |spelling: &Spelling| match known.get(&word_key(&spelling.label.name())) {
            Some(&class) => Ok(class),
            None => refuse!(&spelling.place, "{}", not_among(&spelling.label.name(), names)),
        };
        self.spellings.iter().map(class).collect()
    }

    /// The class of each spelling, and the name of each class. There are only the classes that occur.
    pub fn named(self) -> Result<(Vec<i64>, Vec<String>)> {
        self.check()?;
        let mut groups = BTreeMap::<Label, Vec<usize>>::new();
        for (index, spelling) in self.spellings.iter().enumerate() {
            groups.entry(spelling.label.key()).or_default().push(index);
        }
        let (mut classes, mut names, mut warnings) = (vec![0; self.spellings.len()], Vec::new(), Vec::new());
        for (key, group) in &groups {
            let usual =
                group.iter().rev().max_by_key(|&&index| self.spellings[index].count).copied().unwrap_or(0);
            let name = self.spellings[usual].label.name();
            for &index in group {
                classes[index] = names.len() as i64;
                if index != usual {
                    warnings.push((index, format!("is taken for {}", quoted(&name))));
                }
            }
            let small = Label::Word(name.to_lowercase());
            if name.chars().count() == 1 && small != *key && groups.contains_key(&small) {
                warnings.push((
                    usual,
                    format!("is kept apart from {}, as it is one letter", quoted(&small.name())),
                ));
            }
            if matches!(key, Label::Word(_)) && group.len() == 1 && self.spellings[usual].count == 1 {
                warnings.push((usual, "has this one sample alone; is it a slip?".into()));
            }
            names.push(name);
        }
        for (index, warning) in warnings.iter().take(MOST_WARNINGS) {
            let Spelling { label, place, .. } = &self.spellings[*index];
            log::warn!("{place}: the class {} {warning}", quoted(&label.name()));
        }
        if let Some(more @ 1..) = warnings.len().checked_sub(MOST_WARNINGS) {
            log::warn!("there are {more} more such warnings about classes");
        }
        Ok((classes, names))
    }

    /// Refuses labels that are more likely a gap or a slip than a class.
    fn check(&self) -> Result<()> {
        let (numbers, words): (Vec<_>, Vec<_>) =
            self.spellings.iter().partition(|spelling| matches!(spelling.label, Label::Number(..)));
        let total = |spellings: &[&Spelling]| spellings.iter().map(|spelling| spelling.count).sum::<usize>();
        let mostly_numbers = total(&numbers) >= total(&words);
        for word in &words {
            if word.label.is_among(MISSING) || mostly_numbers && word.label.is_among(MAYBE_MISSING) {
                return word.fail("stands for a missing class; label the sample or remove it");
            } else if word.count == 1 && word.label.is_among(SUMMARIES) {
                return word.fail("looks like a row of sums, not a class; remove the row");
            }
        }
        let (rarer, others) = if mostly_numbers { (&words, "numbers") } else { (&numbers, "words") };
        if let Some(lone) = rarer.iter().find(|spelling| spelling.count == 1) {
            return lone.fail(&format!("is the class of one sample alone, among classes that are {others}"));
        }
        Ok(())
    }
}
