//! `hotloop doctor`, as a script sees it.

use std::process::Command;

use serde_json::Value;

/// The exit status and the report, with no GPU and no library in sight.
fn doctor(devices: &str) -> (Option<i32>, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hotloop"));
    command.envs([("HOTLOOP_DEVICES", devices), ("HOTLOOP_CUDA_PATH", ""), ("CUDA_VISIBLE_DEVICES", "")]);
    let output = command.args(["doctor", "--json"]).output().unwrap();
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn a_machine_with_only_a_cpu_is_healthy() {
    let (status, report) = doctor("");
    assert_eq!(status, Some(0), "{report}");
    assert!(report["devices"][0]["device"] == "cpu" && report["devices"][0]["ok"] == true);
    let libraries = report["libraries"].as_array().unwrap();
    let cublaslt = libraries.iter().find(|library| library["name"] == "cuBLASLt").unwrap();
    assert!(cublaslt["ok"] == false && cublaslt["path"].is_null());
    assert!(cublaslt["install"].as_str().unwrap().starts_with("pip install nvidia-cublas"));
}

#[test]
fn a_problem_is_named_and_fails_the_command() {
    let (status, report) = doctor("cpu,gpu");
    assert_eq!(status, Some(1));
    assert!(report["problems"][0].as_str().unwrap().contains("\"gpu\" is not a device"), "{report}");
}
