//! Attention.

use hotloop::{Attention, DType, Result, Tensor};

use crate::support::reference::{Array, Inputs};

#[derive(Clone, Copy)]
struct Options {
    causal: bool,
    padded: bool,
    scale: Option<f64>,
}

const FULL: Options = Options { causal: false, padded: false, scale: None };
const CAUSAL: Options = Options { causal: true, ..FULL };
const PADDED: Options = Options { padded: true, ..FULL };
const BOTH: Options = Options { causal: true, padded: true, scale: Some(0.2) };

/// The first sequence has holes, the second is padded on the left, and the third is all padding.
fn real_keys(batch: usize, keys: usize) -> Result<Array> {
    let draws = Array::from(0.0).integers(&[batch, keys], 3)?;
    Ok(Array::from_fn(&[batch, keys], |index| match index[0] % 3 {
        0 => f64::from(draws.at(index) > 0.0),
        1 => f64::from(3 * index[1] >= 2 * keys),
        _ => 0.0,
    }))
}

impl Options {
    fn build(self, batch: usize, keys: usize) -> Result<Attention> {
        let mut attention = Attention::new().causal(self.causal);
        if self.padded {
            attention = attention.padding(&real_keys(batch, keys)?.tensor(DType::Bool)?);
        }
        Ok(self.scale.into_iter().fold(attention, Attention::scale))
    }
}

trait Attend: Sized {
    fn attend(&self, k: &Self, v: &Self, options: Options) -> Result<Self>;
    fn attend_packed(&self, options: Options) -> Result<Self>;
}

impl Attend for Tensor {
    fn attend(&self, k: &Tensor, v: &Tensor, options: Options) -> Result<Tensor> {
        options.build(k.size(0)?, k.size(2)?)?.apply(self, k, v)
    }

    fn attend_packed(&self, options: Options) -> Result<Tensor> {
        options.build(self.size(0)?, self.size(1)?)?.apply_packed(self)
    }
}

impl Attend for Array {
    fn attend(&self, k: &Array, v: &Array, options: Options) -> Result<Array> {
        let [batch, heads, queries, size] = [0, 1, 2, 3].map(|axis| self.shape()[axis]);
        let (key_heads, keys) = (k.shape()[1], k.shape()[2]);
        let (real, scale) = (real_keys(batch, keys)?, options.scale.unwrap_or((size as f64).powf(-0.5)));
        let mut output = vec![0.0; self.len()];
        for row in 0..batch * heads * queries {
            let (item, head, query) = (row / queries / heads, row / queries % heads, row % queries);
            let start = |key: usize| ((item * key_heads + head * key_heads / heads) * keys + key) * size;
            let weight = |key: usize| {
                let products = (0..size).map(|at| self.values[row * size + at] * k.values[start(key) + at]);
                (key, (products.sum::<f64>() * scale).exp())
            };
            let weights: Vec<_> = (0..keys)
                .filter(|&key| !options.causal || key <= query)
                .filter(|&key| !options.padded || real.values[item * keys + key] == 1.0)
                .map(weight)
                .collect();
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            for (key, weight) in weights {
                (0..size)
                    .for_each(|at| output[row * size + at] += weight / total * v.values[start(key) + at]);
            }
        }
        Ok(Array::new(self.shape(), output))
    }

    fn attend_packed(&self, options: Options) -> Result<Array> {
        let shape = [0, 3, 1, 4].map(|axis| self.shape()[axis]);
        let [q, k, v] =
            [0, 1, 2].map(|part| Array::from_fn(&shape, |at| self.at(&[at[0], at[2], part, at[1], at[3]])));
        q.attend(&k, &v, options)?.permute([0, 2, 1, 3])
    }
}

check_op!(
    full,
    [
        ([2, 2, 100, 32], [2, 2, 100, 32], [2, 2, 100, 32]),
        ([1, 2, 37, 64], [1, 2, 300, 64], [1, 2, 300, 64]),
        ([2, 4, 1, 16], [2, 2, 9, 16], [2, 2, 9, 16]),
        ([2, 3, 5, 7], [2, 3, 1, 7], [2, 3, 1, 7]),
        ([0, 2, 4, 8], [0, 2, 4, 8], [0, 2, 4, 8]),
        ([1, 2, 0, 8], [1, 2, 4, 8], [1, 2, 4, 8]),
        ([1, 2, 4, 8], [1, 2, 0, 8], [1, 2, 0, 8]),
        ([1, 2, 4, 0], [1, 2, 4, 0], [1, 2, 4, 0]),
    ],
    |q, k, v| q.attend(k, v, FULL)
);
check_op!(
    causal,
    [
        ([2, 2, 100, 64], [2, 2, 100, 64], [2, 2, 100, 64]),
        ([1, 1, 300, 16], [1, 1, 140, 16], [1, 1, 140, 16]),
        ([1, 2, 70, 8], [1, 2, 300, 8], [1, 2, 300, 8]),
    ],
    |q, k, v| q.attend(k, v, CAUSAL)
);
check_op!(
    grouped,
    [
        ([2, 6, 100, 32], [2, 2, 100, 32], [2, 2, 100, 32]),
        ([1, 4, 33, 128], [1, 1, 33, 128], [1, 1, 33, 128])
    ],
    |q, k, v| q.attend(k, v, CAUSAL)
);
check_op!(
    padded,
    [([3, 2, 100, 32], [3, 2, 100, 32], [3, 2, 100, 32]), ([3, 2, 9, 16], [3, 1, 417, 16], [3, 1, 417, 16])],
    |q, k, v| q.attend(k, v, PADDED)
);
check_op!(padded_and_causal, [([3, 4, 70, 16], [3, 2, 70, 16], [3, 2, 70, 16])], |q, k, v| q
    .attend(k, v, BOTH));
check_op!(packed, [[2, 100, 3, 2, 64], [1, 300, 3, 1, 8], [2, 5, 3, 2, 3], [2, 0, 3, 2, 8]], |x| x
    .attend_packed(CAUSAL));
check_op!(packed_and_padded, [[3, 64, 3, 2, 16]], |x| x.attend_packed(BOTH));
