//! Chat templates against `transformers`: the tokens, and which of them are answers.

use std::fs;
use std::path::Path;

use hotloop::data::Source;
use hotloop_lm::{Documents, Folder, IGNORED, Message, Tokenizer};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{Outcome, assert_fails, edited, fixture, tiny};

/// `case` is an entry of `chat_cases` in `reference.py`, for the tokenizer in `model`.
pub fn assert_chat_agrees(model: &Path, case: &Value) -> Outcome {
    let folder = tempdir()?;
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(model.join(name), folder.path().join(name))?;
    }
    fs::write(folder.path().join("data.jsonl"), case["record"].to_string())?;
    let [tokens, counts]: [Vec<i64>; 2] = serde_json::from_value(json!([case["tokens"], case["counts"]]))?;
    let len = counts.iter().rposition(|&counts| counts == 1).unwrap();
    let labels =
        Vec::from_iter((1..=len).map(|index| if counts[index] == 1 { tokens[index] } else { IGNORED }));
    for form in ["template", "marked"] {
        fs::write(folder.path().join("chat_template.jinja"), case[form].as_str().unwrap())?;
        let tokenizer = Tokenizer::read(&Folder::find(folder.path())?)?;
        let documents = Documents::read(folder.path().join("data.jsonl"), &tokenizer)?;
        let [found, found_labels, _] = documents.pack(documents.longest())?.batch(&[0])?;
        let what = format!("{} on {}", case["name"], case["record"]);
        assert_eq!(found.to_vec::<i64>()?, tokens[..len], "{what}");
        assert_eq!(found_labels.to_vec::<i64>()?, labels, "{what}");
    }
    Ok(())
}

#[test]
fn tokens_and_answers_are_those_of_transformers() -> Outcome {
    let cases = fs::read_to_string(fixture("chats.jsonl"))?;
    assert_eq!(cases.lines().count(), 15);
    cases.lines().try_for_each(|case| assert_chat_agrees(&fixture("model"), &serde_json::from_str(case)?))
}

#[test]
fn a_prompt_ends_with_the_start_of_an_answer_and_gets_no_second_start_token() -> Outcome {
    let tokenizer = Tokenizer::read(&tiny())?;
    let plain = tokenizer.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")?;
    assert_eq!((plain[0], tokenizer.turn_end_token()), (0, Some(2)));
    assert_eq!(tokenizer.encode_chat(&[Message::new("user", "Hi")], true)?, plain[1..]);
    Ok(())
}

#[test]
fn a_template_that_is_missing_broken_or_refuses_fails_only_chats() -> Outcome {
    for (template, reason) in [
        (Value::Null, "has no chat template"),
        (json!("{% for %}"), "the chat template cannot be read"),
        (
            json!([{"name": "default", "template": "{{ raise_exception('Roles must alternate') }}"}]),
            "Roles must alternate",
        ),
    ] {
        let (_copy, folder) = edited("model", "tokenizer_config.json", json!({"chat_template": template}))?;
        fs::remove_file(folder.path().join("chat_template.jinja"))?;
        let tokenizer = Tokenizer::read(&folder)?;
        assert_eq!(tokenizer.decode(&tokenizer.encode("Hi")?)?, "Hi");
        assert_fails(tokenizer.encode_chat(&[Message::new("user", "Hi")], true), &[reason]);
    }
    Ok(())
}

#[test]
fn a_saved_truncation_cuts_nothing() -> Outcome {
    let truncation = json!({"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0});
    let (_copy, folder) = edited("model", "tokenizer.json", json!({"truncation": truncation}))?;
    assert_eq!(Tokenizer::read(&folder)?.encode("0123456789")?.len(), 11);
    Ok(())
}

#[test]
fn streamed_text_never_splits_a_character_and_adds_up_to_the_whole() -> Outcome {
    let tokenizer = Tokenizer::read(&tiny())?;
    let tokens = tokenizer.encode("the 三 🙂")?;
    for (tokens, rest) in [(&tokens[..], ""), (&tokens[..tokens.len() - 1], "\u{FFFD}")] {
        let mut stream = tokenizer.stream();
        let text = tokens.iter().map(|&token| stream.push(token)).collect::<hotloop::Result<String>>()?;
        assert!(text.starts_with("the 三") && !text.contains('\u{FFFD}'), "{text}");
        assert_eq!((&*stream.finish()?, text + rest), (rest, tokenizer.decode(tokens)?));
    }
    Ok(())
}
