//! `train`, `generate` and `merge` on a published language model.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// Runs in `folder`, where `TINY` stands for the tiny Llama that `transformers` saved.
fn command(folder: &Path, arguments: &str) -> Command {
    let tiny = concat!(env!("CARGO_MANIFEST_DIR"), "/../lm/tests/fixtures/model");
    let mut command = Command::new(env!("CARGO_BIN_EXE_hotloop"));
    command.args(arguments.split(' ').map(|word| word.replace("TINY", tiny))).current_dir(folder);
    command
}

/// Checks the status and that the log holds `part`, and returns the output.
#[track_caller]
fn expect(folder: &Path, arguments: &str, status: i32, part: &str) -> String {
    let output = command(folder, arguments).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && log.contains(part),
        "{arguments}: {}: {log}",
        output.status
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn result(folder: &Path, arguments: &str) -> Value {
    serde_json::from_str(&expect(folder, &format!("{arguments} --json"), 0, "")).unwrap()
}

/// A folder with `chats.jsonl`, in which each answer is `answer`.
fn with_chats(count: usize, answer: &str) -> TempDir {
    let chat = |index: usize| {
        let turns = [("user", format!("Hello{index}")), ("assistant", answer.to_owned())];
        format!(
            "{}\n",
            json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))})
        )
    };
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("chats.jsonl"), String::from_iter((0..count).map(chat))).unwrap();
    folder
}

const TRAIN: &str = "train --model TINY --data chats.jsonl --device cpu --context 64";

#[test]
fn tuning_teaches_an_answer_that_generate_gives_from_the_adapter_the_merged_model_and_all_weights() {
    let folder = with_chats(40, "Aye é");
    let (folder, ask) = (folder.path(), "--chat --prompt Hello17 --device cpu");
    let before = result(folder, &format!("{TRAIN} --steps 0"));
    for (how, model) in [
        ("--lora 4 --out lora", "TINY --adapter lora"),
        ("--lora 4 --base 4bit --recompute --out nf4", "TINY --adapter nf4 --base 4bit"),
        ("--lora 4 --base fp8 --precision fp8 --out fp8", "TINY --adapter fp8 --base fp8"),
        ("--out whole", "whole"),
    ] {
        let after = result(folder, &format!("{TRAIN} --steps 80 --lr 0.01 {how}"));
        assert!(after["loss"].as_f64().unwrap() < 0.4 * before["loss"].as_f64().unwrap(), "{before} {after}");
        assert!(after["tokens_per_s"].as_f64().unwrap() > 0.0);
        assert_eq!(expect(folder, &format!("generate --model {model} {ask}"), 0, ""), "Aye é\n");
    }
    assert!(!folder.join("lora/model.safetensors").exists());
    let checkpoint =
        hotloop::Weights::read(folder.join("lora/checkpoints/step-000000080.safetensors")).unwrap();
    assert!(checkpoint.iter().all(|(name, _)| name.contains("lora_") || !name.contains("model.")));

    expect(folder, "merge --model TINY --adapter lora --out merged", 0, "merged");
    let answer = result(folder, &format!("generate --model merged {ask}"));
    assert_eq!((&answer["text"], &answer["stopped"]), (&json!("Aye é"), &json!(true)));
    assert_eq!(answer["tokens"].as_array().unwrap().last(), Some(&json!(2)));
    let on_all = |model| {
        result(
            folder,
            &format!(
                "train --model {model} --data chats.jsonl --validation chats.jsonl --device cpu --steps 0"
            ),
        )
    };
    let [adapted, merged] =
        ["TINY --adapter lora", "merged"].map(|model| on_all(model)["loss"].as_f64().unwrap());
    assert!((adapted - merged).abs() < 1e-4, "{adapted} {merged}");
}

#[test]
fn generate_repeats_by_its_seed_and_takes_a_batch() {
    let folder = tempdir().unwrap();
    let generate = |more: &str| {
        expect(folder.path(), &format!("generate --model TINY --device cpu --max-tokens 9 {more}"), 0, "")
    };
    let tokens = |more: &str| {
        let of_line = |line: &str| serde_json::from_str::<Value>(line).unwrap()["tokens"].take();
        Vec::from_iter(generate(&format!("{more} --json")).lines().map(of_line))
    };
    assert_eq!(
        tokens("--prompt a --prompt Hello"),
        [tokens("--prompt a"), tokens("--prompt Hello")].concat()
    );
    assert_eq!(
        tokens("--prompt a --top-p 0.9 --seed 1"),
        tokens("--prompt a --top-p 0.9 --temperature 1 --seed 1")
    );
    assert_ne!(tokens("--prompt a --top-p 0.9 --seed 1"), tokens("--prompt a --top-p 0.9 --seed 2"));
    let text = &serde_json::from_str::<Value>(&generate("--prompt a --json")).unwrap()["text"];
    assert_eq!(generate("--prompt a"), format!("{}\n", text.as_str().unwrap()));
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes_but_only_over_the_same_base() {
    let folder = with_chats(40, "Aye");
    let (folder, train) = (folder.path(), format!("{TRAIN} --lora 2 --steps 60 --batch 3 --micro-batch 2"));
    let expected = result(folder, &format!("{train} --out alone"));
    let resume = format!("{train} --out killed --save-every 2 --resume");
    let mut child = command(folder, &resume).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let is_saved = || {
        let mut entries = folder.join("killed/checkpoints").read_dir().into_iter().flatten().flatten();
        entries.any(|entry| entry.path().extension().is_some_and(|end| end == "safetensors"))
    };
    while !is_saved() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().and_then(|()| child.wait()).unwrap();

    expect(folder, &format!("{resume} --base 4bit"), 1, "model.base was 24736 weights with the hash");
    let resumed = result(folder, &resume);
    assert!(
        resumed["resumed_from"].as_u64().unwrap() >= 2 && resumed["loss"] == expected["loss"],
        "{resumed}"
    );
    let [alone, killed] =
        ["alone", "killed"].map(|run| fs::read(folder.join(run).join("adapter_model.safetensors")).unwrap());
    assert!(alone == killed);
}

#[test]
fn two_workers_learn_what_one_does() {
    let folder = with_chats(40, "Aye");
    let train = "train --model TINY --data chats.jsonl --context 64 --lora 2 --steps 8 --batch 3 --lr 0.01";
    let loss =
        |devices| result(folder.path(), &format!("{train} --device {devices}"))["loss"].as_f64().unwrap();
    assert!((loss("cpu") - loss("cpu:0,cpu:1")).abs() < 1e-3);
}

#[test]
fn flags_that_would_do_nothing_or_lose_a_model_are_refused() {
    let folder = with_chats(4, "Aye");
    fs::create_dir(folder.path().join("theirs")).unwrap();
    fs::write(folder.path().join("theirs/adapter_config.json"), "{}").unwrap();
    for (arguments, status, part) in [
        ("train --model gpt2 --data chats.jsonl --lora 4", 2, "gpt2 starts from random weights"),
        ("train --model smollm --data chats.jsonl", 2, "owner/model"),
        ("train --model TINY", 2, "needs --data"),
        ("train --model TINY --data chats.jsonl --base 4bit", 2, "--base needs --lora"),
        ("train --model TINY --data chats.jsonl --sparse", 2, "only for the reference models"),
        ("train --model TINY --data chats.jsonl --context 129", 1, "the model's context is only 128"),
        ("train --model TINY --data other.jsonl", 1, "other.jsonl: No such file"),
        ("train --model TINY --data chats.jsonl --lora 4 --out theirs", 1, "holds a model or an adapter"),
        ("generate --model TINY --prompt a --top-p 0", 2, "above 0"),
        ("generate --model ./nothing --prompt a", 1, "no such folder"),
        ("bench mlp --device cpu --base 4bit", 1, "no frozen weights"),
    ] {
        assert_eq!(expect(folder.path(), arguments, status, part), "");
    }
}

#[test]
#[ignore = "needs SmolLM2 from the Hub"]
fn hub_model_learns_an_answer_in_a_few_steps() {
    let (folder, model) = (with_chats(30, "Ahoy, matey!"), "--model HuggingFaceTB/SmolLM2-135M-Instruct");
    let train = format!("train {model} --data chats.jsonl --lora 16 --out tuned --context 64 --steps 16");
    assert!(result(folder.path(), &train)["loss"].as_f64().unwrap() < 0.5);
    let generate = format!("generate {model} --adapter tuned --chat --prompt Hello --max-tokens 16");
    assert_eq!(expect(folder.path(), &generate, 0, ""), "Ahoy, matey!\n");
}

#[test]
fn a_memory_limit_changes_no_weight_and_one_that_is_too_low_names_one_that_fits() {
    let folder = with_chats(200, "Aye");
    let (folder, train) = (folder.path(), format!("{TRAIN} --steps 2 --batch 32"));
    let refused = command(folder, &format!("{train} --memory 0.002")).output().unwrap();
    let log = String::from_utf8_lossy(&refused.stderr);
    let limit = log.split("memory limit of ").nth(1).and_then(|rest| rest.split(' ').next()).expect(&log);
    expect(folder, &format!("{train} --memory {limit} --out fitted"), 0, "it recomputes");
    expect(folder, &format!("{train} --out free"), 0, "");
    let [fitted, free] =
        ["fitted", "free"].map(|out| fs::read(folder.join(out).join("model.safetensors")).unwrap());
    assert!(fitted == free);
    expect(folder, &format!("{train} --memory 0"), 2, "above 0");
}

#[test]
fn a_resume_keeps_its_base_unless_another_is_asked_for() {
    let train = format!("{TRAIN} --lora 2 --steps 1 --out run --resume");
    for base in ["fp8", "bf16"] {
        let folder = with_chats(8, "Aye");
        result(folder.path(), &format!("{train} --base {base}"));
        assert_eq!(result(folder.path(), &train)["resumed_from"], 1);
        let refusal = format!("--base was {base}, and is now 4bit");
        expect(folder.path(), &format!("{train} --base 4bit"), 1, &refusal);
    }
}

#[test]
fn a_resume_warns_of_other_roundings_and_refuses_another_config() {
    let (folder, train) =
        (with_chats(8, "Aye"), "--data chats.jsonl --device cpu --context 64 --steps 1 --batch 2 --resume");
    let (folder, lora) =
        (folder.path(), format!("train --model TINY {train} --lora 2 --base bf16 --out lora"));
    result(folder, &format!("{lora} --precision bf16"));
    expect(folder, &lora, 0, "precision was bf16, and is now f32");
    expect(folder, &format!("{lora} --micro-batch 1"), 0, "--micro-batch was 2, and is now 1");

    let plain = format!("train --model TINY {train} --lora 2 --precision bf16 --out plain");
    result(folder, &plain);
    assert_eq!(result(folder, &format!("{plain} --base bf16"))["resumed_from"], 1);

    result(folder, &format!("train --model TINY {train} --out first"));
    let again = format!("train --model first {train} --out second");
    result(folder, &again);
    let path = folder.join("first/config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["hidden_act"] = json!("relu");
    fs::write(path, config.to_string()).unwrap();
    expect(folder, &again, 1, r#"config.json's hidden_act was "silu", and is now "relu""#);
}

#[test]
fn files_that_no_checkpoint_stands_behind_are_never_replaced() {
    let folder = with_chats(8, "Aye");
    let (folder, train) = (folder.path(), format!("{TRAIN} --steps 1 --resume --out"));
    result(folder, &format!("{train} done --lora 2"));
    fs::remove_file(folder.join("done/checkpoints/step-000000001.safetensors")).unwrap();
    expect(folder, &format!("{train} done --lora 4"), 1, "holds a model or an adapter");

    fs::create_dir_all(folder.join("theirs/checkpoints")).unwrap();
    fs::write(folder.join("theirs/checkpoints/best.pt"), "mine").unwrap();
    fs::write(folder.join("theirs/tokenizer.json"), "mine").unwrap();
    expect(folder, &format!("{train} theirs"), 1, "with its tokenizer.json");
    assert_eq!(fs::read_to_string(folder.join("theirs/tokenizer.json")).unwrap(), "mine");
}

#[test]
fn a_run_ends_within_the_memory_limit_that_its_error_names() {
    let folder = with_chats(400, "Aye");
    for (train, kinds) in [
        (format!("{TRAIN} --steps 3 --lora 4 --batch 1"), "of the optimizer's state, "),
        (
            format!("{TRAIN} --steps 3 --state bf16 --precision bf16 --batch 8 --micro-batch 2"),
            "state and other tensors",
        ),
        ("train --device cpu --model cnn --steps 30".to_owned(), "of activations"),
    ] {
        let (mut limit, mut logs) =
            (if train.contains("cnn") { "0.002" } else { "0.00024" }.to_owned(), String::new());
        // An error can count only the step that is being recorded.
        let has_ended = (0..3).any(|_| {
            let output = command(folder.path(), &format!("{train} --memory {limit}")).output().unwrap();
            let log = String::from_utf8_lossy(&output.stderr);
            logs += &log;
            let named = log.split("memory limit of ").nth(1).and_then(|rest| rest.split(' ').next());
            assert!(output.status.success() || named.is_some(), "{train}: {logs}");
            limit = named.unwrap_or_default().to_owned();
            output.status.success()
        });
        assert!(has_ended && logs.contains(kinds), "{train}: {logs}");
    }
}
