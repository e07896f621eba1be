//! Finding a table in its file: the separator, the header below any titles, and the column of labels.

use std::collections::HashSet;

use super::super::classes::folded;
use super::super::message::{listed, quoted, refuse};
use super::super::number::Reading;
use super::rows::{Excess, Rows};
use crate::Result;

/// How many rows are searched for the header.
const SEARCHED: usize = 100;
/// The earlier wins a tie, as tables with the others can have commas in their numbers.
const SEPARATORS: [u8; 4] = [b'\t', b';', b'|', b','];

pub struct Layout {
    pub separator: u8,
    /// The heading of each column; all empty if there is no header.
    pub headings: Vec<String>,
    /// The line of the header, or else of the first row of data.
    pub line: usize,
    pub has_header: bool,
    /// The index of the column of labels.
    pub label: Option<usize>,
}

/// What a table is expected to hold.
#[derive(Default)]
pub struct Wanted<'a> {
    /// The label's heading, or its number from 1.
    pub label: Option<&'a str>,
    pub may_lack_label: bool,
    /// The heading of each input, which may be empty, if a model is trained already.
    pub inputs: Vec<&'a str>,
}

/// What tells the header.
struct Signs {
    label: String,
    position: Option<usize>,
    inputs: HashSet<String>,
    /// Whether a row of one cell can be part of the table, and not only a title.
    is_narrow: bool,
}

/// A heading without the `#` that `numpy.savetxt` puts before the first.
pub fn heading(cell: &str) -> &str {
    cell.strip_prefix('#').map_or(cell, str::trim_start)
}

/// What the search needs to know of a row.
struct Row {
    line: usize,
    width: usize,
    has_number: bool,
    /// How many cells beside the label are numbers.
    numbers: usize,
    /// Whether the cells are 0, 1, 2 and on, as pandas heads columns that have no names.
    is_count: bool,
    /// Whether its whole numbers are several, and each is one more than the last, as years are.
    is_run: bool,
    /// Whether all cells are digits alone.
    is_whole: bool,
    /// Whether a cell is the heading of the label or of a known input.
    has_heading: bool,
}

/// The first rows, up to any that passes a limit.
fn survey(text: &str, separator: u8, signs: &Signs) -> (Vec<Row>, Option<Excess>) {
    let is_heading = |cell: String| cell == signs.label || signs.inputs.contains(&cell);
    let (mut rows, mut found) = (Rows::new(text, separator), Vec::new());
    while found.len() < SEARCHED {
        match rows.advance() {
            Ok(true) => {}
            end => return (found, end.err()),
        }
        let filled = rows.cells().enumerate().filter(|(_, cell)| !cell.is_empty());
        let beside = filled.clone().filter(|&(index, _)| Some(index) != signs.position);
        let numbers = beside.filter(|(_, cell)| Reading::of(cell).is_some()).count();
        let several = signs.is_narrow || filled.clone().nth(1).is_some();
        let whole = Vec::from_iter(filled.clone().filter_map(|(_, cell)| cell.parse::<i64>().ok()));
        found.push(Row {
            line: rows.line,
            width: rows.width(),
            has_number: several && filled.clone().any(|(_, cell)| Reading::of(cell).is_some()),
            numbers: if several { numbers } else { 0 },
            is_count: filled.clone().enumerate().all(|(count, (_, cell))| cell.parse() == Ok(count)),
            is_run: whole.len() > 1 && whole.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1])),
            is_whole: whole.len() == filled.clone().count(),
            has_heading: several && filled.clone().any(|(_, cell)| is_heading(folded(heading(cell)))),
        });
    }
    (found, None)
}

impl Layout {
    pub fn find(name: &str, text: &str, wanted: &Wanted) -> Result<Layout> {
        let search = |is_narrow| Layout::search(name, text, wanted, is_narrow);
        match wanted.inputs[..] {
            [""] if wanted.may_lack_label => search(false).or_else(|_| search(true)),
            [_] => search(wanted.may_lack_label),
            _ => search(false),
        }
    }

    /// Whether the first column is headed as one of the rows' names.
    pub fn has_index(&self) -> bool {
        self.has_header && ["", "unnamed: 0", "id"].contains(&&*folded(&self.headings[0]))
    }

    fn search(name: &str, text: &str, wanted: &Wanted, is_narrow: bool) -> Result<Layout> {
        let (may_lack_label, inputs) = (wanted.may_lack_label, wanted.inputs.iter().map(|own| folded(own)));
        let inputs = HashSet::from_iter(inputs.filter(|own| !own.is_empty()));
        let (wanted, has_names) = (folded(wanted.label.unwrap_or("label")), !inputs.is_empty());
        let number = wanted.parse::<usize>().ok();
        let position = number.and_then(|number| number.checked_sub(1)).filter(|_| !may_lack_label);
        let signs = Signs { label: wanted.clone(), position, inputs, is_narrow };
        let surveyed = |separator| (separator, survey(text, separator, &signs));
        let score = |rows: &[Row]| {
            let is_named = has_names && rows.iter().any(|row| row.has_heading);
            rows.iter().filter(|row| row.has_number || row.has_heading).count()
                + SEARCHED * usize::from(is_named)
        };
        let all = SEPARATORS.map(surveyed);
        let worst = all.iter().filter_map(|(_, (_, excess))| *excess).max_by_key(|excess| excess.0);
        let best = all.into_iter().rev().max_by_key(|(_, (rows, _))| score(rows));
        let best = best.filter(|(_, (rows, _))| score(rows) > 0);
        let (separator, (rows, excess)) = best.unwrap_or_else(|| surveyed(b' '));
        // If no separator fits, a limit may have kept the right one from showing that it does.
        let excesses = worst.filter(|_| score(&rows) == 0).into_iter().chain(excess);
        if let Some(excess) = excesses.max_by_key(|excess| excess.0) {
            return Err(excess.error(name));
        }

        // Titles and notes are narrower than the table, or hold fewer numbers.
        let usual = |measure: fn(&Row) -> usize| {
            let mut all = Vec::from_iter(rows.iter().filter(|row| row.numbers > 0).map(measure));
            all.sort_unstable();
            all.get(all.len() / 2).copied().unwrap_or(1)
        };
        let (width, numbers) = (usual(|row| row.width), usual(|row| row.numbers));
        let first_data = rows.iter().position(|row| 2 * row.numbers >= numbers && 2 * row.width > width);
        let counted = first_data.map(|first| &rows[first]).filter(|row| row.is_count && row.width > 3);
        let above =
            first_data.and_then(|first| rows[..first].iter().find(|row| row.width >= rows[first].width));
        let named = match number {
            Some(number) if !has_names => {
                // A number past the last column is a heading, such as a year, if its row is unlike a sample.
                let is_headed = |row: &&Row| {
                    row.has_heading && number > row.width && (row.is_run || row.numbers < numbers)
                };
                let headed = first_data.and_then(|first| rows[..=first].iter().rfind(is_headed));
                headed.or(counted.filter(|_| above.is_none()))
            }
            _ => rows.iter().rev().filter(|row| row.has_heading).max_by_key(|row| row.width),
        };
        let header = named.or(above).or(counted);
        let Some(first) = header.or(first_data.map(|first| &rows[first])) else {
            let Some(row) = rows.first() else { refuse!(name, "the file has only blank lines") };
            let start = quoted(text.trim_start().lines().next().unwrap_or_default());
            refuse!(
                format_args!("{name}, line {}", row.line),
                "this is text that begins {start}, but no table of numbers and labels; in a table of words, name \
                 the column of labels with --label"
            );
        };

        // So short a count may well be a sample. With two columns, that is the likelier unless no other row is like it.
        let is_alone = || rows.iter().filter(|row| row.is_whole).count() == 1;
        let is_short_count = first.is_count && (first.width == 3 || first.width == 2 && is_alone());
        if header.is_none() && is_short_count && !may_lack_label {
            let advice = "begin the table with a header that names its columns in words";
            refuse!(
                format_args!("{name}, line {}", first.line),
                "this row counts from 0, so it could be a sample, or pandas' header for unnamed columns; {advice}"
            );
        }

        let is_like_data =
            |row: &&Row| row.line < first.line && row.width >= first.width && row.numbers >= numbers;
        if let Some(row) = rows.iter().find(is_like_data) {
            log::warn!("{name}, line {}: leaving out all above the header in line {}", row.line, first.line);
        }

        let (line, mut reader) = (first.line, Rows::new(text, separator));
        while reader.advance().map_err(|excess| excess.error(name))? && reader.line < line {}
        let mut headings = vec![String::new(); first.width];
        if header.is_some() {
            let mut cells = reader.cells().take(first.width).peekable();
            cells.next_if(|&cell| separator == b' ' && cell == "#" && first.width > 1);
            headings = cells.map(|cell| heading(cell).into()).collect();
        }
        let place = format!("{name}, line {line}");
        let mut matches = (0..headings.len()).filter(|&index| folded(&headings[index]) == wanted);
        let label = match (matches.next(), matches.next(), position) {
            (Some(first), Some(second), _) => {
                let (first, second) = (first + 1, second + 1);
                refuse!(place, "columns {first} and {second} are both headed {wanted:?}");
            }
            (Some(index), ..) => Some(index),
            (None, ..) if may_lack_label => None,
            (None, _, Some(index)) if index < headings.len() => Some(index),
            (None, ..) if number.is_some() => {
                refuse!(place, "there is no column {wanted}: they count from 1 to {}", headings.len())
            }
            (None, ..) if header.is_some() => {
                let (last, all) = (quoted(&headings[headings.len() - 1]), listed(&headings));
                let all = if headings.len() > 8 { format!("{all}, up to {last}") } else { all };
                refuse!(place, "no column is headed {wanted:?}; name one of {all} with --label");
            }
            (None, ..) => {
                let advice =
                    format!("give the label column's number, from 1 to {}, with --label", headings.len());
                refuse!(place, "no header names a column {wanted:?}; {advice}");
            }
        };
        Ok(Layout { separator, headings, line, has_header: header.is_some(), label })
    }
}
