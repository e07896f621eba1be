//! The recipe for the GPTs: random windows, decay on matrices alone, a warm-up, and a cosine to a tenth.

use hotloop::data::{Loader, Tokens};
use hotloop::models::Gpt;
use hotloop::optim::{Group, Schedule};
use hotloop::sparse::Sparsity;
use hotloop::{AdamW, Error, ErrorKind, Params, Result, Weights};

use super::{Arguments, Goal, Recipe};
use crate::model::{GPT_CLIP, LanguageModel, gpt_forward};

const STEPS: u64 = 600;
/// A shorter run warms up for a sixth of its steps.
const WARMUP: u64 = 100;

pub(super) fn recipe(
    model: LanguageModel,
    params: &Params,
    init: Option<Weights>,
    sparsity: Option<&Sparsity>,
    arguments: &Arguments,
) -> Result<Recipe> {
    let path = arguments.data.clone().unwrap_or_default();
    let bad = |problem: String| Err(Error::new(ErrorKind::Data, format!("{}: {problem}", path.display())));
    if arguments.label.is_some() {
        return bad("a GPT reads text or tokens, which have no column for --label".into());
    }
    let tokens = Tokens::read(&path)?;
    let config =
        init.as_ref().map_or(Ok(model.config), |weights| model.config.with_vocabulary_of(weights))?;
    if let Some((position, token)) = tokens.first_outside(config.vocabulary) {
        return bad(format!(
            "token {position} is {token}, but the model's vocabulary has only {}",
            config.vocabulary
        ));
    }
    let (train, held_out) = tokens.hold_out();
    if held_out.len() < 2 {
        return bad(format!("{} tokens are too few to hold a tenth out", tokens.len()));
    }
    let gpt = Gpt::new(params.clone(), config)?;
    init.iter().try_for_each(|weights| gpt.load(weights))?;

    let batch = arguments.batch.map_or(model.batch, usize::from);
    let train = Loader::from_tokens(&train, batch, config.context)?;
    let steps = arguments.steps(train.steps_per_epoch()).unwrap_or(STEPS);
    let adamw = AdamW::new(params)
        .lr(arguments.reference_lr())
        .betas(0.9, 0.99)
        .weight_decay(0.1)
        .group(Group::new(|param| param.shape().len() < 2).weight_decay(0.0))
        .schedule(Schedule::cosine(steps).warmup(WARMUP.min(steps / 6)).floor(0.1))
        .clip_norm(GPT_CLIP);
    Ok(Recipe {
        inputs: Recipe::first_field(),
        forward: gpt_forward(gpt, sparsity)?,
        adamw,
        steps,
        train,
        held_out: Box::new(held_out.batches(batch, config.context)),
        goal: Goal::NextToken,
        preparation: None,
    })
}
