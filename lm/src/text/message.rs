//! One turn of a chat.

use hotloop::Result;
use serde_json::{Map, Value};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

/// One turn of a chat: a role, its text, and whatever else a template may read.
#[derive(Clone, Debug, PartialEq)]
pub struct Message(pub(super) Map<String, Value>);

impl Message {
    /// A turn of `role`, such as `system`, `user` or `assistant`.
    pub fn new(role: &str, content: &str) -> Message {
        Message(Map::from_iter([("role".to_owned(), role.into()), ("content".to_owned(), content.into())]))
    }

    /// From an entry of a record's `messages`.
    pub(crate) fn parse(value: &Value) -> Result<Message> {
        let (Some(fields), Some(role)) = (value.as_object(), value["role"].as_str()) else {
            return Err(error!(Data, "expected an object with a role and a content"));
        };
        if !ROLES.contains(&role) {
            return Err(error!(Data, "the role is {role:?}, and not one of {}", ROLES.join(", ")));
        }
        let weight = &value["weight"];
        if !(weight.is_null() || matches!(weight.as_f64(), Some(0.0 | 1.0))) {
            return Err(error!(Data, "the weight is {weight}, and not the number 0 or 1"));
        }
        if !(value["tool_calls"].is_null() || value["tool_calls"].is_array()) {
            return Err(error!(Data, "tool_calls is not a list"));
        }
        let content = match &value["content"] {
            Value::String(text) => text.clone(),
            Value::Null if value["tool_calls"].is_array() => String::new(),
            Value::Array(parts) => parts
                .iter()
                .map(|part| {
                    part["text"].as_str().ok_or_else(|| error!(Data, "a part of the content is not text"))
                })
                .collect::<Result<_>>()?,
            _ => return Err(error!(Data, "the content is missing, or is not text")),
        };
        // Tables give every message all keys, with null or an empty list where it has none. Templates ask only whether a key is there.
        let given = fields
            .iter()
            .filter(|(_, value)| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()))
            .map(|(key, value)| (key.clone(), value.clone()));
        Ok(Message(given.collect()).with_content(content))
    }

    pub(super) fn with_content(mut self, content: String) -> Message {
        self.0.insert("content".to_owned(), content.into());
        self
    }

    /// The same turn with none of its calls of tools, if it has any.
    pub(super) fn without_calls(&self) -> Option<Message> {
        let mut fields = self.0.clone();
        fields.shift_remove("tool_calls").map(|_| Message(fields))
    }

    pub(super) fn is_users(&self) -> bool {
        self.0["role"] == "user"
    }

    /// Whether the turn counts in the loss. A `weight` of 0 leaves an answer out.
    pub(crate) fn is_answer(&self) -> bool {
        self.0["role"] == "assistant" && self.0.get("weight").and_then(Value::as_f64) != Some(0.0)
    }
}
