//! The configs of Llama and of the architectures that descend from it.

use hotloop::Result;

use super::Family::{self, Gemma2, Gemma3, Llama, Mistral, Qwen2, Qwen3};
use super::{Activation, Biases, Config, Dropouts, LayerConfig, Rope, depth, probability};
use crate::json::Settings;

/// Each layer's sliding window, if it has one.
fn windows(settings: &Settings, family: Family, layers: usize) -> Result<Vec<Option<usize>>> {
    let has_window = match family {
        Llama => false,
        Qwen2 | Qwen3 => settings.or("use_sliding_window", false)?,
        _ => true,
    };
    let window = if has_window { settings.nullable("sliding_window", Some(4096))? } else { None };
    if window == Some(0) {
        return Err(settings.wrong("sliding_window", "it must be above 0, or null"));
    }
    let slides: Vec<bool> = match (settings.get::<Vec<String>>("layer_types")?, family) {
        (Some(kinds), _) => {
            let slides = |kind: &String| match (&**kind, window) {
                ("full_attention", Some(_)) if family == Mistral => {
                    Err(settings.unsupported("layer_types", " for Mistral"))
                }
                ("full_attention", _) => Ok(false),
                ("sliding_attention", Some(_)) => Ok(true),
                _ => Err(settings.unsupported("layer_types", "")),
            };
            kinds.iter().map(slides).collect::<Result<_>>()?
        }
        (None, Qwen2 | Qwen3) => {
            let first = settings.or("max_window_layers", 28)?;
            (0..layers).map(|layer| layer >= first).collect()
        }
        (None, Gemma2 | Gemma3) => {
            let period =
                if family == Gemma2 { 2 } else { settings.positive("sliding_window_pattern", Some(6))? };
            (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
        }
        (None, _) => vec![true; layers],
    };
    if slides.len() != layers {
        return Err(
            settings.wrong("layer_types", format_args!("it must have an entry for each of {layers} layers"))
        );
    }
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// The RoPE of the layers that see all positions, and of those with a window.
fn ropes(settings: &Settings, family: Family, head_size: usize, context: usize) -> Result<[Rope; 2]> {
    let (scaling, parameters) = (settings.object("rope_scaling")?, settings.object("rope_parameters")?);
    let rope = |own: Option<&Settings>, base_key: &str, base: f64| {
        Rope::read(own, settings, settings.positive(base_key, Some(base))?, head_size, context)
    };
    if family != Gemma3 {
        let scaling = scaling.filter(|own| !own.values.is_empty());
        let both = rope(scaling.or(parameters).as_ref(), "rope_theta", 1e4)?;
        return Ok([both.clone(), both]);
    }
    let of_kind = |kind| parameters.as_ref().map_or(Ok(None), |all| all.object(kind));
    let (full, sliding) = (of_kind("full_attention")?, of_kind("sliding_attention")?);
    if parameters.as_ref().is_some_and(|all| !all.unasked().is_empty() || scaling.is_some()) {
        return Err(settings.wrong(
            "rope_parameters",
            "it must hold full_attention and sliding_attention, with no rope_scaling",
        ));
    }
    Ok([
        rope(scaling.or(full).as_ref(), "rope_theta", 1e6)?,
        rope(sliding.as_ref(), "rope_local_base_freq", 1e4)?,
    ])
}

fn soft_cap(settings: &Settings, key: &str, default: Option<f64>) -> Result<Option<f64>> {
    settings.nullable(key, default)?.map(|cap| settings.positive(key, Some(cap))).transpose()
}

pub(super) fn read(settings: &Settings, family: Family) -> Result<Config> {
    let size = |key| settings.positive::<usize>(key, None);
    let (width, heads) = (size("hidden_size")?, size("num_attention_heads")?);
    let (key_heads, head_size, context) = match family {
        Mistral => (8, width / heads, 131_072),
        Qwen2 => (32, width / heads, 32_768),
        Qwen3 => (32, 128, 32_768),
        Gemma2 => (4, 256, 8192),
        Gemma3 => (4, 256, 131_072),
        _ => (heads, width / heads, 2048),
    };
    let key_heads = settings.nullable("num_key_value_heads", Some(key_heads))?.unwrap_or(heads);
    if !heads.is_multiple_of(key_heads) {
        return Err(settings.wrong("num_key_value_heads", format_args!("it must divide the {heads} heads")));
    }
    let head_size = settings.positive("head_dim", Some(head_size))?;
    if head_size % 2 == 1 || head_size > 1 << 16 {
        return Err(error!(Data, "{}: RoPE cannot turn heads of {head_size} elements", settings.place));
    }
    let context = settings.positive("max_position_embeddings", Some(context))?;

    let is_gemma = family.is_gemma();
    let divisor =
        if is_gemma { settings.positive("query_pre_attn_scalar", Some(256.0))? } else { head_size as f64 };
    let ropes = ropes(settings, family, head_size, context)?;
    let layer = |window: Option<usize>| {
        let Rope { frequencies, gain } = ropes[usize::from(window.is_some())].clone();
        LayerConfig { scale: gain * gain / divisor.sqrt(), window, frequencies: Some(frequencies) }
    };
    let layers = windows(settings, family, depth(settings, "num_hidden_layers", None)?)?;

    // `transformers` reads this for Gemma 3 and then leaves it out, so no result would be known to be right.
    if family == Gemma3 && settings.is_set("attn_logit_softcapping") {
        return Err(settings.unsupported("attn_logit_softcapping", " for Gemma 3"));
    }
    let (score_cap, logit_cap) = match family {
        Gemma2 => (
            soft_cap(settings, "attn_logit_softcapping", Some(50.0))?,
            soft_cap(settings, "final_logit_softcapping", Some(30.0))?,
        ),
        Gemma3 => (None, soft_cap(settings, "final_logit_softcapping", None)?),
        _ => (None, None),
    };
    let in_attention = !matches!(family, Mistral | Qwen2) && settings.or("attention_bias", false)?;
    Ok(Config {
        vocabulary: size("vocab_size")?,
        context,
        width,
        family,
        layers: layers.into_iter().map(layer).collect(),
        heads,
        key_heads,
        head_size,
        hidden: size("intermediate_size")?,
        activation: match is_gemma {
            true => Activation::read(settings, "hidden_activation", "gelu_pytorch_tanh")?,
            false => Activation::read(settings, "hidden_act", "silu")?,
        },
        epsilon: settings.positive("rms_norm_eps", Some(1e-6))?,
        biases: Biases {
            qkv: in_attention || family == Qwen2,
            output: in_attention,
            mlp: family == Llama && settings.or("mlp_bias", false)?,
        },
        dropouts: Dropouts {
            attention: probability(settings, "attention_dropout", 0.0)?,
            ..Dropouts::default()
        },
        is_tied: settings.or("tie_word_embeddings", is_gemma)?,
        score_cap,
        logit_cap,
        json: settings.values.clone(),
    })
}
