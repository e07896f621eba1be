//! What a profiling session records. It lies below the devices, so that every layer can mark its waits.
//!
//! [`hooks`](crate::hooks) adds what is launched, and [`profile`](crate::profile) runs the session and reads the records.

mod cause;
mod marks;
mod nvtx;
mod operation;
pub(crate) mod records;

pub use cause::Cause;
pub(crate) use marks::waited;
pub use marks::{Range, Wait, range, wait};
pub use operation::{Arithmetic, Label, MemoryPlan, Operation};
pub use records::epoch;
