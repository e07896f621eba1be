//! `hotloop generate`.

use std::path::PathBuf;
use std::time::Instant;

use hotloop::{Device, Params, Result, Worker};
use hotloop_lm::{Folder, Message, Model, Sampler, Sampling, Tokenizer};
use serde_json::json;

use crate::options::{BaseName, PrecisionName, not_negative, one_device};
use crate::output::{print, print_part};

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder, or its name on the Hugging Face Hub
    #[arg(long, value_name = "FOLDER|HUB_NAME")]
    model: PathBuf,
    /// A LoRA adapter of that model
    #[arg(long, value_name = "FOLDER")]
    adapter: Option<PathBuf>,
    /// The text to continue; given several times, a batch
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Makes the prompt the user's turn in the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system message for the chat
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most new tokens
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// 0 is greedy [default: that of the model's generation_config.json, else 0]
    #[arg(long, value_name = "T", value_parser = not_negative)]
    temperature: Option<f64>,
    /// Draws among the K likeliest tokens; 0 is for all [default: the model's, else 0]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draws among the likeliest tokens whose probabilities reach P [default: the model's, else 1]
    #[arg(long, value_name = "P", value_parser = share)]
    top_p: Option<f64>,
    /// Sets the random draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", value_parser = one_device)]
    device: Device,
    /// The type of matmuls and activations [default: bf16 on a GPU that has it, else f32]
    #[arg(long)]
    precision: Option<PrecisionName>,
    /// How the model's weights are stored [default: in the precision]
    #[arg(long)]
    base: Option<BaseName>,
    /// Prints one JSON object for each prompt
    #[arg(long)]
    json: bool,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or("expected a number above 0, and at most 1")
}

impl Arguments {
    fn sampling(&self, folder: &Folder, tokenizer: &Tokenizer) -> Result<Sampling> {
        // The last two are what training puts after a completion and after an answer.
        let ends = [tokenizer.end_token(), tokenizer.turn_end_token().filter(|_| self.chat)];
        let sampling = Sampling::of(folder)?
            .stop_at(ends.into_iter().flatten())
            .max_tokens(self.max_tokens)
            .seed(self.seed);
        // Top-k and top-p would do nothing for a model that is greedy by default.
        let is_drawn = (self.top_k.is_some() || self.top_p.is_some()) && sampling.is_greedy();
        let sampling =
            self.temperature.or(is_drawn.then_some(1.0)).into_iter().fold(sampling, Sampling::temperature);
        let sampling = self.top_k.into_iter().fold(sampling, Sampling::top_k);
        Ok(self.top_p.into_iter().fold(sampling, Sampling::top_p))
    }

    fn encode(&self, prompt: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        if !self.chat {
            return tokenizer.encode(prompt);
        }
        let system = self.system.iter().map(|text| Message::new("system", text));
        tokenizer.encode_chat(&Vec::from_iter(system.chain([Message::new("user", prompt)])), true)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let _worker = Worker::on(arguments.device).seed(arguments.seed).sync(false).bind()?;
    let (folder, adapter) =
        (Folder::find(&arguments.model)?, arguments.adapter.as_ref().map(Folder::find).transpose()?);
    let model = Model::open(&folder).base(BaseName::storage(arguments.base));
    let model = adapter.iter().fold(model, |model, adapter| model.adapter(adapter));
    let model = model.build(&Params::new(PrecisionName::or_best(arguments.precision)?))?;
    let tokenizer = Tokenizer::read(&folder)?;
    let prompts = arguments
        .prompt
        .iter()
        .map(|prompt| arguments.encode(prompt, &tokenizer))
        .collect::<Result<Vec<_>>>()?;
    let mut sampler = Sampler::new(&model, arguments.sampling(&folder, &tokenizer)?)?;

    let mut stream = (prompts.len() == 1 && !arguments.json).then(|| tokenizer.stream());
    let (started, mut first) = (Instant::now(), None);
    let completions = sampler.stream(&prompts, |_, token| {
        first.get_or_insert_with(Instant::now);
        stream.as_mut().map_or(Ok(()), |stream| print_part(&stream.push(token)?))
    })?;
    let (seconds, count) =
        (started.elapsed().as_secs_f64(), completions.iter().map(|own| own.tokens.len()).sum::<usize>());
    // The first tokens wait for the prompts, and for the step to be recorded.
    let tokens_per_s = match first.filter(|_| count > prompts.len()) {
        Some(first) => (count - prompts.len()) as f64 / first.elapsed().as_secs_f64(),
        None => count as f64 / seconds,
    };

    for (prompt, completion) in prompts.iter().zip(&completions) {
        let text = tokenizer
            .decode(&completion.tokens[..completion.tokens.len() - usize::from(completion.stopped)])?;
        match (stream.take(), arguments.json) {
            (Some(stream), _) => print(stream.finish()?),
            (None, false) => print(text),
            (None, true) => print(json!({
                "text": text,
                "tokens": completion.tokens,
                "prompt_tokens": prompt,
                "stopped": completion.stopped,
                "tokens_per_s": tokens_per_s,
                "generate_s": seconds,
            })),
        }?;
        if !completion.stopped && completion.tokens.len() < arguments.max_tokens {
            log::warn!("the text ends at the model's context of {} tokens", model.config().context);
        }
    }
    Ok(())
}
