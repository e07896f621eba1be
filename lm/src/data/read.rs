//! Tokenizing a file on all cores, a few megabytes at a time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use hotloop::data::Lines;
use hotloop::{Error, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use super::Document;
use super::record::Record;
use super::store::{Store, Token};
use crate::Tokenizer;
use crate::error::listed;
use crate::text::Spanned;

/// The bytes of text that are shared out among the cores at once.
const BATCH: usize = 4 << 20;
/// A plain text is tokenized in windows of this many bytes. Each sees a margin of its neighbours, so that the tokens at
/// its edges are those of the whole text.
const WINDOW: usize = 32 << 10;
const MARGIN: usize = 1 << 10;

/// A file's lines, with their numbers and a progress bar.
struct Input {
    name: String,
    lines: Lines,
    /// Read, and not yet tokenized.
    batch: Vec<(u64, String)>,
    bar: ProgressBar,
}

impl Input {
    /// Reads the next batch, which is empty only at the end.
    fn advance(&mut self) -> Result<()> {
        self.lines.progress().into_iter().for_each(|[done, _]| self.bar.set_position(done));
        self.batch.clear();
        let mut bytes = 0;
        while bytes < BATCH
            && let Some(line) = self.lines.next().transpose()?
        {
            // Each line also costs its place in the lists.
            bytes += line.len() + 32;
            self.batch.push((self.lines.number(), line));
        }
        Ok(())
    }

    /// Whether the file holds records. A form that would pass for text by mistake is an error.
    fn has_records(&self) -> Result<bool> {
        let name = self.name.to_lowercase();
        let extension = name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, extension)| extension);
        let start =
            self.batch.iter().flat_map(|(_, line)| line.chars()).filter(|letter| !letter.is_whitespace());
        let start = String::from_iter(start.take(14)).to_lowercase();
        let refusal = if start.starts_with("[{\"") {
            "this is a JSON array; write one record on each line, as `jq -c '.[]'` does"
        } else if start == "<!doctypehtml>" && extension != "txt" && extension != "html" {
            "this is an HTML page, as a failed download leaves"
        } else if start.starts_with("{\"") || matches!(extension, "json" | "jsonl" | "ndjson") {
            return Ok(true);
        } else if matches!(extension, "csv" | "tsv") {
            "this is a table; give JSON lines, or name it .txt to learn it as plain text"
        } else {
            return Ok(false);
        };
        Err(error!(Data, "{}: {refusal}", self.name))
    }
}

fn records(input: &mut Input, tokenizer: &Tokenizer, store: &mut Store) -> Result<Vec<Document>> {
    let (mut documents, mut unused, mut empty) = (Vec::new(), BTreeSet::new(), (0, 0));
    while !input.batch.is_empty() {
        let lines = input.batch.par_iter().filter(|(_, line)| !line.trim().is_empty());
        let parsed: Vec<_> = lines.map(|(number, line)| (*number, Record::parse(line, tokenizer))).collect();
        let mut tokens = Vec::new();
        for (line, record) in parsed {
            let record = record
                .map_err(|cause| Error::new(cause.kind(), format!("{}, line {line}: {cause}", input.name)))?;
            unused.extend(record.unused.into_iter().take(100usize.saturating_sub(unused.len())));
            // Nothing predicts the first token, and what follows the last that counts changes no loss.
            match record.tokens.iter().rposition(|token| token.counts()).filter(|&last| last > 0) {
                Some(last) => {
                    documents.push(Document {
                        start: store.len() + tokens.len() as u64,
                        len: last + 1,
                        line,
                    });
                    tokens.extend(&record.tokens[..=last]);
                }
                None => empty = (empty.0 + 1, if empty.0 == 0 { line } else { empty.1 }),
            }
        }
        store.append(&tokens)?;
        input.advance()?;
    }
    input.bar.finish_and_clear();
    if !unused.is_empty() {
        log::warn!("{}: these keys of the records are not used: {}", input.name, listed(unused));
    }
    if let (count @ 1.., line) = empty {
        log::warn!(
            "{}: left out {count} records with no token to predict, the first on line {line}",
            input.name
        );
    }
    Ok(documents)
}

/// The tokens of `text` that begin within `window`.
fn tokens_in(text: &str, window: Range<usize>, tokenizer: &Tokenizer) -> Result<Vec<Token>> {
    let from = text.floor_char_boundary(window.start.saturating_sub(MARGIN));
    let Spanned { tokens, spans } =
        tokenizer.spanned(&text[from..text.ceil_char_boundary(window.end + MARGIN)], false)?;
    let window = window.start..if window.end == text.len() { usize::MAX } else { window.end };
    let own = tokens.into_iter().zip(spans).filter(|(_, span)| window.contains(&(from + span.start)));
    Ok(own.map(|(id, _)| Token::new(id, true)).collect())
}

fn plain_text(input: &mut Input, tokenizer: &Tokenizer, store: &mut Store) -> Result<Vec<Document>> {
    let [before, after] =
        tokenizer.added()?.map(|ids| Vec::from_iter(ids.into_iter().map(|id| Token::new(id, true))));
    store.append(&before)?;
    // The tokens of `text` up to `done` are stored.
    let (mut text, mut done) = (String::new(), 0);
    while !input.batch.is_empty() {
        text.extend(input.batch.iter().map(|(_, line)| &**line));
        input.advance()?;
        let end =
            if input.batch.is_empty() { text.len() } else { text.len().saturating_sub(MARGIN).max(done) };
        let starts = Vec::from_iter((done..end).step_by(WINDOW));
        for starts in starts.chunks(BATCH / WINDOW) {
            let windows =
                starts.par_iter().map(|&start| tokens_in(&text, start..end.min(start + WINDOW), tokenizer));
            store.append(&windows.collect::<Result<Vec<_>>>()?.concat())?;
        }
        let spent = text.floor_char_boundary(end.saturating_sub(MARGIN));
        text.drain(..spent);
        done = end - spent;
    }
    store.append(&after)?;
    Ok(Vec::from_iter((store.len() > 1).then(|| Document { start: 0, len: store.len() as usize, line: 0 })))
}

/// Fills `store` from the file at `path`.
pub(super) fn read(path: &Path, tokenizer: &Tokenizer, store: &mut Store) -> Result<Vec<Document>> {
    let lines = Lines::open(path)?;
    let style = ProgressStyle::with_template("{bar:24} {bytes}/{total_bytes} tokenized, {eta} left");
    let bar = lines.progress().map_or_else(ProgressBar::hidden, |[_, len]| ProgressBar::new(len));
    let bar = bar
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear);
    let mut input = Input { name: path.display().to_string(), lines, batch: Vec::new(), bar };
    input.advance()?;
    if input.has_records()? {
        records(&mut input, tokenizer, store)
    } else {
        plain_text(&mut input, tokenizer, store)
    }
}
