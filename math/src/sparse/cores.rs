//! Matmuls on a GPU's sparse cores: pads the operands to what cuSPARSELt takes, and cuts the result back.

use std::sync::Once;

use hotloop_hl::cuda::Gpu;
use hotloop_hl::{ErrorKind, Result, Worker};
use hotloop_kernels::ops::sparse::{Activation, Algorithm, Fp8, Packing, SparseMatmul};
use hotloop_kernels::{DType, View};

use super::{padded, plain};
use crate::Tensor;
use crate::dispatch::apply_n;

/// A sparse matrix in cuSPARSELt's form.
#[derive(Clone)]
pub(super) struct Packed {
    gpu: &'static Gpu,
    packing: Packing,
    /// Without the padding.
    rows: usize,
    pub bytes: Tensor,
}

/// What is done to a `[batch, n, m]` product before it is stored.
#[derive(Clone, Debug, Default)]
pub(super) struct Epilogue {
    pub alpha: Option<f64>,
    /// Of m elements, or of one.
    pub alpha_vector: Option<Tensor>,
    /// With beta. It broadcasts to the product.
    pub addend: Option<(Tensor, f64)>,
    pub beta_vector: Option<Tensor>,
    /// It broadcasts to `[batch, 1, m]`.
    pub bias: Option<Tensor>,
    pub activation: Option<Activation>,
}

/// How a matmul is asked for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub output: DType,
    /// Whether neighbours in the result's memory lie along n.
    pub transposed: bool,
    pub algorithm: Algorithm,
}

impl Packed {
    /// Packs `[batch, rows, columns]`, or with `transposed` its transpose. None where there are no sparse cores.
    #[track_caller]
    pub fn new(matrix: &Tensor, fp8: Option<Fp8>, transposed: bool) -> Result<Option<Packed>> {
        let stream = Worker::stream_on(matrix.device())?;
        let Some(gpu) = stream.gpu().filter(|_| !matrix.is_empty()) else { return Ok(None) };
        let ([batch, rows, columns], dtype) = (matrix.dims()?, matrix.dtype());
        let [tall, wide] = [rows, columns].map(|size| size.next_multiple_of(Packing::multiple(dtype)));
        let shape = if transposed { [batch, wide, tall] } else { [batch, tall, wide] };
        let packing = match Packing::new(gpu, (dtype, fp8), shape, transposed) {
            Err(reason) if reason.kind() == ErrorKind::Unavailable => {
                stream.allow_fallback(&reason)?;
                static WARNED: Once = Once::new();
                WARNED.call_once(|| log::warn!("sparse matrices are multiplied as dense ones: {reason}"));
                return Ok(None);
            }
            packing => packing?,
        };
        let [bytes] = apply_n(packing, &[&plain(&padded(&matrix.detach(), &[batch, tall, wide])?, dtype)?])?;
        Ok(Some(Packed { gpu, packing, rows: if transposed { columns } else { rows }, bytes }))
    }

    #[track_caller]
    fn operand(&self, dense: &Tensor) -> Result<Tensor> {
        let ([batch, _, k], dtype) = (self.packing.shape(), dense.dtype());
        let dense = padded(
            &dense.detach(),
            &[batch, dense.shape()[1].next_multiple_of(SparseMatmul::multiple(dtype)), k],
        )?;
        if SparseMatmul::accepts(&dense.view) { Ok(dense) } else { plain(&dense, dtype) }
    }

    fn op(&self, epilogue: &Epilogue, request: Request) -> SparseMatmul {
        let mut op = SparseMatmul::new(self.packing, request.output, request.transposed);
        let beta = epilogue.addend.as_ref().map_or(0.0, |(_, beta)| *beta);
        let are_scalars = epilogue.alpha_vector.is_none() && epilogue.beta_vector.is_none();
        op.scalars = are_scalars.then_some([epilogue.alpha.unwrap_or(1.0) as f32, beta as f32]);
        (op.addend, op.bias) = (epilogue.addend.is_some(), epilogue.bias.is_some());
        (op.activation, op.algorithm) = (epilogue.activation, request.algorithm);
        op
    }

    /// `[batch, n, k]` times this matrix's transpose, with no gradient; or inside, why the library refuses.
    #[track_caller]
    pub fn matmul(&self, dense: &Tensor, epilogue: &Epilogue, request: Request) -> Result<Result<Tensor>> {
        let (op, operand) = (self.op(epilogue, request), self.operand(dense)?);
        if let Err(refusal) = op.configs(self.gpu, &operand.view) {
            Worker::stream_on(dense.device())?
                .allow_fallback(&refusal)
                .map_err(dense.blame("sparse_matmul"))?;
            log::debug!("cuSPARSELt refuses {op:?}: {refusal}");
            return Ok(Err(refusal));
        }
        let ([batch, m, _], n) = (self.packing.shape(), dense.shape()[1]);
        let result = op.result(operand.shape()[1])?;
        let fitted = |extra: &Tensor, shape: &[usize], view: &View| {
            padded(&extra.detach().broadcast_to(shape)?, view.shape())?.laid_out_as(view)
        };
        let mut inputs = vec![self.bytes.clone(), operand];
        if let Some((addend, _)) = &epilogue.addend {
            inputs.push(fitted(addend, &[batch, n, self.rows], &result)?.with_view(result.clone()));
        }
        if let Some(bias) = &epilogue.bias {
            let view = View::dense(op.bias_type(self.gpu), &[batch, 1, m])?;
            inputs.push(fitted(bias, &[batch, 1, self.rows], &view)?.reshape([batch, m])?);
        }
        if op.scalars.is_none() {
            let beta = epilogue.addend.as_ref().map(|(_, beta)| *beta);
            for (scalar, vector) in [(epilogue.alpha, &epilogue.alpha_vector), (beta, &epilogue.beta_vector)]
            {
                let scalar =
                    Tensor::full_on(dense.device(), &[self.rows], scalar.unwrap_or(1.0).into(), DType::F32)?;
                let vector = vector.as_ref().map_or(Ok(scalar.clone()), |vector| scalar.mul(vector))?;
                inputs.push(fitted(&vector, &[self.rows], &View::dense(DType::F32, &[m])?)?);
            }
        }
        let [product] = apply_n(op, &Vec::from_iter(&inputs))?;
        Ok(Ok(product.slice(1, ..n)?.slice(2, ..self.rows)?))
    }

    /// How many kernels the library has for the bare matmul.
    #[track_caller]
    pub fn configs(&self, dense: &Tensor, request: Request) -> Result<u32> {
        self.op(&Epilogue::default(), request).configs(self.gpu, &self.operand(dense)?.view)
    }
}
