//! Predictions as CSV that is safe to open in a spreadsheet, or as JSON lines.

use std::io::{self, Write};
use std::path::PathBuf;

use hotloop::data::{Preparation, Task};
use hotloop::{Error, ErrorKind, Result};
use serde_json::{Map, Value, json};

pub struct Rows<'a> {
    preparation: &'a Preparation,
    /// Empty unless the samples are images.
    files: &'a [PathBuf],
    is_json: bool,
    /// The rows so far.
    count: usize,
}

/// Text as a cell. An apostrophe goes before what a spreadsheet would take for a formula, and quotes around what it
/// could take apart, whichever separator it expects.
fn cell(text: &str) -> String {
    let is_number =
        text.strip_prefix('-').is_some_and(|rest| rest.parse::<u64>().is_ok() && !rest.starts_with('+'));
    let is_formula =
        text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_number;
    let text =
        if is_formula || text.starts_with(char::is_control) { format!("'{text}") } else { text.into() };
    if text.contains([',', ';', '"', '\t', '\n', '\r']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

/// With no more digits than an f32 has.
fn short(number: f32) -> Value {
    number.to_string().parse::<f64>().ok().into()
}

impl<'a> Rows<'a> {
    pub fn new(preparation: &'a Preparation, files: &'a [PathBuf], is_json: bool) -> Rows<'a> {
        Rows { preparation, files, is_json, count: 0 }
    }

    /// Prints a batch of probabilities or of a regression's outputs, and says whether anyone still reads.
    pub fn print(&mut self, outputs: &[f32]) -> Result<bool> {
        let mut text = String::new();
        if self.count == 0 && !self.is_json {
            let classes = self
                .preparation
                .classes()
                .iter()
                .map(|class| format!(",{}", cell(&format!("probability_{class}"))));
            let file = if self.files.is_empty() { "" } else { "file," };
            text = format!("{file}prediction{}\n", String::from_iter(classes));
        }
        for outputs in outputs.chunks(self.preparation.outputs()) {
            self.count += 1;
            if !outputs.iter().all(|output| output.is_finite()) {
                let problem = format!("the model's output for sample {} is not finite", self.count);
                return Err(Error::new(ErrorKind::Data, problem));
            }
            text += &(self.row(outputs) + "\n");
        }
        match io::stdout().write_all(text.as_bytes()) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true).map_err(|cause| Error::io("standard output".as_ref(), &cause)),
        }
    }

    fn row(&self, outputs: &[f32]) -> String {
        let classes = self.preparation.classes();
        let (prediction, probabilities) = if self.preparation.task() == Task::Classify {
            let best =
                (0..outputs.len()).rev().max_by(|&a, &b| outputs[a].total_cmp(&outputs[b])).unwrap_or(0);
            (Value::from(&*classes[best]), outputs)
        } else {
            (self.preparation.quantity(outputs[0].into()).into(), &[][..])
        };
        let probabilities = probabilities.iter().map(|&own| short(own));
        let file = self.files.get(self.count - 1).map(|file| Value::from(file.to_string_lossy()));
        if !self.is_json {
            let values = file.into_iter().chain([prediction]).chain(probabilities);
            return Vec::from_iter(
                values.map(|value| value.as_str().map_or_else(|| value.to_string(), cell)),
            )
            .join(",");
        }
        let mut row = file.map_or(json!({}), |file| json!({"file": file}));
        row["prediction"] = prediction;
        if !classes.is_empty() {
            row["probabilities"] = Map::from_iter(classes.iter().cloned().zip(probabilities)).into();
        }
        row.to_string()
    }
}
