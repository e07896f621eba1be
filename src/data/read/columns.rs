//! Columns of a table or a matrix as a model's inputs: fitting their encodings, finding them again in later data,
//! and encoding a row.

use std::collections::{HashMap, VecDeque};

use hotloop_hl::error;

use super::classes::folded;
use super::message::{listed, quoted, refuse};
use super::samples::Values;
use crate::Result;
use crate::data::preparation::{Column, Encoding, Scale};

/// What programs and people head a column of row numbers with.
const ROW_HEADINGS: &[&str] = &["id", "index", "unnamed: 0", "unnamed: 0.1", "level_0"];
/// In fewer rows, numbers can be consecutive by chance.
const FEWEST_NUMBERED: usize = 8;

/// A number as it is prepared. One of ordinary size is rounded to f32, so that it is the same from an array of f32
/// and from its text. A larger one, such as a time, keeps the digits that set it apart until it is centred.
pub fn rounded(number: f64) -> f64 {
    if number.abs() < 65_536.0 { f64::from(number as f32) } else { number }
}

/// Welford's running mean and variance.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        let step = value - self.mean;
        self.count += 1.0;
        self.mean += step / self.count;
        self.squares += step * (value - self.mean);
    }

    pub fn scale(self) -> Scale {
        Scale { mean: self.mean, deviation: (self.squares / self.count.max(1.0)).sqrt() }
    }
}

/// What the training rows show of a column of numbers.
pub struct Numbers {
    moments: Moments,
    has_gaps: bool,
    has_row_heading: bool,
    /// All its values, as long as they could be the rows' numbers.
    row_numbers: Option<Vec<i64>>,
}

impl Numbers {
    pub fn new(name: &str, is_first: bool) -> Numbers {
        let has_row_heading = ROW_HEADINGS.contains(&&*folded(name));
        let row_numbers = (is_first || has_row_heading).then(Vec::new);
        Numbers { moments: Moments::default(), has_gaps: false, has_row_heading, row_numbers }
    }

    pub fn add(&mut self, cell: Option<f64>) {
        match (cell, &mut self.row_numbers) {
            (Some(number), Some(all)) if number.fract() == 0.0 => all.push(number as i64),
            _ => self.row_numbers = None,
        }
        cell.into_iter().for_each(|number| self.moments.add(rounded(number)));
        self.has_gaps |= cell.is_none();
    }

    /// Whether the values are all different and nearly consecutive, in any order. They would give away sorted labels.
    pub fn numbers_the_rows(&mut self) -> bool {
        let Some(all) = self.row_numbers.as_mut().filter(|all| all.len() > 1) else { return false };
        all.sort_unstable();
        let is_dense =
            all.len() >= FEWEST_NUMBERED && all[0].abs_diff(all[all.len() - 1]) < 2 * all.len() as u64;
        all.is_sorted_by(|a, b| a < b) && (is_dense || self.has_row_heading)
    }

    pub fn encoding(&self) -> Encoding {
        match self.moments.count {
            0.0 => Encoding::Unused,
            _ => Encoding::Number { scale: self.moments.scale(), marks_gaps: self.has_gaps },
        }
    }
}

/// What a message calls the column at `index`, which has this heading.
pub fn called(name: &str, index: usize) -> String {
    if name.is_empty() { format!("column {}", index + 1) } else { name.into() }
}

/// For each of the `columns` that gives inputs, its index among a file's `headings`. One of them may be the `label`.
///
/// Columns are matched by name if both sides have names, and else by their order.
pub fn find(
    place: &str,
    columns: &[Column],
    headings: &[String],
    label: Option<usize>,
) -> Result<Vec<usize>> {
    let own = Vec::from_iter((0..headings.len()).filter(|&index| Some(index) != label));
    let is_used = |column: &&Column| column.encoding.width() > 0;
    let has_names = columns.iter().any(|column| !column.name.is_empty());
    if !has_names || headings.iter().all(String::is_empty) {
        let kept: [fn(&&Column) -> bool; 3] =
            [|column| column.encoding != Encoding::Label, |column| column.encoding.width() > 0, |_| true];
        let forms = kept.map(|kept| Vec::from_iter(columns.iter().filter(kept)));
        let Some(form) =
            forms[..3 - usize::from(label.is_some())].iter().find(|form| form.len() == own.len())
        else {
            refuse!(
                place,
                "there are {} columns of inputs, but the model was trained on {}",
                own.len(),
                forms[0].len()
            );
        };
        if has_names {
            let names = listed(form.iter().map(|column| &column.name));
            log::warn!(
                "{place}: the columns have no headings, so they are taken to be {names}, in that order"
            );
        }
        return Ok(form
            .iter()
            .zip(own)
            .filter(|(column, _)| is_used(column))
            .map(|(_, index)| index)
            .collect());
    }

    // Columns that share a heading are matched in their order.
    let mut unclaimed = HashMap::<String, VecDeque<usize>>::new();
    own.iter().for_each(|&index| unclaimed.entry(folded(&headings[index])).or_default().push_back(index));
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    for column in columns {
        let index = unclaimed.get_mut(&folded(&column.name)).and_then(VecDeque::pop_front);
        match index {
            _ if !is_used(&column) => {}
            Some(index) => found.push(index),
            None => missing.push(&column.name),
        }
    }
    let mut extra =
        Vec::from_iter(unclaimed.into_values().flatten().filter(|&index| !headings[index].is_empty()));
    extra.sort_unstable();
    let others = listed(extra.iter().map(|&index| &headings[index]));
    if let Some(label) = label.map(|index| &headings[index])
        && missing.iter().any(|name| folded(name) == folded(label))
    {
        refuse!(place, "{label:?} cannot be the label, since the model was trained with it as an input");
    } else if !missing.is_empty() {
        let others = if extra.is_empty() { String::new() } else { format!("; it has {others}") };
        refuse!(place, "the table lacks columns that the model was trained on: {}{others}", listed(missing));
    } else if !extra.is_empty() {
        log::warn!("{place}: leaving out the columns that the model was not trained on: {others}");
    }
    Ok(found)
}

/// Turns the cells of the columns that give inputs into those, row by row.
pub struct Encoder<'a> {
    pub columns: Vec<&'a Column>,
    /// Of each column, the place of each category among its inputs.
    categories: Vec<HashMap<&'a str, usize>>,
    /// Of each column, the cells that were empty, and those of no known category with the first of them.
    gaps: Vec<usize>,
    unknown: Vec<(usize, String)>,
    values: Values,
}

impl<'a> Encoder<'a> {
    /// For this many `rows`, whose inputs may take `limit` bytes.
    pub fn new(name: &str, columns: &'a [Column], rows: usize, limit: usize) -> Result<Encoder<'a>> {
        let columns = Vec::from_iter(columns.iter().filter(|column| column.encoding.width() > 0));
        let width: usize = columns.iter().map(|column| column.encoding.width()).sum();
        if rows.saturating_mul(width) > limit / size_of::<f32>() {
            let problem =
                format!("{rows} rows of {width} inputs take more than the {limit} bytes that may be held");
            return Err(error!(OutOfMemory, "{name}: {problem} in memory"));
        }
        let places = |column: &&'a Column| match &column.encoding {
            Encoding::Category { values } => values.iter().map(String::as_str).zip(0..).collect(),
            _ => HashMap::new(),
        };
        Ok(Encoder {
            categories: columns.iter().map(places).collect(),
            gaps: vec![0; columns.len()],
            unknown: vec![Default::default(); columns.len()],
            values: Values::floats(rows * width)?,
            columns,
        })
    }

    /// Appends a cell of numbers, which is none for a gap.
    pub fn number(&mut self, column: usize, cell: Option<f64>, place: impl FnOnce() -> String) -> Result<()> {
        let Encoding::Number { scale, marks_gaps } = self.columns[column].encoding else {
            return self.category(column, &cell.map(|number| number.to_string()).unwrap_or_default());
        };
        let value = cell.map_or(0.0, |number| scale.standardise(rounded(number)));
        if !value.is_finite() {
            refuse!(place(), "the value is too far from those of the training part");
        }
        self.gaps[column] += usize::from(cell.is_none());
        self.values.push(value)?;
        if marks_gaps { self.values.push(f32::from(cell.is_none())) } else { Ok(()) }
    }

    /// Appends a cell of a category, which is empty for a gap.
    pub fn category(&mut self, column: usize, category: &str) -> Result<()> {
        let hot = self.categories[column].get(category).copied();
        self.gaps[column] += usize::from(category.is_empty());
        if hot.is_none() && !category.is_empty() {
            let (count, first) = &mut self.unknown[column];
            *count += 1;
            if *count == 1 {
                *first = category.into();
            }
        }
        (0..self.columns[column].encoding.width())
            .try_for_each(|place| self.values.push(f32::from(hot == Some(place))))
    }

    /// Tells what was filled in, and returns all rows. `places` has each column's index in the file.
    pub fn finish(self, name: &str, places: &[usize]) -> Values {
        let called = |column: &usize| called(&self.columns[*column].name, places[*column]);
        let with_gaps = Vec::from_iter((0..places.len()).filter(|&column| self.gaps[column] > 0));
        if let count @ 1.. = self.gaps.iter().sum::<usize>() {
            let values = if count == 1 { "value" } else { "values" };
            log::warn!(
                "{name}: filling in {count} missing {values}, in {}",
                listed(with_gaps.iter().map(called))
            );
        }
        for (column, (count, first)) in self.unknown.iter().enumerate().filter(|(_, (count, _))| *count > 0) {
            let (column, first) = (quoted(&called(&column)), quoted(first));
            log::warn!(
                "{name}: {column} has rare or new categories, such as {first}, in {count} of its cells; they count as \
                 none of the known ones"
            );
        }
        self.values
    }
}
