//! `hotloop predict` on tables and arrays.

use std::fs;
use std::path::Path;

use hotloop::models::Mlp;
use hotloop::{Params, Precision};
use serde_json::Value;
use tempfile::tempdir;

use super::tables::{grade, house, houses};
use super::{assert_one_error, command, hotloop, json};

/// The lines that `predict` prints, with the weights in the `run` below `folder`.
pub fn predict(folder: &Path, arguments: &str) -> Vec<String> {
    let output = command(&format!("predict --weights run {arguments}")).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

fn train(folder: &Path, arguments: &str) -> Value {
    json(&format!("{arguments} --out {}/run", folder.display()))
}

fn predicts_classes(device: &str) {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    train(folder, &format!("{} --device {device} --steps 100", houses(folder, grade)));
    // More rows than one batch, with other columns in another order.
    let rows = (0..300).map(house).map(|(area, colour, _)| format!("{colour};;{area},0\n"));
    fs::write(folder.join("new.csv"), format!("Colour;Floors;Area\n{}", String::from_iter(rows))).unwrap();
    let [lines, objects] =
        ["", " --json"].map(|more| predict(folder, &format!("--device {device} --data new.csv{more}")));
    assert_eq!(
        (&*lines[0], lines.len(), objects.len()),
        ("prediction,probability_cheap,probability_dear", 301, 300)
    );
    let mut right = 0;
    for (row, (line, object)) in lines[1..].iter().zip(objects).enumerate() {
        let (cells, object) = (Vec::from_iter(line.split(',')), object.parse::<Value>().unwrap());
        let [cheap, dear] = [1, 2].map(|index| cells[index].parse::<f64>().unwrap());
        assert!((cheap + dear - 1.0).abs() < 1e-5 && (cells[0] == "dear") == (dear > cheap), "{line}");
        assert_eq!(
            (&object["prediction"], &object["probabilities"]["dear"]),
            (&cells[0].into(), &dear.into())
        );
        right += usize::from(cells[0] == grade(house(row).2));
    }
    assert!(right > 270, "{right}");
    assert_eq!(predict(folder, &format!("--device {device} --data houses.csv")).len(), 161);
}

#[test]
fn classes_are_predicted_in_order_with_probabilities_on_the_cpu() {
    predicts_classes("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn classes_are_predicted_in_order_with_probabilities_on_cuda() {
    predicts_classes("cuda");
}

#[test]
fn a_quantity_is_predicted_in_its_unit_and_an_empty_row_keeps_its_place() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    train(folder, &format!("{} --device cpu --steps 200", houses(folder, |price| price.to_string())));
    fs::write(folder.join("new.csv"), "area,colour,floors\n5200,red,1\n,,\n\n5800,green,2\n,,\n").unwrap();
    let lines = predict(folder, "--device cpu --data new.csv");
    assert_eq!((&*lines[0], lines.len()), ("prediction", 4));
    for (line, price) in [(1, 1_520_000.0), (3, 1_670_000.0)] {
        assert!((lines[line].parse::<f64>().unwrap() - price).abs() < 5000.0, "{lines:?}");
    }
    assert_eq!(
        predict(folder, "--device cpu --data new.csv --json")[0],
        format!(r#"{{"prediction":{}}}"#, lines[1])
    );
}

#[test]
fn arrays_are_scaled_as_in_training() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    train(folder, "train --device cpu --model cnn --epochs 3");
    fs::write(folder.join("new.idx"), include_bytes!("../../../src/data/digits/images.idx")).unwrap();
    let (lines, labels) = (
        predict(folder, "--device cpu --data new.idx"),
        &include_bytes!("../../../src/data/digits/labels.idx")[8..],
    );
    let right =
        lines[1..].iter().zip(labels).filter(|(line, label)| line.starts_with(&format!("{label},"))).count();
    assert!(lines.len() == 1798 && right > 1700, "{right}");
}

#[test]
fn text_stays_text_in_a_spreadsheet() {
    let folder = tempdir().unwrap();
    let (folder, classes) = (folder.path(), ["=1+1", "@cat", "-1", "\"a;=b,\"\"c\"", "+x"]);
    let rows = (0..50).map(|row| format!("{},{}\n", ["p", "q", "r", "s", "t"][row % 5], classes[row % 5]));
    fs::write(folder.join("t.csv"), format!("kind,label\n{}", String::from_iter(rows))).unwrap();
    train(folder, &format!("train --device cpu --steps 40 --data {}/t.csv", folder.display()));
    let lines = predict(folder, "--device cpu --data t.csv");
    for (line, start) in lines[1..].iter().zip(["'=1+1,", "'@cat,", "-1,", "\"a;=b,\"\"c\",", "'+x,"]) {
        assert!(line.starts_with(start), "{line}");
    }
    assert!(predict(folder, "--device cpu --data t.csv --json")[0].starts_with(r#"{"prediction":"=1+1""#));
}

#[test]
fn a_class_keeps_its_leading_zeros_and_is_matched_without_them() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    for (file, classes) in [("t.csv", ["007", "000", "123"]), ("later.csv", ["7", "0", "0123"])] {
        let rows = (0..60).map(|row| format!("{},{}\n", ["p", "q", "r"][row % 3], classes[row % 3]));
        fs::write(folder.join(file), format!("kind,label\n{}", String::from_iter(rows))).unwrap();
    }
    train(folder, &format!("train --device cpu --steps 40 --data {}/t.csv", folder.display()));
    let lines = predict(folder, "--device cpu --data t.csv");
    assert_eq!(lines[0], "prediction,probability_000,probability_007,probability_123");
    assert_eq!(Vec::from_iter(lines[1..4].iter().map(|line| &line[..4])), ["007,", "000,", "123,"]);
    let scoring =
        format!("train --device cpu --steps 0 --init {0}/run --data {0}/later.csv", folder.display());
    assert_eq!(json(&scoring)["accuracy"], 1.0);
}

#[test]
fn weights_that_cannot_predict_and_data_that_does_not_fit_are_one_error() {
    let folder = tempdir().unwrap();
    let (folder, params) = (folder.path(), Params::new(Precision::F32));
    train(folder, &format!("{} --device cpu --steps 1", houses(folder, grade)));
    fs::write(folder.join("new.csv"), "area,floors\n1,2\n").unwrap();
    params.save(folder.join("empty")).unwrap();
    Mlp::new(params.clone(), &[2, 2]).and_then(|_| params.save(folder.join("plain"))).unwrap();
    for (weights, problem) in [
        ("run", r#"lacks columns that the model was trained on: "colour""#),
        ("plain", "do not say how their inputs were scaled"),
        ("run/checkpoints/step-000000001.safetensors", "this is a checkpoint"),
        ("empty", "not the weights of"),
        ("new.csv", "not a safetensors file"),
    ] {
        let output = hotloop(&format!(
            "predict --device cpu --weights {0}/{weights} --data {0}/new.csv",
            folder.display()
        ));
        assert_one_error(&output, problem);
    }
    let relabel =
        format!("{} --device cpu --label area --init {}/run", houses(folder, grade), folder.display());
    assert_one_error(&hotloop(&relabel), r#""area" cannot be the label"#);
}
