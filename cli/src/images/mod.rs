//! Image files as a source of batches. Threads decode them as they are needed, and the device does the rest.

pub mod decode;
pub mod folder;

use std::path::PathBuf;

use hotloop::data::{ImageTransform, Loader, Source};
use hotloop::{DType, Result, Tensor, Worker, parallel};

/// The size that published ResNets were trained at.
pub const PUBLISHED_SIZE: usize = 224;
/// Each thread is up to two batches ahead.
const MOST_THREADS: usize = 32;

/// Its batches are square pixels, labels, and each image's width over its height.
#[derive(Clone)]
pub struct Images {
    pub samples: Vec<(PathBuf, i64)>,
    pub transform: ImageTransform,
    /// Whether a square is all of its image, to be cropped at random, or the centre that the model takes.
    pub are_whole: bool,
}

impl Images {
    pub fn loader(self, batch: usize) -> Result<Loader<3>> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / parallel::ranks()).min(MOST_THREADS).min(self.samples.len().div_ceil(batch));
        Ok(Loader::from_source(self, batch)?.threads(threads))
    }

    /// One pass in order: batches of the normalised centres, and the labels.
    pub fn centres(self, batch: usize) -> Result<impl Iterator<Item = Result<[Tensor; 2]>>> {
        let (transform, loader) =
            (self.transform, Images { are_whole: false, ..self }.loader(batch)?.in_order());
        let count = loader.steps_per_epoch() as usize;
        Ok(loader.take(count).map(move |batch| {
            batch.and_then(|[pixels, labels, _]| Ok([transform.normalise(&pixels)?, labels]))
        }))
    }
}

impl Source<3> for Images {
    fn samples(&self) -> usize {
        self.samples.len()
    }

    fn batch(&self, indices: &[usize]) -> Result<[Tensor; 3], Box<dyn std::error::Error + Send + Sync>> {
        let ImageTransform { size, crop, .. } = self.transform;
        // A whole image is a little larger than its crops: 256 for 224.
        let (side, crop) = if self.are_whole { (size * 8 / 7, None) } else { (size, Some(crop)) };
        let (len, mut pixels, mut labels, mut aspects) = (indices.len(), Vec::new(), Vec::new(), Vec::new());
        pixels.try_reserve_exact(len * side * side * 3)?;
        pixels.resize(len * side * side * 3, 0);
        for (&index, square) in indices.iter().zip(pixels.chunks_mut(side * side * 3)) {
            let (path, label) = &self.samples[index];
            let image = decode::read(path)?;
            decode::resize(&image, crop, side as u32, square).map_err(|cause| folder::bad(path, cause))?;
            labels.push(*label);
            aspects.push(image.width() as f32 / image.height() as f32);
        }
        let pixels = Tensor::from_bytes(&pixels, DType::U8, [len, side, side, 3], Worker::device())?;
        Ok([pixels, Tensor::from_slice(&labels, [len])?, Tensor::from_slice(&aspects, [len])?])
    }

    /// Of the files' names, lengths and labels. The folder may move.
    fn fingerprint(&self) -> String {
        let checksum = self.samples.iter().fold(0, |checksum, (path, label)| {
            let len = path.metadata().map_or(0, |about| about.len());
            crc32c::crc32c_append(checksum, format!("{}/{len}/{label}/", folder::name_of(path)).as_bytes())
        });
        format!(
            "{} with checksum {checksum:08x}",
            if self.are_whole { "images to crop at random" } else { "images" }
        )
    }
}
