//! One long sequence of tokens, cut into windows for a language model.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::read::file::{Bytes, Input, LARGE, default_limit};
use super::{Batches, Loader, read};
use crate::{DType, Device, Result, Tensor};

/// Text as bytes, or the numbers that a tokenizer made of it. Clones share the memory.
#[derive(Clone, derive_more::Debug)]
#[debug("{} tokens of type {dtype}", self.len())]
pub struct Tokens {
    bytes: Arc<Bytes>,
    dtype: DType,
    /// The part of the bytes that holds this sequence.
    range: Range<usize>,
}

impl Tokens {
    /// How many tokens are worth uploading in one copy.
    pub(super) const CUT_AT_ONCE: usize = 1 << 17;

    /// Reads a file of tokens, gzipped or not: llm.c's format or a `.npy` array, which are known by their headers;
    /// nanoGPT's raw little-endian u16, if the name ends in `.bin`; and otherwise text. Each byte of a text is a
    /// token, once that is UTF-8 with `\n` line ends.
    ///
    /// A file of over 64 MiB that needs no unpacking or converting is mapped into memory, and a loader
    /// gives an error if it changes.
    ///
    /// # Encodings
    ///
    /// Text may be UTF-8, UTF-16 with a byte-order mark, or a legacy code page. Spaces, blank lines and accents are not
    /// normalised. Text or wider integers in a `.bin` file are refused.
    ///
    /// - Without a byte-order mark, the encoding is guessed from 4 KiB around the first non-ASCII byte. The guess
    ///   favours Windows-1252, so a few Polish, Czech or Turkish words are misread as that.
    /// - A warning names any guess but UTF-8, and the first byte that is not UTF-8.
    /// - Invalid bytes in text that is taken for UTF-8 become U+FFFD, with a warning that locates the first.
    pub fn read(path: impl AsRef<Path>) -> Result<Tokens> {
        let limit = default_limit();
        let (bytes, start, dtype) = read::tokens::parse(Input::map(path.as_ref(), limit)?, limit)?;
        Ok(Tokens { range: start..bytes.len(), bytes: Arc::new(bytes), dtype })
    }

    /// A sequence of these tokens, each below 2^31.
    pub fn from_ids(ids: &[u32]) -> Tokens {
        Tokens {
            bytes: Arc::new(Bytes::Owned(ids.iter().flat_map(|id| id.to_le_bytes()).collect())),
            dtype: DType::I32,
            range: 0..4 * ids.len(),
        }
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.range.len() / self.dtype.size()
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The position and value of the first token that a vocabulary of this size does not have.
    ///
    /// Only the first 64 MiB are searched, so that a mapped file stays unread. An embedding reports any later one.
    pub fn first_outside(&self, vocabulary: usize) -> Option<(usize, i64)> {
        let (size, all) = (self.dtype.size(), &self.bytes[self.range.clone()]);
        let spare = if matches!(self.dtype, DType::U8 | DType::U16) { 0 } else { 64 - 8 * size };
        let value =
            |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | i64::from(byte)) << spare >> spare;
        let tokens = all[..all.len().min(LARGE)].chunks_exact(size).map(value);
        tokens.enumerate().find(|&(_, token)| token as u64 >= vocabulary as u64)
    }

    /// The first nine tenths to train on, and the last tenth to hold out.
    pub fn hold_out(&self) -> (Tokens, Tokens) {
        let middle = self.range.start + (self.len() - self.len().div_ceil(10)) * self.dtype.size();
        (
            Tokens { range: self.range.start..middle, ..self.clone() },
            Tokens { range: middle..self.range.end, ..self.clone() },
        )
    }

    /// `[inputs, targets]` batches on the worker's device, each `[size, context]`, that go through the sequence
    /// once. The targets are the inputs one token on, so the windows have `context + 1` tokens and overlap by one.
    ///
    /// Only whole windows are used, unless there is none: then one shorter window is. The last batch may be short.
    /// To train, see [`Loader::from_tokens`].
    #[track_caller]
    pub fn batches(&self, size: usize, context: usize) -> Batches {
        Batches::new(Loader::from_tokens(self, size, context).map(Loader::in_order))
    }

    /// The `[inputs, targets]` of the windows that begin at `starts`.
    pub(super) fn windows(&self, starts: &[usize], context: usize, device: Device) -> Result<[Tensor; 2]> {
        let (size, all) = (self.dtype.size(), &self.bytes[self.range.clone()]);
        let cut = |shift: usize| {
            let mut bytes = super::with_room(starts.len().saturating_mul(context * size))?;
            for start in starts {
                bytes.extend_from_slice(&all[(start + shift) * size..][..context * size]);
            }
            Tensor::from_bytes(&bytes, self.dtype, [starts.len(), context], device)
        };
        self.check_unchanged()?;
        let windows = [cut(0)?, cut(1)?];
        self.check_unchanged().map(|()| windows)
    }

    fn check_unchanged(&self) -> Result<()> {
        if let Bytes::Mapped(file) = &*self.bytes { file.check() } else { Ok(()) }
    }

    /// The number and type of the tokens, and a checksum: of a long sequence, only that of some pages.
    pub(super) fn fingerprint(&self) -> Result<String> {
        self.check_unchanged()?;
        let (all, mut checksum) = (&self.bytes[self.range.clone()], flate2::Crc::new());
        if all.len() <= LARGE {
            checksum.update(all);
        } else {
            (0..256).for_each(|page| checksum.update(&all[(all.len() - 4096) / 255 * page..][..4096]));
        }
        Ok(format!("{self:?} with checksum {:08x}", checksum.sum()))
    }
}
