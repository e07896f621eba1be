//! One line of JSON: a chat, a text, or a prompt with its completion.

use hotloop::Result;
use serde_json::{Map, Value};

use super::store::Token;
use crate::error::listed;
use crate::text::{Chat, Spanned};
use crate::{Message, Tokenizer};

pub struct Record {
    pub tokens: Vec<Token>,
    /// The keys that were not read.
    pub unused: Vec<String>,
}

fn text(fields: &mut Map<String, Value>, key: &str) -> Result<String> {
    match fields.shift_remove(key) {
        Some(Value::String(text)) => Ok(text),
        Some(Value::Array(_)) => {
            Err(error!(Data, "{key} is a list, not text; the key for a chat is messages"))
        }
        _ => Err(error!(Data, "{key} is missing, or is not text")),
    }
}

/// A table cannot hold tools of differing forms, so data sets often have the list's JSON as text.
fn tools(fields: &Map<String, Value>) -> Result<Option<Value>> {
    let tools = match fields.get("tools") {
        None => return Ok(None),
        Some(Value::String(text)) if text.trim().is_empty() => return Ok(None),
        Some(Value::String(text)) => serde_json::from_str(text).ok(),
        Some(tools) => Some(tools.clone()),
    };
    tools
        .filter(Value::is_array)
        .map(Some)
        .ok_or_else(|| error!(Data, "tools is not a list, nor the JSON of one"))
}

/// Takes the `tools` out of `fields`, unless the template has no use for them.
fn chat(messages: &Value, fields: &mut Map<String, Value>, tokenizer: &Tokenizer) -> Result<Vec<Token>> {
    let messages = messages.as_array().ok_or_else(|| error!(Data, "messages is not a list"))?;
    let parse =
        |(index, own)| Message::parse(own).map_err(|cause| error!(Data, "message {}: {cause}", index + 1));
    let messages = messages.iter().enumerate().map(parse).collect::<Result<Vec<_>>>()?;
    if !messages.iter().any(Message::is_answer) {
        return Err(error!(Data, "the chat has no turn of the assistant to learn from"));
    }
    let Chat { tokens, counts, drops_tools } =
        tokenizer.encode_answers(&messages, tools(fields)?.as_ref())?;
    if !drops_tools {
        fields.shift_remove("tools");
    }
    Ok(tokens.into_iter().zip(counts).map(|(id, counts)| Token::new(id, counts)).collect())
}

/// The two are tokenized as one text. A token that reaches into the completion counts.
fn completion(prompt: &str, completion: &str, tokenizer: &Tokenizer) -> Result<Vec<Token>> {
    let end = tokenizer
        .end_token()
        .ok_or_else(|| error!(Data, "{} has no eos_token to end a completion with", tokenizer.model))?;
    let Spanned { mut tokens, spans } = tokenizer.spanned(&[prompt, completion].concat(), true)?;
    let mut first = spans.iter().position(|span| span.end > prompt.len()).unwrap_or(tokens.len());
    if tokens.last() != Some(&end) {
        tokens.push(end);
    }
    first = first.min(tokens.len() - 1);
    Ok(tokens.into_iter().enumerate().map(|(index, id)| Token::new(id, index >= first)).collect())
}

impl Record {
    pub fn parse(line: &str, tokenizer: &Tokenizer) -> Result<Record> {
        // Files that were joined keep the byte-order mark of each.
        let json = serde_json::from_str(line.trim_end().trim_start_matches('\u{FEFF}')).map_err(|cause| {
            let reason = cause.to_string().replace(" at line 1 column", " at column");
            error!(Data, "this is not JSON: {reason}; each line must hold one whole record")
        })?;
        let Value::Object(mut fields) = json else {
            return Err(error!(Data, "this is not a JSON object; each line must hold one record"));
        };
        fields.retain(|_, value| !value.is_null());
        let tokens = if let Some(messages) = fields.shift_remove("messages") {
            chat(&messages, &mut fields, tokenizer)?
        } else if fields.contains_key("completion") {
            completion(&text(&mut fields, "prompt")?, &text(&mut fields, "completion")?, tokenizer)?
        } else if fields.contains_key("text") {
            tokenizer
                .encode(&text(&mut fields, "text")?)?
                .into_iter()
                .map(|id| Token::new(id, true))
                .collect()
        } else {
            let found = if fields.is_empty() { "nothing".to_owned() } else { listed(fields.keys()) };
            return Err(error!(Data, "expected messages, text, or prompt and completion; found {found}"));
        };
        Ok(Record { tokens, unused: fields.into_iter().map(|(key, _)| key).collect() })
    }
}
