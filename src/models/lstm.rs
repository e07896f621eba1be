//! The recurrent classifier of token sequences.

use crate::{Embedding, Linear, Lstm, Params, Result, Tensor};

/// An embedding, LSTM layers, and a linear layer on the output at the last position.
#[derive(Clone, Debug)]
pub struct LstmClassifier {
    embedding: Embedding,
    lstm: Lstm,
    head: Linear,
}

impl LstmClassifier {
    /// A model whose layers are `embedding`, `lstm` and `head`.
    #[track_caller]
    pub fn new(
        params: Params,
        vocabulary: usize,
        width: usize,
        hidden: usize,
        layers: usize,
        classes: usize,
    ) -> Result<LstmClassifier> {
        Ok(LstmClassifier {
            embedding: Embedding::new(params.at("embedding"), vocabulary, width)?,
            lstm: Lstm::new(params.at("lstm"), width, hidden, layers)?,
            head: Linear::new(params.at("head"), hidden, classes)?,
        })
    }

    /// The logits of `[batch, steps]` tokens. With `lengths`, each sequence ends at its own.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor, lengths: Option<&Tensor>) -> Result<Tensor> {
        let (_, last) = self.lstm.forward_with(&self.embedding.forward(tokens)?, None, lengths)?;
        self.head.forward(&last.hidden.index(0, last.hidden.size(0)? - 1)?)
    }
}
