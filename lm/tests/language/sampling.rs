//! The KV cache, and how tokens are drawn.

use hotloop::{AdamW, Result, Tensor, Worker};
use hotloop_lm::{Model, Sampler, Sampling};
use serde_json::json;

use crate::support::{Outcome, assert_fails, built, edited, tiny, with_warnings};

/// Greedy tokens, each from a pass over all before it.
fn uncached(model: &Model, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
    let mut tokens = Vec::from_iter(prompt.iter().map(|&token| i64::from(token)));
    for _ in 0..count {
        let logits = model.logits(&Tensor::from_slice(&tokens, [1, tokens.len()])?, None)?;
        tokens.push(logits.index(1, tokens.len() - 1)?.argmax(-1)?.item()?);
    }
    Ok(tokens[prompt.len()..].iter().map(|&token| token as u32).collect())
}

#[test]
fn each_prompt_of_a_batch_goes_on_as_alone_until_a_stop_token_or_the_context() -> Outcome {
    let (model, _) = built(Model::open(&tiny()))?;
    let prompts = [vec![5], Vec::from_iter(100..224), vec![9, 8, 7, 6, 5]];
    let expected = [
        uncached(&model, &prompts[0], 10)?,
        uncached(&model, &prompts[1], 4)?,
        uncached(&model, &prompts[2], 10)?,
    ];
    let (sampling, stop) = (Sampling::default().max_tokens(10), expected[2][3]);
    let mut sampler = Sampler::new(&model, sampling.clone())?;
    // The second time, the cache holds the first's entries.
    for _ in 0..2 {
        assert_eq!(Vec::from_iter(sampler.generate(&prompts)?.into_iter().map(|own| own.tokens)), expected);
    }
    let mut streamed = vec![Vec::new(); 3];
    let found = Sampler::new(&model, sampling.stop_at([stop]))?.stream(&prompts, |row, token| {
        streamed[row].push(token);
        Ok(())
    })?;
    for ((found, streamed), whole) in found.iter().zip(streamed).zip(expected) {
        let end = whole.iter().position(|&token| token == stop);
        assert_eq!(
            (&found.tokens[..], found.stopped),
            (&whole[..end.map_or(whole.len(), |end| end + 1)], end.is_some())
        );
        assert_eq!(streamed, whole[..end.unwrap_or(whole.len())]);
    }
    assert_fails(sampler.generate(&[[0u32; 0]]), &["no tokens"]);
    assert_fails(sampler.generate(&[[3; 128]]), &["no room in the model's context of 128"]);
    Ok(())
}

#[test]
fn a_sampler_sees_the_live_weights_repeats_by_its_seed_and_leaves_the_generator_alone() -> Outcome {
    let (model, params) = built(Model::open(&tiny()))?;
    let (mut sampler, adamw) =
        (Sampler::new(&model, Sampling::default().max_tokens(6))?, AdamW::new(&params).lr(0.1));
    let (before, tokens) = (sampler.generate(&[[4, 5]])?, Tensor::from_slice(&[4i64, 5, 6], [1, 3])?);
    adamw.update(model.loss(&tokens, &tokens, None)?.backward()?)?;
    let after = sampler.generate(&[[4, 5]])?;
    assert!(after != before && after[0].tokens == uncached(&model, &[4, 5], 6)?);

    let drawn = Sampling::default().max_tokens(20).temperature(3.0).top_k(50).top_p(0.9);
    let (generator, draw) =
        (Worker::generator(), |seed| Sampler::new(&model, drawn.clone().seed(seed))?.generate(&[[4]]));
    assert!(draw(1)? == draw(1)? && draw(1)? != draw(2)? && Worker::generator() == generator);
    Ok(())
}

#[test]
fn draws_follow_the_distribution_that_sorting_gives() -> Outcome {
    const DRAWS: usize = 8000;
    let _worker = Worker::inherited().seed(1).bind()?;
    let logits = [1.0f32, 2.5, -1.0, 2.0, f32::NEG_INFINITY, 0.5, 1.0001, 1.9, 0.0, -40.0];
    let rows = Tensor::from_slice(&logits, [1, 10])?.broadcast_to([DRAWS, 10])?;
    for (temperature, top_k, top_p) in [
        (1.0, 0, 1.0),
        (0.5, 0, 0.8),
        (2.0, 4, 1.0),
        (1.0, 1, 1.0),
        (1.5, 6, 0.7),
        (1.0, 0, 1e-6),
        (1.0, 0, 1e-50),
        (4.0, 9, 0.999),
    ] {
        let mut order = Vec::from_iter(0..logits.len());
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        order.truncate(if top_k == 0 { logits.len() } else { top_k });
        let weight = |token: usize| (f64::from(logits[token]) / temperature).exp();
        let total = |tokens: &[usize]| tokens.iter().map(|&token| weight(token)).sum::<f64>();
        let kept = &order
            [..(1..=order.len()).find(|&count| total(&order[..count]) >= top_p * total(&order)).unwrap()];

        let drawn = Sampling::default()
            .temperature(temperature)
            .top_k(top_k)
            .top_p(top_p)
            .choose(&rows)?
            .to_vec::<i64>()?;
        for token in 0..logits.len() {
            let expected =
                if kept.contains(&token) { DRAWS as f64 * weight(token) / total(kept) } else { 0.0 };
            let found = drawn.iter().filter(|&&own| own == token as i64).count() as f64;
            let settings = (temperature, top_k, top_p);
            assert!(
                (found - expected).abs() <= 4.0 * expected.sqrt(),
                "{settings:?}: {token} came {found} times, not {expected}"
            );
        }
    }
    assert_fails(Sampling::default().top_p(0.0).choose(&rows), &["top-p is 0"]);
    assert_fails(Sampling::default().temperature(-1.0).choose(&rows), &["the temperature is -1"]);
    Ok(())
}

#[test]
fn a_models_own_settings_are_taken_or_named() -> Outcome {
    let keys = json!({"do_sample": true, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [2, 7], "repetition_penalty": 1.1, "num_beams": 1, "min_new_tokens": 5, "output_scores": false});
    let (_copy, folder) = edited("model", "generation_config.json", keys)?;
    let (sampling, warnings) = with_warnings(|| Sampling::of(&folder))?;
    assert_eq!(sampling, Sampling::default().temperature(0.6).top_p(0.9).stop_at([2, 7]));
    assert!(warnings.ends_with("does not apply repetition_penalty, min_new_tokens\n"), "{warnings}");
    assert_eq!(Sampling::of(&tiny())?, Sampling::default().stop_at([2]));
    Ok(())
}
