//! A text file of any size, a line at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use hotloop_hl::error;

use super::kind::Kind;
use super::message::bad;
use super::{file, text};
use crate::{Error, Result};

/// The bytes at the start of a file that tell its kind and its encoding.
const HEAD: u64 = 1 << 20;

/// The lines of a text file, gzipped or not, with only one of them in memory.
///
/// Each is UTF-8, and ends in `\n` if the file's has any line end. Other encodings are told by a byte-order mark, or
/// guessed from the first MiB after a warning. A file that is not text is an error that says what it is. In a file
/// that is taken for UTF-8, a later invalid byte is an error with its line.
///
/// ```
/// # let file = tempfile::NamedTempFile::new().unwrap();
/// # let path = file.path();
/// std::fs::write(path, "\u{FEFF}one\r\ntwo").unwrap();
/// let lines = hotloop::data::Lines::open(path)?.collect::<hotloop::Result<Vec<_>>>()?;
/// assert_eq!(lines, ["one\n", "two"]);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("{name} after line {number}")]
pub struct Lines {
    name: String,
    text: Box<dyn BufRead + Send>,
    /// Shares its position with the file behind `text`.
    file: File,
    /// The rest of what was last read up to a `\n`, which holds several lines if they end in a bare `\r`.
    pending: Cursor<Vec<u8>>,
    longest: usize,
    number: u64,
}

/// The first bytes of `source`, and a reader of all of it.
fn peek(mut source: impl Read + Send + 'static) -> io::Result<(Vec<u8>, Box<dyn Read + Send>)> {
    let mut head = Vec::new();
    source.by_ref().take(HEAD).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(source))))
}

impl Lines {
    /// Opens a file, which may be a pipe.
    pub fn open(path: impl AsRef<Path>) -> Result<Lines> {
        let path = path.as_ref();
        let (name, failed) = (path.display().to_string(), |cause: io::Error| Error::io(path, &cause));
        if path.is_dir() {
            return Err(bad(&name, "this is a folder, not a file"));
        }
        let file = File::open(path).map_err(failed)?;
        let (mut head, mut source) = file.try_clone().and_then(peek).map_err(failed)?;
        if file::is_gzip(&head) {
            (head, source) = peek(MultiGzDecoder::new(source)).map_err(failed)?;
        }
        match Kind::of(&head) {
            Kind::Text | Kind::Markup(_) | Kind::Empty => {}
            other => return Err(other.is_not_lines(&name)),
        }
        let guess =
            Some(text::guess(&head)).filter(|&guess| guess != UTF_8 && Encoding::for_bom(&head).is_none());
        if let Some(guess) = guess {
            log::warn!("{name}: this is not UTF-8; reading the file as {}, which is a guess", guess.name());
        }
        let text =
            DecodeReaderBytesBuilder::new().encoding(guess).utf8_passthru(true).strip_bom(true).build(source);
        let text = Box::new(BufReader::with_capacity(1 << 16, text));
        Ok(Lines { name, text, file, pending: Cursor::default(), longest: file::default_limit(), number: 0 })
    }

    /// The number of the latest line, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The bytes of the file that have been read, and its size; none for a pipe.
    pub fn progress(&self) -> Option<[u64; 2]> {
        Some([(&self.file).stream_position().ok()?, self.file.metadata().ok()?.len()])
    }

    fn read(&mut self) -> Result<Option<String>> {
        let place = |lines: &Lines| format!("{}, line {}", lines.name, lines.number + 1);
        if self.pending.position() == self.pending.get_ref().len() as u64 {
            let mut bytes = Vec::new();
            match self.text.by_ref().take(self.longest as u64).read_until(b'\n', &mut bytes) {
                Ok(0) => return Ok(None),
                Ok(len) if len < self.longest => self.pending = Cursor::new(bytes),
                Ok(_) => return Err(error!(OutOfMemory, "{}: the line does not fit in memory", place(self))),
                Err(cause) => return Err(error!(Io, "{}: {cause}", place(self))),
            }
        }
        let start = self.pending.position() as usize;
        let rest = &self.pending.get_ref()[start..];
        let end = rest.iter().position(|byte| matches!(byte, b'\r' | b'\n')).unwrap_or(rest.len());
        let line_end = if rest[end..].starts_with(b"\r\n") { 2 } else { usize::from(end < rest.len()) };
        let line = String::from_utf8([&rest[..end], &b"\n"[..line_end.min(1)]].concat());
        self.pending.set_position((start + end + line_end) as u64);
        let line = line.map_err(|_| {
            bad(place(self), "this is not UTF-8, unlike the lines before it; save the file as UTF-8")
        });
        self.number += 1;
        line.map(Some)
    }
}

impl Iterator for Lines {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        self.read().transpose()
    }
}
