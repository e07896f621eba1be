//! The most that a device can move and compute, measured once in a process.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;
use rayon::prelude::*;

use crate::context::Context;
use crate::trace::{Arithmetic, Operation};
use crate::{Buffer, Device, Event, Result, Worker, cpu, cpu_threads, error};

const ROUNDS: usize = 4;
const MEMORY: Arithmetic = Arithmetic { name: "memory", measure: bandwidth };

/// What one device's operations are set against.
#[derive(Clone, Debug, Default)]
pub(super) struct Ceilings {
    /// Bytes read and written in a second.
    pub bandwidth: Option<f64>,
    /// Operations in a second, for each type.
    pub arithmetic: BTreeMap<&'static str, f64>,
}

impl Ceilings {
    /// Measures what `operations` need. What cannot be measured becomes a note.
    pub fn measure<'a>(
        device: Device,
        operations: impl Iterator<Item = &'a Operation>,
        notes: &mut Vec<String>,
    ) -> Ceilings {
        let mut needed = BTreeMap::new();
        for operation in operations.filter(|operation| operation.local) {
            let kinds = [Some(MEMORY), operation.arithmetic.filter(|_| is_dense(operation))];
            needed.extend(kinds.into_iter().flatten().map(|kind| (kind.name, kind)));
        }
        let mut arithmetic = BTreeMap::new();
        for (name, kind) in needed {
            match measured(device, kind) {
                Ok(rate) => _ = arithmetic.insert(name, rate),
                Err(cause) => notes.push(format!("the {name} ceiling of {device} is unknown: {cause}")),
            }
        }
        Ceilings { bandwidth: arithmetic.remove(MEMORY.name), arithmetic }
    }

    /// The least milliseconds that `operation` could take for its arithmetic, and for its bytes.
    pub fn floors_ms(&self, operation: &Operation) -> Option<[f64; 2]> {
        let bandwidth = self.bandwidth.filter(|_| operation.local)?;
        let arithmetic = match operation.arithmetic.filter(|_| is_dense(operation)) {
            Some(kind) => operation.flops as f64 / self.arithmetic.get(kind.name)?,
            None => 0.0,
        };
        Some([arithmetic * 1e3, operation.bytes as f64 / bandwidth * 1e3])
    }
}

/// With one operation for each byte or fewer, memory is the bound on any device.
fn is_dense(operation: &Operation) -> bool {
    operation.flops > operation.bytes
}

/// Measures as a worker of its own, so that the program's generator, modes and peak memory stay as they are.
fn measured(device: Device, kind: Arithmetic) -> Result<f64> {
    static KNOWN: Mutex<BTreeMap<(Device, &str), f64>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock();
    if let Some(&rate) = known.get(&(device, kind.name)) {
        return Ok(rate);
    }
    let measure = move || {
        let _worker = Worker::on(device).seed(0).sync(false).bind()?;
        Context::of(device)?.account.keeping_peak(kind.measure)
    };
    let thread = std::thread::Builder::new().spawn(measure);
    let thread = thread.map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))?;
    let rate = thread.join().map_err(|_| error!(Device, "the measurement failed"))??;
    Ok(*known.entry((device, kind.name)).or_insert(rate))
}

/// The fastest of a few copies that are far larger than the caches.
fn bandwidth() -> Result<f64> {
    let (device, stream, mut best_ms) = (Worker::device(), Worker::stream()?, f64::INFINITY);
    let mut len = if device.is_cuda() { 1 << 30 } else { 1 << 26 };
    if device.is_cuda() {
        while len > 1 << 27 && !device.can_allocate(4 * len)? {
            len /= 2;
        }
        let (from, to) = (Buffer::zeroed(&stream, len)?, Buffer::zeroed(&stream, len)?);
        let (start, end) = (Event::new(device)?, Event::new(device)?);
        for _ in 0..ROUNDS {
            stream.record(&start)?;
            stream.copy(&from, 0..len, &to, 0)?;
            stream.record(&end)?;
            best_ms = best_ms.min(end.elapsed_ms_since(&start)?);
        }
    } else {
        let (from, mut to, piece) = (vec![1u8; len], vec![2u8; len], len.div_ceil(cpu_threads()));
        for _ in 0..ROUNDS {
            let (start, pieces) = (Instant::now(), to.par_chunks_mut(piece).zip(from.par_chunks(piece)));
            cpu::in_shared_pool(|| pieces.for_each(|(to, from)| to.copy_from_slice(from)))?;
            best_ms = best_ms.min(start.elapsed().as_secs_f64() * 1e3);
            std::hint::black_box(&mut to);
        }
    }
    Ok(2.0 * len as f64 / best_ms * 1e3)
}
