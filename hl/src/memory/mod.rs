//! Device and host memory, copies between them, and the order of their uses.

mod buffer;
mod copy;
mod download;
mod fill;
mod filling;
mod foreign;
mod host;
mod launch;
mod usage;

pub use buffer::Buffer;
pub use download::Download;
pub use filling::Filling;
pub use host::HostBuffer;
pub use usage::Access;

/// The start of every buffer is a multiple of this many bytes.
pub const ALIGNMENT: usize = 256;
