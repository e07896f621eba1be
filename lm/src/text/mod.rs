//! Between text and tokens: a model's own tokenizer and chat template.

mod answers;
mod message;
mod stream;
mod template;
mod tojson;

use std::ops::Range;

pub(crate) use answers::Chat;
use answers::Frame;
use hotloop::Result;
pub use message::Message;
use serde_json::{Map, Value};
pub use stream::TextStream;
use template::Template;

use crate::Folder;
use crate::json::{Settings, read_text};

/// A model's tokenizer, with its special tokens and its chat template.
#[derive(derive_more::Debug)]
#[debug("the tokenizer of {model}")]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// For messages.
    pub(crate) model: String,
    end: Option<u32>,
    /// One that does not compile is an error only to those who chat.
    template: Result<Template>,
    frame: Frame,
}

/// Tokens, with the bytes of the text that each stands for. Those that the tokenizer adds stand for none.
pub(crate) struct Spanned {
    pub tokens: Vec<u32>,
    pub spans: Vec<Range<usize>>,
}

/// The special tokens by their keys, such as `eos_token`.
fn special_tokens<'a>(files: impl IntoIterator<Item = &'a Settings>) -> Map<String, Value> {
    let entries = files.into_iter().flat_map(|file| &file.values).filter(|(key, _)| key.ends_with("_token"));
    let text = |value: &Value| value.as_str().or(value["content"].as_str()).map(Value::from);
    entries.filter_map(|(key, value)| Some((key.clone(), text(value)?))).collect()
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and the special tokens and the chat template from the files beside it.
    pub fn read(folder: &Folder) -> Result<Tokenizer> {
        let at = |name| folder.path().join(name);
        let path = at("tokenizer.json");
        if !path.exists() {
            let advice = "transformers' AutoTokenizer writes one in save_pretrained";
            return Err(error!(Data, "{}: there is no tokenizer.json; {advice}", folder.name()));
        }
        let wrong = |cause| error!(Data, "{}: this is not a tokenizer: {cause}", path.display());
        let mut inner: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(wrong)?;
        // A file may have kept these from the last call before it was saved.
        inner.with_padding(None).with_truncation(None).map_err(wrong)?;

        let config = Settings::read_if_there(&at("tokenizer_config.json"))?;
        let specials = special_tokens([&Settings::read_if_there(&at("special_tokens_map.json"))?, &config]);
        let end = match specials.get("eos_token").and_then(Value::as_str) {
            Some(token) => inner.token_to_id(token),
            None => Settings::read_if_there(&at("config.json"))?.ids("eos_token_id")?.first().copied(),
        };
        let template = Template::read(folder, &config, specials);
        let mut tokenizer =
            Tokenizer { inner, model: folder.name().to_owned(), end, template, frame: Frame::default() };
        tokenizer.frame = tokenizer.find_frame().unwrap_or_default();
        Ok(tokenizer)
    }

    /// The tokens of `text`, with those that the tokenizer adds, such as one for the start.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.spanned(text, true)?.tokens)
    }

    /// The tokens of a chat. With `open`, the start of the assistant's turn follows, as a prompt needs.
    pub fn encode_chat(&self, messages: &[Message], open: bool) -> Result<Vec<u32>> {
        Ok(self.spanned(&self.template()?.render(messages, None, open)?, false)?.tokens)
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(|cause| error!(Data, "cannot decode the tokens: {cause}"))
    }

    /// Decodes tokens as they come.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream::new(self)
    }

    /// The token that ends a text, if there is one.
    pub fn end_token(&self) -> Option<u32> {
        self.end
    }

    /// The token that the chat template puts after an answer, if there is one.
    pub fn turn_end_token(&self) -> Option<u32> {
        self.frame.end
    }

    /// The date that the chat template was given, if it has asked for it.
    pub(crate) fn date(&self) -> Option<String> {
        self.template.as_ref().ok()?.date()
    }

    fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(Clone::clone)
    }

    pub(crate) fn spanned(&self, text: &str, add_special: bool) -> Result<Spanned> {
        let encoding =
            self.inner.encode(text, add_special).map_err(|cause| error!(Data, "cannot tokenize: {cause}"))?;
        let spans = encoding.get_offsets().iter().map(|&(start, end)| start..end).collect();
        Ok(Spanned { tokens: encoding.get_ids().to_vec(), spans })
    }

    /// The tokens that [`encode`](Self::encode) adds before and after a text.
    pub(crate) fn added(&self) -> Result<[Vec<u32>; 2]> {
        let Spanned { tokens, spans } = self.spanned("a", true)?;
        let first = spans.iter().position(|span| !span.is_empty()).unwrap_or(spans.len());
        let end = spans.iter().rposition(|span| !span.is_empty()).map_or(first, |last| last + 1);
        Ok([tokens[..first].to_vec(), tokens[end..].to_vec()])
    }
}
