//! IDX, `.npy` and `.npz` files, folders, and files that are something else.

use hotloop::data::{self, Reader, read_array};
use hotloop::models::{Cnn, Mlp};
use hotloop::{DType, ErrorKind, Params, Precision, Tensor};

use super::targets::zipped;
use super::{Folder, assert_holds_the_samples, batch, gzipped, idx};
use crate::support::{Outcome, assert_fails};

#[test]
fn numpys_arrays_are_read_in_every_type_and_order() -> Outcome {
    let files = Folder::of_fixtures();
    for path in files.list("types", 52) {
        let name = path.file_name().unwrap().to_string_lossy();
        if name.starts_with("f16") && !cfg!(target_arch = "x86_64") {
            continue;
        }
        let expected = (0..24u8).map(f32::from).map(|value| match &name[..1] {
            "b" => value % 2.0,
            "u" => value,
            "i" => value - 12.0,
            _ => (value - 12.0) / 4.0,
        });
        let tensor = read_array(&path)?;
        assert_eq!((tensor.shape(), tensor.to_vec::<f32>()?), (&[2, 3, 4][..], expected.collect()), "{name}");
    }
    assert_eq!(read_array(files.at("types/u4-big-F.npy"))?.dtype(), DType::I64);
    assert_eq!(read_array(files.at("scalar.npy"))?.item::<f32>()?, 2.5);
    for name in ["version-2.npy", "version-3.npy"] {
        assert_eq!(read_array(files.at(name))?.to_vec::<f32>()?[57..], [19.0, 81.0, 2.75]);
    }
    Ok(())
}

#[test]
fn the_same_samples_come_from_every_kind_of_file_gzipped_or_not() -> Outcome {
    let files = Folder::of_fixtures();
    for (folder, count, classes) in [("numbers", 6, ["0", "1", "2"]), ("words", 11, ["cat", "dog", "émeu"])]
    {
        for path in files.list(folder, count) {
            assert_holds_the_samples(&Reader::new(), &path, classes);
            if path.is_file() {
                assert_holds_the_samples(
                    &Reader::new(),
                    &files.write("data", gzipped(&std::fs::read(path)?)),
                    classes,
                );
            }
        }
    }
    assert_holds_the_samples(&Reader::new(), &files.at("numbers/arrays/x_train.npy"), ["0", "1", "2"]);
    for name in ["matrix.npy", "bare.csv"] {
        assert_holds_the_samples(&Reader::new().label("4"), &files.at(name), ["0", "1", "2"]);
        assert_fails(data::load(files.at(name)), &["label column", "number"]);
        assert_fails(Reader::new().label("5").load(files.at(name)), &["column 5"]);
    }
    Ok(())
}

#[test]
fn pixels_of_any_type_are_scaled_and_get_their_channels_first() -> Outcome {
    let files = Folder::of_fixtures();
    for name in ["images-u1.npz", "images-f8.npz"] {
        let split = data::load(files.at(name))?;
        assert_eq!(
            (split.train.len(), split.train.sample_shape(), split.train.divisor()),
            (3, &[3, 5, 6][..], 255.0)
        );
        let expected = (0..90).map(|place| ((270 + place % 30 * 3 + place / 30) % 256) as f32 / 255.0);
        assert_eq!((batch(&split.test)?, split.classes.len()), ((expected.collect(), vec![4]), 5));
    }
    Ok(())
}

/// A `.npy` file of 8 rows of `values`, each cut to the size of a little-endian type such as `i8`.
fn npy_of(kind: &str, values: &[i64]) -> Vec<u8> {
    let header = format!("{{'descr':'<{kind}','fortran_order':False,'shape':(8,{})}}", values.len());
    let row =
        values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(kind[1..].parse().unwrap()));
    let start = [&b"\x93NUMPY\x01\0"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes()];
    [start.concat(), Vec::from_iter(row).repeat(8)].concat()
}

on_each_device! {
    fn token_ids_stay_integers(_) {
        let (files, labels, bytes) = (Folder::new(), npy_of("i8", &[1]), Vec::from_iter(100..200));
        let first_row = |reader: Reader, path| -> Outcome<_> {
            let [ids, _] = reader.load(path)?.train.batches(1).next().unwrap()?;
            Ok((ids.dtype(), ids.to_vec::<i64>()?))
        };
        for (kind, ids) in [
            ("i8", &[3, 50_256, (1 << 24) + 1, i64::MAX][..]),
            ("i8", &[(1 << 24) + 1, -100]),
            ("i8", &[0, 7]),
            ("u8", &[1 << 40]),
            ("i4", &[300, (1 << 24) + 1]),
            ("u4", &[u32::MAX.into()]),
            ("u2", &[50_256]),
            ("i2", &[-1, 300]),
            ("u1", &[0, 3]),
            ("i1", &[-1, 3]),
        ] {
            let (inputs, folder) = (npy_of(kind, ids), Folder::new());
            let archive = zipped(&[[b"x_train.npy", &inputs], [b"y_train.npy", &labels]]);
            folder.write("y_train.npy", &labels);
            for path in [files.write("ids.npz", archive), folder.write("x_train.npy", inputs)] {
                assert_eq!(first_row(Reader::new(), path)?, (DType::I64, ids.to_vec()), "{kind}");
            }
        }
        let path = files.write("bytes.npz", zipped(&[[b"x.npy", &npy_of("i8", &bytes)], [b"y.npy", &labels]]));
        assert_eq!(data::load(&path)?.train.divisor(), 255.0);
        assert_eq!(first_row(Reader::new().raw(), path)?, (DType::I64, bytes));
    }

    fn classifiers_take_integers_as_they_take_floats(_) {
        for precision in [Precision::F32, Precision::Bf16] {
            let (params, ids) = (Params::new(precision), Tensor::arange(32, DType::I64)?.mul(37)?.reshape([2, 4, 4])?);
            let (mlp, cnn) = (Mlp::new(params.at("mlp"), &[16, 3])?, Cnn::new(params.at("cnn"), &[4, 4], 3)?);
            let logits = |x: &Tensor| mlp.forward(x)?.add(cnn.forward(x)?)?.to_bytes();
            assert_eq!(logits(&ids)?, logits(&ids.cast(DType::F32)?)?);
        }
    }
}

#[test]
fn arrays_that_cannot_be_used_are_named_with_their_fault() {
    let files = Folder::of_fixtures();
    for (name, problem) in [
        ("huge.npy", "huge.npy, index [1]: the value is too large"),
        ("complex.npy", "complex numbers"),
        ("objects.npy", "pickled Python objects"),
        ("records.npy", "an array of records"),
    ] {
        assert_fails(read_array(files.at(name)), &[name, problem]);
    }
    for (name, problem) in [
        ("nan.npz", "x_train.npy, index [7, 1]: expected a finite f32, found NaN"),
        ("regression.npz", "y_train.npy, index [1]: expected a class"),
        (
            "unnamed.npz",
            "x_train or train-images-idx3-ubyte is missing; there is \"arr_0.npy\", \"arr_1.npy\"",
        ),
    ] {
        assert_fails(data::load(files.at(name)), &[name, problem]);
    }
    assert_fails(Reader::new().label("kind").load(files.at("numbers/plain.npz")), &["no column \"kind\""]);
    let mut archive = files.bytes("numbers/plain.npz");
    assert_fails(
        data::load(files.write("cut.npz", &archive[..900])),
        &["cut.npz: the zip archive is damaged or cut"],
    );
    archive[400] ^= 1;
    assert_fails(data::load(files.write("flipped.npz", archive)), &["flipped.npz, x_train.npy", "checksum"]);
}

#[test]
fn idx_files_of_every_type_are_read_gzipped_or_not() -> Outcome {
    let files = Folder::new();
    for (code, bytes, expected) in [
        (0x08, &[200][..], 200.0),
        (0x09, &[0xFE], -2.0),
        (0x0B, &(-300i16).to_be_bytes(), -300.0),
        (0x0C, &70_000i32.to_be_bytes(), 70_000.0),
        (0x0D, &1.5f32.to_be_bytes(), 1.5),
        (0x0E, &(-0.25f64).to_be_bytes(), -0.25),
    ] {
        let file = idx(code, &[2, 1], &bytes.repeat(2));
        for file in [gzipped(&gzipped(&file)), gzipped(&file), file] {
            let tensor = read_array(files.write("a.idx", file))?;
            assert_eq!((tensor.shape(), tensor.to_vec::<f32>()?), (&[2, 1][..], vec![expected; 2]));
        }
    }
    Ok(())
}

#[test]
fn a_damaged_idx_file_is_named_with_its_fault() {
    let files = Folder::new();
    let read = |bytes: &[u8]| read_array(files.write("a.idx", bytes));
    assert_fails(read(b"label,x\n1,2\n"), &["a.idx: this is text, not an IDX or .npy file"]);
    assert_fails(read(&idx(8, &[2, 2], &[])[..9]), &["ends inside its header"]);
    assert_fails(read(&idx(8, &[2], &[1, 2, 3])), &["goes on past the shape [2]"]);
    let mut flipped = gzipped(&idx(8, &[2], &[1, 2]));
    let checksum = flipped.len() - 6;
    flipped[checksum] ^= 1;
    assert_fails(read(&flipped), &["a.idx: the gzip file is damaged", "checksum"]);
}

#[test]
fn a_folder_is_loaded_or_its_missing_file_is_named() -> Outcome {
    let files = Folder::new();
    let load = || data::load(&files.0);
    assert_fails(data::load("no/such/folder"), &["no/such/folder: No such file"]);
    assert_fails(load(), &["x_train.npy or train.csv is missing; there is nothing"]);
    let images = files.write("train-images-idx3-ubyte.gz", gzipped(&idx(8, &[20, 1, 2], &[51; 40])));
    assert_fails(load(), &["train-labels-idx1-ubyte is missing"]);
    files.write("Train-Labels.idx1-ubyte", idx(8, &[19], &[1; 19]));
    assert_fails(load(), &["expected one label for each of [20, 1, 2]", "found u8[19]"]);
    files.write("Train-Labels.idx1-ubyte", idx(8, &[20], &[1; 20]));
    files.write("._Train-Labels.idx1-ubyte", "macOS leaves these");
    files.write("train-images.idx3-ubyte", idx(8, &[20, 1, 2], &[51; 40]));
    assert_eq!((load()?.train.len(), load()?.test.len()), (18, 2));

    files.write("t10k-images-idx3-ubyte", idx(8, &[1, 2, 1], &[255, 51]));
    files.write("t10k-labels-idx1-ubyte", idx(8, &[1], &[4]));
    assert_fails(load(), &["training samples have shape [1, 2], but test samples [2, 1]"]);
    files.write("t10k-images-idx3-ubyte", idx(8, &[1, 1, 2], &[255, 51]));
    assert_eq!(batch(&load()?.test)?, (vec![1.0, 0.2], vec![4]));

    files.write("letters-train-images-idx3-ubyte", []);
    assert_fails(load(), &["could be the train inputs", "letters-train-images"]);
    assert_eq!(data::load(images)?.train.len(), 20);
    Ok(())
}

#[test]
fn a_file_is_named_for_what_it_is() -> Outcome {
    let files = Folder::of_fixtures();
    let zip_of = |member: &str| -> Outcome<Vec<u8>> {
        let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
        archive.start_file(member, zip::write::SimpleFileOptions::default())?;
        Ok(archive.finish()?.into_inner())
    };
    for (bytes, what) in [
        (
            &zip_of("xl/workbook.xml")?[..],
            "an Excel workbook, not a table or arrays of samples; save the table as CSV",
        ),
        (&zipped(&[[b"_rels/.rels", b""], [b"xl/workbook.xml", b""]]), "an Excel workbook"),
        (&zip_of("model/data.pkl")?, "a PyTorch file"),
        (&zip_of("iris.csv")?, "a zip archive of \"iris.csv\"; unpack it first"),
        (b"\n<!DOCTYPE HTML>\n<title>404, label</title>", "an HTML page"),
        (b"[ {\"label\": 1} ]", "JSON"),
        (b"%PDF-1.7\n", "a file in PDF format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"\x80\x04\x95\x02\0\0\0\0\0\0\0K\x01.", "a Python pickle"),
        (&gzipped(b"\x89PNG\r\n\x1A\n"), "a file in PNG format"),
        (b"Rar!\x1A\x07\0", "a file in RAR format, not a table or arrays of samples; unpack it first"),
        (b"{\\rtf1 a,label", "a file in RTF format"),
        (b"\xD0\xCF\x11\xE0\xA1\xB1\x1A\xE1", "an old Excel or Office file"),
        (b"RIFF\x24\0\0\0WAVEfmt ", "a file in WAV format"),
        (b"\xEF\xBB\xBF<html>", "an HTML page"),
        (b"a\0,\0l\0a\0b\0e\0l\0\n\0", "UTF-16 text with no byte-order mark"),
        (b"Too many requests", "text that begins \"Too many requests\""),
        (b"\x01\x02\x03\x04\x05", "binary data"),
        (b"", "an empty file"),
    ] {
        for name in ["data.csv", "data.npz"] {
            assert_fails(data::load(files.write(name, bytes)), &[name, &format!("this is {what}")]);
        }
    }
    let misnamed = |name: &str, content: &str| files.write(name, files.bytes(content));
    assert_holds_the_samples(&Reader::new(), &misnamed("a.csv", "numbers/plain.npz"), ["0", "1", "2"]);
    assert_fails(
        data::load(misnamed("a.csv", "matrix.npy")),
        &["despite its name, the file is a NumPy .npy file"],
    );
    Ok(())
}

#[test]
fn the_limit_counts_unpacked_bytes() -> Outcome {
    let files = Folder::of_fixtures();
    let table = format!("a,label\n{}", "1,0\n".repeat(500));
    let (plain, packed) = (files.write("a.csv", &table), files.write("a.csv.gz", gzipped(table.as_bytes())));
    for (path, bytes) in [(plain, 2008), (packed, 2008), (files.at("images-f8.npz"), 2288)] {
        Reader::new().limit(bytes).load(&path)?;
        let error = Reader::new().limit(bytes - 1).load(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_fails::<()>(Err(error), &[&format!("more than the {} bytes", bytes - 1)]);
    }
    Ok(())
}
