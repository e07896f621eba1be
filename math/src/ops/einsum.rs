//! Sums of products in Einstein's notation, as matmuls.

use hotloop_hl::{Result, ensure, error};

use crate::site::caller;
use crate::{Scope, Tensor};

/// A tensor with a letter for each axis.
struct Lettered {
    tensor: Tensor,
    letters: Vec<char>,
}

impl Lettered {
    fn axes(&self, letters: &[char]) -> Vec<usize> {
        letters.iter().filter_map(|letter| self.letters.iter().position(|own| own == letter)).collect()
    }

    fn sizes(&self, letters: &[char]) -> Vec<usize> {
        self.axes(letters).into_iter().map(|axis| self.tensor.shape()[axis]).collect()
    }

    fn those(&self, chooses: impl Fn(&char) -> bool) -> Vec<char> {
        self.letters.iter().copied().filter(chooses).collect()
    }

    /// Summed over the letters that are not `needed`.
    fn keeping(self, needed: impl Fn(&char) -> bool) -> Result<Lettered> {
        let summed = self.axes(&self.those(|letter| !needed(letter)));
        if summed.is_empty() {
            return Ok(self);
        }
        let tensor = self.tensor.sum_over(&summed[..])?.cast(self.tensor.dtype())?;
        Ok(Lettered { tensor, letters: self.those(needed) })
    }

    /// With one axis for each group of letters.
    fn grouped(&self, groups: [&[char]; 3]) -> Result<Tensor> {
        let shape = groups.map(|group| self.sizes(group).iter().product());
        self.tensor.permute(&self.axes(&groups.concat())[..])?.reshape(shape)
    }

    /// The product, summed over the letters that are not `needed`.
    fn times(self, other: Lettered, needed: impl Fn(&char) -> bool) -> Result<Lettered> {
        let left = self.keeping(|letter| needed(letter) || other.letters.contains(letter))?;
        let right = other.keeping(|letter| needed(letter) || left.letters.contains(letter))?;
        let (batch, inner): (Vec<char>, Vec<char>) =
            left.those(|letter| right.letters.contains(letter)).into_iter().partition(needed);
        let rows = left.those(|letter| !right.letters.contains(letter));
        let columns = right.those(|letter| !left.letters.contains(letter));
        let product =
            left.grouped([&batch, &rows, &inner])?.matmul(&right.grouped([&batch, &inner, &columns])?)?;
        let shape = [left.sizes(&batch), left.sizes(&rows), right.sizes(&columns)].concat();
        Ok(Lettered { tensor: product.reshape(shape)?, letters: [batch, rows, columns].concat() })
    }
}

fn letters(text: &str) -> Result<Vec<char>> {
    let letters = Vec::from_iter(text.chars().filter(|own| *own != ' '));
    let fits = |(at, own): (usize, &char)| own.is_ascii_alphabetic() && !letters[..at].contains(own);
    ensure!(letters.iter().enumerate().all(fits), "{text:?} is not a list of different letters");
    Ok(letters)
}

fn einsum(equation: &str, operands: &[&Tensor]) -> Result<Tensor> {
    let (terms, result) =
        equation.split_once("->").ok_or_else(|| error!(Invalid, "{equation:?} has no \"->\""))?;
    let (terms, result) = (terms.split(',').map(letters).collect::<Result<Vec<_>>>()?, letters(result)?);
    ensure!(terms.len() == operands.len(), "{equation:?} does not fit {} operands", operands.len());
    let mut sizes = std::collections::HashMap::new();
    for (term, operand) in terms.iter().zip(operands) {
        let agrees = |(letter, &size): (&char, &usize)| *sizes.entry(*letter).or_insert(size) == size;
        let fits = term.len() == operand.rank() && term.iter().zip(operand.shape()).all(agrees);
        ensure!(fits, "{equation:?} does not fit the operands {operands:?}");
    }
    ensure!(
        result.iter().all(|letter| sizes.contains_key(letter)),
        "{equation:?} has a new letter in its result"
    );

    let operand = |at: usize| Lettered { tensor: operands[at].clone(), letters: terms[at].clone() };
    let mut product = operand(0);
    for at in 1..terms.len() {
        let is_later = |letter: &char| terms[at + 1..].iter().any(|term| term.contains(letter));
        product = product.times(operand(at), |letter| result.contains(letter) || is_later(letter))?;
    }
    let product = product.keeping(|letter| result.contains(letter))?;
    product.tensor.permute(&product.axes(&result)[..])
}

impl Tensor {
    /// The product of float `operands`, summed over the letters that the result lacks. They are multiplied from left to
    /// right. Each axis has a letter of its own: there is no `...`, no diagonal and no broadcasting.
    ///
    /// ```
    /// # use hotloop_math::Tensor;
    /// let (q, k) = (Tensor::normal([2, 5, 8], 0.0, 1.0)?, Tensor::normal([2, 7, 8], 0.0, 1.0)?);
    /// assert_eq!(Tensor::einsum("bqd,bkd->bqk", &[&q, &k])?.shape(), [2, 5, 7]);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[&Tensor]) -> Result<Tensor> {
        let (caller, _on_behalf) = (caller(), Scope::on_behalf_of_caller());
        einsum(equation, operands).map_err(|error| error.during("einsum").at(caller))
    }
}
