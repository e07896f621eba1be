//! Files of text and tokens.

use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use hotloop::data::{Lines, Loader, Tokens};
use hotloop::{Device, Result, Worker};

use super::damage::largest_allocation;
use super::{Folder, gzipped, idx, llm_c};
use crate::support::warnings::with_warnings;
use crate::support::{Outcome, assert_fails};

fn all_of(path: PathBuf) -> Result<Vec<i64>> {
    let [inputs, targets] = Tokens::read(path)?.batches(1, usize::MAX).next().unwrap()?;
    Ok([&inputs.to_vec()?[..1], &targets.to_vec()?].concat())
}

on_each_device! {
    fn each_format_gives_its_tokens_gzipped_or_not(_) {
        let files = Folder::of_fixtures();
        let narrow = [300, 301, 302, 303].map(u16::to_le_bytes).concat();
        let wide = [70_000, 70_001].map(i32::to_le_bytes).concat();
        for (name, bytes, expected) in [
            ("a.txt", b"abc".to_vec(), 97..100),
            ("a.BIN", narrow.clone(), 300..304),
            ("a", llm_c([20_240_520, 1, 4], &narrow), 300..304),
            ("a.bin", llm_c([20_240_801, 7, 2], &wide), 70_000..70_002),
        ] {
            for path in [files.write(&format!("{name}.gz"), gzipped(&bytes)), files.write(name, bytes)] {
                let last = expected.end - 1;
                assert_eq!(Tokens::read(&path)?.first_outside(last as usize), Some(((last - expected.start) as usize, last)));
                assert_eq!(all_of(path)?, Vec::from_iter(expected.clone()));
            }
        }
        for path in files.list("tokens", 6) {
            assert_eq!(all_of(path)?, [300, 301, 302, 303]);
        }
    }
}

#[test]
fn a_text_gives_the_same_tokens_however_it_was_saved() -> Outcome {
    let (_worker, files) = (Worker::on(Device::CPU).bind()?, Folder::new());
    let (text, windows) = ("Où\n\n“ça”\n", "\u{FEFF}Où\r\n\r\n“ça”\r\n");
    for bytes in [
        text.into(),
        text.replace('\n', "\r").into(),
        format!("\u{FEFF}{text}").into(),
        windows.into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        b"O\xF9\r\n\n\x93\xE7a\x94\r".to_vec(),
    ] {
        assert_eq!(all_of(files.write("a.txt", bytes))?, Vec::from_iter(text.bytes().map(i64::from)));
    }
    Ok(())
}

#[test]
fn a_long_text_that_is_cut_inside_a_letter_stays_utf8() -> Outcome {
    let (_worker, files, text) = (Worker::on(Device::CPU).bind()?, Folder::new(), "żółć\n".repeat(1000));
    let path = files.write("a.txt", [text.as_bytes(), b"\xC5"].concat());
    let (tokens, warnings) = with_warnings(|| all_of(path))?;
    assert_eq!(tokens, Vec::from_iter((text + "\u{FFFD}").bytes().map(i64::from)));
    assert!(warnings.contains("a.txt, line 1001, column 1: reading bytes that are not UTF-8"), "{warnings}");
    Ok(())
}

#[test]
fn raw_tokens_may_begin_as_another_format_does() -> Outcome {
    let (_worker, files) = (Worker::on(Device::CPU).bind()?, Folder::new());
    for start in [[0x8B1F, 11], [0, 264], [640, 46], [0x4B50, 7], [0xFEFF, 97], [0x4D42, 11], [332, 5]] {
        let tokens = Vec::from_iter(start.into_iter().chain(65..120u16));
        let path = files.write("a.bin", Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes())));
        assert_eq!(all_of(path)?, Vec::from_iter(tokens.into_iter().map(i64::from)));
    }
    Ok(())
}

#[test]
fn what_is_not_tokens_is_named() {
    let files = Folder::of_fixtures();
    for (name, bytes, problem) in [
        ("a.bin", vec![1, 2, 3], "3 bytes are not a whole number of u16 tokens"),
        ("a.bin", llm_c([20_240_520, 1, 4], &[0; 6]), "the header claims 4 tokens, but 6 bytes follow"),
        ("a.bin", llm_c([20_240_520, 2, 0], &[]), "the llm.c header's version is not 1"),
        ("a.bin", llm_c([20_240_520, 1, 0], &[])[..100].into(), "the file ends inside its llm.c header"),
        ("a.bin", "To be, or not. ".repeat(8).into(), "this is text, not u16 tokens"),
        ("a.bin", (70_000..70_020u32).flat_map(u32::to_le_bytes).collect(), "these look like 32-bit"),
        ("a.bin", idx(8, &[80], &[9; 80]), "this is an IDX file"),
        ("a.bin", b"\x02\0\0\0\0\0\0\0{\"".into(), "this is a safetensors file"),
        ("a.bin", b"\xFD7zXZ\0\0\x04".into(), "this is a file in XZ format"),
        ("a.txt", (300..340u16).flat_map(u16::to_le_bytes).collect(), "this is binary data, not text"),
        ("a.txt", files.bytes("numbers/plain.npz"), "this is a zip or .npz archive"),
        ("a.txt", Vec::new(), "this is an empty file"),
        ("a.npy", files.bytes("matrix.npy"), "expected one row of integer tokens, found f64[20, 4]"),
    ] {
        assert_fails(Tokens::read(files.write(name, bytes)), &[&format!("{name}: {problem}")]);
    }
    assert_fails(Tokens::read(&files.0), &["this is a folder"]);
}

#[test]
fn a_large_token_file_is_mapped_and_not_read() -> Outcome {
    // The file has a hole, so it takes no room on the disk. Its last window lies beyond 2^32 bytes.
    let (_worker, files, len) = (Worker::on(Device::CPU).bind()?, Folder::new(), (1 << 31) + 9);
    let mut file = std::fs::File::create(files.at("a.bin"))?;
    file.seek(SeekFrom::Start(2 * (len - 3)))?;
    file.write_all(&[7, 0, 8, 0, 9, 0])?;
    let (last, largest) = largest_allocation(|| -> Result<_> {
        let mut loader = Loader::from_tokens(&Tokens::read(files.at("a.bin"))?, 1, 4)?.in_order();
        assert!(loader.fingerprint()?.starts_with("2147483657 tokens"));
        loader.seek(hotloop::data::Position { epoch: 0, samples: loader.steps_per_epoch() - 1 })?;
        loader.next().unwrap()?[1].to_vec::<i64>()
    });
    assert_eq!(last?, [0, 7, 8, 9]);
    assert!(largest < 1 << 20, "{largest}");
    Ok(())
}

#[test]
fn a_mapped_file_that_changes_is_an_error_that_names_it() -> Outcome {
    let (_worker, files) = (Worker::on(Device::CPU).bind()?, Folder::new());
    let changes: [fn(&std::fs::File) -> std::io::Result<()>; 2] =
        [|mut file| file.write_all(&[7]), |file| file.set_len(0)];
    for change in changes {
        let file = std::fs::File::create(files.at("a.bin"))?;
        file.set_len(65 << 20).and_then(|()| file.set_modified(std::time::UNIX_EPOCH))?;
        let tokens = Tokens::read(files.at("a.bin"))?;
        tokens.batches(1, 4).next().unwrap()?;
        change(&file)?;
        assert_fails(tokens.batches(1, 4).next().unwrap(), &["a.bin: the file has changed"]);
    }
    Ok(())
}

#[test]
fn lines_come_alike_from_any_encoding_line_end_or_gzip() -> Outcome {
    let folder = Folder::new();
    let lines = |bytes: &[u8]| Lines::open(folder.write("a", bytes))?.collect::<Result<Vec<_>>>();
    let utf_16 = Vec::from_iter("\u{FEFF}café\r\n\r\nau lait".encode_utf16().flat_map(u16::to_be_bytes));
    for bytes in ["\u{FEFF}café\r\rau lait".into(), gzipped("café\n\r\nau lait".as_bytes()), utf_16] {
        assert_eq!(
            with_warnings(|| lines(&bytes))?,
            (["café\n", "\n", "au lait"].map(String::from).into(), "".into())
        );
    }
    let (found, warnings) = with_warnings(|| lines(b"caf\xE9 au lait"))?;
    assert!(found == ["café au lait"] && warnings.contains("windows-1252, which is a guess"), "{warnings}");
    assert_fails(
        lines(&[&b"a\n".repeat(1 << 19)[..], b"\xE9"].concat()),
        &["a, line 524289: this is not UTF-8"],
    );
    assert_fails(lines(&gzipped(b"one\ntwo")[..14]), &["a: "]);
    assert_fails(lines(b"\x93NUMPY"), &["a NumPy .npy file, not text"]);
    Ok(())
}
