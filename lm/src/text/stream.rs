//! Decoding tokens as they are sampled.

use hotloop::Result;

use super::Tokenizer;

/// Turns tokens into text one at a time. The pieces add up to [`Tokenizer::decode`] of all.
#[derive(derive_more::Debug)]
#[debug("a stream of {} tokens", tokens.len())]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    tokens: Vec<u32>,
    /// How many of those have been decoded, and the bytes of text that have been returned.
    decoded: usize,
    given: usize,
    /// What `tokenizers` keeps between steps: the latest tokens, and the text and the count of those that it has returned.
    context: (Vec<u32>, String, usize),
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> TextStream<'a> {
        TextStream { tokenizer, tokens: Vec::new(), decoded: 0, given: 0, context: Default::default() }
    }

    /// The text that `token` adds. It is empty while a character is unfinished.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        // One invalid byte spoils a whole run of byte tokens, such as `<0x0A>`. A token with no text does not end the run.
        let inner = &self.tokenizer.inner;
        let waits =
            |name: String| name.starts_with("<0x") || inner.get_added_vocabulary().is_special_token(&name);
        if inner.id_to_token(token).is_none_or(waits) {
            return Ok(String::new());
        }
        let new = self.tokens[std::mem::replace(&mut self.decoded, self.tokens.len())..].to_vec();
        let (ids, prefix, count) = &mut self.context;
        let piece = tokenizers::step_decode_stream(inner, new, true, ids, prefix, count)
            .map_err(|cause| error!(Data, "cannot decode the tokens: {cause}"))?;
        Ok(piece.inspect(|piece| self.given += piece.len()).unwrap_or_default())
    }

    /// What has been held back.
    pub fn finish(self) -> Result<String> {
        Ok(self.tokenizer.decode(&self.tokens)?.get(self.given..).unwrap_or_default().to_owned())
    }
}
