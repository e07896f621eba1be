//! The reference models by name.

use std::num::NonZeroUsize;
use std::path::Path;

use clap::ValueEnum;
use hotloop::models::{Cnn, Gpt, GptConfig, Mlp, ResNet};
use hotloop::sparse::Sparsity;
use hotloop::{Error, ErrorKind, Linear, Params, Result, Tensor, Weights, parallel};

/// A model's forward pass, from a batch of inputs to logits.
pub type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// The norm that the GPTs' gradients are clipped at.
pub const GPT_CLIP: f64 = 1.0;

/// The width of the hidden layers for a small table.
const SMALL_WIDTH: usize = 256;
/// How many times smaller a ResNet's last stage is than its input.
const RESNET_STRIDE: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Classifier {
    Mlp,
    SmallMlp,
    Cnn,
    Resnet18,
    Resnet50,
}

impl Classifier {
    /// The model that these weights are of, by its tensors.
    pub fn of(weights: &Weights) -> Option<Classifier> {
        let width = weights.get("layers.0.bias").map(Tensor::len);
        let signs = [
            (
                "layers.0.bias",
                if width == Some(SMALL_WIDTH) { Classifier::SmallMlp } else { Classifier::Mlp },
            ),
            ("blocks.0.conv.weight", Classifier::Cnn),
            ("layer1.0.conv3.weight", Classifier::Resnet50),
            ("layer1.0.conv2.weight", Classifier::Resnet18),
        ];
        signs.into_iter().find(|(name, _)| weights.get(name).is_some()).map(|(_, model)| model)
    }

    pub fn is_resnet(self) -> bool {
        matches!(self, Classifier::Resnet18 | Classifier::Resnet50)
    }

    /// The batch size: the one that is `asked` for, or else the `usual` one, for `rows` samples of `shape`.
    ///
    /// A ResNet brings a small image down to one pixel, so its batch norm fails if a rank gets only one in some batch.
    pub fn batch(
        self,
        asked: Option<NonZeroUsize>,
        usual: usize,
        rows: usize,
        shape: &[usize],
    ) -> Result<usize> {
        let is_one_pixel = self.is_resnet() && matches!(shape, [_, ..=RESNET_STRIDE, ..=RESNET_STRIDE]);
        let leaves_one = |batch: usize| {
            [batch.min(rows), rows % batch].iter().any(|own| (1..2 * parallel::ranks()).contains(own))
        };
        let mut candidates = asked.map_or(usual..=4 * usual, |asked| asked.get()..=asked.get());
        candidates.find(|&batch| !(is_one_pixel && leaves_one(batch))).ok_or_else(|| {
            let problem = format!(
                "{rows} images in batches of {} leave a worker a single one, and at {RESNET_STRIDE} pixels or fewer a ResNet's \
                 batch norm needs two; choose another --batch, or larger images",
                asked.map_or(usual, usize::from)
            );
            Error::new(ErrorKind::Invalid, problem)
        })
    }

    pub fn build(
        self,
        params: &Params,
        sample_shape: &[usize],
        classes: usize,
        sparsity: Option<&Sparsity>,
    ) -> Result<Forward> {
        match self {
            Classifier::Mlp | Classifier::SmallMlp => {
                let width = if self == Classifier::Mlp { 1024 } else { SMALL_WIDTH };
                let mlp = Mlp::new(params.clone(), &[sample_shape.iter().product(), width, width, classes])?;
                sparsify(mlp.feed_forward(), sparsity)?;
                Ok(Box::new(move |inputs| mlp.forward(inputs)))
            }
            Classifier::Cnn => {
                let cnn = Cnn::new(params.clone(), sample_shape, classes)?;
                sparsify(cnn.feed_forward(), sparsity)?;
                Ok(Box::new(move |inputs| cnn.forward(inputs)))
            }
            Classifier::Resnet18 | Classifier::Resnet50 => {
                let make = if self == Classifier::Resnet18 { ResNet::resnet18 } else { ResNet::resnet50 };
                let resnet = make(params.clone(), classes)?;
                Ok(Box::new(move |images| resnet.forward(images)))
            }
        }
    }
}

/// The weights at `path`, which must not be a checkpoint.
pub fn read_weights(path: impl AsRef<Path>) -> Result<Weights> {
    let weights = Weights::read(path)?;
    if weights.iter().any(|(name, _)| name.starts_with("optimizer/")) {
        let advice =
            "take the run's model.safetensors, which `train --resume` writes when it ends or is stopped";
        let problem = format!("{}: this is a checkpoint, not weights; {advice}", weights.source());
        return Err(Error::new(ErrorKind::Data, problem));
    }
    Ok(weights)
}

/// A GPT's sizes, and its sequences in a batch.
#[derive(Clone, Copy)]
pub struct LanguageModel {
    pub config: GptConfig,
    pub batch: usize,
}

impl LanguageModel {
    pub const MINI: LanguageModel = LanguageModel { config: GptConfig::MINI, batch: 64 };
    pub const GPT2: LanguageModel = LanguageModel { config: GptConfig::GPT2, batch: 16 };
}

pub fn gpt_forward(gpt: Gpt, sparsity: Option<&Sparsity>) -> Result<Forward> {
    sparsify(gpt.feed_forward(), sparsity)?;
    Ok(Box::new(move |tokens| gpt.forward(tokens)))
}

fn sparsify<'a>(mut layers: impl Iterator<Item = &'a Linear>, sparsity: Option<&Sparsity>) -> Result<()> {
    sparsity.map_or(Ok(()), |sparsity| layers.try_for_each(|layer| layer.sparsify(sparsity)))
}

/// The name that the command line knows a choice by.
pub fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
