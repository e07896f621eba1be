//! The tokens of a data set, in a temporary file that has no name and goes with the process.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use hotloop::{Error, Result};

/// A token's id, and in the top bit whether predicting it counts in the loss.
#[derive(Clone, Copy)]
pub struct Token(u32);

impl Token {
    pub fn new(id: u32, counts: bool) -> Token {
        Token(id | u32::from(counts) << 31)
    }

    pub fn id(self) -> i32 {
        (self.0 & !(1 << 31)) as i32
    }

    pub fn counts(self) -> bool {
        self.0 >> 31 == 1
    }
}

#[derive(Debug)]
pub struct Store {
    file: Mutex<File>,
    len: u64,
    checksum: u32,
}

fn failed(cause: io::Error) -> Error {
    error!(
        Io,
        "the tokens' temporary file in {}: {cause}; TMPDIR sets the folder",
        std::env::temp_dir().display()
    )
}

impl Store {
    pub fn new() -> Result<Store> {
        Ok(Store { file: Mutex::new(tempfile::tempfile().map_err(failed)?), len: 0, checksum: 0 })
    }

    /// The number of tokens.
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn checksum(&self) -> u32 {
        self.checksum
    }

    /// Nothing is read until all is appended.
    pub fn append(&mut self, tokens: &[Token]) -> Result<()> {
        let bytes = Vec::from_iter(tokens.iter().flat_map(|token| token.0.to_le_bytes()));
        (self.len, self.checksum) =
            (self.len + tokens.len() as u64, crc32c::crc32c_append(self.checksum, &bytes));
        self.file.get_mut().unwrap_or_else(PoisonError::into_inner).write_all(&bytes).map_err(failed)
    }

    pub fn read(&self, start: u64, len: usize) -> Result<Vec<Token>> {
        let (mut file, mut bytes) =
            (self.file.lock().unwrap_or_else(PoisonError::into_inner), vec![0; 4 * len]);
        file.seek(SeekFrom::Start(4 * start)).and_then(|_| file.read_exact(&mut bytes)).map_err(failed)?;
        Ok(bytes.as_chunks().0.iter().map(|&word| Token(u32::from_le_bytes(word))).collect())
    }
}
