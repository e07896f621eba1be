//! The rows of a table's text that hold something, with their line numbers.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};

use super::super::message::bad;
use crate::{Error, ErrorKind};

/// A row takes many times its length in memory, and a gzipped file may hold a very long one.
const MOST_COLUMNS: usize = 1 << 20;
const MOST_ROW_BYTES: usize = 64 << 20;
const MOST_CELL_BYTES: usize = 1 << 20;

/// What a row has too much of. A wrong separator makes long cells, so the later ones say more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Limit {
    #[display("a cell passes the limit of {} MiB; is a quote not closed?", MOST_CELL_BYTES >> 20)]
    Cell,
    #[display("the row passes the limit of {} MiB", MOST_ROW_BYTES >> 20)]
    Row,
    #[display("the row does not fit in memory")]
    Memory,
    #[display("the row passes the limit of {MOST_COLUMNS} columns")]
    Columns,
}

/// A row that passes a limit, by its line.
#[derive(Clone, Copy)]
pub struct Excess(pub Limit, usize);

impl Excess {
    pub fn error(self, name: &str) -> Error {
        let error = bad(format_args!("{name}, line {}", self.1), self.0);
        if self.0 == Limit::Memory { Error::new(ErrorKind::OutOfMemory, error.message()) } else { error }
    }
}

pub struct Rows<'a> {
    text: &'a str,
    separator: u8,
    reader: Reader,
    /// Room for the reader to put a row's cells end to end, and where each of them ends.
    room: Vec<u8>,
    ends: Vec<usize>,
    /// The current row's cells, and how many there are.
    record: String,
    count: usize,
    /// Where the current row begins and ends in the text.
    start: usize,
    end: usize,
    /// The line on which it begins, counted from 1.
    pub line: usize,
    /// The rows of empty cells just above it. Lines with no separator or quote do not count.
    pub empty_above: usize,
}

/// Doubles `room`, up to one more than `most`, so that a row of just that size ends within it.
fn grow<T: Clone + Default>(room: &mut Vec<T>, most: usize) -> Result<(), Limit> {
    let len = (2 * room.len()).clamp(64, most + 1);
    room.try_reserve_exact(len - room.len()).map_err(|_| Limit::Memory)?;
    room.resize(len, T::default());
    Ok(())
}

impl<'a> Rows<'a> {
    /// The rows of `text`, whose lines end in `\n`. A space as the separator stands for any number of them.
    pub fn new(text: &'a str, separator: u8) -> Rows<'a> {
        let reader = ReaderBuilder::new().delimiter(separator).build();
        let (room, ends, record) = Default::default();
        Rows {
            text,
            separator,
            reader,
            room,
            ends,
            record,
            count: 0,
            start: 0,
            end: 0,
            line: 1,
            empty_above: 0,
        }
    }

    /// Another reader, whose first row is this one's current row.
    pub fn again(&self) -> Rows<'a> {
        Rows { line: self.line, ..Rows::new(self.text.get(self.start..).unwrap_or_default(), self.separator) }
    }

    /// Moves to the next row that is not blank, and says whether there is one.
    pub fn advance(&mut self) -> Result<bool, Excess> {
        let bytes = self.text.as_bytes();
        self.empty_above = 0;
        loop {
            let start = self.end + bytes[self.end..].iter().take_while(|&&byte| byte == b'\n').count();
            self.line += bytes[self.start..start].iter().filter(|&&byte| byte == b'\n').count();
            self.start = start;
            if !self.read_record().map_err(|limit| Excess(limit, self.line))? {
                return Ok(false);
            } else if self.cells().any(|cell| !cell.is_empty()) {
                return Ok(true);
            }
            self.empty_above += usize::from(self.count() > 1 || bytes[start] == b'"');
        }
    }

    fn read_record(&mut self) -> Result<bool, Limit> {
        let (mut len, mut count) = (0, 0);
        loop {
            let (rest, room, ends) = (&self.text.as_bytes()[self.end..], &mut self.room, &mut self.ends);
            let (result, read, written, ended) =
                self.reader.read_record(rest, &mut room[len..], &mut ends[count..]);
            (self.end, len, count) = (self.end + read, len + written, count + ended);
            let ends = self.ends[..count].iter().chain(std::iter::once(&len));
            let mut cells = ends.scan(0, |start, &end| Some(end - std::mem::replace(start, end)));
            if count > MOST_COLUMNS {
                return Err(Limit::Columns);
            } else if len > MOST_ROW_BYTES {
                return Err(Limit::Row);
            } else if len > MOST_CELL_BYTES && cells.any(|cell| cell > MOST_CELL_BYTES) {
                return Err(Limit::Cell);
            }
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::OutputFull => grow(&mut self.room, MOST_ROW_BYTES)?,
                ReadRecordResult::OutputEndsFull => grow(&mut self.ends, MOST_COLUMNS)?,
                ReadRecordResult::Record => break,
                ReadRecordResult::End => return Ok(false),
            }
        }
        self.record.clear();
        self.record.try_reserve(len).map_err(|_| Limit::Memory)?;
        self.record.push_str(str::from_utf8(&self.room[..len]).expect("only ASCII is taken out of the text"));
        self.count = count;
        Ok(true)
    }

    /// The current row's cells, trimmed.
    pub fn cells(&self) -> impl Iterator<Item = &str> + Clone {
        let cells = self.ends[..self.count]
            .iter()
            .scan(0, |start, &end| Some(&self.record[std::mem::replace(start, end)..end]));
        cells.filter(|cell| self.separator != b' ' || !cell.is_empty()).map(trimmed)
    }

    /// The number of cells.
    pub fn count(&self) -> usize {
        if self.separator == b' ' { self.cells().count() } else { self.count }
    }

    /// The number of cells up to the last that is not empty.
    pub fn width(&self) -> usize {
        self.cells().enumerate().filter(|(_, cell)| !cell.is_empty()).last().map_or(0, |(index, _)| index + 1)
    }
}

#[inline]
fn trimmed(cell: &str) -> &str {
    let ends = [cell.as_bytes().first(), cell.as_bytes().last()];
    if ends.iter().all(|end| end.is_some_and(u8::is_ascii_alphanumeric)) {
        return cell;
    }
    let is_blank =
        |letter: char| letter.is_whitespace() || matches!(letter, '\0' | '\x1A' | '\u{200B}' | '\u{FEFF}');
    let cell = cell.trim_matches(is_blank);
    // After a space, a quote is not taken for the start of a quoted cell.
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell)
}
