//! Generating tokens with a KV cache.
//!
//! The prompts pass through the model at once, eagerly. Each further token is one recorded step, whose position lives
//! on the device, so the host queues a step before it reads the token of the one before.

mod choice;

pub use choice::Sampling;
use hotloop::{DType, Generator, Result, State, Step, Tensor, Worker};

use crate::Model;
use crate::decoder::{LayerCache, Sequences};

/// A cache's length is a multiple of this, so that prompts of about one length share a recording.
const CACHE_UNIT: usize = 256;

/// What was generated after one prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The new tokens, with the stop token if there was one.
    pub tokens: Vec<u32>,
    /// Whether a stop token ended it, and not the most tokens or the model's context.
    pub stopped: bool,
}

/// A cache, and the step that extends it.
struct Decoding {
    /// The sequences, and the positions of each.
    size: [usize; 2],
    cache: Vec<LayerCache>,
    /// The `[batch, 1]` positions of the tokens that the step takes next.
    positions: State,
    step: Step<'static, 1>,
}

impl Decoding {
    fn new(model: &Model, sampling: &Sampling, size @ [batch, capacity]: [usize; 2]) -> Result<Decoding> {
        let config = model.config();
        let layer = |_| {
            LayerCache::new([batch, config.key_heads, capacity, config.head_size], model.precision().dtype())
        };
        let cache = config.layers.iter().map(layer).collect::<Result<Vec<_>>>()?;
        let positions = State::zeros([batch, 1], DType::I64)?;
        let (model, sampling, own_cache, next) =
            (model.clone(), sampling.clone(), cache.clone(), positions.clone());
        let step = Step::new(move |[tokens]| {
            // A sequence that has reached the end stays there while the others go on.
            let positions = next.get()?.minimum(capacity as i64 - 1)?;
            next.assign(&positions.add(1)?)?;
            let hidden = model
                .decoder()
                .hidden(&tokens.unsqueeze(1)?, &Sequences::Next { positions, cache: &own_cache })?;
            sampling.choose(&model.decoder().logits(&hidden.squeeze(1)?)?)
        });
        // The closure owns all that it reads, so there is nothing for a check to find.
        Ok(Decoding { size, cache, positions, step: step.check_every(0) })
    }

    /// Fills the cache from `prompts`, and returns the logits after each. Padding follows the shorter ones, and is
    /// overwritten before any token sees it.
    fn prefill(&self, model: &Model, prompts: &[&[u32]]) -> Result<Tensor> {
        let (batch, len) = (prompts.len(), prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0));
        let padded = prompts
            .iter()
            .flat_map(|prompt| (0..len).map(|index| prompt.get(index).map_or(0, |&id| i64::from(id))));
        let tokens = Tensor::from_slice(&Vec::from_iter(padded), [batch, len])?;
        let positions = Tensor::arange(len, DType::I32)?.unsqueeze(0)?;
        let hidden =
            model.decoder().hidden(&tokens, &Sequences::Prompts { positions, cache: &self.cache })?;
        let lens = Vec::from_iter(prompts.iter().map(|prompt| prompt.len() as i64));
        self.positions.assign(&Tensor::from_slice(&lens, [batch, 1])?)?;
        let last = Vec::from_iter((0..).zip(&lens).map(|(row, own)| row * len as i64 + own - 1));
        let rows = hidden.reshape([batch * len, model.config().width])?;
        model.decoder().logits(&rows.gather_rows(&Tensor::from_slice(&last, [batch])?)?)
    }
}

/// Generates from a model's present weights, so a trainer can call it between its steps.
///
/// It draws from a generator of its own, and so changes nothing in a run. It keeps its cache and its recorded step for
/// the next call.
#[derive(derive_more::Debug)]
#[debug("a sampler of {model:?} with {sampling:?}")]
pub struct Sampler {
    model: Model,
    sampling: Sampling,
    generator: Generator,
    decoding: Option<Decoding>,
}

impl Sampler {
    /// A sampler of `model`, for the worker that has built it.
    pub fn new(model: &Model, sampling: Sampling) -> Result<Sampler> {
        sampling.check()?;
        Ok(Sampler {
            model: model.clone(),
            generator: Generator::new(sampling.seed),
            sampling,
            decoding: None,
        })
    }

    /// Continues each of `prompts`, as one batch.
    pub fn generate(&mut self, prompts: &[impl AsRef<[u32]>]) -> Result<Vec<Completion>> {
        self.stream(prompts, |_, _| Ok(()))
    }

    /// As [`generate`](Self::generate). `on_token` gets each token but a stop token as it comes, after the number of its
    /// prompt. An error from it ends the work.
    pub fn stream(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        mut on_token: impl FnMut(usize, u32) -> Result<()>,
    ) -> Result<Vec<Completion>> {
        let (_evaluating, _untracked, _unsynced) =
            (hotloop::eval_mode(), hotloop::no_grad(), Worker::defer_sync());
        let outer = Worker::generator();
        Worker::set_generator(self.generator);
        let completions = self.run(&Vec::from_iter(prompts.iter().map(AsRef::as_ref)), &mut on_token);
        self.generator = Worker::generator();
        Worker::set_generator(outer);
        completions
    }

    fn run(
        &mut self,
        prompts: &[&[u32]],
        on_token: &mut dyn FnMut(usize, u32) -> Result<()>,
    ) -> Result<Vec<Completion>> {
        let (context, mut completions) =
            (self.model.config().context, vec![Completion::default(); prompts.len()]);
        for prompt in prompts {
            ensure!(!prompt.is_empty(), "a prompt has no tokens");
            ensure!(
                prompt.len() < context,
                "a prompt of {} tokens leaves no room in the model's context of {context}",
                prompt.len()
            );
        }
        let limits =
            Vec::from_iter(prompts.iter().map(|prompt| self.sampling.max_tokens.min(context - prompt.len())));
        let Some(most) = limits.iter().copied().max().filter(|&most| most > 0) else {
            return Ok(completions);
        };
        let needed =
            prompts.iter().zip(&limits).map(|(prompt, limit)| prompt.len() + limit).max().unwrap_or(0);
        let size = [prompts.len(), needed.next_multiple_of(CACHE_UNIT).min(context)];
        let kept = self.decoding.take().filter(|decoding| decoding.size == size);
        let decoding =
            self.decoding.insert(kept.map_or_else(|| Decoding::new(&self.model, &self.sampling, size), Ok)?);

        let mut tokens = self.sampling.choose(&decoding.prefill(&self.model, prompts)?)?;
        for count in 1..=most {
            let pending = tokens.start_read::<i64>()?;
            if count < most {
                tokens = decoding.step.run([&tokens])?;
            }
            for (row, token) in pending.wait()?.into_iter().map(|token| token as u32).enumerate() {
                let own = &mut completions[row];
                if !own.stopped && count <= limits[row] {
                    own.tokens.push(token);
                    own.stopped = self.sampling.stop_tokens.contains(&token);
                    if !own.stopped {
                        on_token(row, token)?;
                    }
                }
            }
            if completions.iter().zip(&limits).all(|(own, &limit)| own.stopped || count >= limit) {
                break;
            }
        }
        Ok(completions)
    }
}
