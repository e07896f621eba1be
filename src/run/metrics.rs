//! Metrics on their way from the device: each value is copied to a slot of a small buffer, in stream order, and
//! the buffer goes to the writing thread a few times a second.

use std::time::{Duration, Instant, SystemTime};

use hotloop_hl::{Buffer, ensure};

use super::snapshot::{Downloader, StagingBuffer};
use crate::{DType, Result, Tensor, Worker, bf16, f16};

const INTERVAL: Duration = Duration::from_millis(200);
/// The bytes of the widest type.
const SLOT: usize = 8;
const SLOTS: usize = 2048;
pub(super) const STAGING_BYTES: usize = SLOT * SLOTS;

/// One value of one metric.
pub(super) struct Point {
    pub step: u64,
    pub time: f64,
    pub name: String,
    pub value: f64,
    /// The type of the value while it is still in its slot.
    in_slot: Option<DType>,
}

/// Seconds since 1970.
pub(super) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// The points that have been logged since the last were sent.
pub(super) struct MetricBuffer {
    points: Vec<Point>,
    slots: Option<Buffer>,
    since: Instant,
    /// With no files to write, one value of each metric now and then is enough.
    keeps_all: bool,
}

impl MetricBuffer {
    pub fn new(keeps_all: bool) -> MetricBuffer {
        MetricBuffer { points: Vec::new(), slots: None, since: Instant::now(), keeps_all }
    }

    pub fn add_number(&mut self, step: u64, name: &str, value: f64) -> Result<()> {
        self.add(step, name, value, None)
    }

    #[track_caller]
    pub fn add_tensor(&mut self, step: u64, name: &str, value: &Tensor) -> Result<()> {
        ensure!(value.len() == 1, "{name:?} has shape {:?}, but a metric is one number", value.shape());
        if !self.keeps_all && self.points.iter().any(|point| point.name == name) {
            return Ok(());
        }
        let fresh = || Buffer::zeroed(&Worker::stream()?, STAGING_BYTES);
        let slots = self.slots.take().map_or_else(fresh, Ok)?;
        value.copy_into(self.slots.insert(slots), self.points.len() * SLOT)?;
        self.add(step, name, f64::NAN, Some(value.dtype()))
    }

    fn add(&mut self, step: u64, name: &str, value: f64, in_slot: Option<DType>) -> Result<()> {
        ensure!(!["", "step", "time"].contains(&name), "a metric cannot be called {name:?}");
        self.points.push(Point { step, time: now(), name: name.to_owned(), value, in_slot });
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.points.len() >= SLOTS
    }

    /// Whether to send at the end of this step. Half the slots are kept so that a step's values stay together.
    pub fn is_due(&self) -> bool {
        self.points.len() >= SLOTS / 2 || self.since.elapsed() >= INTERVAL
    }

    pub fn take(&mut self) -> Result<Option<Points>> {
        self.since = Instant::now();
        let (points, slots) =
            (std::mem::take(&mut self.points), self.slots.take().map(StagingBuffer::new).transpose()?);
        Ok((!points.is_empty()).then_some(Points { points, slots }))
    }
}

/// Points whose values may still be on the device.
pub(super) struct Points {
    points: Vec<Point>,
    slots: Option<StagingBuffer>,
}

impl Points {
    /// Waits for the values.
    pub fn download(mut self, downloader: &mut Downloader) -> Result<Vec<Point>> {
        let Some(slots) = &self.slots else { return Ok(self.points) };
        downloader.download(slots, STAGING_BYTES, &mut |bytes| {
            for (point, slot) in self.points.iter_mut().zip(bytes.as_chunks().0) {
                point.value = point.in_slot.map_or(point.value, |dtype| number(dtype, *slot));
            }
            Ok(())
        })?;
        Ok(self.points)
    }
}

fn number(dtype: DType, slot: [u8; SLOT]) -> f64 {
    let bits = u64::from_le_bytes(slot);
    match dtype {
        // By way of its shortest decimal form, so that 0.1 is not written as 0.10000000149011612.
        DType::F32 => f32::from_bits(bits as u32).to_string().parse().unwrap_or(f64::NAN),
        DType::Bf16 => bf16::from_bits(bits as u16).into(),
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::Bool | DType::U8 => (bits as u8).into(),
        DType::I8 => (bits as i8).into(),
        DType::U16 => (bits as u16).into(),
        DType::I32 => (bits as i32).into(),
        DType::I64 => bits as i64 as f64,
        _ => f64::NAN,
    }
}
