//! Each file reader as a function of arbitrary bytes, with valid inputs to start from. The property tests in
//! `damage.rs` and the fuzzers in `fuzz/` share this file, so it uses nothing else of the suite.
//!
//! An input is one file, or several pieces with [`NEXT`] between them. A target builds files from the pieces, with
//! the right lengths and checksums, so that changes also reach the code behind those.

use std::fs;
use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use flate2::write::GzEncoder;
use hotloop::data::{Dataset, Lines, Loader, Preparation, Reader, Tokens, read_array};
use hotloop::{AdamW, DType, Params, Precision, Result, Run, Sgd, StatePrecision, Tensor, Weights};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const NEXT: &[u8] = b"<next>";

/// Both functions need a worker on the CPU, and an empty folder.
pub struct Target {
    pub seeds: fn(&Path) -> Vec<Vec<u8>>,
    /// Says whether the input was accepted, and panics if a reader breaks a promise.
    pub read: fn(&Path, &[u8]) -> bool,
}

pub const IDX: Target = Target {
    seeds: |_| {
        let (images, labels) = (idx(8, &[2, 5, 1, 3], &[200; 30]), idx(8, &[2], &[0, 1]));
        let matrix = |(code, size): (u8, usize)| idx(code, &[3, 2], &vec![0; 6 * size]);
        let mut seeds = Vec::from([(8, 1), (9, 1), (11, 2), (12, 4), (13, 4), (14, 8)].map(matrix));
        seeds.extend([gzipped(&seeds[5]), [&images[..], &labels, &images, &labels].join(NEXT)]);
        seeds
    },
    read: |folder, input| arrays(folder, "idx", input),
};

pub const NPY: Target = Target {
    seeds: |_| {
        let types = ["b1-big-C", "i2-big-C", "u8-little-F", "f2-little-C", "f16-big-F"];
        let mut seeds = Vec::from(types.map(|name| fixture(&format!("types/{name}.npy"))));
        seeds.extend(["version-2.npy", "scalar.npy", "matrix.npy"].map(fixture));
        seeds.push(["x", "y"].map(|name| fixture(&format!("numbers/arrays/{name}_train.npy"))).join(NEXT));
        seeds
    },
    read: |folder, input| arrays(folder, "npy", input),
};

/// The pieces are each member's name, and then its bytes.
pub const NPZ: Target = Target {
    seeds: |_| {
        let names = ["numbers/one-hot", "numbers/packed", "words/unicode", "words/bytes", "images-u1"];
        let archives = names.map(|name| fixture(&format!("{name}.npz")));
        let opened = archives.each_ref().map(|archive| {
            let pieces = members(archive).into_iter().flat_map(|(name, bytes)| [name.into_bytes(), bytes]);
            Vec::from_iter(pieces).join(NEXT)
        });
        [archives, opened].concat()
    },
    read: |folder, input| {
        let bytes = match &pieces(input)[..] {
            [whole] => whole.to_vec(),
            several => zipped(several.as_chunks().0),
        };
        loads(folder, &write(folder, "a.npz", &bytes), None)
    },
};

pub const TABLE: Target = Target {
    seeds: |_| {
        let names = ["words/excel-utf-8.csv", "words/german.csv", "words/unicode.tsv", "bare.csv"];
        let written: [&[u8]; 6] = [
            b"n,kind,size,label\n1,a,NA,0.5\n2,a,3,1.5\n3,B,,2\n4,b,5,7\n5,,5,1\n",
            b"Title\n,a,label,n\n0,\"1,234.5\",x,b\n1,2.5,y,\"c\nd\"\n",
            b"# a label\n1 2\n3e0 4\n",
            b"0;1;2;3\n1.000;2;3;4\n5;6,5;7;8\n",
            b"```\nid|a|label\n1|yes|Cat.\n# note\n2|no|cat\n3|no|A\n4|no|a\n",
            b"a,b,label\n1,2,-1\n3,4,1\n<next>Label\tA\tB\n1\t5\t6.5\n",
        ];
        names.map(fixture).into_iter().chain(written.map(Vec::from)).collect()
    },
    read: |folder, input| {
        let path = file_or_folder(folder, "csv", &["train", "test"], input);
        loads(folder, &path, None) | loads(folder, &path, Some("2"))
    },
};

/// The pieces are a stored preparation, and later data.
pub const PREPARATION: Target = Target {
    seeds: |_| {
        let columns =
            br#"{"inputs":{"columns":[{"name":"a","kind":"number","mean":1,"deviation":2,"marks_gaps":true},
            {"name":"b","kind":"category","values":["","x"]},{"name":"c","kind":"label"}]},
            "target":{"quantity":{"mean":0,"deviation":1}}}<next>b,a,c
x,1,2
,,3
"#;
        let arrays = br#"{"inputs":{"arrays":{"shape":[2,1,2],"channels_last":true,"divisor":255}},
            "target":{"classes":["0","1"]}}<next>"#;
        vec![
            columns.into(),
            [&arrays[..], b"4,3,2,1\n"].concat(),
            [&arrays[..], &idx(8, &[1, 2, 2], &[9; 4])].concat(),
        ]
    },
    read: |folder, input| {
        let [stored, data] = pieces(input)[..] else { return false };
        let Ok(known) = String::from_utf8_lossy(stored).parse::<Preparation>() else { return false };
        let path = write(folder, "later", data);
        explained(folder, Reader::new().limit(1 << 20).prepare_as(&path, &known)).is_some()
            | gives_inputs(folder, &path, &known)
    },
};

/// Each input is read as lines, and as text and as raw tokens, unless it has a header.
pub const TOKENS: Target = Target {
    seeds: |_| {
        let names = ["tokens/u2-big.npy", "tokens/i8-little.npy", "words/unicode.tsv", "words/german.csv"];
        let made =
            [llm_c([20_240_520, 1, 2], &[1; 4]), llm_c([20_240_801, 7, 2], &[1; 8]), (0..200).collect()];
        names
            .map(fixture)
            .into_iter()
            .chain(made)
            .chain([gzipped("Grüße\r\nfrom\rafar".as_bytes())])
            .collect()
    },
    read: |folder, input| {
        let read = |name| {
            let Some(tokens) = explained(folder, Tokens::read(write(folder, name, input))) else {
                return false;
            };
            let (train, test) = tokens.hold_out();
            assert_eq!(train.len() + test.len(), tokens.len());
            assert!(tokens.first_outside(256).is_none_or(|(place, _)| place < tokens.len()));
            assert_eq!(test.batches(2, 4).next().is_some_and(|batch| batch.is_ok()), test.len() > 1);
            true
        };
        let lines = Lines::open(write(folder, "lines", input)).and_then(Iterator::collect::<Result<Vec<_>>>);
        let is_one_line = |line: &String| !line.strip_suffix('\n').unwrap_or(line).contains(['\r', '\n']);
        assert!(explained(folder, lines).iter().flatten().all(is_one_line));
        read("a.txt") | read("a.bin")
    },
};

/// The pieces are the header and the data.
pub const WEIGHTS: Target = Target {
    seeds: |folder| {
        model().unwrap().save(folder.join("a")).unwrap();
        let own = fs::read(folder.join("a")).unwrap();
        let foreign =
            br#"{"__metadata__":{"weight":"other"},"mean":{"dtype":"F64","shape":[1],"data_offsets":[0,8]},
            "tied":{"dtype":"BF16","shape":[2],"data_offsets":[8,12]}}<next>0123456789ab"#;
        vec![unsealed(&own), own, foreign.into()]
    },
    read: |folder, input| {
        let bytes = match pieces(input)[..] {
            [header, data] => sealed(header, data),
            _ => input.to_vec(),
        };
        let load = |weights: Weights| {
            weights.iter().for_each(|(_, tensor)| _ = tensor.to_bytes().unwrap());
            model().unwrap().load(&weights)
        };
        named(folder, Weights::read(write(folder, "a.safetensors", &bytes)).and_then(load)).is_some()
    },
};

/// The pieces are a checkpoint's header and data, `metrics.jsonl`, and the end of an event file's name.
pub const RUN: Target = Target {
    seeds: |folder| {
        train_one_step(folder).unwrap();
        let [checkpoint, metrics] =
            [CHECKPOINT, "metrics.jsonl"].map(|name| fs::read(folder.join(name)).unwrap());
        vec![[&unsealed(&checkpoint)[..], &metrics, b"1798209509.hotloop"].join(NEXT)]
    },
    read: |folder, input| {
        let [header, data, metrics, name] = pieces(input)[..] else { return false };
        fs::create_dir(folder.join("checkpoints")).unwrap();
        write(folder, CHECKPOINT, &sealed(header, data));
        write(folder, "metrics.jsonl", metrics);
        let name = String::from_iter(name.iter().take(64).map(|&byte| char::from(byte)));
        write(folder, &format!("events.out.tfevents.{}", name.replace(['/', '\0'], "")), b"");
        train_one_step(folder).is_ok()
    },
};

/// The pieces are a sharded checkpoint's header and data, and the headers of its two shards. One worker resumes it.
pub const SHARDS: Target = Target {
    seeds: |_| {
        let main = unsealed(include_bytes!("../../fixtures/run-4/checkpoints/step-000000001.safetensors"));
        let [first, second] = STORED_SHARDS.map(|own| header_and_data(own).0);
        vec![[&main[..], first, second].join(NEXT)]
    },
    read: |folder, input| {
        let [header, data, first, second] = pieces(input)[..] else { return false };
        fs::create_dir(folder.join("checkpoints")).unwrap();
        write(folder, CHECKPOINT, &sealed(header, data));
        for (rank, header) in [first, second].into_iter().enumerate() {
            let name = CHECKPOINT.replace('.', &format!(".shard-000{rank}-of-0002."));
            write(folder, &name, &sealed(header, header_and_data(STORED_SHARDS[rank]).1));
        }
        let params = Params::new(Precision::Bf16).with_state(StatePrecision::Bf16);
        params.param("w", || Tensor::zeros([128, 513], DType::F32)).unwrap();
        Run::of(&params, &Sgd::new(&params).lr(1.0)).steps(2).out(folder).resume(true).start().is_ok()
    },
};

const STORED_SHARDS: [&[u8]; 2] = [
    include_bytes!("../../fixtures/run-4/checkpoints/step-000000001.shard-0000-of-0002.safetensors"),
    include_bytes!("../../fixtures/run-4/checkpoints/step-000000001.shard-0001-of-0002.safetensors"),
];
const CHECKPOINT: &str = "checkpoints/step-000000001.safetensors";

/// A tied parameter and a buffer.
fn model() -> Result<Params> {
    let params = Params::new(Precision::F32);
    params.tie("tied", &params.param("weight", || Tensor::from_slice(&[1f32, 2.0], [2]))?)?;
    params.buffer("mean", || Tensor::zeros([1], DType::F32))?;
    Ok(params)
}

/// Resumes, and leaves a gradient waiting, so that the next checkpoint has each kind of tensor.
fn train_one_step(folder: &Path) -> Result<()> {
    let (params, samples) = (model()?, Tensor::from_slice(&[1f32, 2.0, 3.0], [3, 1])?);
    let (adamw, weight) = (AdamW::new(&params), params.get("weight")?);
    let loader = Loader::new(&Dataset::new(&samples, &Tensor::from_slice(&[0i64; 3], [3])?)?, 2)?.seed(1);
    let mut run = Run::of(&params, &adamw).data(loader).out(folder).resume(true).start()?;
    if run.next_step()? {
        let [inputs, _] = run.batch()?;
        let gradients = || weight.value()?.mul(&inputs)?.mean()?.backward();
        adamw.update(gradients()?)?;
        adamw.accumulate(gradients()?)?;
        run.log_number("loss", 1.0)?;
    }
    run.finish().map(drop)
}

fn arrays(folder: &Path, extension: &str, input: &[u8]) -> bool {
    let path = file_or_folder(folder, extension, &["x_train", "y_train", "x_test", "y_test"], input);
    if path == folder {
        return loads(folder, folder, None);
    }
    let array = explained(folder, read_array(&path)).map(|tensor| tensor.to_bytes().unwrap());
    array.is_some() | loads(folder, &path, Some("1"))
}

/// Whether `path` can be prepared. If so, its preparation survives being stored, and gives finite inputs.
fn prepares(folder: &Path, path: &Path, reader: &Reader) -> bool {
    let Some((split, fitted)) = explained(folder, reader.prepare(path)) else { return false };
    assert_eq!(fitted.to_string().parse::<Preparation>().unwrap(), fitted);
    assert_eq!(split.test.sample_shape(), fitted.sample_shape());
    gives_inputs(folder, path, &fitted);
    true
}

fn gives_inputs(folder: &Path, path: &Path, known: &Preparation) -> bool {
    let Some(inputs) = explained(folder, Reader::new().limit(1 << 20).inputs(path, known)) else {
        return false;
    };
    assert_eq!(inputs.shape()[1..], known.sample_shape());
    assert!(inputs.to_vec::<f32>().unwrap().iter().all(|value| value.is_finite()));
    true
}

/// Whether `path` holds labelled samples. If so, they are finite, and each label has a class.
fn loads(folder: &Path, path: &Path, label: Option<&str>) -> bool {
    let reader = label.into_iter().fold(Reader::new().limit(1 << 20), Reader::label);
    let is_prepared = prepares(folder, path, &reader);
    let Some(split) = explained(folder, reader.load(path)) else { return is_prepared };
    let [inputs, _] = split.test.batches(2).next().unwrap().unwrap();
    assert!(inputs.to_vec::<f32>().unwrap().iter().all(|value| value.is_finite()));
    let labels = split.train.labels().to_vec::<i64>().unwrap();
    assert!(labels.iter().all(|&label| (label as usize) < split.classes.len()));
    true
}

/// The value, unless there is an error, which must name a file in `folder`.
fn named<T>(folder: &Path, result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(error.message().contains(folder.to_str().unwrap()), "{error}")).ok()
}

/// As [`named`], and the error must be one line.
fn explained<T>(folder: &Path, result: Result<T>) -> Option<T> {
    named(folder, result.inspect_err(|error| assert!(!error.message().contains('\n'), "{error}")))
}

fn pieces(mut input: &[u8]) -> Vec<&[u8]> {
    let (mut found, mut place) = (Vec::new(), 0);
    while place < input.len() {
        if input[place] == NEXT[0] && input[place..].starts_with(NEXT) {
            found.push(&input[..place]);
            (input, place) = (&input[place + NEXT.len()..], 0);
        } else {
            place += 1;
        }
    }
    found.push(input);
    found
}

fn write(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    fs::write(folder.join(name), bytes).unwrap();
    folder.join(name)
}

/// Writes one piece as a file, or several under these `names`, and returns the path to read.
fn file_or_folder(folder: &Path, extension: &str, names: &[&str], input: &[u8]) -> PathBuf {
    let pieces = pieces(input);
    if pieces.len() == 1 {
        return write(folder, &format!("a.{extension}"), input);
    }
    for (name, piece) in names.iter().zip(pieces) {
        write(folder, &format!("{name}.{extension}"), piece);
    }
    folder.to_owned()
}

/// A safetensors file, with the right checksum if the header has a place for one.
fn sealed(header: &[u8], data: &[u8]) -> Vec<u8> {
    const OPENING: &[u8] = br#"{"__metadata__":{"hotloop_crc32":""#;
    let mut file = [&(header.len() as u64).to_le_bytes(), header, data].concat();
    if header.strip_prefix(OPENING).is_some_and(|rest| rest.len() >= 8) {
        let (digits, mut crc) = (8 + OPENING.len()..16 + OPENING.len(), flate2::Crc::new());
        file[digits.clone()].fill(b'0');
        crc.update(&file);
        file[digits].copy_from_slice(format!("{:08x}", crc.sum()).as_bytes());
    }
    file
}

fn header_and_data(file: &[u8]) -> (&[u8], &[u8]) {
    let (len, rest) = file.split_first_chunk().unwrap();
    rest.split_at(u64::from_le_bytes(*len) as usize)
}

fn unsealed(file: &[u8]) -> Vec<u8> {
    <[_; 2]>::from(header_and_data(file)).join(NEXT)
}

/// A file that NumPy or Python's csv module wrote.
fn fixture(name: &str) -> Vec<u8> {
    members(include_bytes!("../../fixtures/readers.zip")).into_iter().find(|own| own.0 == name).unwrap().1
}

fn members(archive: &[u8]) -> Vec<(String, Vec<u8>)> {
    let mut archive = ZipArchive::new(Cursor::new(archive)).unwrap();
    let indices = 0..archive.len();
    let member = |index| {
        let (mut member, mut bytes) = (archive.by_index(index).unwrap(), Vec::new());
        member.read_to_end(&mut bytes).unwrap();
        (String::from_utf8_lossy(member.name_raw()).into_owned(), bytes)
    };
    indices.map(member).collect()
}

/// An archive of these names and contents, without any whose name is taken.
pub fn zipped(members: &[[&[u8]; 2]]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for [name, bytes] in members {
        if archive.start_file(String::from_utf8_lossy(name), stored).is_ok() {
            archive.write_all(bytes).unwrap();
        }
    }
    archive.finish().unwrap().into_inner()
}

pub fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn idx(code: u8, shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, code, shape.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

pub fn llm_c(fields: [i32; 3], tokens: &[u8]) -> Vec<u8> {
    [&fields.map(i32::to_le_bytes).concat(), &[0; 1012][..], tokens].concat()
}
