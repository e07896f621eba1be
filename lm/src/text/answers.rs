//! Which tokens of a chat are the assistant's.
//!
//! Few templates say so, and many write a turn differently once another follows it, so the renderings of a chat's
//! beginnings do not tell either. An answer is found by rendering the whole chat with a mark in its place.

use std::ops::Range;

use hotloop::Result;
use serde_json::Value;

use super::{Message, Spanned, Tokenizer};

/// Characters for private use, which no template's filter changes.
const MARK: &str = "\u{E000}\u{F8FF}\u{E000}";

/// What a template puts around an answer's content.
#[derive(Default)]
pub(super) struct Frame {
    /// What lies between the prompt and the content, such as a space.
    lead: String,
    /// The added token that follows the content, with at most white space between.
    pub end: Option<u32>,
}

/// A chat as it is learned.
pub(crate) struct Chat {
    pub tokens: Vec<u32>,
    /// For each token, whether it belongs to an answer or ends one.
    pub counts: Vec<bool>,
    /// Whether there are tools that the template shows nowhere.
    pub drops_tools: bool,
}

impl Tokenizer {
    pub(super) fn find_frame(&self) -> Option<Frame> {
        let (template, chat) =
            (self.template().ok()?, [Message::new("user", "a"), Message::new("assistant", MARK)]);
        let (prompt, text) =
            (template.render(&chat[..1], None, true).ok()?, template.render(&chat, None, false).ok()?);
        let (before, after) = text.rsplit_once(MARK)?;
        let added = self.inner.get_added_tokens_decoder();
        let found = added.iter().filter(|(_, token)| after.trim_start().starts_with(&token.content));
        let end = found.max_by_key(|(_, token)| token.content.len()).map(|(&id, _)| id);
        Some(Frame { lead: before.strip_prefix(&prompt).unwrap_or_default().to_owned(), end })
    }

    /// The bytes of `text`, which is the rendered chat, from the start of the turn `index` to the end of its content.
    fn answer(
        &self,
        text: &str,
        messages: &[Message],
        tools: Option<&Value>,
        index: usize,
    ) -> Result<Range<usize>> {
        let (template, mut marked) = (self.template()?, messages.to_vec());
        marked[index] = marked[index].clone().with_content(MARK.to_owned());
        let marked = template.render(&marked, tools, false)?;
        let around = marked.split_once(MARK);
        // What the model is prompted with, if the chat goes on from there.
        let prompt =
            template.render(&messages[..index], tools, true).ok().filter(|prompt| text.starts_with(prompt));
        let before = around.map(|(before, _)| before).filter(|before| text.starts_with(before));
        let before = before.map(|before| before.strip_suffix(&self.frame.lead).unwrap_or(before));
        let start = prompt.as_deref().into_iter().chain(before).map(str::len).min();
        let Some(start) = start.or_else(|| self.start_of_call(text, messages, tools, index)) else {
            return Err(error!(Data, "the chat template does not show where message {} begins", index + 1));
        };
        let end = around.and_then(|(_, after)| text.strip_suffix(after)).map_or(start, str::len);
        Ok(start..end.max(start))
    }

    /// Some templates ignore the content of a turn that calls a tool. Then a plain answer takes the place of all up to the
    /// user's next turn.
    fn start_of_call(
        &self,
        text: &str,
        messages: &[Message],
        tools: Option<&Value>,
        index: usize,
    ) -> Option<usize> {
        let later = messages[index..].iter().skip_while(|own| !own.is_users()).cloned();
        let plain = messages[..index].iter().cloned().chain([Message::new("assistant", MARK)]).chain(later);
        let plain = self.template().ok()?.render(&Vec::from_iter(plain), tools, false).ok()?;
        let (before, _) = plain.split_once(MARK)?;
        let before = before.strip_suffix(&self.frame.lead).unwrap_or(before);
        text.starts_with(before).then_some(before.len())
    }

    /// A call that `text` lacks would be learned as an empty answer.
    fn check_calls(
        &self,
        text: &str,
        messages: &[Message],
        tools: Option<&Value>,
        index: usize,
    ) -> Result<()> {
        let Some(plain) = messages[index].without_calls() else { return Ok(()) };
        let plain = [&messages[..index], &[plain], &messages[index + 1..]].concat();
        if self.template()?.render(&plain, tools, false).is_ok_and(|plain| plain == text) {
            let advice = "write the calls into its content, or take a model that was made for tools";
            return Err(error!(
                Data,
                "the chat template leaves out the tool_calls of message {}; {advice}",
                index + 1
            ));
        }
        Ok(())
    }

    pub(crate) fn encode_answers(&self, messages: &[Message], tools: Option<&Value>) -> Result<Chat> {
        let text = self.template()?.render(messages, tools, false)?;
        let Spanned { tokens, spans } = self.spanned(&text, false)?;
        let mut counts = vec![false; tokens.len()];
        // A turn that calls a tool may have an end token of its own.
        let is_end = |token: &u32| Some(*token) == self.frame.end || Some(*token) == self.end;
        let turns = Vec::from_iter((0..messages.len()).filter(|&index| messages[index].is_answer()));
        for index in turns {
            self.check_calls(&text, messages, tools, index)?;
            let answer = self.answer(&text, messages, tools, index)?;
            let first = spans.partition_point(|span| span.end <= answer.start);
            let after = spans.partition_point(|span| span.start < answer.end).max(first);
            let closing = self.frame.end.and_then(|_| tokens[after..].iter().position(is_end));
            counts[first..closing.map_or(after, |closing| after + closing + 1)].fill(true);
        }
        let drops_tools = tools.is_some_and(|tools| tools.get(0).is_some())
            && self.template()?.render(messages, None, false).is_ok_and(|bare| bare == text);
        Ok(Chat { tokens, counts, drops_tools })
    }
}
