//! Fitting the encodings of a table's columns.
//!
//! One pass over all rows finds which columns hold words. A second, over the training rows, finds their categories and
//! the others' means and deviations.

use std::collections::HashMap;

use super::super::classes::{folded, is_summary};
use super::super::columns::{Numbers, called};
use super::super::message::{listed, quoted, refuse};
use super::super::number::{Reading, unit};
use super::Table;
use super::cell::{category, input_reading, is_gap, may_be_gap};
use crate::Result;
use crate::data::preparation::{Column, Encoding};

/// The commonest categories of a column get an input each.
const MOST_CATEGORIES: usize = 256;
/// Counting ends at this many different words.
const MOST_COUNTED: usize = 1 << 16;
const LONGEST_CATEGORY: usize = 1000;
/// A column with no more values than this can mix numbers and words, as "1", "2" and "3+".
const FEW_CATEGORIES: usize = 32;

/// The kinds of a column's cells.
#[derive(Clone, Default)]
struct Kinds {
    numbers: usize,
    truths: usize,
    words: usize,
    /// The first word, and its line.
    first: Option<(String, usize)>,
    /// Whether all words are numbers with the first one's unit.
    has_unit: bool,
}

impl Kinds {
    fn add(&mut self, cell: &str, line: usize) {
        if Reading::of(cell).is_some() {
            self.numbers += 1;
        } else if input_reading(cell).is_some() {
            self.truths += 1;
        } else if !is_gap(cell) && !may_be_gap(cell) {
            let (first, _) = self.first.get_or_insert_with(|| (cell.into(), line));
            self.has_unit =
                (self.words == 0 || self.has_unit) && unit(cell).is_some_and(|own| Some(own) == unit(first));
            self.words += 1;
        }
    }

    fn are_numbers(&self) -> bool {
        self.words == 0 && self.numbers + self.truths > 0
    }
}

enum Survey {
    Label,
    /// The rows' names, by its heading.
    Index,
    Numbers(Numbers),
    /// How often each category comes.
    Words(HashMap<String, usize>),
}

/// Fits the columns to the rows that `training` picks from so many.
pub fn fit(table: &mut Table, training: impl FnOnce(usize) -> Result<Vec<bool>>) -> Result<Vec<Column>> {
    let headings = table.layout.headings.clone();
    let (mut kinds, mut len) = (vec![Kinds::default(); headings.len()], 0);
    // A cell of the latest row that reads "Total", and of each column how many do.
    let (mut summary, mut summaries) = (None, vec![0; headings.len()]);
    table.each_row(|table, rows| {
        (len, summary) = (len + 1, None);
        for (index, (cell, kinds)) in rows.cells().zip(&mut kinds).enumerate() {
            table.check_quotes(rows.line, index, cell)?;
            kinds.add(cell, rows.line);
            if is_summary(cell) {
                summary.get_or_insert((rows.line, index, quoted(cell)));
                summaries[index] += 1;
            }
        }
        Ok(())
    })?;
    if let Some((line, index, cell)) = summary.filter(|own| summaries[own.1] == 1) {
        refuse!(table.place(line, index), "{cell} looks like a row of sums, not a sample; remove the row");
    }

    let first = usize::from(table.layout.label == Some(0));
    let survey = |(index, kinds): (usize, &Kinds)| match index {
        _ if Some(index) == table.layout.label => Survey::Label,
        0 if table.layout.has_index() => Survey::Index,
        _ if kinds.are_numbers() => Survey::Numbers(Numbers::new(&headings[index], index == first)),
        _ => Survey::Words(HashMap::new()),
    };
    let mut surveys = Vec::from_iter(kinds.iter().enumerate().map(survey));
    table.has_numbers = surveys.iter().map(|own| matches!(own, Survey::Label | Survey::Numbers(_))).collect();
    let mut trains = training(len)?.into_iter();
    table.each_row(|table, rows| {
        let cells = rows.cells().chain(std::iter::repeat("")).zip(&mut surveys).enumerate();
        for (index, (cell, survey)) in cells.take(if trains.next() == Some(true) { usize::MAX } else { 0 }) {
            match survey {
                Survey::Numbers(numbers) => numbers.add(table.number(rows, index, cell)?),
                Survey::Words(counts) if cell.len() <= LONGEST_CATEGORY => {
                    let category = category(cell);
                    if counts.len() < MOST_COUNTED || counts.contains_key(&category) {
                        *counts.entry(category).or_default() += 1;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    })?;

    let (mut columns, [mut indices, mut texts, mut empty]) = (Vec::new(), <[Vec<String>; 3]>::default());
    let inputs = kinds.iter().enumerate().filter(|&(index, own)| {
        Some(index) != table.layout.label && own.numbers + own.truths + own.words > 0
    });
    let is_alone = inputs.count() == 1;
    for (index, ((survey, kinds), name)) in surveys.into_iter().zip(&kinds).zip(headings).enumerate() {
        let (encoding, left_out) = match survey {
            Survey::Label => (Encoding::Label, &mut empty),
            Survey::Index => (Encoding::Unused, &mut indices),
            Survey::Numbers(mut numbers) => match !is_alone && numbers.numbers_the_rows() {
                true => (Encoding::Unused, &mut indices),
                false => (numbers.encoding(), &mut empty),
            },
            Survey::Words(counts) => (
                categories(table, index, kinds, counts)?,
                if kinds.words > 0 { &mut texts } else { &mut empty },
            ),
        };
        // A separator at the end of each line makes a column that is not worth a word.
        if encoding == Encoding::Unused && (kinds.numbers + kinds.words > 0 || !folded(&name).is_empty()) {
            left_out.push(called(&name, index));
        }
        columns.push(Column { name, encoding });
    }

    let place = table.header_place();
    for (names, reason) in
        [(indices, "only identify the rows"), (texts, "hold words that hardly repeat"), (empty, "are empty")]
    {
        if !names.is_empty() {
            log::warn!("{place}: leaving out the columns that {reason}: {}", listed(names));
        }
    }
    if columns.iter().all(|column| column.encoding.width() == 0) {
        refuse!(place, "no column beside the labels holds numbers or categories");
    }
    let words =
        columns.iter().enumerate().filter(|(_, own)| matches!(own.encoding, Encoding::Category { .. }));
    let words = Vec::from_iter(words.map(|(index, column)| called(&column.name, index)));
    if !words.is_empty() {
        log::info!("{place}: reading as categories: {}", listed(words));
    }
    Ok(columns)
}

/// The encoding of a column that holds words. It is an error if it was meant to hold numbers.
fn categories(
    table: &Table,
    index: usize,
    kinds: &Kinds,
    counts: HashMap<String, usize>,
) -> Result<Encoding> {
    let filled = || counts.iter().filter(|(category, _)| !category.is_empty());
    let lone = filled().filter(|&(_, &count)| count == 1).count();
    let are_names = 2 * lone >= filled().map(|(_, count)| count).sum::<usize>().min(MOST_COUNTED);
    let is_few = counts.len() <= FEW_CATEGORIES && !are_names;

    // A slip, or a note such as "<0.5". Codes, of which some happen to be numbers, have many different words.
    let spellings = filled().filter(|(category, _)| Reading::of(category).is_none()).count();
    let are_notes = kinds.numbers >= kinds.words && (spellings <= 5 || 10 * kinds.words < kinds.numbers);
    let is_meant = (are_notes || kinds.has_unit) && !is_few || kinds.words == 1 && kinds.numbers > 0;
    if let Some((word, line)) = kinds.first.as_ref().filter(|_| is_meant) {
        return Err(table.not_a_number(*line, index, word));
    } else if are_names {
        return Ok(Encoding::Unused);
    }
    let mut repeated = Vec::from_iter(counts.into_iter().filter(|&(_, count)| count > 1));
    repeated.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    let mut values = Vec::from_iter(repeated.into_iter().take(MOST_CATEGORIES).map(|(category, _)| category));
    values.sort();
    Ok(Encoding::Category { values })
}
