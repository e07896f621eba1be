//! Which samples make up the batch at each position, and which of them are one rank's.

use std::ops::Range;

use hotloop_hl::{Worker, ensure};

use super::shuffle::SplitMix64;
use crate::Result;

/// The place of a batch in a [`Loader`](super::Loader)'s run through the epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// The number of finished epochs.
    pub epoch: u64,
    /// The samples that were handed out in this epoch, to all ranks together.
    pub samples: u64,
}

/// What an index stands for.
#[derive(Clone, Copy)]
enum Items {
    /// One of this many samples.
    Samples(usize),
    /// The first token of a window.
    Windows { tokens: usize, context: usize },
}

pub(super) struct Plan {
    items: Items,
    /// The samples of a whole batch.
    pub size: usize,
    pub seed: u64,
    pub shuffled: bool,
    pub rank: usize,
    pub ranks: usize,
    /// The latest shuffle, after its seed and epoch.
    order: Option<((u64, u64), Vec<usize>)>,
}

impl Plan {
    pub fn of_samples(samples: usize, size: usize) -> Result<Plan> {
        ensure!(samples > 0, "there are no samples");
        Plan::new(Items::Samples(samples), size)
    }

    /// `context` is at least 1, and less than `tokens`.
    pub fn of_windows(tokens: usize, size: usize, context: usize) -> Result<Plan> {
        Plan::new(Items::Windows { tokens, context }, size)
    }

    fn new(items: Items, size: usize) -> Result<Plan> {
        ensure!(size > 0, "the batch size is 0");
        Ok(Plan {
            items,
            size,
            seed: Worker::generator().seed,
            shuffled: true,
            rank: crate::parallel::rank(),
            ranks: crate::parallel::ranks(),
            order: None,
        })
    }

    /// The samples of an epoch.
    fn len(&self) -> usize {
        match self.items {
            Items::Samples(samples) => samples,
            Items::Windows { tokens, context } if self.shuffled => {
                tokens.div_ceil(self.size.saturating_mul(context)) * self.size
            }
            Items::Windows { tokens, context } => (tokens - 1) / context,
        }
    }

    /// Fails unless a batch starts at `position`.
    pub fn check(&self, Position { samples, .. }: Position) -> Result<()> {
        let (len, size) = (self.len(), self.size);
        ensure!(
            samples < len as u64 && samples.is_multiple_of(size as u64),
            "no batch starts at sample {samples}: an epoch has {len} samples in batches of {size}"
        );
        Ok(())
    }

    /// The batches from `position` to the end of its epoch.
    pub fn steps_from(&self, position: Position) -> usize {
        (self.len() - position.samples as usize).div_ceil(self.size)
    }

    /// The position of the batch that follows the one at `position`.
    pub fn after(&self, position: Position) -> Position {
        match self.steps_from(position) {
            1 => Position { epoch: position.epoch.wrapping_add(1), samples: 0 },
            _ => Position { samples: position.samples + self.size as u64, ..position },
        }
    }

    /// This rank's part of the batch at `position`, counted from that batch's start.
    pub fn part(&self, position: Position) -> Range<usize> {
        let whole = self.size.min(self.len() - position.samples as usize);
        let edge = |rank: usize| (whole as u128 * rank as u128).div_ceil(self.ranks as u128) as usize;
        edge(self.rank)..edge(self.rank + 1)
    }

    /// Appends the indices of a `part` of the batch at `position`.
    pub fn extend(&mut self, position: Position, part: Range<usize>, indices: &mut Vec<usize>) -> Result<()> {
        super::reserve(indices, part.len())?;
        let Position { epoch, samples } = position;
        let places = samples as usize + part.start..samples as usize + part.end;
        match (self.items, self.shuffled) {
            (Items::Samples(_), false) => indices.extend(places),
            (Items::Windows { context, .. }, false) => indices.extend(places.map(|place| place * context)),
            (Items::Samples(len), true) => {
                let key = (self.seed, epoch);
                let known = self.order.take().filter(|order| order.0 == key).map(|order| order.1);
                let order = known.map_or_else(|| SplitMix64::new(self.seed, epoch).permutation(len), Ok)?;
                indices.extend(&self.order.insert((key, order)).1[places]);
            }
            (Items::Windows { tokens, context }, true) => {
                let earlier = epoch.wrapping_mul(self.steps_from(Position::default()) as u64);
                let mut random = SplitMix64::new(self.seed, earlier.wrapping_add(samples / self.size as u64));
                indices.extend((0..part.end).map(|_| random.below(tokens - context)).skip(part.start));
            }
        }
        Ok(())
    }
}
