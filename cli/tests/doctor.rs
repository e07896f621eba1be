//! `hotloop doctor`, as a script sees it.

use std::process::{Command, Output};

use serde_json::Value;

/// With no GPU and no library in sight.
fn run(variables: &[(&str, &str)], arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hotloop"));
    command.envs([("HOTLOOP_DEVICES", ""), ("HOTLOOP_CUDA_PATH", ""), ("CUDA_VISIBLE_DEVICES", "")]);
    command.envs(variables.iter().copied()).arg("doctor").args(arguments).output().unwrap()
}

/// The exit status and the report.
fn doctor(variables: &[(&str, &str)], arguments: &[&str]) -> (Option<i32>, Value) {
    let output = run(variables, &[arguments, &["--json"]].concat());
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn a_machine_with_only_a_cpu_is_healthy() {
    let (status, report) = doctor(&[], &[]);
    assert_eq!(status, Some(0), "{report}");
    assert!(report["devices"][0]["device"] == "cpu" && report["devices"][0]["ok"] == true);
    assert!(report["links"].is_null());
    let libraries = report["libraries"].as_array().unwrap();
    let cublaslt = libraries.iter().find(|library| library["name"] == "cuBLASLt").unwrap();
    assert!(cublaslt["ok"] == false && cublaslt["path"].is_null());
    assert!(cublaslt["install"].as_str().unwrap().starts_with("pip install nvidia-cublas"));
}

#[test]
fn a_problem_is_named_and_fails_the_command() {
    let (status, report) = doctor(&[("HOTLOOP_DEVICES", "cpu,gpu")], &[]);
    assert_eq!(status, Some(1));
    assert!(report["problems"][0].as_str().unwrap().contains("\"gpu\" is not a device"), "{report}");
}

#[test]
fn a_list_of_devices_has_its_links_checked() {
    let (status, report) = doctor(&[], &["--device", "cpu,cpu:1,cpu:2"]);
    let (links, number) = (&report["links"], |name: &str| report["links"][name].as_f64().unwrap());
    assert_eq!((status, &links["nccl"]), (Some(0), &false.into()), "{report}");
    assert!(links["ranks"][2].as_str().unwrap().ends_with(" cpu:2") && links["ranks"][3].is_null());
    assert!(number("latency_us") > 0.0 && number("bytes") >= f64::from(1 << 20));
    assert!((number("bus_gb_per_s") / number("gb_per_s") - 4.0 / 3.0).abs() < 1e-9);

    let text = String::from_utf8(run(&[], &["--device", "cpu,cpu"]).stdout).unwrap();
    assert!(
        ["2 ranks met", "sums are right", "GB/s", "No problem"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn ranks_that_cannot_meet_are_a_problem() {
    let launcher = |rank| [("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_ADDR", ""), ("NCCL_COMM_ID", "")];
    for (variables, arguments, part) in [
        (&launcher("0")[..], &[][..], "set MASTER_ADDR"),
        (&launcher("2"), &[], "RANK=2 is not below WORLD_SIZE=2"),
        (&[], &["--device", "cuda:0,cuda:1"], "cannot use cuda:0"),
        (&[], &["--device", "cuda:1"], "cannot use cuda:1"),
    ] {
        let (status, report) = doctor(variables, arguments);
        assert!(
            status == Some(1) && report["links"].is_null() && report["problems"].to_string().contains(part),
            "{report}"
        );
    }
    let other = run(&launcher("1"), &[]);
    assert!(other.stdout.is_empty() && String::from_utf8_lossy(&other.stderr).contains("set MASTER_ADDR"));
    assert_eq!(other.status.code(), Some(1));
}
