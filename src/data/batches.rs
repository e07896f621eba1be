//! One epoch of batches. Many are gathered at once and handed out as views, so a batch costs no launch.

use std::collections::VecDeque;

use hotloop_hl::{Stream, Worker, ensure};

use super::Dataset;
use crate::{DType, Device, Result, Tensor};

/// The input elements that are gathered at once.
const CHUNK: usize = 1 << 22;

/// An iterator over the `[inputs, labels]` batches of one epoch. It never waits for the device.
#[must_use]
pub struct Batches {
    data: Dataset,
    size: usize,
    order: Vec<i64>,
    /// How much of the order has been gathered.
    gathered: usize,
    ready: VecDeque<[Tensor; 2]>,
    device: Device,
    uploads: Option<Stream>,
}

pub(super) fn indices_on(device: Device, indices: &[i64]) -> Result<Tensor> {
    let bytes: Vec<u8> = indices.iter().flat_map(|index| index.to_le_bytes()).collect();
    Tensor::from_bytes(&bytes, DType::I64, [indices.len()], device)
}

impl Batches {
    pub(super) fn new(data: Dataset, size: usize, order: Vec<i64>) -> Batches {
        Batches {
            data,
            size,
            order,
            gathered: 0,
            ready: VecDeque::new(),
            device: Worker::device(),
            uploads: None,
        }
    }

    fn gather(&mut self) -> Result<()> {
        ensure!(self.size > 0, "the batch size is 0");
        let batch_len = self.size.saturating_mul(self.data.sample_shape().iter().product());
        let count =
            (self.size * (CHUNK / batch_len.max(1)).clamp(1, 1024)).min(self.order.len() - self.gathered);
        let source = self.data.source_for(self.device)?;
        let indices = indices_on(source[0].device(), &self.order[self.gathered..][..count])?;
        let (mut inputs, mut labels) = (source[0].gather_rows(&indices)?, source[1].gather_rows(&indices)?);

        if inputs.device() != self.device {
            let uploads = self.uploads.take().map_or_else(|| Stream::new(self.device), Ok)?;
            let _uploading = Worker::use_stream(self.uploads.insert(uploads));
            (inputs, labels) = (inputs.to_device(self.device)?, labels.to_device(self.device)?);
        }
        if let Some(divisor) = self.data.divisor {
            inputs = Tensor::map([&inputs], DType::F32, |[input]| input / divisor)?;
        }
        for start in (0..count).step_by(self.size) {
            let range = start..count.min(start.saturating_add(self.size));
            self.ready.push_back([inputs.slice(0, range.clone())?, labels.slice(0, range)?]);
        }
        self.gathered += count;
        Ok(())
    }
}

impl Iterator for Batches {
    type Item = Result<[Tensor; 2]>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ready.is_empty() && self.gathered < self.order.len() {
            let sync = Worker::sync_flag();
            Worker::set_sync_flag(false);
            let gathered = self.gather();
            Worker::set_sync_flag(sync);
            if let Err(error) = gathered {
                self.gathered = self.order.len();
                return Some(Err(error.during("batches")));
            }
        }
        self.ready.pop_front().map(Ok)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.ready.len() + (self.order.len() - self.gathered).div_ceil(self.size.max(1));
        (0, Some(left))
    }
}
