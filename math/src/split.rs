//! A matrix whose rows are spread over several devices.

use std::ops::Range;

use hotloop_hl::{Device, Result, Worker, ensure};

use crate::Tensor;
use crate::tensor::require;

/// A matrix whose rows are spread over devices by weight. All of them work on a matmul at once, and its result
/// is gathered on the other operand's device. Gradients flow back the same way.
///
/// A recorded step runs on one device, so matmuls with a split matrix are eager.
///
/// ```
/// # use hotloop_hl::Device;
/// # use hotloop_math::{DType, SplitMatrix, Tensor};
/// let weights = Tensor::ones([8, 4], DType::F32)?;
/// let split = SplitMatrix::new(&weights, &[(Device::Cpu(0), 3.0), (Device::Cpu(1), 1.0)])?;
/// assert_eq!(split.parts().map(|(rows, _)| rows).collect::<Vec<_>>(), [0..6, 6..8]);
/// assert_eq!(split.linear(&Tensor::ones([1, 4], DType::F32)?)?.to_vec::<f32>()?, [4.0; 8]);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SplitMatrix {
    shape: [usize; 2],
    /// At least one.
    parts: Vec<(Range<usize>, Tensor)>,
}

/// The rows of each weight.
fn ranges(rows: usize, weights: &[f64]) -> Result<Vec<Range<usize>>> {
    for weight in weights {
        ensure!(
            *weight >= 0.0 && weight.is_finite(),
            "a device's weight is {weight}; it must be finite and not negative"
        );
    }
    let total: f64 = weights.iter().sum();
    ensure!(total > 0.0, "no device has a weight above 0");
    ensure!((total * rows as f64).is_finite(), "the weights are too large");
    let start = |index: usize| match weights[index..].iter().any(|&weight| weight > 0.0) {
        true => ((rows as f64 * weights[..index].iter().sum::<f64>() / total) as usize).min(rows),
        false => rows,
    };
    Ok((0..weights.len()).map(|index| start(index)..start(index + 1)).collect())
}

impl SplitMatrix {
    /// Copies the rows of `matrix` to the devices, in proportion to the weight beside each.
    ///
    /// A device starts at the row `floor(rows * weights before it / all weights)`, and the last one with a weight
    /// takes the rest. A device that gets no row is never used.
    #[track_caller]
    pub fn new(matrix: &Tensor, devices: &[(Device, f64)]) -> Result<SplitMatrix> {
        require!(
            matrix,
            "split",
            matrix.rank() == 2,
            "a matrix has two axes, not shape {:?}",
            matrix.shape()
        );
        let (shape, weights) = (matrix.dims()?, Vec::from_iter(devices.iter().map(|device| device.1)));
        let mut parts = Vec::new();
        for (rows, &(device, _)) in
            ranges(shape[0], &weights).map_err(matrix.blame("split"))?.into_iter().zip(devices)
        {
            if rows.is_empty() {
                continue;
            }
            let mut part = matrix.slice(0, rows.clone())?;
            if device == matrix.device() && rows.len() < shape[0] {
                // A view would keep the whole matrix alive there.
                part = Tensor::concat(&[part], 0)?;
            }
            parts.push((rows, part.to_device(device)?));
        }
        if parts.is_empty() {
            parts.push((0..0, matrix.clone()));
        }
        Ok(SplitMatrix { shape, parts })
    }

    /// As [`new`](Self::new), with each device's total memory as its weight.
    #[track_caller]
    pub fn by_memory(matrix: &Tensor, devices: &[Device]) -> Result<SplitMatrix> {
        let weighted = devices.iter().map(|&device| Ok((device, device.info()?.total_memory as f64)));
        Self::new(matrix, &weighted.collect::<Result<Vec<_>>>().map_err(matrix.blame("split"))?)
    }

    /// The rows and columns of the whole matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The rows that each device holds, and their values.
    pub fn parts(&self) -> impl Iterator<Item = (Range<usize>, &Tensor)> {
        self.parts.iter().map(|(rows, part)| (rows.clone(), part))
    }

    /// The whole matrix on `device`.
    #[track_caller]
    pub fn gather(&self, device: Device) -> Result<Tensor> {
        join(self.parts.iter().map(|(_, part)| part), device, 0)
    }

    /// This matrix times `right`, of shape `[.., columns, n]`. The result is `[.., rows, n]`.
    #[track_caller]
    pub fn matmul(&self, right: &Tensor) -> Result<Tensor> {
        let fits = matches!(right.shape(), [.., inner, _] if *inner == self.shape[1]);
        require!(right, "matmul", fits, "cannot multiply {:?} by {:?}", self.shape, right.shape());
        self.each_matmul(right, right.rank() - 2, |part, right| part.matmul(right))
    }

    /// `input`, of shape `[.., n, columns]`, times this matrix transposed, as in a linear layer. The result is
    /// `[.., n, rows]`.
    #[track_caller]
    pub fn linear(&self, input: &Tensor) -> Result<Tensor> {
        let fits = matches!(input.shape(), [.., _, inner] if *inner == self.shape[1]);
        require!(
            input,
            "linear",
            fits,
            "cannot multiply {:?} by the transpose of {:?}",
            input.shape(),
            self.shape
        );
        self.each_matmul(input, input.rank() - 1, |part, input| input.matmul(&part.t()?))
    }

    #[track_caller]
    fn each_matmul(
        &self,
        other: &Tensor,
        axis: usize,
        multiply: fn(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let blame = other.blame("matmul");
        // Every matmul is queued before any is waited for.
        let scope = Worker::sync_flag().then(Worker::defer_sync);
        let copies = self.parts.iter().map(|(_, part)| other.to_device(part.device()));
        let copies = copies.collect::<Result<Vec<_>>>().map_err(blame)?;
        let products = self.parts.iter().zip(&copies).map(|((_, part), copy)| multiply(part, copy));
        let result = join(products.collect::<Result<Vec<_>>>()?.iter(), other.device(), axis)?;
        scope.map_or(Ok(()), |scope| scope.finish()).map(|()| result)
    }
}

#[track_caller]
fn join<'a>(parts: impl Iterator<Item = &'a Tensor>, device: Device, axis: usize) -> Result<Tensor> {
    Tensor::concat(&parts.map(|part| part.to_device(device)).collect::<Result<Vec<_>>>()?, axis)
}
