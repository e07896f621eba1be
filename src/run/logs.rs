//! The files of metrics: `metrics.jsonl`, and one TensorBoard event file for each start of the run.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use serde_json::{Map, Value};

use super::folder::{Folder, names_in};
use super::metrics::{Point, now};
use super::tensorboard;
use crate::{Error, Result};

const EVENTS: &str = "events.out.tfevents.";

struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    fn open(path: PathBuf) -> Result<Log> {
        let file = File::options().read(true).append(true).create(true).open(&path);
        Ok(Log { file: file.map_err(|cause| Error::io(&path, &cause))?, path })
    }

    fn with<T>(&self, action: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        action(&self.file).map_err(|cause| Error::io(&self.path, &cause))
    }
}

/// Cuts `file` after at most `lines` whole lines, and returns how many are left.
fn keep_lines(file: &File, lines: u64) -> io::Result<u64> {
    let len = file.metadata()?.len();
    let (mut reader, mut line, mut kept, mut end) = (BufReader::new(file.take(len)), Vec::new(), 0, 0);
    while kept < lines && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        (kept, end) = (kept + 1, end + line.len() as u64);
        line.clear();
    }
    if end < len {
        file.set_len(end)?;
    }
    Ok(kept)
}

pub(super) struct Logs {
    json: Log,
    events: Log,
    /// The lines of `metrics.jsonl`.
    lines: u64,
}

impl Logs {
    /// Goes on from a checkpoint, when the JSON file had `lines`. What was logged after it will be logged again.
    pub fn open(folder: &Folder, lines: u64, first_step: u64) -> Result<Logs> {
        let json = Log::open(folder.metrics())?;
        let kept = json.with(|file| keep_lines(file, lines))?;
        if kept < lines {
            log::warn!("{} has only {kept} of the {lines} lines that were written", json.path.display());
        }
        // TensorBoard reads the files in the order of their names, whatever the clocks of a run's machines say.
        let time_of = |name: &String| name.strip_prefix(EVENTS)?.split('.').next()?.parse::<u64>().ok();
        let latest = names_in(folder.path())?.iter().filter_map(time_of).max();
        let time = latest.map_or(0, |time| time.saturating_add(1)).max(now() as u64);
        let events = Log::open(folder.path().join(format!("{EVENTS}{time:010}.hotloop")))?;
        events.with(|mut file| file.write_all(&tensorboard::opening(now(), first_step)))?;
        Ok(Logs { json, events, lines: kept })
    }

    /// Adds one line for each step among `points`, and more where a step has two values of one metric.
    pub fn write(&mut self, points: &[Point]) -> Result<()> {
        let (mut lines, mut events) = (Vec::<Map<String, Value>>::new(), Vec::new());
        for Point { step, time, name, value, .. } in points {
            tensorboard::add_scalar(&mut events, *time, *step, name, *value as f32);
            let value = (name.clone(), Value::from(*value));
            match lines.last_mut().filter(|line| line["step"] == *step && !line.contains_key(name)) {
                Some(line) => line.extend([value]),
                None => {
                    let time = ("time".to_owned(), Value::from((time * 1e3).round() / 1e3));
                    lines.push(Map::from_iter([("step".to_owned(), Value::from(*step)), time, value]));
                }
            }
        }
        let count = lines.len() as u64;
        let text = String::from_iter(lines.into_iter().map(|line| format!("{}\n", Value::Object(line))));
        self.json.with(|mut file| file.write_all(text.as_bytes()))?;
        self.lines += count;
        self.events.with(|mut file| file.write_all(&events))
    }

    /// Makes both files durable.
    pub fn sync(&self) -> Result<()> {
        self.json.with(File::sync_data)?;
        self.events.with(File::sync_data)
    }

    pub fn lines(&self) -> u64 {
        self.lines
    }
}
