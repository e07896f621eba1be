//! Reading data files. Those in `tests/fixtures/readers.zip` were written by NumPy and Python's csv module.

mod arrays;
mod damage;
mod prepared;
mod tables;
mod targets;
mod tokens;

use std::io::Cursor;
use std::path::{Path, PathBuf};

use hotloop::data::{Dataset, Reader, Split};
use hotloop::{Device, Result, Worker};
use targets::{gzipped, idx, llm_c};
use tempfile::TempDir;

/// A folder that is removed with this value.
struct Folder(TempDir);

impl Folder {
    fn new() -> Folder {
        Folder(tempfile::tempdir().unwrap())
    }

    fn of_fixtures() -> Folder {
        let (folder, bytes) = (Folder::new(), include_bytes!("../../fixtures/readers.zip"));
        zip::ZipArchive::new(Cursor::new(bytes)).unwrap().extract(&folder.0).unwrap();
        folder
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.at(name)).unwrap()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.at(name), bytes).unwrap();
        self.at(name)
    }

    /// The paths in a folder within this one, which must number `count`.
    fn list(&self, name: &str, count: usize) -> Vec<PathBuf> {
        let paths = Vec::from_iter(self.at(name).read_dir().unwrap().map(|entry| entry.unwrap().path()));
        assert_eq!(paths.len(), count);
        paths
    }
}

/// All inputs and labels, as batches have them.
fn batch(data: &Dataset) -> Result<(Vec<f32>, Vec<i64>)> {
    let _worker = Worker::on(Device::CPU).bind()?;
    let [inputs, labels] = data.batches(usize::MAX).next().unwrap()?;
    assert_eq!(inputs.dtype(), hotloop::DType::F32);
    Ok((inputs.to_vec()?, labels.to_vec()?))
}

/// The inputs and the class's name of each sample of both parts, sorted by their inputs.
fn samples(split: &Split) -> Result<Vec<(Vec<f32>, String)>> {
    let mut all = Vec::new();
    for part in [&split.train, &split.test] {
        let (inputs, labels) = batch(part)?;
        let names = labels.iter().map(|&label| split.classes[label as usize].clone());
        all.extend(inputs.chunks(inputs.len() / labels.len()).map(Vec::from).zip(names));
    }
    all.sort_by(|a, b| a.partial_cmp(b).unwrap());
    Ok(all)
}

/// Asserts that a file holds the fixtures' 20 samples, in classes of these names.
#[track_caller]
fn assert_holds_the_samples(reader: &Reader, path: &Path, classes: [&str; 3]) {
    let split = reader.load(path).unwrap();
    let sample = |i: u8| {
        (vec![f32::from(i), 100.0 - f32::from(i), f32::from(i) / 4.0 - 2.0], classes[i as usize % 3].into())
    };
    assert_eq!(samples(&split).unwrap(), Vec::from_iter((0..20).map(sample)), "{}", path.display());
    assert_eq!(
        (split.classes, split.test.len()),
        (classes.map(String::from).into(), 2),
        "{}",
        path.display()
    );
}
