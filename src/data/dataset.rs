//! Samples in memory, with their labels.

use std::collections::HashMap;
use std::sync::Arc;

use hotloop_hl::{Stream, Worker, ensure};
use parking_lot::Mutex;

use super::shuffle::SplitMix64;
use super::{Batches, Loader, Position, Split};
use crate::parallel::{rank, ranks};
use crate::weights::file::write_tensors;
use crate::{DType, Device, Result, Tensor};

/// The elements that are gathered at once.
const CHUNK: usize = 1 << 22;

/// Inputs and their labels, with the samples along the first axis of both.
///
/// A data set that takes at most a quarter of a GPU's free memory is copied there once. A larger one
/// stays where it is, and its batches are uploaded on a stream of their own while earlier steps run.
/// Clones share those copies and the count of epochs.
#[derive(Clone, Debug)]
pub struct Dataset {
    tensors: [Tensor; 2],
    divisor: Option<f64>,
    /// Whether the inputs reach a batch as i64, however they are stored.
    are_integers: bool,
    resident: Option<bool>,
    copies: Arc<Mutex<HashMap<Device, [Tensor; 2]>>>,
    /// For each rank and number of ranks, since threads may share one data set.
    epochs: Arc<Mutex<HashMap<[usize; 2], u64>>>,
}

impl Dataset {
    /// A data set of tensors on any one device. Integer labels reach a batch as i64. Samples with no labels can
    /// be their own.
    ///
    /// ```
    /// use hotloop::Tensor;
    /// use hotloop::data::Dataset;
    ///
    /// let points = Tensor::normal([10, 3], 0.0, 1.0)?;
    /// let data = Dataset::new(&points, &points.sum_over(1)?)?;
    /// for batch in data.shuffled(5) {
    ///     let [inputs, labels] = batch?;
    ///     assert_eq!((inputs.shape(), labels.shape()), (&[5, 3][..], &[5][..]));
    /// }
    /// # Ok::<(), hotloop::Error>(())
    /// ```
    #[track_caller]
    pub fn new(inputs: &Tensor, labels: &Tensor) -> Result<Dataset> {
        crate::check("data set", || {
            let (shape, other) = (inputs.shape(), labels.shape());
            ensure!(
                !shape.is_empty() && shape.first() == other.first(),
                "inputs of shape {shape:?} do not match labels of shape {other:?}"
            );
            let labels = if labels.dtype().is_integer() { labels.cast(DType::I64)? } else { labels.detach() };
            let tensors = [inputs.detach().contiguous()?, labels.to_device(inputs.device())?.contiguous()?];
            Ok(Dataset {
                tensors,
                divisor: None,
                are_integers: false,
                resident: None,
                copies: Arc::default(),
                epochs: Arc::default(),
            })
        })
    }

    /// Makes each batch's inputs f32 and divides them by `divisor`, so that pixels can be stored as bytes.
    #[must_use]
    pub fn divided_by(self, divisor: f64) -> Dataset {
        Dataset { divisor: Some(divisor), are_integers: false, ..self }
    }

    pub(super) fn of_integers(self) -> Dataset {
        Dataset { are_integers: true, ..self }
    }

    /// What the inputs are divided by on their way into a batch. A trained model needs its inputs divided alike.
    pub fn divisor(&self) -> f64 {
        self.divisor.unwrap_or(1.0)
    }

    /// Decides whether the data set is copied whole to the device, whatever its size.
    #[must_use]
    pub fn resident(self, resident: bool) -> Dataset {
        Dataset { resident: Some(resident), copies: Arc::default(), ..self }
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.tensors[0].shape()[0]
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shape of one input.
    pub fn sample_shape(&self) -> &[usize] {
        &self.tensors[0].shape()[1..]
    }

    /// All labels.
    pub fn labels(&self) -> &Tensor {
        &self.tensors[1]
    }

    /// Holds out a tenth of the samples, and at least one. A fixed shuffle picks them, so they are the
    /// same for every seed, and sorted labels do no harm.
    #[track_caller]
    pub fn hold_out(&self) -> Result<Split> {
        crate::check("data set", || {
            ensure!(self.len() >= 2, "{} samples are too few to hold some out", self.len());
            let (order, held_out) = held_out_order(self.len())?;
            let part = |indices: &[usize]| -> Result<Dataset> {
                let [inputs, labels] = rows_of(&self.tensors, indices)?;
                let part = Dataset::new(&inputs, &labels)?;
                let Dataset { divisor, are_integers, resident, .. } = *self;
                Ok(Dataset { divisor, are_integers, resident, ..part })
            };
            let (test, train) = order.split_at(held_out);
            Ok(Split { train: part(train)?, test: part(test)?, classes: Vec::new(), columns: Vec::new() })
        })
    }

    /// One epoch of `[inputs, labels]` batches on the worker's device, in the stored order. The last may be short.
    #[track_caller]
    pub fn batches(&self, size: usize) -> Batches {
        if self.is_empty() {
            Batches::none()
        } else {
            Batches::new(Loader::new(self, size).map(Loader::in_order))
        }
    }

    /// As [`batches`](Self::batches), in an order that the worker's seed and the number of earlier calls decide:
    /// each call gives the next epoch of a [`Loader`].
    #[track_caller]
    pub fn shuffled(&self, size: usize) -> Batches {
        if self.is_empty() {
            return Batches::none();
        }
        let epoch = *self.epochs.lock().entry([rank(), ranks()]).and_modify(|last| *last += 1).or_insert(0);
        let start = Position { epoch, samples: 0 };
        Batches::new(Loader::new(self, size).and_then(|mut loader| loader.seek(start).map(|()| loader)))
    }

    /// How many samples are worth gathering in one launch.
    pub(super) fn gathered_at_once(&self) -> usize {
        CHUNK / self.sample_shape().iter().product::<usize>().max(1)
    }

    /// These samples on `device`. If they lie elsewhere, they are copied on the stream `uploads`.
    pub(super) fn gather(
        &self,
        indices: &[usize],
        device: Device,
        uploads: &mut Option<Stream>,
    ) -> Result<[Tensor; 2]> {
        let [mut inputs, mut labels] = rows_of(&self.source_for(device)?, indices)?;
        if inputs.device() != device {
            let stream = uploads.take().map_or_else(|| Stream::new(device), Ok)?;
            let _uploading = Worker::use_stream(uploads.insert(stream));
            (inputs, labels) = (inputs.to_device(device)?, labels.to_device(device)?);
        }
        if self.are_integers {
            inputs = inputs.cast(DType::I64)?;
        } else if let Some(divisor) = self.divisor {
            inputs = Tensor::map([&inputs], DType::F32, |[input]| input / divisor)?;
        }
        Ok([inputs, labels])
    }

    /// The sizes, the type and a checksum of all values.
    pub(super) fn fingerprint(&self) -> Result<String> {
        let mut checksum = flate2::Crc::new();
        write_tensors(&self.tensors, &mut |bytes| {
            checksum.update(bytes);
            Ok(())
        })?;
        let divided = self.divisor.map(|divisor| format!(" / {divisor}")).unwrap_or_default();
        let (len, dtype, shape) = (self.len(), self.tensors[0].dtype(), self.sample_shape());
        Ok(format!("{len} samples of {dtype}{shape:?}{divided} with checksum {:08x}", checksum.sum()))
    }

    /// The tensors to gather batches for `device` from.
    fn source_for(&self, device: Device) -> Result<[Tensor; 2]> {
        let mut copies = self.copies.lock();
        if let Some(known) = copies.get(&device) {
            return Ok(known.clone());
        }
        let bytes: usize = self.tensors.iter().map(|tensor| tensor.len() * tensor.dtype().size()).sum();
        let fits = device.memory()?.free.is_some_and(|free| bytes <= free / 4);
        let home = if self.resident.unwrap_or(fits) { device } else { self.tensors[0].device() };
        let source = [self.tensors[0].to_device(home)?, self.tensors[1].to_device(home)?];
        Ok(copies.entry(device).or_insert(source).clone())
    }
}

/// The order in which so many samples are dealt out, and how many of the first are held out.
pub(super) fn held_out_order(len: usize) -> Result<(Vec<usize>, usize)> {
    Ok((SplitMix64::new(0, u64::MAX).permutation(len)?, (len / 10).max(1)))
}

fn rows_of([inputs, labels]: &[Tensor; 2], indices: &[usize]) -> Result<[Tensor; 2]> {
    let indices = super::i64_row(indices.iter().map(|&index| index as i64), inputs.device())?;
    Ok([inputs.gather_rows(&indices)?, labels.gather_rows(&indices)?])
}
