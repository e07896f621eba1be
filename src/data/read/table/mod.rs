//! CSV and TSV tables, with one sample a row: walking their rows, and reading their numbers and labels.

mod cell;
pub mod encode;
mod layout;
pub mod plain;
mod rows;
pub mod survey;

use std::fmt::Display;

use super::number::{Mark, Reading};
use cell::{input_reading, is_gap, may_be_gap};
use layout::Layout;
pub use layout::Wanted;
use rows::Rows;

use super::labels::Labels;
use super::message::{bad, quoted, refuse};
use crate::{Error, Result};

pub struct Table<'a> {
    name: &'a str,
    text: &'a str,
    layout: Layout,
    /// Which columns can show the decimal mark.
    has_numbers: Vec<bool>,
    /// The decimal mark, and the line that showed it.
    mark: Option<(Mark, usize)>,
}

impl<'a> Table<'a> {
    pub fn new(name: &'a str, text: &'a str, wanted: &Wanted) -> Result<Table<'a>> {
        Ok(Table {
            name,
            text,
            layout: Layout::find(name, text, wanted)?,
            has_numbers: Vec::new(),
            mark: None,
        })
    }

    /// Visits each row of data. There must be one, and none may be wider than the header.
    fn each_row(&mut self, mut visit: impl FnMut(&mut Table, &Rows) -> Result<()>) -> Result<()> {
        let (mut rows, mut is_empty) = (Rows::new(self.text, self.layout.separator), true);
        let (start, width) =
            (self.layout.line + usize::from(self.layout.has_header), self.layout.headings.len());
        while rows.advance().map_err(|excess| excess.error(self.name))? {
            if rows.line >= start && !self.is_remark(&rows) {
                if rows.count() > width && rows.width() > width {
                    return Err(self.wrong_width(&rows));
                }
                is_empty = false;
                visit(self, &rows)?;
            }
        }
        if is_empty {
            refuse!(self.header_place(), "there are no rows below the header");
        }
        Ok(())
    }

    fn header_place(&self) -> String {
        format!("{}, line {}", self.name, self.layout.line)
    }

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
        is_comment || *has_header && is_header() && Reading::of(&headings[label.unwrap_or(0)]).is_none()
    }

    fn check_length(&self, rows: &Rows, needed: usize) -> Result<()> {
        if rows.count() < needed { Err(self.wrong_width(rows)) } else { Ok(()) }
    }

    /// A quote that is not closed takes the rows below into its cell.
    fn check_quotes(&self, line: usize, column: usize, cell: &str) -> Result<()> {
        let Layout { separator, headings, .. } = &self.layout;
        let is_row = |inner: &str| inner.matches(char::from(*separator)).count() + 1 >= headings.len();
        if cell.bytes().any(|byte| byte == b'\n') && cell.split('\n').skip(1).any(is_row) {
            return Err(self.fail(line, column, "the cell holds whole rows; is a quote not closed?"));
        }
        Ok(())
    }

    /// The number in a column of numbers; none for a gap.
    #[inline]
    fn number(&mut self, rows: &Rows, column: usize, cell: &str) -> Result<Option<f64>> {
        let Some(reading) = input_reading(cell) else {
            let is_missing = is_gap(cell) || may_be_gap(cell);
            return if is_missing { Ok(None) } else { Err(self.not_a_number(rows.line, column, cell)) };
        };
        let number = self.settle(reading, rows, column, cell)?;
        if !(number as f32).is_finite() {
            return Err(self.fail(
                rows.line,
                column,
                format_args!("{} is too large for an f32", quoted(cell)),
            ));
        }
        Ok(Some(number))
    }

    fn label(&mut self, rows: &Rows, column: usize, cell: &str, labels: &mut Labels) -> Result<()> {
        let number = Reading::of(cell).map(|reading| self.settle(reading, rows, column, cell)).transpose()?;
        let place = || self.place(rows.line, column);
        match number {
            Some(number) => labels.number(number, cell, place),
            None => labels.word(cell, place),
        }
    }

    fn wrong_width(&self, rows: &Rows) -> Error {
        let (width, found, first) = (self.layout.headings.len(), rows.count(), self.layout.line);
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
            for (cell, has_numbers) in rows.cells().zip(&self.has_numbers) {
                if let (true, Some(Reading::Only(mark, _))) = (has_numbers, Reading::of(cell)) {
                    return Some((mark, rows.line));
                }
            }
        }
        None
    }
}
