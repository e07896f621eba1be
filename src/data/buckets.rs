//! Padding sequences to a few fixed lengths.

use hotloop_hl::{ensure, error};

use crate::{Element, Result, Tensor};

/// The lengths that batches of sequences are padded to. A [`Step`](crate::Step) is recorded for each shape of
/// its inputs, so this keeps its recordings few, and lets [`prepare`](crate::Step::prepare) make them all early.
///
/// ```
/// let buckets = hotloop::data::Buckets::new([4, 8])?;
/// let [tokens, lengths] = buckets.pad(&[vec![7, 8, 9], vec![5]], 0)?;
/// assert_eq!(tokens.to_vec::<i32>()?, [7, 8, 9, 0, 5, 0, 0, 0]);
/// assert_eq!(lengths.to_vec::<i64>()?, [3, 1]);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Buckets(Vec<usize>);

impl Buckets {
    /// Buckets of these lengths, in any order. There must be at least one.
    #[track_caller]
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Result<Buckets> {
        let mut lengths = Vec::from_iter(lengths);
        lengths.sort_unstable();
        lengths.dedup();
        crate::check("buckets", || {
            ensure!(!lengths.is_empty(), "there are no lengths");
            Ok(Buckets(lengths))
        })
    }

    /// The buckets' lengths, shortest first.
    pub fn lengths(&self) -> &[usize] {
        &self.0
    }

    /// The length of the shortest bucket that holds `len` steps. It is an error if none does.
    #[track_caller]
    pub fn fit(&self, len: usize) -> Result<usize> {
        let found = self.0.iter().copied().find(|&bucket| bucket >= len);
        crate::check("buckets", || {
            found.ok_or_else(|| error!(Invalid, "a sequence of {len} steps fits none of {:?}", self.0))
        })
    }

    /// The `[batch, bucket]` sequences, filled up with `padding` to the bucket that fits the longest, and their
    /// `[batch]` i64 lengths. Both are on the worker's device.
    #[track_caller]
    pub fn pad<T: Element>(&self, sequences: &[impl AsRef<[T]>], padding: T) -> Result<[Tensor; 2]> {
        let lengths = Vec::from_iter(sequences.iter().map(|sequence| sequence.as_ref().len() as i64));
        let (batch, steps) = (lengths.len(), self.fit(lengths.iter().max().map_or(0, |&len| len as usize))?);
        let mut values = Vec::new();
        crate::check("buckets", || {
            let reserved = values.try_reserve_exact(batch.saturating_mul(steps));
            reserved
                .map_err(|_| error!(OutOfMemory, "{batch} sequences of {steps} steps do not fit in memory"))
        })?;
        for (index, sequence) in sequences.iter().enumerate() {
            values.extend_from_slice(sequence.as_ref());
            values.resize((index + 1) * steps, padding);
        }
        Ok([Tensor::from_slice(&values, [batch, steps])?, Tensor::from_slice(&lengths, [batch])?])
    }
}
