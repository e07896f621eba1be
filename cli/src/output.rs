//! Writing results, logs and errors. A closed pipe is no reason to panic.

use std::io::{Write, stderr, stdout};
use std::process::ExitCode;

use hotloop::hl::collective::Placement;
use hotloop::{Error, Result, parallel};
use log::{Level, LevelFilter, Log, Metadata, Record};

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // What the libraries beneath log is of use only to someone who asks for more than the default.
        let is_own = metadata.target().starts_with("hotloop");
        metadata.level() <= log::max_level() && (is_own || log::max_level() > Level::Info)
    }

    fn log(&self, record: &Record) {
        let prefix = if record.level() <= Level::Warn { "warning: " } else { "" };
        if self.enabled(record.metadata()) {
            let _ = writeln!(stderr(), "{prefix}{}", record.args());
        }
    }

    fn flush(&self) {}
}

/// `HOTLOOP_LOG` sets the level, from `off` to `trace`.
pub fn start_logging() {
    if log::set_logger(&Logger).is_ok() {
        let level = std::env::var("HOTLOOP_LOG").ok().and_then(|name| name.parse().ok());
        log::set_max_level(level.unwrap_or(LevelFilter::Info));
    }
}

/// A thread that is no rank speaks for its process.
pub fn is_first_rank() -> bool {
    parallel::rank() == 0 && Placement::from_environment().ok().flatten().is_none_or(|own| own.rank == 0)
}

/// Prints one result.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(stdout(), "{text}").map_err(|cause| Error::io("standard output".as_ref(), &cause))
}

/// Prints a part of a line at once.
pub fn print_part(text: &str) -> Result<()> {
    let written = stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush());
    written.map_err(|cause| Error::io("standard output".as_ref(), &cause))
}

/// Ends the process as `clap` does, for flags that do not go together.
pub fn wrong_usage(problem: impl std::fmt::Display) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{problem}\n")).exit()
}

pub fn fail(error: Error) -> ExitCode {
    let _ = writeln!(stderr(), "error: {error}");
    ExitCode::FAILURE
}

/// The middle one of `values`; none if there are none.
pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}
