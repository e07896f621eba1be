//! A table's numbers as they are, in one pass.
//!
//! The first row of data decides which columns are numbers. Each later row must agree, so memory grows with the
//! cells that are really there.

use super::super::array::Family;
use super::super::labels::Labels;
use super::super::message::{listed, refuse};
use super::super::number::Reading;
use super::super::samples::{Portion, Values};
use super::Table;
use super::cell::input_reading;
use super::rows::Rows;
use crate::Result;

enum Column {
    Label,
    Numbers,
    /// Words or nothing, as in this cell of the first row, which is in this line. It is left out.
    Other(String, usize),
    /// The rows' names or numbers. It is left out, as it would give away sorted labels.
    Index,
}

/// Adds to the `labels`, and returns the inputs and their headings.
pub fn read(table: &mut Table, labels: &mut Labels) -> Result<(Portion, Vec<String>)> {
    let (mut values, mut columns, mut needed, mut len) = (Values::new(Family::Float), Vec::new(), 0, 0);
    table.each_row(|table, rows| {
        if len == 0 {
            columns = choose_columns(table, rows);
            table.has_numbers =
                columns.iter().map(|own| matches!(own, Column::Label | Column::Numbers)).collect();
            needed = table.has_numbers.iter().rposition(|&has| has).map_or(0, |last| last + 1);
        }
        len += 1;
        table.check_length(rows, needed)?;
        read_row(table, &columns, rows, &mut values, labels)
    })?;

    let place = table.header_place();
    let headings = |wanted: fn(&Column) -> bool| {
        let all = columns.iter().zip(&table.layout.headings);
        Vec::from_iter(all.filter(|(column, _)| wanted(column)).map(|(_, heading)| heading.clone()))
    };
    let (used, other) =
        (headings(|own| matches!(own, Column::Numbers)), headings(|own| matches!(own, Column::Other(..))));
    if used.is_empty() {
        refuse!(place, "no column beside the labels holds numbers");
    } else if !other.is_empty() {
        log::warn!("{place}: leaving out the columns that hold no numbers: {}", listed(other));
    }
    if matches!(columns[0], Column::Index) {
        let place = table.place(table.layout.line, 0);
        log::warn!("{place}: leaving out the column, as it only identifies the rows");
    }
    Ok((Portion { values, sample_shape: vec![used.len()], len }, used))
}

fn choose_columns(Table { layout, .. }: &Table, rows: &Rows) -> Vec<Column> {
    let cells = rows.cells().chain(std::iter::repeat("")).take(layout.headings.len());
    let column = |(index, cell)| match index {
        _ if Some(index) == layout.label => Column::Label,
        0 if layout.has_index() => Column::Index,
        _ if input_reading(cell).is_some() => Column::Numbers,
        _ => Column::Other(cell.into(), rows.line),
    };
    cells.enumerate().map(column).collect()
}

fn read_row(
    table: &mut Table,
    columns: &[Column],
    rows: &Rows,
    values: &mut Values,
    labels: &mut Labels,
) -> Result<()> {
    let line = rows.line;
    for (index, (cell, column)) in rows.cells().zip(columns).enumerate() {
        match column {
            Column::Numbers => {
                let number = table.number(rows, index, cell)?;
                values.push(number.ok_or_else(|| table.not_a_number(line, index, cell))? as f32)?;
            }
            Column::Label => table.label(rows, index, cell, labels)?,
            Column::Index => table.check_quotes(line, index, cell)?,
            Column::Other(first, first_line) => {
                table.check_quotes(line, index, cell)?;
                if Reading::of(cell).is_some() {
                    // The gap is in the first row, then, and the column is one of numbers.
                    return Err(table.not_a_number(*first_line, index, first));
                } else if cell.chars().find(|letter| letter.is_alphanumeric()).is_some_and(char::is_numeric) {
                    // Dates, prices and numbers with units are inputs that someone meant to use.
                    return Err(table.not_a_number(line, index, cell));
                }
            }
        }
    }
    Ok(())
}
