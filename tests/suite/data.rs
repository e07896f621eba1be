//! Data sets, batches and IDX files.

use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::write::GzEncoder;
use hotloop::data::{self, Batches, Dataset};
use hotloop::{DType, Device, Result, Tensor, Worker};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::{Outcome, assert_fails, fresh_cpu};

/// Sample `i` has the label `i`, and the input `2 i` in each of `width` places.
fn numbered(len: usize, width: usize) -> Result<Dataset> {
    let _worker = Worker::on(fresh_cpu()).bind()?;
    let labels = Tensor::arange(len, DType::I32)?;
    Dataset::new(&labels.mul(2)?.unsqueeze(1)?.broadcast_to([len, width])?, &labels)
}

/// The labels of each batch, after checking that the inputs belong to them.
fn labels_of(batches: Batches) -> Result<Vec<Vec<i64>>> {
    let batches = batches.collect::<Result<Vec<_>>>()?;
    let check = |[inputs, labels]: &[Tensor; 2]| {
        assert_eq!((inputs.device(), inputs.dtype()), (Worker::device(), DType::F32));
        assert!(inputs.eq(labels.unsqueeze(1)?)?.min()?.item::<bool>()?);
        labels.to_vec()
    };
    batches.iter().map(check).collect()
}

on_each_device! {
    fn each_epoch_has_every_sample_once_in_a_new_order(_) {
        // Wide enough for an epoch to be gathered in several parts.
        let epochs = |resident: bool| {
            let data = numbered(100, 100_000)?.divided_by(2.0).resident(resident);
            Ok::<_, hotloop::Error>([labels_of(data.shuffled(16))?, labels_of(data.shuffled(16))?, labels_of(data.batches(16))?])
        };
        let found = epochs(true)?;
        assert_eq!(found, epochs(false)?);
        assert!(found[0] != found[1] && found[0] != found[2] && found[2].concat().is_sorted());
        for epoch in found {
            assert_eq!(Vec::from_iter(epoch.iter().map(Vec::len)), [16, 16, 16, 16, 16, 16, 4]);
            let mut all = epoch.concat();
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..100));
        }
        assert_fails(numbered(3, 1)?.batches(0).next().unwrap(), &["the batch size is 0"]);
        assert_eq!(labels_of(numbered(2, 1)?.divided_by(2.0).batches(usize::MAX))?, [[0, 1]]);
    }
}

#[test]
fn the_held_out_tenth_is_scattered_and_does_not_depend_on_the_seed() -> Outcome {
    let held_out = |seed| {
        let _worker = Worker::on(Device::CPU).seed(seed).bind()?;
        numbered(1000, 1)?.hold_out()?.test.labels().to_vec::<i64>()
    };
    let labels = held_out(1)?;
    assert_eq!((labels.len(), &labels), (100, &held_out(2)?));
    assert!((0..10).all(|digit| labels.iter().any(|label| label % 10 == digit)
        && labels.iter().any(|label| label / 100 == digit)));
    Ok(())
}

fn idx(code: u8, shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, code, shape.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn read(bytes: &[u8]) -> Result<Tensor> {
    let file = tempfile::Builder::new().suffix(".idx").tempfile().unwrap();
    fs::write(file.path(), bytes).unwrap();
    data::read_idx(file.path())
}

#[test]
fn idx_files_of_every_type_are_read_gzipped_or_not() -> Outcome {
    for (code, bytes, expected) in [
        (0x08, &[200][..], 200.0),
        (0x09, &[0xFE], -2.0),
        (0x0B, &(-300i16).to_be_bytes(), -300.0),
        (0x0C, &70_000i32.to_be_bytes(), 70_000.0),
        (0x0D, &1.5f32.to_be_bytes(), 1.5),
        (0x0E, &(-0.25f64).to_be_bytes(), -0.25),
    ] {
        let file = idx(code, &[2, 1], &bytes.repeat(2));
        for tensor in [read(&file)?, read(&gzipped(&file))?] {
            assert_eq!((tensor.shape(), tensor.to_vec::<f32>()?), (&[2, 1][..], vec![expected; 2]));
        }
    }
    Ok(())
}

#[test]
fn a_damaged_idx_file_is_named_with_its_fault() {
    assert_fails(read(b"label,x\n1,2\n"), &[".idx: this is not an IDX file"]);
    assert_fails(read(&idx(8, &[2, 2], &[])[..9]), &["ends inside its header"]);
    assert_fails(read(&idx(8, &[u32::MAX; 3], &[1, 2, 3])), &["ends after 3 of its values"]);
    assert_fails(read(&idx(8, &[2], &[1, 2, 3])), &["goes on past the shape [2]"]);
    let mut flipped = gzipped(&idx(8, &[2], &[1, 2]));
    let checksum = flipped.len() - 6;
    flipped[checksum] ^= 1;
    assert_fails(read(&flipped), &[".idx: ", "checksum"]);
}

#[test]
fn a_folder_is_loaded_or_its_missing_file_is_named() -> Outcome {
    let folder = tempfile::tempdir()?;
    let write = |name: &str, bytes: Vec<u8>| fs::write(folder.path().join(name), bytes);
    assert_fails(data::load(Path::new("no/such/folder")), &["no/such/folder: No such file"]);
    write("train-images-idx3-ubyte.gz", gzipped(&idx(8, &[20, 1, 2], &[51; 40])))?;
    assert_fails(data::load(&folder), &["train-labels-idx1-ubyte is missing"]);
    write("Train-Labels.idx1-ubyte", idx(8, &[19], &[1; 19]))?;
    assert_fails(data::load(&folder), &["expected one integer label for each of [20, 1, 2]", "found u8[19]"]);
    write("Train-Labels.idx1-ubyte", idx(8, &[20], &[1; 20]))?;
    let split = data::load(&folder)?;
    assert_eq!((split.train.len(), split.test.len()), (18, 2));

    write("t10k-images-idx3-ubyte", idx(8, &[1, 1, 2], &[255, 51]))?;
    write("t10k-labels-idx1-ubyte", idx(8, &[1], &[4]))?;
    let _worker = Worker::on(Device::CPU).bind()?;
    let [inputs, labels] = data::load(&folder)?.test.batches(8).next().unwrap()?;
    assert_eq!((inputs.to_vec::<f32>()?, labels.to_vec::<i64>()?), (vec![1.0, 0.2], vec![4]));
    Ok(())
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn an_idx_file_is_read_only_if_its_size_is_its_headers(shape in prop::collection::vec(0u32..3, 0..4), len in 0usize..9) {
        let values = Vec::from_iter(0..len as u8);
        let expected = (shape.iter().product::<u32>() as usize == len).then_some(values.clone());
        prop_assert_eq!(read(&idx(8, &shape, &values)).and_then(|tensor| tensor.to_vec::<u8>()).ok(), expected);
    }
}
