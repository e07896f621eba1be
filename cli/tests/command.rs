//! The `hotloop` command, run as a script would run it.

#[path = "command/images.rs"]
mod images;
#[path = "command/predict.rs"]
mod predict;
#[path = "command/tables.rs"]
mod tables;

use std::process::{Command, Output};

use serde_json::Value;

/// The command; where the tests were carried to another machine, the one that `HOTLOOP_COMMAND` names.
fn command(arguments: &str) -> Command {
    let mut command =
        Command::new(std::env::var_os("HOTLOOP_COMMAND").unwrap_or(env!("CARGO_BIN_EXE_hotloop").into()));
    command.args(arguments.split(' '));
    command
}

fn hotloop(arguments: &str) -> Output {
    command(arguments).output().unwrap()
}

fn json(arguments: &str) -> Value {
    let output = hotloop(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn assert_one_error(output: &Output, part: &str) {
    let text = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), text.lines().count(), output.stdout.len()), (Some(1), 1, 0), "{text}");
    assert!(text.starts_with("error: ") && text.contains(part), "{text}");
}

fn learns_and_repeats(device: &str) {
    let run = |seed: u32| json(&format!("train --device {device} --epochs 3 --seed {seed}"));
    let result = run(0);
    assert!(result["accuracy"].as_f64().unwrap() >= 0.9, "{result}");
    assert_eq!(
        (&result["device"], &result["steps"], &result["workers"]),
        (&device.into(), &78.into(), &1.into())
    );
    assert_eq!(run(0)["loss"], result["loss"]);
    assert_ne!(run(1)["loss"], result["loss"]);
}

#[test]
fn bench_explains_a_step_and_leaves_out_the_passes_that_it_is_told_to() {
    let explained = |more: &str| {
        String::from_utf8(hotloop(&format!("bench mlp --device cpu --explain{more}")).stdout).unwrap()
    };
    assert!(explained("").contains("## after epilogue"));
    let without = explained(" --without epilogue,dead");
    assert!(without.contains("## after fuse") && !without.contains("## after epilogue"), "{without}");
}

#[test]
fn training_learns_the_digits_and_repeats_on_the_cpu() {
    learns_and_repeats("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn training_learns_the_digits_and_repeats_on_cuda() {
    learns_and_repeats("cuda:0");
}

fn the_cnn_learns_and_repeats(device: &str) {
    let run = || json(&format!("train --model cnn --device {device} --epochs 3"));
    let result = run();
    assert!(result["accuracy"].as_f64().unwrap() >= 0.9, "{result}");
    assert_eq!(run()["loss"], result["loss"]);
}

#[test]
fn the_cnn_learns_the_digits_and_repeats_on_the_cpu() {
    the_cnn_learns_and_repeats("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_cnn_learns_the_digits_and_repeats_on_cuda() {
    the_cnn_learns_and_repeats("cuda:0");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn without_cudnn_the_cnn_learns_on_cuda_after_one_warning() {
    // One folder of links to all that lies beside the required libraries, except cuDNN.
    let (folder, report) = (tempfile::tempdir().unwrap(), json("doctor"));
    for library in
        report["libraries"].as_array().unwrap().iter().filter(|library| library["required"] == true)
    {
        let beside = std::path::Path::new(library["path"].as_str().unwrap()).parent().unwrap().read_dir();
        for file in beside.into_iter().flatten().flatten() {
            let link = folder.path().join(file.file_name());
            if !file.file_name().to_string_lossy().contains("cudnn") && !link.is_symlink() {
                std::os::unix::fs::symlink(file.path(), link).unwrap();
            }
        }
    }
    let mut train = command("train --model cnn --device cuda:0 --epochs 3 --json");
    let output = train.env("HOTLOOP_CUDA_PATH", folder.path()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && text.matches("warning").count() == 1 && text.contains("cuDNN"),
        "{text}"
    );
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(result["accuracy"].as_f64().unwrap() >= 0.9, "{result}");
}

#[test]
fn zero_steps_only_evaluate() {
    let loss = json("train --device cpu --steps 0")["loss"].as_f64().unwrap();
    assert!((loss - 10f64.ln()).abs() < 0.05, "{loss}");
}

#[test]
fn bench_reports_its_figures() {
    let result = json("bench mlp --device cpu");
    assert_eq!((&result["workload"], &result["precision"]), (&"mlp".into(), &"f32".into()));
    // The weights and two moments alone are 21 MiB.
    assert!(result["peak_mib"].as_f64().unwrap() > 21.0);
    assert!(result["step_ms"].as_f64().unwrap() > 0.0 && result["first_step_s"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_missing_gpu_is_one_error() {
    assert_one_error(
        &command("train --device cuda").env("CUDA_VISIBLE_DEVICES", "").output().unwrap(),
        "cannot use cuda:0",
    );
}

#[test]
fn a_table_is_learned_by_the_column_that_is_named() {
    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    let rows = (0..40).map(|row| ["cat;-1,5;ok\r\n", "dog;1,5;ok\r\n"][row % 2]);
    std::fs::write(&file, format!("Pets\r\nKind;Size;Notes\r\n{}", String::from_iter(rows))).unwrap();
    let train = format!("train --device cpu --steps 3 --data {}", file.path().display());
    assert_one_error(&hotloop(&train), r#"line 2: no column is headed "label"; name one of "Kind", "Size""#);
    let output = hotloop(&format!("{train} --label kind --json"));
    assert!(String::from_utf8_lossy(&output.stderr).contains(r#"as categories: "Notes""#));
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["accuracy"], 1.0);
}

#[test]
fn missing_data_is_one_error() {
    assert_one_error(
        &hotloop("train --device cpu --data no/such/file"),
        "no/such/file: No such file or directory",
    );
}

#[test]
fn wrong_usage_has_status_2() {
    for arguments in [
        "train --device tpu",
        "train --batch 0",
        "train --lr nan",
        "train --steps 1 --epochs 1",
        "bench",
        "bench vitamin",
    ] {
        assert_eq!(hotloop(arguments).status.code(), Some(2), "{arguments}");
    }
}

fn learns_text_and_repeats(device: &str) {
    let file = tempfile::Builder::new().suffix(".txt").tempfile().unwrap();
    let text = "abcdefghijklm".repeat(8);
    std::fs::write(&file, &text).unwrap();
    let run = |steps: u32| {
        json(&format!(
            "train --model gpt-mini --device {device} --data {} --steps {steps} --batch 1",
            file.path().display()
        ))
    };
    // The loss of a table of byte counts, which a model can beat only by reading its input.
    let surprise = |byte| -(text.bytes().filter(|&own| own == byte).count() as f64 / text.len() as f64).ln();
    let baseline = text.bytes().map(surprise).sum::<f64>() / text.len() as f64;
    let result = run(14);
    assert!(result["loss"].as_f64().unwrap() < 0.5 * baseline, "{result}, where byte counts give {baseline}");
    assert!(result.get("accuracy").is_none(), "{result}");
    assert_eq!(run(2)["loss"], run(2)["loss"]);
}

#[test]
fn a_gpt_learns_text_and_repeats_on_the_cpu() {
    learns_text_and_repeats("cpu");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_gpt_learns_text_and_repeats_on_cuda() {
    learns_text_and_repeats("cuda");
}

#[test]
fn a_token_outside_the_vocabulary_is_one_error() {
    let file = tempfile::Builder::new().suffix(".bin").tempfile().unwrap();
    std::fs::write(&file, [1, 0, 0, 1]).unwrap();
    let output = hotloop(&format!("train --model gpt-mini --device cpu --data {}", file.path().display()));
    assert_one_error(&output, ".bin: token 1 is 256, but the model's vocabulary has only 256");
}

/// The summary in the trace that a profiled run left in `folder`.
fn profile_in(folder: &std::path::Path) -> Value {
    assert!(std::fs::read_to_string(folder.join("report.html")).unwrap().starts_with("<!doctype html>"));
    serde_json::from_slice::<Value>(&std::fs::read(folder.join("trace.json")).unwrap()).unwrap()["hotloop"]
        .take()
}

#[test]
fn a_profile_is_written_on_request_and_changes_no_result() {
    let folder = tempfile::tempdir().unwrap();
    let (run, [flag, variable]) =
        ("train --device cpu --steps 4", ["flag", "variable"].map(|own| folder.path().join(own)));
    assert_eq!(json(&format!("{run} --profile {}", flag.display()))["loss"], json(run)["loss"]);
    assert_eq!(profile_in(&flag)["steps"], 2);

    // The process ends before the schedule does.
    let output = command(run)
        .env("HOTLOOP_PROFILE", &variable)
        .env("HOTLOOP_PROFILE_STEPS", "1,999")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("TFLOP/s in f32"), "{text}");
    assert!(profile_in(&variable)["steps"].as_u64() >= Some(3));

    assert_one_error(&hotloop(&format!("{run} --profile /dev/null/below")), "/dev/null/below");
}

#[test]
#[cfg(target_os = "linux")]
fn a_huge_table_under_a_limit_on_address_space_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    for (bytes, byte, problem) in
        [(1 << 27, ",", "limit of 1048576 columns"), (1 << 29, "1", "may be read into memory")]
    {
        let script = format!(
            "head -c {bytes} /dev/zero | tr '\\0' {byte} | gzip -1 >t.csv.gz; ulimit -v 900000; exec \"$0\" train --device cpu --data t.csv.gz"
        );
        let mut limited = Command::new("sh");
        limited.args(["-c", &script]).arg(command("").get_program()).current_dir(&folder);
        assert_one_error(&limited.output().unwrap(), problem);
    }
}

#[test]
fn bf16_state_learns_and_a_model_that_cannot_fit_says_what_would() {
    let result = json("train --device cpu --epochs 3 --state bf16");
    assert!(result["state"] == "bf16" && result["accuracy"].as_f64().unwrap() >= 0.9, "{result}");
    let refused = hotloop("bench llama-8b --device cpu --memory 10");
    assert_one_error(&refused, "weights alone take 14.96 GiB");
    assert_one_error(&refused, "59.83 GiB with bf16 state");
}
