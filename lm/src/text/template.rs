//! A chat template: Jinja, with the settings, functions and variables that `transformers` gives it.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use chrono::{DateTime, FixedOffset, Local};
use hotloop::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::Message;
use crate::Folder;
use crate::json::{Settings, read_text};

const PLAIN: &str = "default";
/// A model may have a second template, for chats with tools.
const WITH_TOOLS: &str = "tool_use";

pub(super) struct Template {
    environment: Environment<'static>,
    now: DateTime<FixedOffset>,
    is_dated: Arc<AtomicBool>,
}

/// The present, or the moment that `SOURCE_DATE_EPOCH` puts in its place.
fn now() -> Result<DateTime<FixedOffset>> {
    let Ok(seconds) = std::env::var("SOURCE_DATE_EPOCH") else { return Ok(Local::now().fixed_offset()) };
    let moment = seconds.parse().ok().and_then(|seconds| DateTime::from_timestamp(seconds, 0));
    Ok(moment
        .ok_or_else(|| error!(Invalid, "SOURCE_DATE_EPOCH is {seconds:?}, not seconds since 1970"))?
        .fixed_offset())
}

/// `transformers` has a `generation` block, which marks an answer and prints what it holds.
fn without_generation_blocks(source: &str) -> String {
    let plain = |tag: &str| match tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+', ' ']))
    {
        Some("generation") => tag.replacen("generation", "if true", 1),
        Some("endgeneration") => tag.replacen("endgeneration", "endif", 1),
        _ => tag.to_owned(),
    };
    Vec::from_iter(source.split("{%").map(plain)).join("{%")
}

/// The templates by their names.
fn sources(folder: &Folder, config: &Settings) -> Result<Vec<(String, String)>> {
    let file = folder.path().join("chat_template.jinja");
    if file.exists() {
        return Ok(vec![(PLAIN.to_owned(), read_text(&file)?)]);
    }
    let named =
        |entry: &Value| Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()));
    Ok(match config.get("chat_template")? {
        Some(Value::String(source)) => vec![(PLAIN.to_owned(), source)],
        Some(Value::Array(entries)) => entries.iter().filter_map(named).collect(),
        _ => Vec::new(),
    })
}

impl Template {
    /// `specials` become variables.
    pub fn read(folder: &Folder, config: &Settings, specials: Map<String, Value>) -> Result<Template> {
        let sources = sources(folder, config)?;
        if sources.iter().all(|(name, _)| name != PLAIN) {
            let advice =
                "take its instruction-tuned version, give it a chat_template.jinja, or use plain text";
            return Err(error!(Data, "{} has no chat template; {advice}", folder.name()));
        }
        let wrong =
            |cause: Error| error!(Data, "{}: the chat template cannot be read: {cause}", folder.name());
        let (mut environment, now, is_dated) = (Environment::new(), now()?, Arc::<AtomicBool>::default());
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(wrong)?,
        );
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", super::tojson::filter);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        let dated = is_dated.clone();
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            dated.store(true, Ordering::Relaxed);
            write!(text, "{}", now.format(format)).map(|()| text).map_err(Error::from)
        });
        specials.into_iter().for_each(|(name, token)| environment.add_global(name, Serde(token)));
        for (name, source) in sources.into_iter().filter(|(name, _)| [PLAIN, WITH_TOOLS].contains(&&**name)) {
            environment.add_template_owned(name, without_generation_blocks(&source)).map_err(wrong)?;
        }
        Ok(Template { environment, now, is_dated })
    }

    /// The date, if a template has asked for it.
    pub fn date(&self) -> Option<String> {
        self.is_dated.load(Ordering::Relaxed).then(|| self.now.date_naive().to_string())
    }

    /// With `open`, the start of the assistant's turn follows the messages.
    pub fn render(&self, messages: &[Message], tools: Option<&Value>, open: bool) -> Result<String> {
        let variables = minijinja::context! {
            messages => Serde(Vec::from_iter(messages.iter().map(|message| &message.0))),
            tools => Serde(tools),
            documents => (),
            add_generation_prompt => open,
        };
        let special = tools.and_then(|_| self.environment.get_template(WITH_TOOLS).ok());
        let template = special.map_or_else(|| self.environment.get_template(PLAIN), Ok);
        template.and_then(|template| template.render(variables)).map_err(|cause| {
            error!(
                Data,
                "the chat template fails: {}",
                cause.detail().map_or(cause.to_string(), str::to_owned)
            )
        })
    }
}
