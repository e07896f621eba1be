//! A user's own data set, and the threads that make its batches ahead of their use.
//!
//! Batches go to the threads round-robin and are collected in the same order, so their order needs no sorting.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, unbounded};
use hotloop_hl::{error, panic_text};

use super::plan::{Plan, Position};
use super::shuffle::SplitMix64;
use crate::{DType, Device, Error, ErrorKind, Generator, Modes, Result, Tensor, Worker};

/// The batches that each thread is given ahead of their use.
const AHEAD: usize = 2;

/// A data set of your own, such as files that are decoded as they are needed.
/// [`Loader::from_source`](super::Loader::from_source) shuffles it and calls it on several threads.
///
/// A batch has `N` fields: inputs and labels, unless you implement `Source<3>` or another number.
///
/// ```
/// use hotloop::Tensor;
/// use hotloop::data::{Loader, Source};
///
/// struct Parity;
///
/// impl Source for Parity {
///     fn samples(&self) -> usize {
///         1000
///     }
///
///     fn batch(&self, indices: &[usize]) -> Result<[Tensor; 2], Box<dyn std::error::Error + Send + Sync>> {
///         let numbers = Vec::from_iter(indices.iter().map(|&index| index as i64));
///         let labels = Vec::from_iter(numbers.iter().map(|number| number % 2));
///         let noise = Tensor::normal([indices.len(), 1], 0.0, 0.1)?;
///         let inputs = noise.add(Tensor::from_slice(&numbers, [indices.len(), 1])?)?;
///         Ok([inputs, Tensor::from_slice(&labels, [indices.len()])?])
///     }
/// }
///
/// let mut loader = Loader::from_source(Parity, 100)?.threads(2);
/// for batch in loader.epoch() {
///     assert_eq!(batch?[0].shape(), [100, 1]);
/// }
/// # Ok::<(), hotloop::Error>(())
/// ```
pub trait Source<const N: usize = 2>: Send + Sync + 'static {
    /// The number of samples. It must not change.
    fn samples(&self) -> usize;

    /// The fields of these samples, of which there is at least one, along the first axis of each. The loader moves
    /// them to its device. The second is for labels, so its integers become i64.
    ///
    /// The calling thread has the device, sync flag and modes of the worker that made the loader, and a stream of
    /// its own. Its generator is seeded from the loader's seed and the samples' place in the run, so random
    /// tensors repeat after a resume and with any number of threads. An error or a panic is returned by the
    /// loader when this batch is due.
    fn batch(&self, indices: &[usize]) -> Result<[Tensor; N], Box<dyn std::error::Error + Send + Sync>>;

    /// Text that changes when the samples do, such as a version, for [`Loader::fingerprint`](super::Loader::fingerprint).
    fn fingerprint(&self) -> String {
        String::new()
    }
}

impl<const N: usize, S: Source<N> + ?Sized> Source<N> for Arc<S> {
    fn samples(&self) -> usize {
        S::samples(self)
    }

    fn batch(&self, indices: &[usize]) -> Result<[Tensor; N], Box<dyn std::error::Error + Send + Sync>> {
        S::batch(self, indices)
    }

    fn fingerprint(&self) -> String {
        S::fingerprint(self)
    }
}

struct Job {
    indices: Vec<usize>,
    /// A rank with an empty part loads one sample to learn the shapes, and keeps none.
    keep: usize,
    seed: u64,
}

struct Thread<const N: usize> {
    jobs: Sender<Job>,
    batches: Receiver<Result<[Tensor; N]>>,
    handle: JoinHandle<()>,
}

pub(super) struct Prefetcher<const N: usize> {
    source: Arc<dyn Source<N>>,
    worker: Worker,
    modes: Modes,
    wanted: usize,
    /// Empty until the first batch is asked for.
    threads: Vec<Thread<N>>,
    stopping: Arc<AtomicBool>,
    /// The thread that has the next batch.
    next_thread: usize,
    /// The first batch that no thread has been given.
    ahead: Position,
}

impl<const N: usize> Prefetcher<N> {
    pub fn new(source: impl Source<N>) -> Self {
        Prefetcher {
            source: Arc::new(source),
            worker: Worker::inherited(),
            modes: Modes::current(),
            wanted: std::thread::available_parallelism().map_or(1, usize::from).min(4),
            threads: Vec::new(),
            stopping: Arc::default(),
            next_thread: 0,
            ahead: Position::default(),
        }
    }

    pub fn set_threads(&mut self, threads: usize) {
        self.stop();
        self.wanted = threads.max(1);
    }

    pub fn fingerprint(&self) -> String {
        format!("{} samples of the source {:?}", self.source.samples(), self.source.fingerprint())
    }

    /// Waits for the batch at `position`, which follows the one taken last unless the threads are stopped.
    pub fn take(&mut self, plan: &mut Plan, position: Position) -> Result<[Tensor; N]> {
        if self.threads.is_empty() {
            (self.next_thread, self.ahead) = (0, position);
            for _ in 0..self.wanted {
                self.threads.push(self.spawn()?);
            }
            (0..AHEAD * self.wanted).try_for_each(|job| self.assign(job % self.wanted, plan))?;
        }
        let batch = self.threads[self.next_thread].batches.recv();
        let batch =
            batch.unwrap_or_else(|_| Err(error!(Invalid, "its thread has ended"))).map_err(|cause| {
                let Position { epoch, samples } = position;
                Error::new(
                    cause.kind(),
                    format!("the source's batch at sample {samples} of epoch {epoch}: {cause}"),
                )
            })?;
        self.assign(self.next_thread, plan)?;
        self.next_thread = (self.next_thread + 1) % self.wanted;
        Ok(batch)
    }

    /// Ends the threads, once each has finished the batch that it is making.
    pub fn stop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        let handles = Vec::from_iter(self.threads.drain(..).map(|thread| thread.handle));
        handles.into_iter().for_each(|handle| _ = handle.join());
        self.stopping.store(false, Ordering::Relaxed);
    }

    fn assign(&mut self, thread: usize, plan: &mut Plan) -> Result<()> {
        let (position, part, mut indices) = (self.ahead, plan.part(self.ahead), Vec::new());
        plan.extend(position, if part.is_empty() { 0..1 } else { part.clone() }, &mut indices)?;
        let of_epoch = SplitMix64::new(!plan.seed, position.epoch).next();
        let seed = SplitMix64::new(of_epoch, position.samples + part.start as u64).next();
        // A thread that has ended is noticed when its batch is due.
        let _ = self.threads[thread].jobs.send(Job { indices, keep: part.len(), seed });
        self.ahead = plan.after(position);
        Ok(())
    }

    fn spawn(&self) -> Result<Thread<N>> {
        let ((jobs, own_jobs), (own_batches, batches)) = (unbounded::<Job>(), unbounded());
        let (source, stopping) = (self.source.clone(), self.stopping.clone());
        let (worker, modes) = (self.worker.clone(), self.modes);
        let work = move || {
            let (bound, _modes) = (worker.bind(), modes.enter());
            let device = bound.as_ref().map_err(Error::clone).map(|_| Worker::device());
            for job in own_jobs.iter().take_while(|_| !stopping.load(Ordering::Relaxed)) {
                let batch = device.clone().and_then(|device| make(&*source, &job, device));
                let _ = own_batches.send(batch);
            }
        };
        let handle = std::thread::Builder::new().name("hotloop-loader".into()).spawn(work);
        let handle = handle.map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))?;
        Ok(Thread { jobs, batches, handle })
    }
}

impl<const N: usize> Drop for Prefetcher<N> {
    fn drop(&mut self) {
        self.stop();
    }
}

fn make<const N: usize>(source: &dyn Source<N>, job: &Job, device: Device) -> Result<[Tensor; N]> {
    Worker::set_generator(Generator::new(job.seed));
    let mut batch = match catch_unwind(AssertUnwindSafe(|| source.batch(&job.indices))) {
        Ok(Ok(batch)) => batch,
        Ok(Err(cause)) => {
            let kind = if cause.is::<std::io::Error>() { ErrorKind::Io } else { ErrorKind::Data };
            return Err(cause
                .downcast()
                .map_or_else(|other| Error::new(kind, other.to_string()), |own| *own));
        }
        Err(panic) => return Err(error!(Invalid, "it panicked: {}", panic_text(panic))),
    };
    let (count, shapes) = (job.indices.len(), batch.each_ref().map(Tensor::shape));
    if shapes.iter().any(|shape| shape.first() != Some(&count)) {
        let found = match &shapes[..] {
            [inputs, labels] => format!("inputs of shape {inputs:?} and labels of shape {labels:?}"),
            _ => format!("fields of the shapes {shapes:?}"),
        };
        return Err(error!(Invalid, "asked for {count} samples, but got {found}"));
    }
    for (index, field) in batch.iter_mut().enumerate() {
        let dtype = if index == 1 && field.dtype().is_integer() { DType::I64 } else { field.dtype() };
        *field = field.detach().slice(0, ..job.keep)?.to_device(device)?.cast(dtype)?;
    }
    Worker::synchronize().map(|()| batch)
}
