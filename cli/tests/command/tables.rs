//! Tables: learning them with no flags, later data, and weights and checkpoints that hold no preparation.

use std::fs;
use std::path::Path;

use hotloop::data::{self, Loader};
use hotloop::models::Mlp;
use hotloop::optim::Schedule;
use hotloop::{AdamW, Device, Params, Precision, Run, Worker};
use tempfile::tempdir;

use super::{assert_one_error, hotloop, json};

/// The area, colour and price of a row. The price is large and far from 0, and needs both of the others.
pub fn house(row: usize) -> (usize, &'static str, f64) {
    let (area, colour) = (5000 + row * 37 % 101 * 10, row % 3);
    (area, ["red", "green", "blue"][colour], 1e6 + 100.0 * area as f64 + [0.5, 9e4, 3e4][colour])
}

/// Writes 160 houses, with gaps in a column that does not matter, and returns the arguments that train on them.
pub fn houses(folder: &Path, label: fn(f64) -> String) -> String {
    let row = |row| {
        let (area, colour, price) = house(row);
        format!("{row},{area},{colour},{},{}\n", ["1", "", "3", "NA", "2"][row % 5], label(price))
    };
    let text = format!("Row,area,colour,floors,label\n{}", String::from_iter((0..160).map(row)));
    fs::write(folder.join("houses.csv"), text).unwrap();
    format!("train --data {}/houses.csv", folder.display())
}

pub fn grade(price: f64) -> String {
    if price > 1.59e6 { "dear" } else { "cheap" }.into()
}

fn learns_a_quantity(device: &str) {
    let folder = tempdir().unwrap();
    let result = json(&format!("{} --device {device}", houses(folder.path(), |price| price.to_string())));
    let (r2, rmse) = (result["r2"].as_f64().unwrap(), result["rmse"].as_f64().unwrap());
    // The prices' deviation is about 47,000.
    assert!(r2 > 0.98 && (10.0..5000.0).contains(&rmse) && result.get("accuracy").is_none(), "{result}");
}

#[test]
fn a_quantity_is_learned_with_no_flags_on_the_cpu() {
    learns_a_quantity("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_quantity_is_learned_with_no_flags_on_cuda() {
    learns_a_quantity("cuda");
}

#[test]
fn the_decay_lets_a_winding_rule_be_learned_and_noise_not() {
    let (folder, noise) =
        (tempdir().unwrap(), |row: u32, column: u32| (f64::from(row * 31 + column).sin() * 1e4).fract());
    let r2 = |columns: u32, label: &dyn Fn(u32) -> f64| {
        let header = String::from_iter((0..columns).map(|column| format!("x{column},")));
        let inputs = |row| String::from_iter((0..columns).map(|column| format!("{},", noise(row, column))));
        let rows = String::from_iter((0..400).map(|row| format!("{}{}\n", inputs(row), label(row))));
        fs::write(folder.path().join("t.csv"), format!("{header}label\n{rows}")).unwrap();
        json(&format!("train --device cpu --data {}/t.csv", folder.path().display()))["r2"].as_f64().unwrap()
    };
    let winding = r2(1, &|row| (6.0 * noise(row, 0)).sin());
    // Half of the variance can be explained.
    let noisy = r2(8, &|row| noise(row, 0) + noise(row, 20));
    assert!(winding > 0.95 && noisy > 0.35, "{winding} {noisy}");
}

#[test]
fn several_workers_score_a_quantity_as_one_does() {
    let folder = tempdir().unwrap();
    let train = houses(folder.path(), |price| price.to_string());
    let [one, three] = ["cpu", "cpu,cpu,cpu"].map(|list| json(&format!("{train} --steps 2 --device {list}")));
    assert!((one["r2"].as_f64().unwrap() - three["r2"].as_f64().unwrap()).abs() < 1e-4, "{one} {three}");
}

#[test]
fn labels_that_could_be_either_ask_for_the_task() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("t.csv"), "x,label\n1,151.0\n2,75.0\n3,141.0\n").unwrap();
    let train = format!("train --device cpu --steps 1 --data {}/t.csv", folder.path().display());
    assert_one_error(&hotloop(&train), "--task classify or --task regress");
    let result = json(&format!("{train} --task regress"));
    assert!(result["rmse"].is_f64() && result["r2"].is_null(), "{result}");
}

#[test]
fn later_data_and_resumed_runs_use_the_stored_preparation() {
    let folder = tempdir().unwrap();
    let (out, path) = (folder.path().join("run"), folder.path().join("houses.csv"));
    let train = format!("{} --device cpu", houses(folder.path(), grade));
    let saving = format!("{train} --steps 40 --save-every 30 --resume --out {}", out.display());
    let (trained, weights) = (json(&saving), fs::read(out.join("model.safetensors")).unwrap());
    assert!(trained["accuracy"].as_f64().unwrap() > 0.85, "{trained}");
    fs::remove_file(out.join("checkpoints/step-000000040.safetensors")).unwrap();
    assert_eq!(json(&saving)["resumed_from"], 30);
    assert!(fs::read(out.join("model.safetensors")).unwrap() == weights);

    let (text, evaluate) =
        (fs::read_to_string(&path).unwrap(), format!("{train} --steps 0 --init {}", out.display()));
    let reversed = text.lines().map(|line| Vec::from_iter(line.rsplit(',')).join(",") + "\n");
    fs::write(&path, String::from_iter(reversed)).unwrap();
    assert_eq!(json(&evaluate)["loss"], trained["loss"]);
    fs::write(&path, text.replace("dear", "costly").replace("NA", "2").replace(",,", ",2,")).unwrap();
    assert_one_error(&hotloop(&evaluate), r#""costly" is not a class"#);
    assert_one_error(
        &hotloop(&format!("train --device cpu --init {}", out.display())),
        "not trained on the bundled digits",
    );
}

/// The command's recipe for weights that hold no preparation, written with the library: five epochs of one batch.
fn train_plainly(data: &Path, out: &Path) -> hotloop::Result<f32> {
    let _worker = Worker::on(Device::CPU).seed(0).bind()?;
    let (data, params) = (data::load(data)?, Params::new(Precision::F32));
    let model = Mlp::new(params.clone(), &[1, 1024, 1024, 3])?;
    let adamw = AdamW::new(&params).lr(1e-3).schedule(Schedule::cosine(5));
    let run = Run::of(&params, &adamw).data(Loader::new(&data.train, 256)?).steps(5).setting("model", "mlp");
    let mut run = run.out(out).save_every(3).start()?;
    while run.next_step()? {
        let [inputs, labels] = run.batch()?;
        adamw.update(model.forward(&inputs)?.cross_entropy(&labels)?.backward()?)?;
    }
    run.finish()?;
    let [inputs, labels] = data.test.batches(256).next().unwrap()?;
    model.forward(&inputs)?.cross_entropy(&labels)?.item()
}

#[test]
fn weights_and_checkpoints_with_no_preparation_keep_their_meaning() {
    let folder = tempdir().unwrap();
    let (out, path) = (folder.path().join("run"), folder.path().join("t.csv"));
    let rows = (0..40).map(|row| format!("{},{},{}\n", row % 7, ["a", "b"][row % 2], 1 + row % 2));
    fs::write(&path, format!("x,word,label\n{}", String::from_iter(rows))).unwrap();
    let expected = f64::from(train_plainly(&path, &out).unwrap());
    fs::remove_file(out.join("checkpoints/step-000000005.safetensors")).unwrap();
    for more in ["--steps 0 --init", "--resume --out"] {
        let result = json(&format!("train --device cpu --data {} {more} {}", path.display(), out.display()));
        assert!((result["loss"].as_f64().unwrap() - expected).abs() < 1e-4, "{result} for {expected}");
    }
}
