//! Samples that are prepared for a model, and later data that is matched to them.

use hotloop::data::{Preparation, Reader, Split, Task};
use hotloop::models::Mlp;
use hotloop::{Params, Precision, Result, Weights};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::{Folder, batch, idx};
use crate::support::warnings::with_warnings;
use crate::support::{Outcome, assert_fails};

/// Sizes with mean 4 and deviation 2, and one gap.
const PETS: &str = "size,fur,label\n2,short,cat\n6,long,dog\n2,Short,cat\n6,long,dog\nNA,short,cat\n";

/// The cell in a row of that number.
type Cell = fn(usize) -> String;

/// Trains on all of `train`, and holds out `test`.
fn prepare_parts(train: &str, test: &str) -> Result<(Split, Preparation)> {
    let files = Folder::new();
    files.write("train.csv", train);
    files.write("test.csv", test);
    Reader::new().prepare(&files.0)
}

fn prepare(text: &str) -> Result<(Split, Preparation)> {
    prepare_parts(text, text)
}

fn inputs(text: &str, known: &Preparation) -> Result<Vec<f32>> {
    Reader::new().inputs(Folder::new().write("new.csv", text), known)?.to_vec()
}

fn as_json(preparation: &Preparation) -> Value {
    serde_json::from_str(&preparation.to_string()).unwrap()
}

/// A table of `len` rows of two classes, whose other cells `cells` gives.
fn table(header: &str, len: usize, cells: impl Fn(usize) -> String) -> String {
    format!(
        "{header},label\n{}",
        String::from_iter((0..len).map(|row| format!("{},{}\n", cells(row), row % 2)))
    )
}

/// The kind of each column.
fn kinds(text: &str) -> Result<String> {
    let stored = as_json(&prepare(text)?.1);
    let columns = stored["inputs"]["columns"].as_array().unwrap();
    Ok(Vec::from_iter(columns.iter().map(|column| column["kind"].as_str().unwrap())).join(" "))
}

#[test]
fn numbers_are_standardised_words_are_one_hot_and_gaps_are_marked_and_counted() -> Outcome {
    let ((split, _), warnings) =
        with_warnings(|| prepare_parts(PETS, "label,fur,size\ndog,,10\ncat,curly,?\n"))?;
    let (cat, dog) = ([-1.0, 0.0, 0.0, 1.0], [1.0, 0.0, 1.0, 0.0]);
    assert_eq!(
        batch(&split.train)?,
        ([cat, dog, cat, dog, [0.0, 1.0, 0.0, 1.0]].concat(), vec![0, 1, 0, 1, 0])
    );
    assert_eq!(batch(&split.test)?, (vec![3.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0], vec![1, 0]));
    for part in [
        r#"train.csv: filling in 1 missing value, in "size""#,
        r#"test.csv: filling in 2 missing values, in "size", "fur""#,
        r#"test.csv: "fur" has rare or new categories, such as "curly", in 1 of"#,
    ] {
        assert!(warnings.contains(part), "{warnings}");
    }
    Ok(())
}

#[test]
fn held_out_rows_change_nothing_of_the_preparation() -> Outcome {
    let files = Folder::new();
    let read = |held_out: &[f32]| {
        let row = |row: usize| match held_out.contains(&(row as f32)) {
            true => "1e6,other,-7.5\n".to_owned(),
            false => format!("{},{},{row}.5\n", row % 7, ["a", "b"][row % 2]),
        };
        Reader::new()
            .prepare(files.write("t.csv", format!("x,kind,label\n{}", String::from_iter((0..50).map(row)))))
    };
    let (split, first) = read(&[])?;
    let labels = split.test.labels().to_vec::<f32>()?;
    let held_out =
        Vec::from_iter(labels.iter().map(|&label| (first.quantity(label.into()) - 0.5).round() as f32));
    assert_eq!((held_out.len(), read(&held_out)?.1), (5, first));
    Ok(())
}

#[test]
fn later_data_is_matched_by_name() -> Outcome {
    let (known, files) = (prepare(PETS)?.1, Folder::new());
    for text in
        ["size,fur\n8,long\n", "Pets\nFUR ;note;Size;label\nLong;x;8,0;emu\n", "8,long\n", "8,long,dog\n"]
    {
        assert_eq!(inputs(text, &known)?, [2.0, 0.0, 1.0, 0.0], "{text}");
    }
    assert_fails(inputs("weight,fur\n8,long\n", &known), &[r#"trained on: "size"; it has "weight""#]);
    assert_fails(inputs("size,fur\nbig,long\n", &known), &[r#"line 2, column "size": expected a number"#]);
    assert_fails(inputs("size,fur\n", &known), &["no rows below the header"]);

    let later = |reader: Reader, text| reader.prepare_as(files.write("later.csv", text), &known);
    let dogs = later(Reader::new(), "label,fur,size\nDog,long,8\ndog,long,8\n")?;
    assert_eq!(
        (batch(&dogs.test)?, &dogs.classes[..]),
        ((vec![2.0, 0.0, 1.0, 0.0], vec![1]), known.classes())
    );
    assert_fails(
        later(Reader::new(), "size,fur,label\n1,long,cat\n2,long,hound\n"),
        &[
            r#"line 3, column "label": "hound" is not a class that the model was trained on; those are "cat", "dog""#,
        ],
    );
    assert_fails(later(Reader::new().task(Task::Regress), PETS), &["trained for classification"]);
    Ok(())
}

#[test]
fn one_column_and_columns_without_headings_are_found_again() -> Outcome {
    let named = prepare("x,label\n2,a\n6,b\n2,a\n6,b\n")?.1;
    for text in ["x\n5\n8\n", "x\n5,0\n8,0\n", "x,label\n5,0\n8,1\n", "5\n8\n"] {
        assert_eq!(inputs(text, &named)?, [0.5, 2.0], "{text}");
    }
    let files = Folder::new();
    files.write("train.csv", "a,2,1\nb,6,3\na,2,1\nb,6,3\n");
    files.write("test.csv", "a,2,1\n");
    let bare = Reader::new().label("1").prepare(&files.0)?.1;
    for text in ["8,1\n", "b,8,1\n", "p,q\n8,1\n"] {
        assert_eq!(inputs(text, &bare)?, [2.0, -1.0], "{text}");
    }
    assert_fails(inputs("4,3,2,1\n", &bare), &["4 columns of inputs, but the model was trained on 2"]);
    Ok(())
}

#[test]
fn labels_tell_the_task_or_the_message_asks() -> Outcome {
    let files = Folder::new();
    let read = |reader: Reader, labels: &[f64]| {
        let rows = labels.iter().enumerate().map(|(row, label)| format!("{},{label:?}\n", row % 3));
        reader
            .prepare(files.write("t.csv", format!("x,label\n{}", String::from_iter(rows))))
            .map(|read| read.1)
    };
    let made = |len: u32, label: fn(u32) -> u32| Vec::from_iter((0..len).map(label).map(f64::from));
    for (labels, outputs) in [
        ([1200.0, 35_000.0, 64_000.0].repeat(4), 3),
        ([1.0, 2.0, 3.0].repeat(4), 3),
        ([-1.0, 1.0].repeat(4), 2),
        (made(1000, |row| row % 100), 100),
        ([0.5, 1.0, 1.5].repeat(4), 1),
        (made(100, |row| 25 + row * row % 311), 1),
    ] {
        assert_eq!(read(Reader::new(), &labels)?.outputs(), outputs, "{labels:?}");
    }
    for labels in [vec![151.0, 75.0, 141.0], [-1.0, 0.0, 1.0].repeat(4), made(1000, |row| 18 + row % 60)] {
        assert_fails(
            read(Reader::new(), &labels),
            &["t.csv: the labels are", "--task classify or --task regress"],
        );
        for task in [Task::Classify, Task::Regress] {
            assert_eq!(read(Reader::new().task(task), &labels)?.task(), task);
        }
    }
    assert_fails(read(Reader::new(), &[[0.0, 1.0].repeat(9), vec![0.1]].concat()), &["--task"]);
    assert_fails(read(Reader::new().task(Task::Classify), &[0.5, 1.5]), &["line 2", "expected a class"]);
    assert_fails(read(Reader::new(), &[0.5; 9]), &["nothing to learn"]);
    assert_fails(
        prepare("x,label\n1,0.5\n2,NA\n3,1.5\n"),
        &[r#"line 3, column "label": expected a number, found "NA""#],
    );

    let table = |label: Cell| String::from_iter((0..90).map(|row| format!("{},{}\n", row % 7, label(row))));
    assert_fails(
        prepare(&format!("x,label\n{}", table(|row| format!("${}.50", row % 30)))),
        &["numbers with a unit", "$0.50"],
    );
    assert_fails(
        prepare_parts(&format!("x,label\n{}", table(|row| format!("pet {row}"))), "x,label\n1,pet 1\n"),
        &["hardly repeat", "--task classify"],
    );
    let classes: [(Cell, usize); 2] =
        [(|row| format!("{} kg", row % 3), 3), (|row| format!("kind {}", row % 30), 30)];
    for (label, count) in classes {
        assert_eq!(prepare(&format!("x,label\n{}", table(label)))?.1.classes().len(), count);
    }

    let (split, fitted) = prepare("x,label\n1,1.5\n2,5.5\n")?;
    assert_eq!((split.train.labels().to_vec::<f32>()?, fitted.quantity(2.0)), (vec![-1.0, 1.0], 7.5));
    Ok(())
}

#[test]
fn each_column_is_used_for_what_it_holds() -> Outcome {
    let cases: [(&str, Cell, &str); 11] = [
        ("Nr", |row| (row + 1).to_string(), "unused"),
        ("shuffled", |row| (row * 7 % 60).to_string(), "unused"),
        ("index", |row| (row * row).to_string(), "unused"),
        ("name", |row| format!("pet {row}"), "unused"),
        ("date", |row| format!("2024-{:02}-{:02}", row % 12 + 1, row / 12 + 1), "unused"),
        ("ticket", |row| if row % 3 == 0 { format!("PC {row}") } else { row.to_string() }, "unused"),
        ("blank", |_| String::new(), "unused"),
        ("area", |row| (row * row).to_string(), "number"),
        ("owned", |row| ["yes", "No", "unknown"][row % 3].into(), "number"),
        ("owned", |row| ["yes", "no", "maybe"][row % 3].into(), "category"),
        ("doors", |row| ["2", "3", "4", "5+"][row % 4].into(), "category"),
    ];
    for (heading, cell, kind) in cases {
        let text = table(&format!("{heading},x"), 60, |row| format!("{},{}", cell(row), row % 5));
        let (found, warnings) = with_warnings(|| kinds(&text))?;
        assert_eq!(found, format!("{kind} number label"), "{heading}");
        assert_eq!(warnings.contains("leaving out"), kind == "unused", "{heading}: {warnings}");
    }
    assert_eq!(kinds(&table("x", 60, |row| row.to_string()))?, "number label");
    assert_eq!(kinds("cap,label\nflat,e\nbell,p\nflat,e\nbell,p\n")?, "category label");
    Ok(())
}

#[test]
fn numbers_that_cannot_be_read_are_not_taken_for_categories() {
    let cases: [(Cell, &str); 5] = [
        (
            |row| if row == 7 { "O".into() } else { (row % 3).to_string() },
            r#"line 9, column "x": expected a number, found "O""#,
        ),
        (|row| if row % 4 == 1 { "<0.5".into() } else { format!("{row}.5") }, r#"found "<0.5""#),
        (|row| format!("{row} kg"), r#"found "0 kg""#),
        (|row| format!("${row}.50"), r#"found "$0.50""#),
        (
            |row| if row == 59 { "Total".into() } else { ["a", "b"][row % 2].into() },
            "looks like a row of sums",
        ),
    ];
    for (cell, problem) in cases {
        assert_fails(prepare(&table("x", 60, cell)), &[problem]);
    }
    assert_fails(prepare("label,a,b\n0,1,2\n1,3"), &["line 3", "expected 3 cells"]);
    let wide = Folder::new();
    let path = wide.write("t.csv", table("x", 400, |row| format!("c{}", row / 4)));
    assert_fails(Reader::new().limit(100_000).prepare(path), &["400 rows of 100 inputs take more than"]);
}

#[test]
fn large_offsets_keep_their_digits_and_constant_columns_stay_zero() -> Outcome {
    let known = prepare("time,same,label\n1700000000.25,3,0\n1700000000.75,3,1\n")?.1;
    assert_eq!(inputs("time,same\n1700000001,9\n", &known)?, [2.0, 0.0]);
    Ok(())
}

#[test]
fn no_value_changes_how_the_others_are_scaled() -> Outcome {
    let files = Folder::new();
    files.write("y_train.idx", idx(8, &[40], &[0, 1].repeat(20)));
    for shape in [&[40, 64][..], &[40, 8, 8]] {
        let read = |stray: u8| {
            let values =
                Vec::from_iter((0..2560).map(|place| if place == 63 { stray } else { (place % 10) as u8 }));
            files.write("x_train.idx", idx(8, shape, &values));
            batch(&Reader::new().prepare(&files.0)?.0.test).map(|(inputs, _)| inputs[..63].to_vec())
        };
        assert_eq!((read(127)?, read(3)?), (read(128)?, read(128)?));
    }
    Ok(())
}

#[test]
fn arrays_keep_their_scaling_and_axes_in_later_data() -> Outcome {
    let files = Folder::of_fixtures();
    let (split, known) = Reader::new().task(Task::Classify).prepare(files.at("images-u1.npz"))?;
    assert_eq!((known.sample_shape(), split.train.divisor()), (vec![3, 5, 6], 255.0));
    assert_eq!(
        Reader::new().inputs(files.at("images-f8.npz"), &known)?.to_vec::<f32>()?,
        batch(&split.test)?.0
    );

    // Too dark to be taken for pixels by themselves.
    let dark = Vec::from_iter(0..90u8);
    let expected = Vec::from_iter((0..90u8).map(|place| f32::from(place % 30 * 3 + place / 30) / 255.0));
    let row = Vec::from_iter(dark.iter().map(u8::to_string)).join(",");
    let header = String::from_iter((0..90).map(|pixel| format!("p{pixel},")));
    for bytes in
        [idx(8, &[1, 5, 6, 3], &dark), idx(8, &[1, 90], &dark), format!("{header}label\n{row},x").into()]
    {
        assert_eq!(Reader::new().inputs(files.write("new", bytes), &known)?.to_vec::<f32>()?, expected);
    }
    let turned = files.write("new", idx(8, &[1, 3, 5, 6], &dark));
    assert_fails(
        Reader::new().inputs(turned, &known),
        &["shape [3, 5, 6], but the model was trained on [5, 6, 3]"],
    );
    Ok(())
}

#[test]
fn the_same_samples_are_prepared_alike_from_every_kind_of_file() -> Outcome {
    let files = Folder::of_fixtures();
    let read = |path| batch(&Reader::new().prepare(path)?.0.train);
    let expected = read(files.at("numbers/plain.npz"))?;
    for path in [files.list("numbers", 6), files.list("words", 11)].concat() {
        assert_eq!(read(path.clone())?, expected, "{}", path.display());
    }
    let (_, warnings) = with_warnings(|| Reader::new().prepare(files.at("nan.npz")))?;
    assert!(warnings.contains(r#"filling in 1 missing value, in "column 2""#), "{warnings}");
    assert_eq!(Reader::new().prepare(files.at("regression.npz"))?.1.task(), Task::Regress);
    Ok(())
}

on_each_device! {
    fn stored_weights_of_version_2_keep_their_preparation(_) {
        let files = Folder::new();
        let stored = include_bytes!("../../fixtures/weights-2.safetensors");
        let weights = Weights::read(files.write("stored", stored))?;
        let (known, params) = (weights.preparation().unwrap(), Params::new(Precision::F32));
        assert_eq!(known, &prepare(PETS)?.1);
        let model = Mlp::new(params.clone(), &[4, 2])?;
        params.load(&weights)?;
        // The weight counts from 0 to 7, and the bias is 0.
        let inputs = Reader::new().inputs(files.write("new.csv", "fur,size\nlong,8\n"), known)?;
        assert_eq!(model.forward(&inputs.to_device(hotloop::Worker::device())?)?.to_vec::<f32>()?, [2.0, 14.0]);

        params.save_with(files.at("again"), Some(known))?;
        assert!(files.bytes("again") == stored);
        params.save(files.at("plain"))?;
        assert!(Weights::read(files.at("plain"))?.preparation().is_none());
    }
}

#[test]
fn a_preparation_that_fits_no_model_is_refused() {
    let arrays = |shape: Value, divisor: f64| json!({"arrays": {"shape": shape, "channels_last": true, "divisor": divisor}});
    for (inputs, classes) in [
        (json!({"columns": []}), json!(["a"])),
        (arrays(json!([]), 1.0), json!(["a"])),
        (arrays(json!([5, 5, 1]), 0.0), json!(["a"])),
        (arrays(json!([u64::MAX, 5, 1]), 1.0), json!(["a"])),
        (arrays(json!([5, 5, 1]), 1.0), json!([])),
    ] {
        let text = json!({"inputs": inputs, "target": {"classes": classes}}).to_string();
        assert_fails(text.parse::<Preparation>(), &["describes no model"]);
    }
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_column_gets_mean_0_and_variance_1_and_is_stored_exactly(
        values in prop::collection::vec(-1f64..1.0, 4..40),
        (scale, offset) in (-6..9i32, -1e3f64..1e3),
    ) {
        let text = table("x", values.len(), |row| format!("{:e}", (values[row] + offset) * 10f64.powi(scale)));
        let (split, fitted) = prepare(&text)?;
        let found = batch(&split.train)?.0;
        let mean = |power| found.iter().map(|value| f64::from(*value).powi(power)).sum::<f64>() / found.len() as f64;
        prop_assert!(mean(1).abs() < 1e-5 && (mean(2) - 1.0).abs() < 1e-5);
        prop_assert_eq!(inputs(&text, &fitted.to_string().parse()?)?, found);
    }
}
