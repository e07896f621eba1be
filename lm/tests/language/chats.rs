//! Chat templates against `transformers`: the tokens, and which of them are answers.

use std::fs;
use std::path::Path;

use hotloop::data::Source;
use hotloop_lm::{Documents, Folder, IGNORED, Message, Tokenizer};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{Outcome, assert_fails, edited, fixture, tiny, with_warnings};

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
        let documents = Documents::read(folder.path().join("data.jsonl"), &tokenizer);
        // `transformers` would teach an empty answer there.
        if [&case["record"], &case[form]].map(|own| own.to_string().contains("tool_calls")) == [true, false] {
            assert_fails(documents, &["leaves out the tool_calls of message 2"]);
            continue;
        }
        let documents = documents?;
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

/// The text of a record's row under `template`, that of its labels, and the warnings.
fn learned(template: &str, record: &Value) -> Outcome<hotloop::Result<[String; 3]>> {
    let (_copy, folder) = edited("model", "tokenizer_config.json", json!({}))?;
    let data = folder.path().join("data.jsonl");
    fs::write(folder.path().join("chat_template.jinja"), template)?;
    fs::write(&data, record.to_string())?;
    let tokenizer = Tokenizer::read(&folder)?;
    let (documents, warnings) = match with_warnings(|| Documents::read(&data, &tokenizer)) {
        Ok(read) => read,
        Err(error) => return Ok(Err(error)),
    };
    let [tokens, labels, _] = documents.pack(documents.longest())?.batch(&[0])?;
    let text = |ids: Vec<i64>| {
        tokenizer.decode(&Vec::from_iter(ids.into_iter().filter_map(|id| id.try_into().ok())))
    };
    Ok(Ok([text(tokens.to_vec()?)?, text(labels.to_vec()?)?, warnings]))
}

#[test]
fn calls_of_tools_are_learned_or_refused_and_never_dropped() -> Outcome {
    // As Mistral's does, it puts the tools before the last question, ignores a call's content, and has a space before an answer.
    let with_tools = "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for own in messages %}\
        {% if own.role == 'user' %}{% if tools and own == last %}({{ tools | map(attribute='name') | join }}){% endif %}[{{ own.content }}]\
        {% elif own.role == 'tool' %}={{ own.content }}=\
        {% elif own.tool_calls is defined %}!{{ own.tool_calls[0].name }}<|im_end|>\
        {% else %} {{ own.content }}<|im_end|>{% endif %}{% endfor %}";
    let plain = "{% for own in messages %}{{ own.content }}<|im_end|>{% endfor %}";
    let turn = |role, content| json!({"role": role, "content": content});
    let call = json!({"role": "assistant", "content": null, "tool_calls": [{"name": "rain"}]});
    let turns = [
        turn("user", "1"),
        call,
        turn("tool", "2"),
        json!({"role": "assistant", "content": "3", "tool_calls": []}),
        turn("user", "4"),
        turn("assistant", "5"),
    ];
    let tools = json!([{"name": "rain"}]);
    for tools in [tools.clone(), tools.to_string().into()] {
        let found = learned(with_tools, &json!({"messages": turns, "tools": tools}))??;
        assert_eq!(found, ["[1]!rain=2= 3(rain)[4] 5", "!rain 3 5", ""]);
    }
    assert_fails(
        learned(plain, &json!({"messages": turns}))?,
        &["line 1", "leaves out the tool_calls of message 2"],
    );
    let [_, labels, warnings] = learned(plain, &json!({"messages": turns[4..], "tools": tools}))??;
    assert!(labels == "5" && warnings.contains("not used: tools"), "{labels} {warnings}");
    Ok(())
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

#[test]
fn streamed_bytes_add_up_to_the_whole_whether_or_not_they_are_valid() -> Outcome {
    let names = ["<s>", "a", "<0x0A>", "<0xC3>", "<0xA9>"];
    let vocab =
        serde_json::Map::from_iter(names.iter().zip(0..).map(|(name, id)| (name.to_string(), json!(id))));
    let start = json!({"id": 0, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let keys = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "added_tokens": [start],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    });
    let (_copy, folder) = edited("model", "tokenizer.json", keys)?;
    let tokenizer = Tokenizer::read(&folder)?;
    assert_eq!(tokenizer.decode(&[1, 3, 4, 2, 1, 2, 4])?, "aé\na\u{FFFD}\u{FFFD}");
    for code in 0..5u32.pow(5) {
        let (tokens, mut stream) = ([1, 5, 25, 125, 625].map(|unit| code / unit % 5), tokenizer.stream());
        let text = tokens.iter().map(|&token| stream.push(token)).collect::<hotloop::Result<String>>()?;
        assert_eq!(text + &stream.finish()?, tokenizer.decode(&tokens)?, "{tokens:?}");
    }
    Ok(())
}
