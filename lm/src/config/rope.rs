//! The frequencies of rotary position embeddings (RoPE), with the scalings that stretch them over a longer context.

use std::f64::consts::TAU;

use hotloop::Result;

use crate::json::Settings;

#[derive(Clone, Debug)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// What queries and keys are each multiplied by.
    pub gain: f64,
}

/// Where `x` lies from `start` to `end`, as a share from 0 to 1.
fn ramp(x: f64, start: f64, end: f64) -> f64 {
    ((x - start) / (end - start).max(1e-3)).clamp(0.0, 1.0)
}

impl Rope {
    /// `own` are the settings of the scaling, if the `model` has any. `base` holds unless they have one.
    pub(super) fn read(
        own: Option<&Settings>,
        model: &Settings,
        base: f64,
        size: usize,
        context: usize,
    ) -> Result<Rope> {
        let none = Settings::new(String::new(), Default::default());
        let own = own.unwrap_or(&none);
        for settings in [model, own] {
            if settings.or("partial_rotary_factor", 1.0)? != 1.0 {
                return Err(settings.unsupported("partial_rotary_factor", ""));
            }
        }
        let base = own.positive("rope_theta", Some(base))?;
        let plain = |pair: usize| base.powf(-2.0 * pair as f64 / size as f64);
        let key = if own.is_set("type") & !own.is_set("rope_type") { "type" } else { "rope_type" };
        let trained = own.positive("original_max_position_embeddings", Some(context as f64))?;
        let trained = model.positive("original_max_position_embeddings", Some(trained))?;

        // Each scaling slows some share of each frequency down by its factor.
        let (factor, gain, slowed): (f64, f64, Box<dyn Fn(usize) -> f64>) =
            match &*own.or(key, "default".to_owned())? {
                "default" => (1.0, 1.0, Box::new(|_| 0.0)),
                // It begins beyond the context, which no sequence passes.
                "dynamic" => (own.positive("factor", None)?, 1.0, Box::new(|_| 0.0)),
                "linear" => (own.positive("factor", None)?, 1.0, Box::new(|_| 1.0)),
                "llama3" => {
                    let (few, many) =
                        (own.positive("low_freq_factor", None)?, own.positive("high_freq_factor", None)?);
                    let slowed = move |pair| 1.0 - ramp(trained * plain(pair) / TAU, few, many);
                    (own.positive("factor", None)?, 1.0, Box::new(slowed))
                }
                "yarn" => {
                    let factor = own.positive("factor", Some(context as f64 / trained))?;
                    // The pair that turns so many times over the trained context.
                    let pair_with = |turns: f64| (trained / (turns * TAU)).log(base) * size as f64 / 2.0;
                    let mut first = pair_with(own.positive("beta_fast", Some(32.0))?);
                    let mut last = pair_with(own.positive("beta_slow", Some(1.0))?);
                    if own.or("truncate", true)? {
                        (first, last) = (first.floor(), last.ceil());
                    }
                    let slowed = move |pair| ramp(pair as f64, first.max(0.0), last.min(size as f64 - 1.0));
                    let gain = own.positive("attention_factor", Some(1.0 + 0.1 * factor.max(1.0).ln()))?;
                    (factor, gain, Box::new(slowed))
                }
                _ => return Err(own.unsupported(key, "; it has linear, dynamic, llama3 and yarn")),
            };
        if let Some(key) = own.unasked().first() {
            return Err(own.unsupported(key, ""));
        }
        let frequency = |pair| (plain(pair) * (1.0 - slowed(pair) + slowed(pair) / factor)) as f32;
        Ok(Rope { frequencies: (0..size / 2).map(frequency).collect(), gain })
    }
}
