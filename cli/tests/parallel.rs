//! `hotloop train` and `hotloop bench` with a list of devices, and under a launcher's variables.

use std::process::Command;

use serde_json::Value;

/// The status, the results and the log.
fn hotloop(variables: &[(&str, &str)], arguments: &str) -> (Option<i32>, Vec<Value>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hotloop"));
    let output =
        command.envs(variables.iter().copied()).args(arguments.split(' ')).arg("--json").output().unwrap();
    let results =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect();
    (output.status.code(), results, String::from_utf8_lossy(&output.stderr).into_owned())
}

/// The only result.
fn result(arguments: &str) -> Value {
    let (status, mut results, log) = hotloop(&[], arguments);
    assert_eq!((status, results.len()), (Some(0), 1), "{log}");
    results.remove(0)
}

#[test]
fn several_workers_train_as_one_and_print_once() {
    let [one, three] =
        ["cpu", "cpu,cpu:1,cpu"].map(|list| result(&format!("train --device {list} --steps 3")));
    assert_eq!((&three["workers"], &three["device"]), (&3.into(), &"cpu,cpu:1,cpu".into()));
    assert!((one["loss"].as_f64().unwrap() - three["loss"].as_f64().unwrap()).abs() < 1e-4, "{one} {three}");
    assert_eq!(one["accuracy"], three["accuracy"]);
}

#[test]
fn sharded_workers_write_the_same_weights_and_one_worker_resumes_their_run() {
    let folder = tempfile::tempdir().unwrap();
    let train = |name: &str, flags: &str| {
        let out = folder.path().join(name);
        let found =
            result(&format!("train --steps 4 --save-every 2 --resume --out {} {flags}", out.display()));
        (found, std::fs::read(out.join("model.safetensors")).unwrap())
    };
    let [none, state, all] =
        ["none", "state", "all"].map(|own| train(own, &format!("--device cpu,cpu,cpu --shard {own}")));
    assert!(state.1 == none.1 && all.1 == none.1);
    assert_eq!((&all.0["shard"], &all.0["loss"]), (&"all".into(), &none.0["loss"]));
    assert!(folder.path().join("all/checkpoints/step-000000004.shard-0002-of-0003.safetensors").exists());

    let (resumed, weights) = train("all", "--device cpu");
    assert!(resumed["resumed_from"] == 4 && weights == none.1);
}

#[test]
fn a_schedule_has_the_collectives_of_its_simulated_ranks() {
    let bytes = |flag: &str, name: &str| {
        let calls =
            result(&format!("bench mlp --device cpu --schedule 8 --shard all{flag}"))["steps"][0]["calls"]
                .take();
        let named = calls.as_array().unwrap().iter().filter(|own| own["name"] == name);
        named.map(|own| own["message"].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(bytes("", "reduce_scatter"), 4 * (784 + 1024) * 1024);
    assert_eq!(bytes(" --bf16-gradients", "reduce_scatter"), 0);
    assert!(
        (2 * (784 + 1024) * 1024..3 * (784 + 1024) * 1024)
            .contains(&bytes(" --bf16-gradients", "all_to_all"))
    );
}

#[test]
fn bf16_gradients_change_the_roundings_and_no_more() {
    let [wide, narrow] = ["", " --bf16-gradients"]
        .map(|flag| result(&format!("train --device cpu,cpu --steps 3{flag}"))["loss"].as_f64().unwrap());
    assert!(wide != narrow && (wide - narrow).abs() < 1e-2, "{wide} and {narrow}");
}

#[test]
fn what_cannot_run_on_several_workers_says_why() {
    let launcher =
        [("RANK", "1"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")];
    for (variables, arguments, status, part) in [
        (&[][..], "train --device cpu,", 2, "\"\" is not a device"),
        (&[], "train --rank-time-limit 0", 2, "above 0"),
        (&[], "bench mlp --device cpu,cuda:0", 1, "cpu and cuda:0"),
        (&[], "train --device cpu,cpu --data no/such", 1, "error: no/such"),
        (&launcher, "train --device cpu", 1, "need GPUs to talk"),
        (&launcher, "train --device cpu,cpu", 1, "each takes one device"),
        (&[("RANK", "2"), ("WORLD_SIZE", "2")], "train --device cpu", 1, "RANK=2 is not below WORLD_SIZE=2"),
    ] {
        let found = hotloop(variables, arguments);
        assert!(
            found.0 == Some(status) && found.1.is_empty() && found.2.contains(part),
            "{arguments}: {found:?}"
        );
    }
}

#[test]
fn the_memory_limit_that_an_error_names_leaves_room_for_the_collectives() {
    for shard in ["none", "all"] {
        let bench = format!("bench mlp --device cpu:0,cpu:1 --shard {shard} --memory");
        let (.., log) = hotloop(&[], &format!("{bench} 0.025"));
        let limit = log.split("memory limit of ").nth(1).and_then(|rest| rest.split(' ').next()).expect(&log);
        assert!(
            result(&format!("{bench} {limit}"))["peak_mib"].as_f64().unwrap()
                <= limit.parse::<f64>().unwrap() * 1024.0
        );
    }
}
