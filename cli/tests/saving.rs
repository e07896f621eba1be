//! `hotloop train` with `--out`: its files, signals, resuming, and a disk that takes no more.
#![cfg(unix)]

use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::tempdir;

const HOTLOOP: &str = env!("CARGO_BIN_EXE_hotloop");

/// Adds a small run in `folder` to `command`.
fn train_with(mut command: Command, folder: &Path, more: &str) -> Command {
    let device = if more.contains("--device") { None } else { Some("--device=cpu") };
    command.args("train --model cnn --batch 4 --json --out".split(' ')).arg(folder);
    command.args(device).args(more.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn train(folder: &Path, more: &str) -> Command {
    train_with(Command::new(HOTLOOP), folder, more)
}

/// Checks the status and that the log holds `part`, and returns the result, if there is one.
#[track_caller]
fn expect(output: std::io::Result<Output>, status: i32, part: &str) -> Value {
    let output = output.unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && log.contains(part), "{}: {log}", output.status);
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

fn checkpoints(folder: &Path) -> Vec<String> {
    let entries = folder.join("checkpoints").read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

#[test]
fn a_sparse_run_saves_pruned_weights_unless_it_ends_dense() {
    for (more, share) in [("--sparse=forced", 0.5), ("--sparse --dense-steps 1", 0.0)] {
        let folder = tempdir().unwrap();
        let result = expect(train(folder.path(), &format!("--steps 2 {more}")).output(), 0, "");
        let file = folder.path().join("model.safetensors");
        let weight =
            hotloop::Weights::read(&file).unwrap().get("hidden.weight").unwrap().to_vec::<f32>().unwrap();
        assert_eq!(weight.iter().filter(|&&value| value == 0.0).count() as f64 / weight.len() as f64, share);

        let other = tempdir().unwrap();
        let dense = expect(train(other.path(), "--steps 0 --init").arg(&file).output(), 0, "");
        assert_eq!(dense["loss"], result["loss"]);
        expect(train(folder.path(), "--steps 2 --resume").output(), 1, "sparse");
    }
}

#[test]
fn a_signal_saves_and_the_resumed_run_ends_as_one_left_alone() {
    let (alone, folder) = (tempdir().unwrap(), tempdir().unwrap());
    let (alone, folder, recipe) = (alone.path(), folder.path(), "--steps 60 --save-every 2 --resume");
    let expected = expect(train(alone, "--steps 60").output(), 0, "");
    let mut done = Value::Null;
    for (signal, status) in [("TERM", 143), ("INT", 130)] {
        let (before, mut child) = (checkpoints(folder), train(folder, recipe).spawn().unwrap());
        while checkpoints(folder) == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // Twice, as `timeout` sends it.
        let kill = format!("kill -{signal} {0} {0}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let result = expect(child.wait_with_output(), status, "");
        assert_eq!(
            (&result["stopped"], &result["resumed_from"], &result["loss"]),
            (&true.into(), &done, &Value::Null)
        );
        done = result["steps"].clone();
    }
    let result = expect(train(folder, recipe).output(), 0, &format!("resuming after step {done} "));
    assert_eq!((&result["loss"], &result["steps"]), (&expected["loss"], &60.into()));
    let read = |folder: &Path, name| fs::read(folder.join(name)).unwrap();
    assert!(read(folder, "model.safetensors") == read(alone, "model.safetensors"));
    let metrics = String::from_utf8(read(folder, "metrics.jsonl")).unwrap();
    let last: Value = serde_json::from_str(metrics.lines().last().unwrap()).unwrap();
    assert_eq!((metrics.lines().count(), &last["held_out_loss"]), (61, &expected["loss"]));

    expect(train(folder, "--steps 60").output(), 1, "holds an earlier run");
    expect(train(folder, "--steps 60 --resume --lr 0.01").output(), 1, "lr was 0.001, and is now 0.01");
    expect(train(folder, "--steps 60 --resume --seed 1").output(), 1, "seed 1");
    let init = format!("--steps 0 --init {}", folder.join("model.safetensors").display());
    assert_eq!(expect(train(&folder.join("evaluated"), &init).output(), 0, "")["loss"], expected["loss"]);
}

#[test]
fn a_checkpoint_that_does_not_fit_is_an_error_and_harms_no_other() {
    let folder = tempdir().unwrap();
    let (folder, recipe) = (folder.path(), "--steps 4 --save-every 2 --resume");
    let expected = expect(train(folder, recipe).output(), 0, "starting afresh");
    fs::remove_file(folder.join("checkpoints/step-000000004.safetensors")).unwrap();

    // A limit on the size of files fails a write half way, as a full disk does.
    let limited = with_small_files(100);
    expect(train_with(limited, folder, recipe).output(), 1, "step-000000004.safetensors: File too large");
    assert_eq!(checkpoints(folder), ["step-000000002.safetensors"]);
    assert_eq!(expect(train(folder, recipe).output(), 0, "resuming after step 2 ")["loss"], expected["loss"]);
}

/// The command, where no file may have more than so many blocks of 512 bytes.
fn with_small_files(blocks: u32) -> Command {
    let mut limited = Command::new("sh");
    limited.args(["-c", &format!("ulimit -f {blocks}; exec \"$0\" \"$@\""), HOTLOOP]);
    limited
}

#[test]
fn room_for_the_weights_alone_gives_them_and_the_score_and_then_the_error() {
    for recipe in ["--steps 9", "--steps 9 --save-every 2", "--steps 9 --save-every 2 --device cpu,cpu"] {
        let (alone, folder) = (tempdir().unwrap(), tempdir().unwrap());
        let expected = expect(train(alone.path(), recipe).output(), 0, "");
        let output = train_with(with_small_files(800), folder.path(), recipe).output();
        let result = expect(output, 1, "step-000000009.safetensors: File too large");
        assert_eq!((&result["loss"], &result["accuracy"]), (&expected["loss"], &expected["accuracy"]));
        let weights = |folder: &Path| fs::read(folder.join("model.safetensors")).unwrap();
        assert!(weights(folder.path()) == weights(alone.path()) && checkpoints(folder.path()).is_empty());
    }
}

#[test]
fn a_run_with_no_room_even_for_its_weights_ends_early() {
    let folder = tempdir().unwrap();
    let output =
        train_with(with_small_files(100), folder.path(), "--steps 100000000 --save-every 2").output();
    expect(output, 1, "File too large (os error 27); the weights cannot be written either");
}

#[test]
fn a_run_that_diverges_fails_with_its_step_and_leaves_no_weights() {
    let folder = tempdir().unwrap();
    expect(train(folder.path(), "--steps 100000 --lr 1e30").output(), 1, "the loss is not finite at step 2");
    assert!(!folder.path().join("model.safetensors").exists());
}

#[test]
fn saving_needs_a_folder_and_a_positive_interval() {
    for arguments in ["train --resume", "train --save-every 5", "train --out unused --save-every 0"] {
        expect(Command::new(HOTLOOP).args(arguments.split(' ')).output(), 2, "error");
    }
}
