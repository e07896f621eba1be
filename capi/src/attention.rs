//! Attention and rotary positions. Words after the operation's name are options, which take the further tensors and
//! the numbers in order.

use hotloop::{Attention, Result, Rotary, Tensor};
use hotloop_hl::{ensure, error};

use crate::arguments::whole;

struct Options<'a> {
    name: &'a str,
    tensors: std::slice::Iter<'a, Tensor>,
    numbers: std::slice::Iter<'a, f64>,
}

impl<'a> Options<'a> {
    fn tensor(&mut self, what: &str) -> Result<&'a Tensor> {
        self.tensors.next().ok_or_else(|| error!(Invalid, "{:?} is given no tensor for {what}", self.name))
    }

    fn number(&mut self, what: &str) -> Result<f64> {
        self.numbers
            .next()
            .copied()
            .ok_or_else(|| error!(Invalid, "{:?} is given no number for {what}", self.name))
    }

    /// Applies each option to `builder`. All tensors and numbers must be used up.
    fn fold<B>(
        &mut self,
        mut builder: B,
        known: &str,
        apply: impl Fn(&mut Self, B, &str) -> Result<Option<B>>,
    ) -> Result<B> {
        let words = Vec::from_iter(self.name.split_whitespace().skip(1));
        for (index, word) in words.iter().enumerate() {
            ensure!(!words[..index].contains(word), "{word:?} is set twice");
            builder = apply(self, builder, word)?
                .ok_or_else(|| error!(Invalid, "{word:?} is no option here; those are {known}"))?;
        }
        let (name, tensors, numbers) = (self.name, self.tensors.len(), self.numbers.len());
        ensure!(
            tensors + numbers == 0,
            "{name:?} has no use for {tensors} tensor(s) and {numbers} number(s)"
        );
        Ok(builder)
    }

    fn attention(mut self, causal: bool) -> Result<Tensor> {
        let (q, k, v) = (self.tensor("q")?, self.tensor("k")?, self.tensor("v")?);
        let known = "causal, scale, window, soft_cap, dropout, offset, documents, padding, mask and bias";
        let attention = self.fold(Attention::new().causal(causal), known, |given, attention, word| {
            Ok(Some(match word {
                "causal" => attention.causal(true),
                "scale" => attention.scale(given.number(word)?),
                "window" => attention.window(whole(given.number(word)?)?),
                "soft_cap" => attention.soft_cap(given.number(word)?),
                "dropout" => attention.dropout(given.number(word)?),
                "offset" => attention.offset(given.tensor(word)?),
                "documents" => attention.documents(given.tensor(word)?),
                "padding" => attention.padding(given.tensor(word)?),
                "mask" => attention.mask(given.tensor(word)?),
                "bias" => attention.bias(given.tensor(word)?),
                _ => return Ok(None),
            }))
        })?;
        attention.forward(q, k, v)
    }

    fn rotary(mut self) -> Result<Tensor> {
        let (x, positions) = (self.tensor("x")?, self.tensor("the positions")?);
        let rotary = match self.tensors.next() {
            Some(frequencies) => Rotary::with_frequencies(frequencies),
            None => Rotary::new(self.number("the base")?),
        };
        let rotary = self.fold(rotary, "width and interleaved", |given, rotary, word| {
            Ok(Some(match word {
                "width" => rotary.width(whole(given.number(word)?)?),
                "interleaved" => rotary.interleaved(true),
                _ => return Ok(None),
            }))
        })?;
        rotary.forward(x, positions)
    }
}

/// The result, if `name` begins with one of these operations.
pub fn apply(name: &str, tensors: &[Tensor], numbers: &[f64]) -> Option<Result<Tensor>> {
    let options = Options { name, tensors: tensors.iter(), numbers: numbers.iter() };
    match name.split_whitespace().next()? {
        "attention" => Some(options.attention(false)),
        "causal_attention" => Some(options.attention(true)),
        "rotary" => Some(options.rotary()),
        _ => None,
    }
}
