//! Choosing the level of the log, and where it goes.

use std::ffi::c_void;

use hotloop_hl::error;
use log::LevelFilter;

use crate::sink::{self, Logger};
use crate::status::{Status, call};

/// Sends messages up to `level` to `logger`, or to standard error if that is null. The levels are 0 for
/// none, 1 errors, 2 warnings (the default), 3 choices such as an unseeded worker's seed, and 4 debugging.
///
/// # Safety
/// `logger` can be called with `context` until it is replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_set_logger(level: i32, logger: Logger, context: *mut c_void) -> Status {
    call(|| {
        let filter = LevelFilter::iter().take(5).find(|&filter| filter as i32 == level);
        log::set_max_level(filter.ok_or_else(|| error!(Invalid, "log levels are 0 to 4, not {level}"))?);
        sink::redirect(logger, context);
        Ok(())
    })
}
