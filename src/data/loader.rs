//! Batches without end, from a place that can be saved and found again.

use std::collections::VecDeque;

use hotloop_hl::profile::{self, Cause};
use hotloop_hl::{Stream, Worker, ensure};

use super::plan::{Plan, Position};
use super::source::Prefetcher;
use super::{Dataset, Source, Tokens};
use crate::{Device, ErrorKind, Result, Tensor};

/// The most batches that are made at once.
const MOST_AT_ONCE: usize = 1024;

/// An iterator over batches that runs on through the epochs. Each is `[inputs, labels]`, or the `N` fields of a [`Source`].
///
/// Each epoch has a new order, which depends on the seed and the epoch's number alone, so a loader that
/// [`seek`](Self::seek)s to another's [`position`](Self::position) goes on with the same batches. The last batch of
/// an epoch may be short. The seed and the device are those of the worker that makes the loader.
///
/// After an error the loader stays at the batch that failed, and yields nothing until the next `seek`.
///
/// ```
/// use hotloop::data::{self, Loader};
///
/// let digits = data::digits()?.train;
/// let mut loader = Loader::new(&digits, 64)?.seed(7);
/// loader.nth(30).unwrap()?;
/// assert_eq!((loader.steps_per_epoch(), loader.position().epoch), (26, 1));
///
/// let mut resumed = Loader::new(&digits, 64)?.seed(7);
/// resumed.seek(loader.position())?;
/// let ([_, labels], [_, same]) = (loader.next().unwrap()?, resumed.next().unwrap()?);
/// assert_eq!(labels.to_vec::<i64>()?, same.to_vec::<i64>()?);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[must_use]
#[debug("a loader of batches of {} on {device} at {position:?}", plan.size)]
pub struct Loader<const N: usize = 2> {
    origin: Origin<N>,
    plan: Plan,
    device: Device,
    position: Position,
    /// The batches from `position` on that are made already.
    ready: VecDeque<[Tensor; N]>,
    failed: bool,
    /// How many batches it makes at once. That is one, once more have not fitted beside a step.
    most_at_once: usize,
}

enum Origin<const N: usize> {
    Dataset { data: Box<Dataset>, uploads: Option<Stream> },
    Tokens { tokens: Tokens, context: usize },
    Source(Prefetcher<N>),
}

impl Loader {
    /// Shuffled batches of `size` samples. Many are gathered at once and handed out as views, so a batch costs no
    /// launch, and the loader never waits for the device.
    #[track_caller]
    pub fn new(data: &Dataset, size: usize) -> Result<Loader> {
        let origin = Origin::Dataset { data: Box::new(data.clone()), uploads: None };
        crate::check("loader", || Ok(Loader::with(origin, Plan::of_samples(data.len(), size)?)))
    }

    /// Batches of `size` windows of `context` tokens that start at random places. The labels are the inputs one
    /// token on, and an epoch is as many whole batches as would cover the sequence. Several batches are uploaded at a time.
    ///
    /// [`in_order`](Self::in_order), the windows lie end to end, and only whole ones are used. A sequence that is
    /// shorter than the context gives shorter windows.
    #[track_caller]
    pub fn from_tokens(tokens: &Tokens, size: usize, context: usize) -> Result<Loader> {
        crate::check("loader", || {
            ensure!(tokens.len() >= 2, "{} tokens are too few to predict one from another", tokens.len());
            ensure!(context > 0, "the context is 0");
            let context = context.min(tokens.len() - 1);
            let plan = Plan::of_windows(tokens.len(), size, context)?;
            Ok(Loader::with(Origin::Tokens { tokens: tokens.clone(), context }, plan))
        })
    }
}

impl<const N: usize> Loader<N> {
    /// Shuffled batches of `size` samples of your own, which [`threads`](Self::threads) make ahead of their use.
    #[track_caller]
    pub fn from_source(source: impl Source<N>, size: usize) -> Result<Self> {
        const { assert!(N > 0, "a batch has at least one field") };
        crate::check("loader", || {
            let plan = Plan::of_samples(source.samples(), size)?;
            Ok(Loader::with(Origin::Source(Prefetcher::new(source)), plan))
        })
    }

    fn with(origin: Origin<N>, plan: Plan) -> Self {
        let (device, position) = (Worker::device(), Position::default());
        Loader {
            origin,
            plan,
            device,
            position,
            ready: VecDeque::new(),
            failed: false,
            most_at_once: MOST_AT_ONCE,
        }
    }

    /// Sets the seed of the order, in place of the worker's.
    pub fn seed(mut self, seed: u64) -> Self {
        self.plan.seed = seed;
        self.restart(self.position);
        self
    }

    /// Keeps the stored order in every epoch, as for evaluation, and goes back to the start.
    pub fn in_order(mut self) -> Self {
        self.plan.shuffled = false;
        self.restart(Position::default());
        self
    }

    /// Sets how many threads call a [`Source`]: at least one, and by default one for each core, up to four.
    /// Each works up to two batches ahead. The number changes no batch, and other data needs no threads.
    pub fn threads(mut self, threads: usize) -> Self {
        if let Origin::Source(prefetcher) = &mut self.origin {
            prefetcher.set_threads(threads);
        }
        self
    }

    /// Keeps only part `rank` of each batch, cut into `ranks` runs of nearly equal length.
    ///
    /// A part may be empty, so every rank has the same number of batches and the same positions. All ranks
    /// need the same seed. In a [job](crate::parallel) a loader starts with its rank's share, and `share(0, 1)`
    /// gives whole batches.
    #[track_caller]
    pub fn share(mut self, rank: usize, ranks: usize) -> Result<Self> {
        crate::check("loader", || {
            ensure!(rank < ranks, "there is no rank {rank} among {ranks}");
            (self.plan.rank, self.plan.ranks) = (rank, ranks);
            self.restart(self.position);
            Ok(self)
        })
    }

    /// The number of batches in an epoch.
    pub fn steps_per_epoch(&self) -> u64 {
        self.plan.steps_from(Position::default()) as u64
    }

    /// The place of the next batch. After an epoch's last batch, that is the start of the next epoch.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Makes the batch at `position` the next one. It is an error if no batch starts there.
    #[track_caller]
    pub fn seek(&mut self, position: Position) -> Result<()> {
        crate::check("loader", || self.plan.check(position))?;
        self.restart(position);
        Ok(())
    }

    /// The batches that are left of the current epoch.
    pub fn epoch(&mut self) -> impl Iterator<Item = Result<[Tensor; N]>> {
        let left = self.plan.steps_from(self.position);
        self.take(left)
    }

    /// One line that says what decides the whole batches: the data with its checksum, the batch size and the
    /// seed. A resumed run compares it with the saved one. The share, threads and device are no part of it.
    ///
    /// It reads all the data, except that of over 64 MiB of tokens it reads 256 pages spread evenly.
    pub fn fingerprint(&self) -> Result<String> {
        let data = match &self.origin {
            Origin::Dataset { data, .. } => data.fingerprint()?,
            Origin::Tokens { tokens, context } => format!("{}, windows of {context}", tokens.fingerprint()?),
            Origin::Source(prefetcher) => prefetcher.fingerprint(),
        };
        let order = if self.plan.shuffled { "shuffled" } else { "in order" };
        Ok(format!("{data}, batches of {}, {order}, seed {}", self.plan.size, self.plan.seed))
    }

    fn restart(&mut self, position: Position) {
        (self.position, self.failed) = (position, false);
        self.ready.clear();
        if let Origin::Source(prefetcher) = &mut self.origin {
            prefetcher.stop();
        }
    }

    /// Makes the batch at `position`, and maybe more of its epoch.
    fn refill(&mut self) -> Result<()> {
        match self.make_batches() {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && !matches!(self.origin, Origin::Source(_)) =>
            {
                self.most_at_once = 1;
                self.make_batches()
            }
            made => made,
        }
    }

    fn make_batches(&mut self) -> Result<()> {
        let Loader { plan, ready, most_at_once, .. } = self;
        let (start, device) = (self.position, self.device);
        let mut make = |samples: usize, gather: &mut dyn FnMut(&[usize]) -> Result<[Tensor; 2]>| {
            let (mut indices, mut parts, mut position) = (Vec::new(), Vec::new(), start);
            let batches = (samples / plan.size.div_ceil(plan.ranks)).clamp(1, *most_at_once);
            for _ in 0..batches.min(plan.steps_from(start)) {
                let first = indices.len();
                plan.extend(position, plan.part(position), &mut indices)?;
                parts.push(first..indices.len());
                position = plan.after(position);
            }
            let [inputs, labels] = gather(&indices)?;
            for part in parts {
                let batch = [inputs.slice(0, part.clone())?, labels.slice(0, part)?];
                // Only a loader of two fields has these origins.
                ready.push_back(std::array::from_fn(|field| batch[field].clone()));
            }
            Ok(())
        };
        match &mut self.origin {
            Origin::Dataset { data, uploads } => {
                make(data.gathered_at_once(), &mut |indices| data.gather(indices, device, uploads))
            }
            Origin::Tokens { tokens, context } => {
                make(Tokens::CUT_AT_ONCE / *context, &mut |starts| tokens.windows(starts, *context, device))
            }
            Origin::Source(prefetcher) => prefetcher.take(plan, start).map(|batch| ready.push_back(batch)),
        }
    }
}

impl<const N: usize> Iterator for Loader<N> {
    type Item = Result<[Tensor; N]>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ready.is_empty() && !self.failed {
            let _wait = profile::wait(Cause::Data);
            let _unsynced = Worker::pause_sync();
            if let Err(error) = self.refill() {
                self.restart(self.position);
                self.failed = true;
                return Some(Err(error.during("loader")));
            }
        }
        let batch = self.ready.pop_front()?;
        self.position = self.plan.after(self.position);
        Some(Ok(batch))
    }
}

/// A loader with any number of fields, as a run holds it.
pub(crate) trait AnyLoader: Send + Sync {
    fn next_fields(&mut self) -> Option<Result<Vec<Tensor>>>;
    fn position(&self) -> Position;
    fn seek(&mut self, position: Position) -> Result<()>;
    fn fingerprint(&self) -> Result<String>;
}

impl<const N: usize> AnyLoader for Loader<N> {
    fn next_fields(&mut self) -> Option<Result<Vec<Tensor>>> {
        self.next().map(|batch| batch.map(Vec::from))
    }

    fn position(&self) -> Position {
        self.position
    }

    fn seek(&mut self, position: Position) -> Result<()> {
        Loader::seek(self, position)
    }

    fn fingerprint(&self) -> Result<String> {
        Loader::fingerprint(self)
    }
}
