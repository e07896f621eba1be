//! The `tojson` filter of chat templates, which spaces its text as Python's `json.dumps` does.

use std::io::{self, Write};

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

/// One line, with what goes between items, and between a key and its value.
struct Separators(String, String);

impl Formatter for Separators {
    fn begin_array_value<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { writer.write_all(self.0.as_bytes()) }
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.1.as_bytes())
    }
}

pub fn filter(value: Value, options: Kwargs) -> Result<String, Error> {
    let failed =
        |cause: serde_json::Error| Error::new(ErrorKind::InvalidOperation, format!("tojson: {cause}"));
    let (mut json, mut bytes) = (serde_json::to_value(&value).map_err(failed)?, Vec::new());
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let written = match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = " ".repeat(indent.min(64));
            json.serialize(&mut Serializer::with_formatter(
                &mut bytes,
                PrettyFormatter::with_indent(indent.as_bytes()),
            ))
        }
        None => {
            let given = options.get::<Option<Serde<(String, String)>>>("separators")?;
            let (item, key) = given.map_or((", ".to_owned(), ": ".to_owned()), |given| given.0);
            json.serialize(&mut Serializer::with_formatter(&mut bytes, Separators(item, key)))
        }
    };
    written.map_err(failed)?;
    let (text, is_ascii) =
        (String::from_utf8_lossy(&bytes), options.get::<Option<bool>>("ensure_ascii")? == Some(true));
    options.assert_all_used()?;
    let escaped =
        |unit: u16| if unit < 128 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    Ok(if is_ascii { text.encode_utf16().map(escaped).collect() } else { text.into_owned() })
}
