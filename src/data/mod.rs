//! Labelled samples and sequences of tokens: reading them from files, and feeding them to a device in batches.
//!
//! [`load`] and [`Tokens::read`] read files, a [`Source`] stands for data of your own, and a [`Loader`] makes batches.
//! [`Reader::prepare`] also standardises and encodes what it reads, and tells how in a [`Preparation`].

mod batches;
mod buckets;
mod dataset;
mod images;
mod loader;
mod plan;
mod preparation;
mod read;
mod shuffle;
mod source;
mod tokens;

use std::path::Path;

pub use batches::Batches;
pub use buckets::Buckets;
pub use dataset::Dataset;
pub use images::ImageTransform;
pub(crate) use loader::AnyLoader;
pub use loader::Loader;
pub use plan::Position;
pub use preparation::{Preparation, Task};
pub(crate) use read::kind::kind_in_words;
pub use read::lines::Lines;
pub use read::{Reader, read_array};
pub use source::Source;
pub use tokens::Tokens;

use crate::{DType, Device, Result, Tensor};

/// Samples to train on, and samples that are held out to judge the result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Split {
    /// The samples to train on.
    pub train: Dataset,
    /// The held-out samples.
    pub test: Dataset,
    /// The name of each class, by its label: the file's word for it, or its number. It is empty after
    /// [`Dataset::hold_out`], which knows of no classes.
    pub classes: Vec<String>,
    /// The heading of each input of a table, in the order that a sample has them: the file's. A table with no
    /// header has empty headings. Other data has none, and nor do prepared samples.
    pub columns: Vec<String>,
}

impl Split {
    /// Of a training and a test part, or of one part from which some samples are held out.
    fn of(mut parts: Vec<Dataset>) -> Result<Split> {
        let train = parts.remove(0);
        match parts.pop() {
            Some(test) => Ok(Split { train, test, classes: Vec::new(), columns: Vec::new() }),
            None => train.hold_out(),
        }
    }
}

/// Reads labelled samples from a table, NumPy's files or a folder of IDX files. See [`Reader::load`].
pub fn load(path: impl AsRef<Path>) -> Result<Split> {
    Reader::new().load(path)
}

/// 1,797 handwritten digits, with a tenth held out. A batch of them is `[batch, 8, 8]` pixels from 0 to 1.
///
/// They are from *Optical Recognition of Handwritten Digits* by E. Alpaydin and C. Kaynak, in the UCI
/// Machine Learning Repository (CC BY 4.0).
pub fn digits() -> Result<Split> {
    let images = read::idx::parse("digits", include_bytes!("digits/images.idx"))?.tensor()?;
    let labels = read::idx::parse("digits", include_bytes!("digits/labels.idx"))?.tensor()?;
    let classes = (0..10).map(|digit: u8| digit.to_string()).collect();
    Ok(Split { classes, ..Dataset::new(&images, &labels)?.divided_by(16.0).hold_out()? })
}

/// Makes room for `more` values, or says that there is none.
fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<()> {
    values.try_reserve(more).map_err(|_| {
        let bytes = (values.len() as u128 + more as u128) * size_of::<T>() as u128;
        hotloop_hl::error!(OutOfMemory, "the host is out of memory: asked for {bytes} bytes")
    })
}

/// As `Vec::with_capacity`, but a lack of memory is an error.
fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    reserve(&mut values, len).map(|()| values)
}

fn i64_row(values: impl ExactSizeIterator<Item = i64>, device: Device) -> Result<Tensor> {
    let (len, mut bytes) = (values.len(), with_room(values.len() * size_of::<i64>())?);
    bytes.extend(values.flat_map(i64::to_le_bytes));
    Tensor::from_bytes(&bytes, DType::I64, [len], device)
}
