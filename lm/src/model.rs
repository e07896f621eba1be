//! A language model: building it from a folder or a config, its passes, and saving it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use hotloop::parallel::Sharding;
use hotloop::{BaseStorage, CrossEntropy, DType, Param, Params, Precision, Result, Tensor};

use crate::adapter::Adapter;
use crate::decoder::{Decoder, Parts, Sequences};
use crate::published::{self, Published, is_transposed};
use crate::{Config, Folder, LoraConfig, room};

/// The label of a position that does not count in the loss.
pub const IGNORED: i64 = -100;

/// A causal language model. Clones share the weights.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?} with {} layers of width {}", _0.config.family, _0.config.layers.len(), _0.config.width)]
pub struct Model(Arc<Inner>);

struct Inner {
    config: Config,
    precision: Precision,
    sharding: Sharding,
    decoder: Decoder,
    folder: Option<Folder>,
    weights: Vec<(String, Param)>,
    adapter: Option<(Adapter, Vec<(String, Param)>)>,
}

#[derive(Clone, Debug)]
enum Source {
    Folder(Folder),
    Random(Box<Config>),
}

#[derive(Clone, Debug)]
enum Change {
    New(LoraConfig),
    Stored(Folder),
}

/// The settings of a [`Model`]. At first all its weights train.
#[derive(Clone, Debug)]
#[must_use = "the settings do nothing until `build` is called"]
pub struct ModelBuilder {
    source: Source,
    change: Option<Change>,
    base: Option<BaseStorage>,
    recompute: bool,
}

/// A random model's first value of a parameter, as `transformers` chooses it.
fn random(is_gemma: bool, name: &str, shape: &[usize]) -> Result<Tensor> {
    match shape {
        [_, _] => Tensor::normal(shape, 0.0, 0.02),
        _ if is_gemma || name.ends_with(".bias") => Tensor::zeros(shape, DType::F32),
        _ => Tensor::ones(shape, DType::F32),
    }
}

impl ModelBuilder {
    /// Makes the weights a [base](Params::as_base), and adds a new adapter, which alone trains.
    pub fn lora(self, config: LoraConfig) -> ModelBuilder {
        ModelBuilder { change: Some(Change::New(config)), ..self }
    }

    /// As [`lora`](Self::lora), with an adapter that Hotloop or `peft` has saved.
    pub fn adapter(self, folder: &Folder) -> ModelBuilder {
        ModelBuilder { change: Some(Change::Stored(folder.clone())), ..self }
    }

    /// Makes the weights a [base](Params::as_base) that is stored so. NF4 and fp8 are only for the matrices of the blocks.
    pub fn base(self, storage: BaseStorage) -> ModelBuilder {
        ModelBuilder { base: Some(storage), ..self }
    }

    /// Sets whether the backward pass computes each block's activations again, which takes less memory for more time.
    pub fn recompute(self, recompute: bool) -> ModelBuilder {
        ModelBuilder { recompute, ..self }
    }

    /// Adds the parameters to `params`, on the worker's device. Stored weights go there one tensor at a time.
    pub fn build(self, params: &Params) -> Result<Model> {
        let (config, folder) = match self.source {
            Source::Folder(folder) => (Config::read(&folder)?, Some(folder)),
            Source::Random(config) => (*config, None),
        };
        let adapter = self.change.map(|change| match change {
            Change::New(config) => Adapter::new(config),
            Change::Stored(folder) => Adapter::open(&folder),
        });
        let adapter = adapter.transpose()?;
        let stored =
            folder.as_ref().map(|folder| Published::open(folder, &config).map(Arc::new)).transpose()?;
        let (source, is_gemma) = (stored.clone(), config.family.is_gemma());
        let own = params.starting_from(move |name, shape| match &source {
            Some(stored) => stored.read(name, shape),
            None => random(is_gemma, name, shape),
        });
        let base = self.base.or(adapter.as_ref().map(|_| BaseStorage::Precision));
        // A config that claims far more than the files hold is wrong, and the first such tensor says so.
        let held =
            |stored: &Published| stored.tensors().map(|own| own.1.iter().product::<usize>()).sum::<usize>();
        if stored.as_deref().is_none_or(|stored| held(stored) >= config.matmul_weights()) {
            room::check(&config, params, base)?;
        }
        let (matrices, rest) = match base {
            Some(storage @ (BaseStorage::Nf4 | BaseStorage::Fp8)) => {
                (own.as_base(storage), own.as_base(BaseStorage::Precision))
            }
            Some(storage) => (own.as_base(storage), own.as_base(storage)),
            None => (own.clone(), own),
        };
        let for_adapter = match adapter.clone().filter(Adapter::is_stored) {
            Some(stored) => params.starting_from(move |name, shape| stored.read(name, shape)),
            None => params.clone(),
        };
        let mut parts = Parts::new(&config, matrices, rest);
        parts.adapter = adapter.as_ref().map(|adapter| (adapter, for_adapter));
        let decoder = Decoder::new(&mut parts, self.recompute)?;
        let Parts { weights, adapted, .. } = parts;
        stored
            .iter()
            .try_for_each(|stored| stored.check_all_used(weights.iter().map(|(name, _)| &**name)))?;
        adapter
            .iter()
            .try_for_each(|adapter| adapter.check_all_used(adapted.iter().map(|(name, _)| &**name)))?;
        let (adapter, precision) = (adapter.map(|adapter| (adapter, adapted)), params.precision());
        Ok(Model(Arc::new(Inner {
            config,
            precision,
            sharding: params.sharding(),
            decoder,
            folder,
            weights,
            adapter,
        })))
    }
}

impl Model {
    /// The settings for the model in `folder`.
    pub fn open(folder: &Folder) -> ModelBuilder {
        ModelBuilder { source: Source::Folder(folder.clone()), change: None, base: None, recompute: false }
    }

    /// The settings for a model with random weights.
    pub fn random(config: Config) -> ModelBuilder {
        ModelBuilder { source: Source::Random(Box::new(config)), change: None, base: None, recompute: false }
    }

    /// The architecture and the sizes.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn sharding(&self) -> Sharding {
        self.0.sharding
    }

    /// The adapter's settings, if there is one.
    pub fn lora(&self) -> Option<LoraConfig> {
        self.0.adapter.as_ref().map(|(adapter, _)| adapter.config)
    }

    pub(crate) fn precision(&self) -> Precision {
        self.0.precision
    }

    pub(crate) fn decoder(&self) -> &Decoder {
        &self.0.decoder
    }

    /// From `[batch, len]` tokens, the `[batch, len, width]` states that the LM head reads.
    ///
    /// With `positions` of the tokens' shape, the rows are packed: a document starts wherever they start again at 0,
    /// and none attends to another. With none, each row is one sequence.
    pub fn hidden(&self, tokens: &Tensor, positions: Option<&Tensor>) -> Result<Tensor> {
        let ([_, len], context) = (tokens.dims()?, self.config().context);
        ensure!(len <= context, "{len} tokens are more than the model's context of {context}");
        let in_row = Tensor::arange(len, DType::I64)?.unsqueeze(0)?;
        let Some(positions) = positions else {
            return self.decoder().hidden(tokens, &Sequences::Whole { positions: in_row });
        };
        ensure!(
            positions.shape() == tokens.shape() && positions.dtype().is_integer(),
            "positions are integers of the tokens' shape {:?}, not {positions:?}",
            tokens.shape()
        );
        // Where each token's document starts in its row.
        let documents = in_row.sub(positions)?;
        self.decoder().hidden(tokens, &Sequences::Packed { positions: positions.clone(), documents })
    }

    /// The `[batch, len, vocabulary]` logits of each token's successor. The arguments are those of [`hidden`](Self::hidden).
    pub fn logits(&self, tokens: &Tensor, positions: Option<&Tensor>) -> Result<Tensor> {
        self.decoder().logits(&self.hidden(tokens, positions)?)
    }

    /// The mean cross-entropy of the `labels` that are not [`IGNORED`]. Each is the successor of the token at its place.
    pub fn loss(&self, tokens: &Tensor, labels: &Tensor, positions: Option<&Tensor>) -> Result<Tensor> {
        CrossEntropy::new().ignore(IGNORED).mean(&self.logits(tokens, positions)?, labels)
    }

    /// Writes the adapter, if there is one, as a folder that `peft` loads. Otherwise it writes the f32 weights with the
    /// config and the tokenizer, as one that `transformers` loads.
    pub fn save(&self, out: impl AsRef<Path>) -> Result<()> {
        let (Inner { config, folder, weights, adapter, .. }, _untracked) = (&*self.0, hotloop::no_grad());
        if let Some((adapter, parameters)) = adapter {
            return adapter.write(out.as_ref(), parameters, config, folder.as_ref());
        }
        let stored_shape = |(name, param): &(String, Param)| match param.shape() {
            shape if is_transposed(config.family, name, shape) => (name.clone(), vec![shape[1], shape[0]]),
            shape => (name.clone(), shape.to_vec()),
        };
        let shapes = Vec::from_iter(weights.iter().map(stored_shape));
        let by_name = HashMap::<_, _>::from_iter(weights.iter().map(|(name, param)| (&**name, param)));
        published::write(out.as_ref(), config, folder.as_ref(), DType::F32, &shapes, |name, shape| {
            let value = by_name[name].master()?;
            if is_transposed(config.family, name, shape) { value.t() } else { Ok(value) }
        })
    }
}
