//! Records, packing, and updates on packed rows.

use std::fs;

use hotloop::data::{Loader, Source};
use hotloop::parallel::Parallel;
use hotloop::{Device, Result, Sgd, Tensor};
use hotloop_lm::{Documents, IGNORED, Model, Rows, Tokenizer, Trainer, mean_loss};
use serde_json::json;
use tempfile::tempdir;

use crate::support::{Outcome, assert_close, assert_fails, built, tiny, with_warnings};

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Documents> {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    Documents::read(folder.path().join(name), &Tokenizer::read(&tiny())?)
}

fn all(rows: &Rows) -> Outcome<[Tensor; 3]> {
    rows.batch(&Vec::from_iter(0..rows.count()))
}

/// The labels that count, in the order of the rows.
fn counted(rows: &Rows) -> Outcome<Vec<u32>> {
    Ok(all(rows)?[1]
        .to_vec::<i64>()?
        .into_iter()
        .filter(|&label| label != IGNORED)
        .map(|label| label as u32)
        .collect())
}

/// Records of each kind, and of many lengths.
fn mixed(count: usize) -> String {
    let record = |index: usize| {
        let text = format!("{index}é{}", "xy".repeat(index * 7 % 11));
        match index % 3 {
            0 => json!({"text": text}),
            1 => json!({"prompt": "the question", "completion": text}),
            _ => {
                json!({"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": text}]})
            }
        }
    };
    (0..count).map(|index| format!("{}\n", record(index))).collect()
}

#[test]
fn a_completion_counts_with_an_end_token_and_a_text_counts_whole() -> Outcome {
    let tokenizer = Tokenizer::read(&tiny())?;
    let ids = |text| tokenizer.encode(text).map(|tokens| tokens[1..].to_vec());
    for (record, expected) in [
        (json!({"prompt": "1+1=", "completion": "2"}), "2<|im_end|>"),
        (json!({"prompt": "1+1=", "completion": "2<|im_end|>"}), "2<|im_end|>"),
        (json!({"prompt": "1+1=", "completion": ""}), "<|im_end|>"),
        (json!({"prompt": "in the ", "completion": "answer"}), " answer<|im_end|>"),
        (json!({"text": "1+1=2", "messages": null}), "1+1=2"),
        (
            json!({"messages": [
                {"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0},
                {"role": "user", "content": "c"}, {"role": "assistant", "content": [{"type": "text", "text": "d"}]},
            ]}),
            "d<|im_end|>",
        ),
    ] {
        assert_eq!(counted(&read("a.jsonl", record.to_string())?.pack(64)?)?, ids(expected)?, "{record}");
    }
    Ok(())
}

#[test]
fn a_file_reads_alike_however_it_was_saved() -> Outcome {
    let clean = mixed(9);
    let expected = read("a.jsonl", &clean)?.pack(64)?.fingerprint();
    let utf_16 = Vec::from_iter(format!("\u{FEFF}{clean}").encode_utf16().flat_map(u16::to_le_bytes));
    for (name, bytes) in [
        ("bom.jsonl", format!("\u{FEFF}{}", clean.replace('\n', "\r\n")).into_bytes()),
        ("blank.txt", format!("\n \n{}", clean.replace('\n', "  \n\n")).into_bytes()),
        ("joined", clean.replace("\n{", "\n\u{FEFF}{").trim_end().into()),
        ("mac.json", clean.replace('\n', "\r").into_bytes()),
        ("powershell.jsonl", utf_16),
    ] {
        assert_eq!(read(name, bytes)?.pack(64)?.fingerprint(), expected, "{name}");
    }
    assert_ne!(read("a.jsonl", clean.replace("8é", "9é"))?.pack(64)?.fingerprint(), expected);
    Ok(())
}

#[test]
fn a_bad_record_is_named_by_its_line() {
    for (record, reason) in [
        (r#"{"text": "a""#, "this is not JSON"),
        ("[1]", "not a JSON object"),
        (r#"{"instruction": "a", "output": "b"}"#, "found instruction, output"),
        (r#"{"text": 3}"#, "text is missing, or is not text"),
        (r#"{"completion": "a"}"#, "prompt is missing"),
        (r#"{"messages": "a"}"#, "messages is not a list"),
        (r#"{"messages": [{"role": "user", "content": "a"}]}"#, "no turn of the assistant"),
        (r#"{"messages": [{"role": "gpt", "content": "a"}]}"#, "message 1: the role is \"gpt\""),
        (r#"{"messages": [{"role": "assistant"}]}"#, "message 1: the content is missing"),
        (r#"{"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}"#, "not text"),
        (r#"{"messages": [{"role": "assistant", "content": "a", "weight": false}]}"#, "the weight is false"),
        (r#"{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}"#, "the weight is 0.5"),
        (
            r#"{"messages": [{"role": "assistant", "content": "a", "tool_calls": "[]"}]}"#,
            "tool_calls is not a list",
        ),
        (
            r#"{"messages": [{"role": "assistant", "content": "a"}], "tools": "a search"}"#,
            "tools is not a list",
        ),
    ] {
        assert_fails(read("a.jsonl", format!("{}\n{record}\n{{", mixed(2))), &["a.jsonl, line 4: ", reason]);
    }
    assert_fails(read("a.txt", "[\n  {\"text\": \"a\"}\n]"), &["a JSON array"]);
    assert_fails(read("a.csv", "prompt,completion\n"), &["a table"]);
    assert_fails(read("a.jsonl", "<!DOCTYPE html>\n"), &["an HTML page"]);
    assert_fails(read("a.jsonl", b"PAR1\x15\0"), &["a Parquet file", "JSON lines"]);
    assert_fails(read("a.jsonl", "\n"), &["no token to predict"]);
}

#[test]
fn what_is_left_out_or_split_is_told() -> Outcome {
    let file = format!("{}{{\"text\": \"\"}}\n{{\"text\": \"abc\", \"source\": 1}}", mixed(12));
    let (documents, warnings) = with_warnings(|| read("a.jsonl", file))?;
    assert!(
        warnings.contains("not used: source")
            && warnings.contains("1 records with no token to predict, the first on line 13")
    );
    let (whole, warnings) = with_warnings(|| documents.pack(documents.longest()))?;
    assert_eq!(warnings, "");
    let (split, warnings) = with_warnings(|| documents.pack(5))?;
    assert!(
        warnings.contains("11 of 13 records are longer than the context of 5, the first on line 2"),
        "{warnings}"
    );
    let [mut whole, mut split] = [counted(&whole)?, counted(&split)?];
    [&mut whole, &mut split].into_iter().for_each(|labels| labels.sort());
    assert_eq!(split, whole);
    Ok(())
}

#[test]
fn a_long_text_gets_the_tokens_of_the_whole() -> Outcome {
    // Past the size that is read at once, by the lines' own cost.
    let text: String =
        (0..140_000).map(|line| ["the 三\n", "\n", "  answer\n"][line * line % 7 % 3]).collect();
    let (expected, documents) = (Tokenizer::read(&tiny())?.encode(&text)?, read("a.txt", &text)?);
    assert!(counted(&documents.pack(100)?)? == expected[1..]);
    let [train, held_out] = documents.hold_out()?.map(|part| counted(&part.pack(100).unwrap()).unwrap());
    assert_eq!(held_out.len(), expected.len() / 10);
    assert!([train, held_out].concat() == expected[1..]);
    Ok(())
}

#[test]
fn rows_are_full_and_a_tenth_is_held_out() -> Outcome {
    let documents = read("a.jsonl", mixed(300))?;
    let rows = documents.pack(128)?;
    assert!(rows.tokens() as f64 > 0.97 * (rows.count() * 128) as f64, "{rows:?} for {}", rows.tokens());
    let [train, held_out] = documents.hold_out()?;
    assert_eq!((train.count(), held_out.count()), (270, 30));
    assert_eq!(train.pack(128)?.tokens() + held_out.pack(128)?.tokens(), rows.tokens());
    assert_fails(read("a.jsonl", mixed(1))?.hold_out(), &["too few"]);
    Ok(())
}

#[test]
fn a_packed_batch_gives_the_loss_and_the_update_of_its_documents_one_by_one() -> Outcome {
    let records = mixed(10);
    let ((alone, expected), mut sums) = (built(Model::open(&tiny()))?, [0.0; 2]);
    let sgd = Sgd::new(&expected).lr(1.0);
    for (index, record) in records.lines().enumerate() {
        let document = read("a.jsonl", record)?;
        let [tokens, labels, _] = all(&document.pack(document.longest())?)?;
        let (loss, count) = (alone.loss(&tokens, &labels, None)?, labels.ne(IGNORED)?.sum()?.item::<f32>()?);
        sums = [sums[0] + loss.item::<f32>()? * count, sums[1] + count];
        if index < 9 { sgd.accumulate(loss.backward()?) } else { sgd.update(loss.backward()?) }?;
    }
    let (loss, rows) = (Tensor::from_slice(&[sums[0] / sums[1]], [])?, read("a.jsonl", records)?.pack(72)?);
    assert_eq!(rows.count(), 3);

    // With four workers, one has no row.
    for (workers, micro_batch) in [(1, 3), (1, 2), (2, 1), (4, 1)] {
        Parallel::on((0..workers).map(Device::Cpu)).run(|| {
            let (model, params) = built(Model::open(&tiny()))?;
            let (sgd, mut loader) = (Sgd::new(&params).lr(1.0), Loader::from_source(rows.clone(), 3)?);
            assert!((mean_loss(&model, loader.epoch())? - f64::from(sums[0] / sums[1])).abs() < 1e-5);
            let found =
                Trainer::new(&model, &sgd).micro_batch(micro_batch).update(loader.next().unwrap()?)?;
            assert_close(&found, &loss, 1e-5, "the loss");
            for (own, other) in params.all().iter().zip(expected.all()) {
                assert_close(&own.master()?, &other.master()?, 1e-5, own.name());
            }
            Ok(())
        })?;
    }
    Ok(())
}
