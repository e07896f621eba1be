//! A real model from the Hub, beside `transformers` and `peft`.

use std::fs;

use hotloop::AdamW;
use hotloop::data::Source;
use hotloop_lm::{Documents, Folder, Message, Model, Sampler, Sampling, Tokenizer, Trainer};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::chats::assert_chat_agrees;
use crate::support::{Outcome, built, python};

#[test]
#[ignore = "needs SmolLM2 from the Hub, and a Python with torch, transformers and peft, named by HOTLOOP_PYTHON"]
fn python_agrees_on_twenty_steps_and_greedy_text() -> Outcome {
    // First, so that Python reads the cache that Hotloop has filled.
    let (base, folder) = (Folder::find("HuggingFaceTB/SmolLM2-135M-Instruct")?, tempdir()?);
    let (at, tokenizer) = (|name| folder.path().join(name), Tokenizer::read(&base)?);
    python("smollm", folder.path())?;
    let expected: Value = serde_json::from_slice(&fs::read(at("expected.json"))?)?;
    expected["chats"]
        .as_array()
        .unwrap()
        .iter()
        .try_for_each(|case| assert_chat_agrees(base.path(), case))?;

    let (model, params) = built(Model::open(&base).adapter(&Folder::find(at("adapter"))?))?;
    let adamw = AdamW::new(&params).lr(3e-4).weight_decay(0.0).clip_norm(1.0);
    let (mut trainer, mut losses) = (Trainer::new(&model, &adamw), Vec::new());
    for record in fs::read_to_string(at("chats.jsonl"))?.lines() {
        fs::write(at("one.jsonl"), record)?;
        losses.push(
            trainer
                .update(Documents::read(at("one.jsonl"), &tokenizer)?.pack(64)?.batch(&[0])?)?
                .item::<f32>()?,
        );
    }
    let theirs: [f32; 20] = serde_json::from_value(expected["losses"].clone())?;
    let worst =
        losses.iter().zip(theirs).map(|(own, their)| (own - their).abs()).max_by(f32::total_cmp).unwrap();
    println!("the losses go from {} to {}, and differ by at most {worst}", losses[0], losses[19]);
    assert!(worst < 1e-3 && losses[19] < 0.5 * losses[0], "{losses:?} are not {theirs:?}");

    let prompt = tokenizer.encode_chat(&[Message::new("user", "Tell me about the sea.")], true)?;
    let answer =
        Sampler::new(&model, Sampling::of(&base)?.max_tokens(24))?.generate(&[prompt])?.remove(0).tokens;
    assert_eq!(json!([tokenizer.decode(&answer)?, answer]), json!([expected["text"], expected["answer"]]));
    Ok(())
}
