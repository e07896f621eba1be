//! Keeping the process alive while a file is written: through `exit`, and through a write that is too large.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::Device;

/// With each one's process, since a child of `fork` has none of the threads that would drop them.
static HOLDS: Mutex<Vec<(u32, Weak<()>)>> = Mutex::new(Vec::new());

/// Makes `exit`, and so a return from `main`, wait until another thread has dropped it.
#[must_use]
pub struct ExitHold {
    _alive: Arc<()>,
}

impl ExitHold {
    /// For work that uses `device`, which is open.
    pub fn new(device: Device) -> ExitHold {
        // Handlers run latest first. So a GPU's work gets one of its own, which runs before the driver's.
        static REGISTERED: [Once; 2] = [Once::new(), Once::new()];
        // SAFETY: the handler is a plain function that does not unwind.
        REGISTERED[usize::from(device.is_cuda())].call_once(|| _ = unsafe { libc::atexit(wait_for_holds) });
        let (alive, mut holds) = (Arc::new(()), HOLDS.lock());
        holds.retain(|(_, hold)| hold.strong_count() > 0);
        holds.push((std::process::id(), Arc::downgrade(&alive)));
        ExitHold { _alive: alive }
    }
}

extern "C" fn wait_for_holds() {
    let holds = std::mem::take(&mut *HOLDS.lock());
    while holds.iter().any(|(process, hold)| *process == std::process::id() && hold.strong_count() > 0) {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Makes the calling thread's writes past `ulimit -f` fail, as on a full disk, where they would end the process.
pub fn block_file_size_signal() {
    // SAFETY: zeros are a valid set of signals, and only this thread's mask changes.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}
