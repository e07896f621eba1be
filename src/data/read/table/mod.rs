//! CSV and TSV tables: one sample a row, with one column of labels and the rest numbers.
//!
//! The first row of data decides which columns are numbers. Each later row must agree, so memory grows with the
//! cells that are really there.

mod layout;
mod number;
mod rows;

use std::fmt::Display;

use layout::Layout;
use number::{Mark, Reading};
use rows::Rows;

use super::array::Family;
use super::classes::{Classes, folded};
use super::file::Input;
use super::message::{bad, listed, quoted, refuse};
use super::samples::{Portion, Samples, Values};
use super::text;
use crate::data::reserve;
use crate::{Error, Result};

enum Column {
    Label,
    Numbers,
    /// Words or nothing, as in this cell of the first row. It is left out.
    Other(String),
    /// The rows' names or numbers. It is left out, as it would give away sorted labels.
    Index,
}

struct Table<'a> {
    name: &'a str,
    layout: Layout,
    /// Empty before the first row of data.
    columns: Vec<Column>,
    first_line: usize,
    /// The cells that a row needs to reach its label and all its numbers.
    needed: usize,
    /// The decimal mark, and the line that showed it.
    mark: Option<(Mark, usize)>,
}

/// Adds the table in `input` to `samples`, and returns the headings of its inputs.
pub fn read(input: &Input, label: Option<&str>, limit: usize, samples: &mut Samples) -> Result<Vec<String>> {
    let (name, text) = (&*input.name, text::decode(input, limit)?);
    let layout = Layout::find(name, &text, label)?;
    let mut rows = Rows::new(&text, layout.separator);
    let start = layout.line + usize::from(layout.has_header);
    let mut table = Table { name, layout, columns: Vec::new(), first_line: 0, needed: 0, mark: None };

    let (mut values, mut labels) = (Values::new(Family::Float), Vec::new());
    while rows.advance().map_err(|excess| excess.error(name))? {
        if rows.line >= start && !table.is_remark(&rows) {
            if table.columns.is_empty() {
                table.choose_columns(&rows);
            }
            reserve(&mut labels, 1)?;
            labels.push(table.read_row(&rows, &mut values, &mut samples.classes)?);
        }
    }

    let place = format!("{name}, line {}", table.layout.line);
    let columns = || table.columns.iter().zip(&table.layout.headings);
    let used = Vec::from_iter(
        columns().filter(|(column, _)| matches!(column, Column::Numbers)).map(|(_, heading)| heading.clone()),
    );
    if labels.is_empty() {
        refuse!(place, "there are no rows below the header");
    } else if used.is_empty() {
        refuse!(place, "no column beside the labels holds numbers");
    }
    let other = Vec::from_iter(
        columns().filter(|(column, _)| matches!(column, Column::Other(_))).map(|(_, heading)| heading),
    );
    if !other.is_empty() {
        log::warn!("{place}: leaving out the columns that hold no numbers: {}", listed(other));
    }
    if matches!(table.columns[0], Column::Index) {
        log::warn!(
            "{}: leaving out the column, as it only identifies the rows",
            table.place(table.layout.line, 0)
        );
    }
    samples.portions.push(Portion { values, sample_shape: vec![used.len()], labels });
    Ok(used)
}

/// A number, or a truth value as 1 or 0.
#[inline]
fn input_reading(cell: &str) -> Option<Reading> {
    Reading::of(cell).or_else(|| {
        let truth = ["false", "true", "no", "yes"].iter().position(|word| cell.eq_ignore_ascii_case(word))?;
        Some(Reading::Plain((truth % 2) as f64))
    })
}

impl Table<'_> {
    fn place(&self, line: usize, column: usize) -> String {
        match self.layout.headings.get(column).filter(|heading| !heading.is_empty()) {
            Some(heading) => format!("{}, line {line}, column {}", self.name, quoted(heading)),
            None => format!("{}, line {line}, column {}", self.name, column + 1),
        }
    }

    fn fail(&self, line: usize, column: usize, problem: impl Display) -> Error {
        bad(self.place(line, column), problem)
    }

    fn not_a_number(&self, line: usize, column: usize, cell: &str) -> Error {
        let found = if cell.is_empty() { "an empty cell".into() } else { quoted(cell) };
        self.fail(line, column, format_args!("expected a number, found {found}"))
    }

    /// Whether the row is a comment, a code fence, or the header once more, as where files were joined.
    fn is_remark(&self, rows: &Rows) -> bool {
        let mut cells = rows.cells();
        let first = cells.next().unwrap_or_default();
        let is_comment = first == "#" && self.layout.separator == b' '
            || (first.starts_with("# ") || first.starts_with("```"))
                && !cells.any(|cell| Reading::of(cell).is_some());
        let Layout { headings, label, has_header, .. } = &self.layout;
        let is_header =
            || rows.cells().map(layout::heading).take(headings.len()).eq(headings.iter().map(String::as_str));
        is_comment || *has_header && Reading::of(&headings[*label]).is_none() && is_header()
    }

    fn choose_columns(&mut self, rows: &Rows) {
        let Layout { headings, label, has_header, .. } = &self.layout;
        let is_index = *has_header && ["", "unnamed: 0", "id"].contains(&&*folded(&headings[0]));
        let cells = rows.cells().chain(std::iter::repeat("")).take(headings.len());
        let column = |(index, cell)| match index {
            _ if index == *label => Column::Label,
            0 if is_index => Column::Index,
            _ if input_reading(cell).is_some() => Column::Numbers,
            _ => Column::Other(cell.into()),
        };
        self.columns = cells.enumerate().map(column).collect();
        self.first_line = rows.line;
        let is_needed = |column: &Column| matches!(column, Column::Label | Column::Numbers);
        self.needed = self.columns.iter().rposition(is_needed).map_or(0, |last| last + 1);
    }

    /// Appends the row's numbers to `values`, and returns what `classes` makes of its label.
    fn read_row(&mut self, rows: &Rows, values: &mut Values, classes: &mut Classes) -> Result<u32> {
        let (line, width, found) = (rows.line, self.columns.len(), rows.cells().count());
        if found < self.needed || found > width && rows.width() > width {
            return Err(self.wrong_width(rows));
        }
        let mut label = 0;
        for (index, cell) in rows.cells().take(width).enumerate() {
            match &self.columns[index] {
                Column::Numbers => {
                    let reading = input_reading(cell).ok_or_else(|| self.not_a_number(line, index, cell))?;
                    let number = self.settle(reading, rows, index, cell)? as f32;
                    if !number.is_finite() {
                        return Err(self.fail(
                            line,
                            index,
                            format_args!("{} is too large for an f32", quoted(cell)),
                        ));
                    }
                    values.push(number)?;
                }
                Column::Label => {
                    let number = Reading::of(cell)
                        .map(|reading| self.settle(reading, rows, index, cell))
                        .transpose()?;
                    let place = || self.place(line, index);
                    label = match number {
                        Some(number) => classes.number(number, place),
                        None => classes.word(cell, place),
                    }?;
                }
                // A quote that is not closed takes the rows below into its cell.
                _ if cell
                    .split('\n')
                    .skip(1)
                    .any(|inner| inner.matches(char::from(self.layout.separator)).count() + 1 >= width) =>
                {
                    return Err(self.fail(line, index, "the cell holds whole rows; is a quote not closed?"));
                }
                // The gap is in the first row, then, and the column is one of numbers.
                Column::Other(first) if Reading::of(cell).is_some() => {
                    return Err(self.not_a_number(self.first_line, index, first));
                }
                // Dates, prices and numbers with units are inputs that someone meant to use.
                Column::Other(_)
                    if cell.chars().find(|letter| letter.is_alphanumeric()).is_some_and(char::is_numeric) =>
                {
                    return Err(self.not_a_number(line, index, cell));
                }
                Column::Other(_) | Column::Index => {}
            }
        }
        Ok(label)
    }

    fn wrong_width(&self, rows: &Rows) -> Error {
        let (width, found, first) = (self.columns.len(), rows.cells().count(), self.layout.line);
        let hint = if rows.cells().any(|cell| cell.contains('\n')) {
            "; is a quote not closed?"
        } else if found > width && self.layout.separator == b',' {
            "; a cell that holds a comma needs quotes"
        } else {
            ""
        };
        let problem = format_args!("expected {width} cells as in line {first}, found {found}{hint}");
        self.fail(rows.line, found.min(width), problem)
    }

    /// The number that a reading stands for. One decimal mark holds for the whole table.
    #[inline]
    fn settle(&mut self, reading: Reading, rows: &Rows, column: usize, cell: &str) -> Result<f64> {
        match reading {
            Reading::Plain(number) => Ok(number),
            Reading::Only(mark, number) => match *self.mark.get_or_insert((mark, rows.line)) {
                (known, _) if known == mark => Ok(number),
                (known, line) => {
                    let cell = quoted(cell);
                    let problem =
                        format_args!("{cell} has a decimal {mark}, but line {line} has a decimal {known}");
                    Err(self.fail(rows.line, column, problem))
                }
            },
            Reading::Either { point, comma } => {
                // Only where semicolons part the cells is a point likely to stand between thousands.
                let usual =
                    (self.layout.separator != b';' && cell.contains('.')).then_some((Mark::Point, rows.line));
                self.mark = self.mark.or_else(|| self.look_for_mark(rows)).or(usual);
                match self.mark {
                    Some((mark, _)) => Ok(if mark == Mark::Point { point } else { comma }),
                    None => {
                        let (small, large) = if cell.contains('.') { (point, comma) } else { (comma, point) };
                        let advice = format!(
                            "write {cell}0 for the first, or no marks between thousands for the second"
                        );
                        let problem = format_args!("{} can be {small} or {large}; {advice}", quoted(cell));
                        Err(self.fail(rows.line, column, problem))
                    }
                }
            }
        }
    }

    /// The mark of the first number, from this row on, that shows one.
    fn look_for_mark(&self, rows: &Rows) -> Option<(Mark, usize)> {
        let mut rows = rows.again();
        while rows.advance().ok()? {
            for (cell, column) in rows.cells().zip(&self.columns) {
                if let (Column::Numbers | Column::Label, Some(Reading::Only(mark, _))) =
                    (column, Reading::of(cell))
                {
                    return Some((mark, rows.line));
                }
            }
        }
        None
    }
}
