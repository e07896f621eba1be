//! Sends Hotloop's log to standard error, or to a function of the program's.

use std::ffi::{c_char, c_void};
use std::io::Write;
use std::sync::Once;

use log::LevelFilter;
use parking_lot::Mutex;

use crate::arguments::c_text;

/// Receives one message, on any thread. It must not call Hotloop or throw.
pub type Logger = Option<unsafe extern "C" fn(level: i32, message: *const c_char, context: *mut c_void)>;

/// The program's function, and the address of its context.
struct Sink(Mutex<(Logger, usize)>);

static SINK: Sink = Sink(Mutex::new((None, 0)));

impl log::Log for Sink {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let (level, message) = (record.level(), record.args().to_string());
        // Locked throughout, so that a function which has been replaced is no longer running.
        match *self.0.lock() {
            // SAFETY: the program promised that it can be called with this context.
            (Some(logger), context) => unsafe {
                logger(level as i32, c_text(&message).as_ptr(), context as _)
            },
            (None, _) => _ = writeln!(std::io::stderr(), "hotloop: {message}"),
        }
    }

    fn flush(&self) {}
}

pub fn redirect(logger: Logger, context: *mut c_void) {
    *SINK.0.lock() = (logger, context.expose_provenance());
}

pub fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        if log::set_logger(&SINK).is_ok() {
            log::set_max_level(LevelFilter::Warn);
        }
    });
}
