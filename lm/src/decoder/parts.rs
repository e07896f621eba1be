//! The layers that a decoder is put together from, each as its architecture has it.

use std::collections::HashMap;

use hotloop::{DType, Dropout, Embedding, LayerNorm, Linear, Lora, Param, Params, Result, RmsNorm, Tensor};

use crate::adapter::Adapter;
use crate::config::{Config, Family};

/// A matrix of a block, which may be adapted.
pub enum Projection {
    Plain(Linear),
    Adapted(Lora),
}

impl Projection {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Projection::Plain(layer) => layer.forward(x),
            Projection::Adapted(layer) => layer.forward(x),
        }
    }
}

pub enum Norm {
    Layer(LayerNorm),
    Rms(RmsNorm),
    /// Gemma's RMS norm, whose weight is stored less 1.
    Offset {
        params: Params,
        weight: Param,
        epsilon: f64,
    },
}

impl Norm {
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Norm::Layer(norm) => norm.forward(x),
            Norm::Rms(norm) => norm.forward(x),
            Norm::Offset { params, weight, epsilon } => {
                let _scope = params.scope();
                x.rms_norm(Some(&weight.master()?.add(1.0)?), *epsilon)
            }
        }
    }
}

/// Makes layers by their names in `transformers`, and notes their parameters.
pub struct Parts<'a> {
    pub config: &'a Config,
    /// For the blocks' matrices, which alone may be quantized.
    pub matrices: Params,
    pub rest: Params,
    /// The adapter, and where its parameters go.
    pub adapter: Option<(&'a Adapter, Params)>,
    /// The model's own parameters, a tied one once.
    pub weights: Vec<(String, Param)>,
    /// The adapter's.
    pub adapted: Vec<(String, Param)>,
    /// If there is one, each layer is made with sizes of 1, and this gets its weight's real shape by its path.
    pub outline: Option<HashMap<String, Vec<usize>>>,
}

impl<'a> Parts<'a> {
    /// With no adapter.
    pub fn new(config: &'a Config, matrices: Params, rest: Params) -> Self {
        Parts {
            config,
            matrices,
            rest,
            adapter: None,
            weights: Vec::new(),
            adapted: Vec::new(),
            outline: None,
        }
    }

    /// The sizes to make the layer at `path` with, whose weight has `shape`.
    fn sizes<const N: usize>(&mut self, path: &str, shape: [usize; N]) -> [usize; N] {
        let Some(outline) = &mut self.outline else { return shape };
        outline.insert(path.to_owned(), shape.to_vec());
        [1; N]
    }

    fn note(&mut self, path: &str, weight: &Param, bias: Option<&Param>) {
        self.weights.push((format!("{path}.weight"), weight.clone()));
        self.weights.extend(bias.map(|bias| (format!("{path}.bias"), bias.clone())));
    }

    pub fn embedding(&mut self, path: &str, count: usize) -> Result<Embedding> {
        let [count, width] = self.sizes(path, [count, self.config.width]);
        let layer = Embedding::new(self.rest.at(path), count, width)?;
        self.note(path, layer.weight(), None);
        Ok(layer)
    }

    pub fn head(&mut self, path: &str, tokens: &Embedding) -> Result<Linear> {
        if self.config.is_tied {
            return Linear::tied(self.rest.at(path), tokens.weight());
        }
        let [outputs, inputs] = self.sizes(path, [self.config.vocabulary, self.config.width]);
        let layer = Linear::without_bias(self.rest.at(path), inputs, outputs)?;
        self.note(path, layer.weight(), None);
        Ok(layer)
    }

    pub fn projection(
        &mut self,
        path: &str,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> Result<Projection> {
        let [outputs, inputs] = self.sizes(path, [outputs, inputs]);
        let new = if has_bias { Linear::new } else { Linear::without_bias };
        let layer = new(self.matrices.at(path), inputs, outputs)?;
        self.note(path, layer.weight(), layer.bias());
        let Some((adapter, params)) = self.adapter.as_ref().filter(|(adapter, _)| adapter.adapts(path))
        else {
            return Ok(Projection::Plain(layer));
        };
        let (params, config) = (params.at(path), &adapter.config);
        let lora = Lora::new(params.clone(), layer, config.rank)?.scale(config.scale());
        for name in crate::adapter::MATRICES {
            self.adapted.push((format!("{path}.{name}"), params.get(name)?));
        }
        Ok(Projection::Adapted(lora.dropout(Dropout::new(config.dropout)?)))
    }

    pub fn norm(&mut self, path: &str, width: usize) -> Result<Norm> {
        let (params, epsilon, [width]) = (self.rest.at(path), self.config.epsilon, self.sizes(path, [width]));
        if self.config.family == Family::Gpt2 {
            let norm = LayerNorm::new(params, width)?.epsilon(epsilon);
            self.note(path, norm.weight(), Some(norm.bias()));
            Ok(Norm::Layer(norm))
        } else if self.config.family.is_gemma() {
            let weight = params.param("weight", || Tensor::zeros([width], DType::F32))?;
            self.note(path, &weight, None);
            Ok(Norm::Offset { params, weight, epsilon })
        } else {
            let norm = RmsNorm::new(params, width)?.epsilon(epsilon);
            self.note(path, norm.weight(), None);
            Ok(Norm::Rms(norm))
        }
    }
}
