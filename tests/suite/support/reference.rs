//! The reference that operations are checked against: f64 arrays, computed index by index.
//!
//! Its methods have the names of `Tensor`'s, so that one expression serves both. A test file adds those of
//! its own family in an `impl Array` block.

use hotloop::{Axes, Axis, DType, Result, Tensor};

#[derive(Clone, Debug)]
pub struct Array {
    shape: Vec<usize>,
    /// In row-major order.
    pub values: Vec<f64>,
}

/// A seeded source of test inputs.
pub struct Numbers(pub u64);

impl Numbers {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % end
    }

    /// Values of either sign, from 0.25 to 2, that every float type holds exactly.
    pub fn array(&mut self, shape: &[usize]) -> Array {
        Array::from_fn(shape, |_| {
            (128 + self.below(128)) as f64 / [128.0, -128.0, 256.0, -256.0, 512.0, -512.0][self.below(6)]
        })
    }
}

/// Makes further inputs, with the same values for a tensor as for the reference.
pub trait Inputs: Sized {
    /// Integers below `end`.
    fn integers(&self, shape: &[usize], end: usize) -> Result<Self>;
}

impl Inputs for Array {
    fn integers(&self, shape: &[usize], end: usize) -> Result<Array> {
        let mut numbers = Numbers(end as u64);
        Ok(Array::from_fn(shape, |_| numbers.below(end) as f64))
    }
}

impl Inputs for Tensor {
    fn integers(&self, shape: &[usize], end: usize) -> Result<Tensor> {
        Array::from(0.0).integers(shape, end)?.tensor(DType::I64)
    }
}

impl From<f64> for Array {
    fn from(value: f64) -> Array {
        Array::new([], vec![value])
    }
}

impl From<&Array> for Array {
    fn from(array: &Array) -> Array {
        array.clone()
    }
}

impl Array {
    pub fn new(shape: impl AsRef<[usize]>, values: Vec<f64>) -> Array {
        assert_eq!(shape.as_ref().iter().product::<usize>(), values.len());
        Array { shape: shape.as_ref().to_vec(), values }
    }

    pub fn from_fn(shape: &[usize], mut value: impl FnMut(&[usize]) -> f64) -> Array {
        let mut index = vec![0; shape.len()];
        let next = |_| {
            let own = value(&index);
            for axis in (0..shape.len()).rev() {
                index[axis] = (index[axis] + 1) % shape[axis];
                if index[axis] > 0 {
                    break;
                }
            }
            own
        };
        Array::new(shape, (0..shape.iter().product()).map(next).collect())
    }

    pub fn of(tensor: &Tensor) -> Result<Array> {
        Ok(Array::new(tensor.shape(), tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect()))
    }

    pub fn tensor(&self, dtype: DType) -> Result<Tensor> {
        Tensor::from_slice(&Vec::from_iter(self.values.iter().map(|&value| value as f32)), &self.shape)?
            .cast(dtype)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// The place in `values` of an index, which is broadcast: it may be longer, and pass axes of size 1.
    fn place(&self, index: &[usize]) -> usize {
        let own = &index[index.len() - self.rank()..];
        own.iter()
            .zip(&self.shape)
            .fold(0, |place, (&index, &size)| place * size + if size == 1 { 0 } else { index })
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        self.values[self.place(index)]
    }

    pub fn each(&self, function: impl Fn(f64) -> f64) -> Result<Array> {
        Ok(Array::new(&self.shape, self.values.iter().map(|&value| function(value)).collect()))
    }

    pub fn zip(&self, other: impl Into<Array>, function: impl Fn(f64, f64) -> f64) -> Result<Array> {
        let other = other.into();
        Ok(Array::from_fn(&broadcast(&self.shape, &other.shape), |index| {
            function(self.at(index), other.at(index))
        }))
    }

    /// Folds over `axes`, which keep size 1.
    pub fn fold(&self, axes: impl Axes, start: f64, function: impl Fn(f64, f64) -> f64) -> Result<Array> {
        let mut shape = self.shape.clone();
        axes.resolve_all(&self.shape)?.into_iter().for_each(|axis| shape[axis] = 1);
        let mut folded = Array::from_fn(&shape, |_| start);
        Array::from_fn(&self.shape, |index| {
            let place = folded.place(index);
            folded.values[place] = function(folded.values[place], self.at(index));
            0.0
        });
        Ok(folded)
    }

    /// The array that has `len` along `axis`, and whose elements `value` gives from their position there
    /// and a reader of this array's line through them.
    pub fn along(
        &self,
        axis: impl Axis,
        len: usize,
        value: impl Fn(usize, &dyn Fn(usize) -> f64) -> f64,
    ) -> Result<Array> {
        let (axis, mut shape) = (axis.resolve(&self.shape)?, self.shape.clone());
        shape[axis] = len;
        let stride: usize = self.shape[axis + 1..].iter().product();
        Ok(Array::from_fn(&shape, |index| {
            let first = self.place(&[&index[..axis], &[0], &index[axis + 1..]].concat());
            value(index[axis], &|position| self.values[first + position * stride])
        }))
    }

    pub fn size(&self, axis: impl Axis) -> Result<usize> {
        Ok(self.shape[axis.resolve(&self.shape)?])
    }

    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Array> {
        Ok(Array::new(shape, self.values.clone()))
    }

    pub fn squeeze(&self, axes: impl Axes) -> Result<Array> {
        let axes = axes.resolve_all(&self.shape)?;
        self.reshape(Vec::from_iter(
            (0..self.rank()).filter(|axis| !axes.contains(axis)).map(|axis| self.shape[axis]),
        ))
    }

    pub fn permute(&self, axes: impl Axes) -> Result<Array> {
        let axes = axes.resolve_all(&self.shape)?;
        let mut own = vec![0; self.rank()];
        Ok(Array::from_fn(&Vec::from_iter(axes.iter().map(|&axis| self.shape[axis])), |index| {
            axes.iter().zip(index).for_each(|(&axis, &position)| own[axis] = position);
            self.at(&own)
        }))
    }

    pub fn add(&self, other: impl Into<Array>) -> Result<Array> {
        self.zip(other, |a, b| a + b)
    }

    pub fn sub(&self, other: impl Into<Array>) -> Result<Array> {
        self.zip(other, |a, b| a - b)
    }

    pub fn mul(&self, other: impl Into<Array>) -> Result<Array> {
        self.zip(other, |a, b| a * b)
    }

    pub fn div(&self, other: impl Into<Array>) -> Result<Array> {
        self.zip(other, |a, b| a / b)
    }

    pub fn square(&self) -> Result<Array> {
        self.mul(self)
    }

    pub fn sum_keepdim(&self, axes: impl Axes) -> Result<Array> {
        self.fold(axes, 0.0, |a, b| a + b)
    }

    pub fn sum(&self) -> Result<Array> {
        Ok(self.values.iter().sum::<f64>().into())
    }
}

/// The shape that two shapes broadcast to.
pub fn broadcast(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], back: usize| shape.len().checked_sub(back).map_or(1, |axis| shape[axis]);
    (1..=a.len().max(b.len()))
        .rev()
        .map(|back| if size(a, back) == 1 { size(b, back) } else { size(a, back) })
        .collect()
}
