//! Packing documents into rows of one length.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use hotloop::data::Source;
use hotloop::{Result, Tensor};

use super::Documents;
use super::store::Store;
use crate::IGNORED;

/// Tokens of the store that lie together in a row. One more follows them, which is the last one's label.
#[derive(Clone, Copy)]
struct Piece {
    start: u64,
    len: usize,
    row: usize,
}

/// Documents packed into rows: a [`Source`] of `[tokens, labels, positions]`, each `[rows, context]`.
///
/// Positions start again at each document. A label is the next token, or [`IGNORED`] where that does not count and in
/// the padding at a row's end.
#[derive(Clone, derive_more::Debug)]
#[debug("{} rows of {context} tokens", self.count())]
pub struct Rows {
    store: Arc<Store>,
    context: usize,
    /// In the order of their rows.
    pieces: Arc<Vec<Piece>>,
    date: Option<String>,
}

/// Best-fit decreasing: each piece, longest first, goes to the fullest row that has room for it.
fn place(pieces: &mut [Piece], context: usize) {
    pieces.sort_by_key(|piece| Reverse(piece.len));
    let (mut open, mut rows) = (BTreeSet::<(usize, usize)>::new(), 0..);
    for piece in pieces.iter_mut() {
        let best = open.range((piece.len, 0)..).next().copied().inspect(|best| _ = open.remove(best));
        let (room, row) = best.unwrap_or_else(|| (context, rows.next().unwrap_or_default()));
        piece.row = row;
        open.extend((room > piece.len).then(|| (room - piece.len, row)));
    }
    pieces.sort_by_key(|piece| piece.row);
}

impl Documents {
    /// Packs the documents into rows of `context` tokens.
    ///
    /// A longer document goes on in further pieces, which do not see the ones before. A warning tells how many records
    /// that happens to. Every token that counts is still a label once.
    pub fn pack(&self, context: usize) -> Result<Rows> {
        ensure!(context > 0, "the context is 0");
        let mut pieces = Vec::new();
        for document in &self.list {
            let inputs = document.len - 1;
            for offset in (0..inputs).step_by(context) {
                let piece = Piece {
                    start: document.start + offset as u64,
                    len: context.min(inputs - offset),
                    row: 0,
                };
                // A record's last piece has a label that counts, and so has each of a plain text.
                let is_sure = document.line == 0 || offset + piece.len == inputs;
                if is_sure || self.store.read(piece.start + 1, piece.len)?.iter().any(|token| token.counts())
                {
                    pieces.push(piece);
                }
            }
        }
        let mut long = self.list.iter().filter(|document| document.line > 0 && document.len - 1 > context);
        if let Some(first) = long.next() {
            log::warn!(
                "{}: {} of {} records are longer than the context of {context}, the first on line {}; each goes on in \
                 pieces that do not see its start. The longest needs a context of {}",
                self.name,
                long.count() + 1,
                self.count(),
                first.line,
                self.longest()
            );
        }
        place(&mut pieces, context);
        Ok(Rows { store: self.store.clone(), context, pieces: Arc::new(pieces), date: self.date.clone() })
    }
}

impl Rows {
    /// How many rows there are.
    pub fn count(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.row + 1)
    }

    /// The tokens of all rows, without the padding.
    pub fn tokens(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.len as u64).sum()
    }
}

impl Source<3> for Rows {
    fn samples(&self) -> usize {
        self.count()
    }

    fn batch(&self, rows: &[usize]) -> Result<[Tensor; 3], Box<dyn std::error::Error + Send + Sync>> {
        let (mut tokens, mut labels, mut positions) =
            (Vec::<i32>::new(), Vec::<i64>::new(), Vec::<i32>::new());
        for (index, &row) in rows.iter().enumerate() {
            let first = self.pieces.partition_point(|piece| piece.row < row);
            for piece in self.pieces[first..].iter().take_while(|piece| piece.row == row) {
                let own = self.store.read(piece.start, piece.len + 1)?;
                tokens.extend(own[..piece.len].iter().map(|token| token.id()));
                labels.extend(
                    own[1..].iter().map(|token| if token.counts() { token.id().into() } else { IGNORED }),
                );
                positions.extend(0..piece.len as i32);
            }
            // The padding is a document of its own.
            let end = (index + 1) * self.context;
            positions.extend(0..(end - tokens.len()) as i32);
            tokens.resize(end, 0);
            labels.resize(end, IGNORED);
        }
        let shape = [rows.len(), self.context];
        Ok([
            Tensor::from_slice(&tokens, shape)?,
            Tensor::from_slice(&labels, shape)?,
            Tensor::from_slice(&positions, shape)?,
        ])
    }

    fn fingerprint(&self) -> String {
        let places = self.pieces.iter().flat_map(|piece| [piece.start, piece.len as u64]);
        let checksum = places
            .fold(self.store.checksum(), |sum, number| crc32c::crc32c_append(sum, &number.to_le_bytes()));
        let date = self.date.as_ref().map(|date| format!(", dated {date} unless SOURCE_DATE_EPOCH is set"));
        format!(
            "{} tokens in rows of {} ({checksum:08x}){}",
            self.tokens(),
            self.context,
            date.unwrap_or_default()
        )
    }
}
