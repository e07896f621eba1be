//! A table's rows as the inputs of a model whose columns are fitted.

use super::super::columns::{self, Encoder};
use super::super::labels::Labels;
use super::super::samples::Portion;
use super::Table;
use super::cell::category;
use super::rows::Rows;
use crate::Result;
use crate::data::preparation::{Column, Encoding};

/// Finds the `columns` in the table, and encodes all its rows. With `labels`, it adds to those.
pub fn read(
    table: &mut Table,
    columns: &[Column],
    mut labels: Option<&mut Labels>,
    limit: usize,
) -> Result<Portion> {
    let (label, mut len) = (table.layout.label, 0);
    let places = columns::find(&table.header_place(), columns, &table.layout.headings, label)?;
    // With no labels, a row of empty cells may be a sample, and to skip it would shift the answers to those below.
    let is_unlabelled = labels.is_none();
    let empty_above = |rows: &Rows| if is_unlabelled { rows.empty_above } else { 0 };
    table.each_row(|_, rows| {
        len += 1 + empty_above(rows);
        Ok(())
    })?;
    let mut encoder = Encoder::new(table.name, columns, len, limit)?;
    table.has_numbers = vec![false; table.layout.headings.len()];
    for (column, &index) in encoder.columns.iter().zip(&places) {
        table.has_numbers[index] = matches!(column.encoding, Encoding::Number { .. });
    }
    label.iter().filter(|_| labels.is_some()).for_each(|&index| table.has_numbers[index] = true);
    // Some programs leave out the empty cells at the end of a row. If those are numbers, the file may be cut.
    let needed = table.has_numbers.iter().rposition(|&has| has).map_or(0, |last| last + 1);

    table.each_row(|table, rows| {
        table.check_length(rows, needed)?;
        for _ in 0..empty_above(rows) {
            (0..places.len()).try_for_each(|column| encoder.number(column, None, String::new))?;
        }
        let cells = Vec::from_iter(rows.cells().chain(std::iter::repeat("")).take(table.has_numbers.len()));
        if let (Some(labels), Some(index)) = (&mut labels, label) {
            table.label(rows, index, cells[index], labels)?;
        }
        cells.iter().enumerate().try_for_each(|(index, cell)| table.check_quotes(rows.line, index, cell))?;
        places.iter().enumerate().try_for_each(|(column, &index)| match table.has_numbers[index] {
            true => {
                let number = table.number(rows, index, cells[index])?;
                encoder.number(column, number, || table.place(rows.line, index))
            }
            false => encoder.category(column, &category(cells[index])),
        })
    })?;
    let width = columns.iter().map(|column| column.encoding.width()).sum();
    Ok(Portion { values: encoder.finish(table.name, &places), sample_shape: vec![width], len })
}
