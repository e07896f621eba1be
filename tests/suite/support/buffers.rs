//! Making and reading plain buffers.

use hotloop_hl::{Buffer, Stream};

use super::Outcome;

/// Bytes in a mebibyte.
pub const MIB: usize = 1 << 20;

/// A buffer whose every byte is `byte`.
pub fn filled(stream: &Stream, len: usize, byte: u8) -> Outcome<Buffer> {
    let buffer = Buffer::zeroed(stream, len)?;
    stream.fill_bytes(&buffer, 0..len, byte)?;
    Ok(buffer)
}

/// All bytes of `buffer`.
pub fn contents(stream: &Stream, buffer: &Buffer) -> Outcome<Vec<u8>> {
    let mut bytes = vec![0; buffer.len()];
    stream.read(buffer, 0, &mut bytes)?;
    Ok(bytes)
}

/// Whether every byte of `buffer` is `byte`.
pub fn holds_only(stream: &Stream, buffer: &Buffer, byte: u8) -> Outcome<bool> {
    Ok(contents(stream, buffer)?.iter().all(|&found| found == byte))
}
