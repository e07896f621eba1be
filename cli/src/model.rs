//! The reference models by name.

use clap::ValueEnum;
use hotloop::models::{Cnn, Gpt, GptConfig, Mlp, ResNet};
use hotloop::sparse::Sparsity;
use hotloop::{Linear, Params, Result, Tensor, Weights};

/// A model's forward pass, from a batch of inputs to logits.
pub type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// The norm that the GPTs' gradients are clipped at.
pub const GPT_CLIP: f64 = 1.0;

/// The width of the hidden layers for a small table.
const SMALL_WIDTH: usize = 256;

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
