//! Sparse matmuls, against f64 loops over the pruned matrix.

use hotloop::sparse::{Fp8, SparseMatrix, SparseProduct, SplitK};
use hotloop::{DType, Device, Modes, Result, Step, Stream, Tensor, Worker};

use super::{compare, numbers, pruned, random};
use crate::support::{Outcome, assert_fails, on_gpu, with_fallbacks};

/// A matrix whose rows repeat `pattern`.
fn repeating(pattern: [f32; 4], shape: [usize; 2]) -> Result<SparseMatrix> {
    let values = pattern.repeat(shape[0] * shape[1] / 4);
    SparseMatrix::compress(&Tensor::from_slice(&values, shape)?.cast(DType::Bf16)?)
}

/// `[batch, n, k]` times the transpose of `[batch, m, k]`. Either batch may be absent.
fn reference(dense: &Tensor, matrix: &Tensor) -> Result<Vec<f64>> {
    let (n, m, k) = (dense.size(-2)?, matrix.size(-2)?, matrix.size(-1)?);
    let (dense, matrix) = (numbers(dense)?, numbers(matrix)?);
    let batch = (dense.len() / (n * k)).max(matrix.len() / (m * k));
    let element = |at: usize| {
        let (row, feature) = (at / m * k % dense.len(), (at / (n * m) * m + at % m) * k % matrix.len());
        (0..k).map(|inner| dense[row + inner] * matrix[feature + inner]).sum()
    };
    Ok((0..batch * n * m).map(element).collect())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Epilogue {
    Bare,
    Scalars,
    Bias,
    Relu,
    BoundedRelu,
    Gelu,
    AlphaVector,
    Vectors,
}

/// The types of the operands and of the result.
type Types = (DType, Option<Fp8>, DType);

/// Checks one matmul of `[batch, 20, 72]` and `[batch, 40, 72]`, of which the second is sparse.
fn check((dtype, fp8, output): Types, epilogue: Epilogue, is_left: bool, batch: &[usize]) -> Outcome {
    let (n, m, k) = (20, 40, 72);
    // cuSPARSELt has these epilogues for only some types. For the others they run apart from the matmul.
    let has_vectors = matches!(epilogue, Epilogue::AlphaVector | Epilogue::Vectors);
    let _lenient =
        (epilogue == Epilogue::Gelu || has_vectors && dtype != DType::I8).then(with_fallbacks).transpose()?;
    let round =
        |values: Tensor| fp8.map_or(Ok(values.clone()), |format| values.to_fp8(format)?.fp8_values(format));
    let (matrix, dense) = (
        round(pruned(&[batch, &[m, k]].concat(), dtype)?)?,
        round(random(&[batch, &[n, k]].concat(), dtype)?)?,
    );
    let sparse = fp8.map_or_else(
        || SparseMatrix::compress(&matrix),
        |format| SparseMatrix::compress_fp8(&matrix, format),
    )?;
    // Results of about 3, or of about 30 for integers.
    let (unit, alpha) = match (dtype, output.is_float()) {
        (DType::I8, true) => (1.0, 1e-4),
        (DType::I8, false) => (10.0, 1e-3),
        _ => (1.0, 0.75),
    };
    let addend = Tensor::uniform([batch, &[n, m]].concat(), -4.0 * unit, 4.0 * unit)?.cast(output)?;
    let bias = Tensor::uniform([batch, &[m]].concat(), -4.0 * unit, 4.0 * unit)?.cast(DType::Bf16)?;
    let factors = [Tensor::uniform([m], 0.5, 2.0)?, Tensor::uniform([m], -1.0, 1.0)?];
    let turned = |tensor: &Tensor| if is_left { tensor.t() } else { Ok(tensor.clone()) };
    let scaled = SparseProduct::new().output(output).alpha(alpha);
    let product = match epilogue {
        Epilogue::Bare => SparseProduct::new().output(output),
        Epilogue::Scalars => scaled.add(&turned(&addend)?, -0.5),
        Epilogue::Bias => scaled.bias(&bias),
        Epilogue::Relu => scaled.bias(&bias).relu(),
        Epilogue::BoundedRelu => scaled.relu_within(unit, 3.0 * unit),
        Epilogue::Gelu => scaled.bias(&bias).gelu(1.5),
        Epilogue::AlphaVector => scaled.alpha_vector(&factors[0]),
        Epilogue::Vectors => {
            scaled.alpha_vector(&factors[0]).add(&turned(&addend)?, 2.0).beta_vector(&factors[1]).bias(&bias)
        }
    };
    let result = if is_left {
        product.left(&sparse, &dense.t()?)?.t()?
    } else {
        product.right(&dense, &sparse.t())?
    };
    assert_eq!((result.shape(), result.dtype()), (addend.shape(), output));

    let [found, addend, bias, alphas, betas] =
        [&result, &addend, &bias, &factors[0], &factors[1]].map(numbers);
    let (found, addend, bias, alphas, betas) = (found?, addend?, bias?, alphas?, betas?);
    let finish = |(at, sum): (usize, f64)| {
        let (x, bias) = (alpha * sum, bias[at / (n * m) * m + at % m]);
        let gelu = |x: f64| {
            0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        };
        let value = match epilogue {
            Epilogue::Bare => sum,
            Epilogue::Scalars => x - 0.5 * addend[at],
            Epilogue::Bias => x + bias,
            Epilogue::Relu => (x + bias).max(0.0),
            // At the jump, rounding decides the side.
            Epilogue::BoundedRelu if (x / unit - 1.0).abs() < 0.01 && found[at] == 0.0 => 0.0,
            Epilogue::BoundedRelu if x < 0.99 * unit || x <= unit && found[at] == 0.0 => 0.0,
            Epilogue::BoundedRelu => x.min(3.0 * unit),
            Epilogue::Gelu => 1.5 * gelu(x + bias),
            Epilogue::AlphaVector => x * alphas[at % m],
            Epilogue::Vectors => x * alphas[at % m] + 2.0 * betas[at % m] * addend[at] + bias,
        };
        if output == DType::I8 { value.clamp(-128.0, 127.0) } else { value }
    };
    let expected = Vec::from_iter(reference(&dense, &matrix)?.into_iter().enumerate().map(finish));
    let largest = expected.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
    let tolerance = match output {
        DType::Bf16 => 8e-3,
        DType::F32 if fp8.is_none() && !Modes::current().tf32 => 1e-5,
        // TF32 has the precision of f16, and tensor cores keep only about 13 bits of an fp8 sum.
        DType::F16 | DType::F32 => 2e-3,
        _ => 0.51 / largest,
    };
    Ok(compare(&found, &expected, tolerance)?)
}

/// Whether a step with this matmul uses sparse cores.
fn uses_cores((dtype, fp8, output): Types) -> Result<bool> {
    let matrix = pruned(&[40, 72], dtype)?;
    let sparse = fp8.map_or_else(
        || SparseMatrix::compress(&matrix),
        |format| SparseMatrix::compress_fp8(&matrix, format),
    )?;
    let mut step = Step::new(|[x]| SparseProduct::new().output(output).right(x, &sparse.t()));
    Ok(step.listing([random(&[20, 72], dtype)?])?.contains("sparse_matmul"))
}

fn check_all(device: Device, all_types: &[Types]) -> Outcome {
    use Epilogue::*;
    let mut failures = Vec::new();
    for (first, &types) in all_types.iter().enumerate() {
        for (second, epilogue) in
            [Bare, Scalars, Bias, Relu, BoundedRelu, Gelu, AlphaVector, Vectors].into_iter().enumerate()
        {
            let forms = [(true, &[][..]), (false, &[]), (true, &[2]), (false, &[2])];
            // On a CPU the forms share nearly all their code, so they take turns.
            let is_gpu = matches!(device, Device::Cuda(_));
            for (_, (is_left, batch)) in
                forms.into_iter().enumerate().filter(|(form, _)| is_gpu || *form == (first + second) % 4)
            {
                if let Err(error) = check(types, epilogue, is_left, batch) {
                    failures
                        .push(format!("{types:?} {epilogue:?}, left: {is_left}, batch {batch:?}: {error}"));
                }
            }
        }
        let least = if types.1.is_some() { 90 } else { 80 };
        let has_cores = Worker::stream()?.gpu().is_some_and(|gpu| gpu.target().architecture >= least);
        if uses_cores(types)? != (has_cores && (types.0 != DType::F32 || Modes::current().tf32)) {
            failures.push(format!("{types:?} runs in the wrong place"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

on_each_device! {
    fn each_epilogue_is_right_in_floats(device) {
        check_all(device, &[DType::Bf16, DType::F16, DType::F32].map(|dtype| (dtype, None, dtype)))?;
        let _modes = Modes::current().with_tf32(true).enter();
        check_all(device, &[(DType::F32, None, DType::F32)])?;
    }

    fn each_epilogue_is_right_in_i8(device) {
        check_all(device, &[DType::I32, DType::I8, DType::Bf16].map(|output| (DType::I8, None, output)))?;
        for epilogue in [Epilogue::Scalars, Epilogue::Relu, Epilogue::Gelu, Epilogue::Vectors] {
            check((DType::I8, None, DType::F16), epilogue, false, &[])?;
        }
        // Longer than f32 sums exactly.
        let (matrix, dense) = (pruned(&[4, 2500], DType::I8)?, random(&[3, 2500], DType::I8)?);
        assert_eq!(numbers(&SparseMatrix::compress(&matrix)?.linear(&dense, None)?)?, reference(&dense, &matrix)?);
    }

    fn each_epilogue_is_right_in_fp8(device) {
        let outputs = |format| [DType::Bf16, DType::F16, DType::F32].map(|output| (DType::Bf16, Some(format), output));
        check_all(device, &[outputs(Fp8::E4M3), outputs(Fp8::E5M2)].concat())?;
    }

    fn transposes_and_strided_activations_keep_shapes_and_values(_) {
        let (first, second) = (repeating([1.0, 1.0, 0.0, 0.0], [128, 64])?, repeating([1.0, 1.0, 0.0, 0.0], [64, 128])?);
        assert_eq!(first.t().shape(), [64, 128]);
        let hidden = first.linear(&Tensor::ones([3, 2, 64], DType::Bf16)?.transpose(0, 1)?, None)?;
        let output = second.linear(&hidden, None)?;
        assert_eq!((hidden.to_vec::<f32>()?, output.shape()), (vec![32.0; 6 * 128], &[2, 3, 64][..]));
        assert_eq!(output.to_vec::<f32>()?, [2048.0; 6 * 64]);

        let x = random(&[3, 2, 64], DType::Bf16)?.transpose(0, 1)?;
        let dense = x.linear(&first.to_dense()?, None)?.linear(&second.to_dense()?, None)?;
        compare(&numbers(&second.linear(&first.linear(&x, None)?, None)?)?, &numbers(&dense)?, 8e-3)?;
    }

    fn sizes_off_the_tile_are_padded_out_of_sight(_) {
        let sparse = repeating([1.0, 0.0, 2.0, 0.0], [64, 64])?;
        for n in [0, 1, 3, 17] {
            let output = sparse.linear(&Tensor::ones([n, 64], DType::Bf16)?, None)?;
            assert_eq!((output.shape(), output.to_vec::<f32>()?), (&[n, 64][..], vec![48.0; n * 64]));
        }
        let nothing = SparseMatrix::compress(&Tensor::zeros([2, 0], DType::Bf16)?)?;
        let bias = Tensor::from_slice(&[1.0f32, 2.0], [2])?;
        assert_eq!(nothing.linear(&Tensor::zeros([0], DType::Bf16)?, Some(&bias))?.to_vec::<f32>()?, [1.0, 2.0]);
    }

    fn operands_may_have_any_layout_and_batch(_) {
        let wide = random(&[3, 32, 128], DType::Bf16)?;
        let operands = [
            wide.slice(1, ..16)?.slice(2, 64..)?,
            wide.slice(1, 16..)?.slice(2, 1..65)?,
            random(&[3, 64, 16], DType::Bf16)?.t()?,
            random(&[16, 64], DType::Bf16)?,
        ];
        for matrix in [pruned(&[32, 64], DType::Bf16)?, pruned(&[3, 32, 64], DType::Bf16)?] {
            let (sparse, across) = (SparseMatrix::compress(&matrix)?, SparseMatrix::compress(&matrix.t()?)?);
            for dense in &operands {
                let expected = reference(dense, &matrix)?;
                for sparse in [sparse.clone(), across.t()] {
                    compare(&numbers(&sparse.matmul(&dense.t()?)?.t()?)?, &expected, 8e-3)?;
                    compare(&numbers(&sparse.linear(dense, None)?)?, &expected, 8e-3)?;
                }
            }
        }
    }

    fn one_plan_serves_replays_biases_and_streams(device) {
        let (matrix, biases) = (pruned(&[32, 64], DType::Bf16)?, [random(&[32], DType::Bf16)?, random(&[32], DType::Bf16)?]);
        let sparse = SparseMatrix::compress(&matrix)?;
        let both = |x: &Tensor| Tensor::stack(&[sparse.linear(x, Some(&biases[0]))?, sparse.linear(x, Some(&biases[1]))?], 0);
        let mut step = Step::new(|[x]| both(x));
        for _ in 0..3 {
            let x = random(&[16, 64], DType::Bf16)?;
            let expected = [x.linear(&matrix, Some(&biases[0]))?, x.linear(&matrix, Some(&biases[1]))?];
            let replayed = numbers(&step.run([&x])?)?;
            compare(&replayed, &numbers(&Tensor::stack(&expected, 0)?)?, 8e-3)?;
            let _other = Worker::use_stream(&Stream::new(device)?);
            assert_eq!(numbers(&both(&x)?)?, replayed);
        }
    }

    fn gradients_are_those_of_the_dense_matmul(_) {
        let matrix = pruned(&[20, 36], DType::F16)?;
        let (x, bias) = (random(&[5, 36], DType::F16)?.tracked()?, random(&[20], DType::F16)?.tracked()?);
        let sparse = SparseProduct::new().bias(&bias).gelu(1.0).right(&x, &SparseMatrix::compress(&matrix)?.t())?;
        let (ours, theirs) = (sparse.sum()?.backward()?, x.linear(&matrix, Some(&bias))?.gelu_tanh()?.sum()?.backward()?);
        for input in [&x, &bias] {
            compare(&numbers(ours.of(input)?)?, &numbers(theirs.of(input)?)?, 5e-3)?;
        }
    }

    fn block_scales_work_or_name_the_hardware(_) {
        let sparse = SparseMatrix::compress_fp8(&repeating([1.0, 0.0, 2.0, 0.0], [2, 64])?.to_dense()?, Fp8::E4M3)?;
        let scales = [Tensor::from_slice(&[1.0f32, 2.0, 4.0, 0.0], [2, 2])?, Tensor::from_slice(&[1.0f32, 0.5], [2, 1])?];
        let result = SparseProduct::new().block_scales(32, &scales[0], &scales[1]).left(&sparse, &Tensor::ones([64, 1], DType::F32)?);
        match Worker::stream()?.gpu() {
            Some(gpu) if gpu.target().architecture < 100 => assert_fails(result, &["compute capability 10.0"]),
            _ => assert_eq!(result?.to_vec::<f32>()?, [48.0, 96.0]),
        }
    }

    fn misfits_are_named(_) {
        let (sparse, x) = (repeating([1.0, 0.0, 2.0, 0.0], [8, 16])?, random(&[16, 4], DType::Bf16)?);
        let product = SparseProduct::new;
        assert_fails(product().right(&x, &sparse), &["sparse_matmul", "[16, 4] by [8, 16]", "product.rs"]);
        assert_fails(sparse.matmul(&x.cast(DType::I8)?), &["sparse bf16[8, 16]", "and i8"]);
        assert_fails(product().output(DType::F32).left(&sparse, &x), &["[bf16], not f32"]);
        assert_fails(product().bias(&x).left(&sparse, &x), &["bias of shape [16, 4]", "8 features"]);
        assert_fails(product().alpha_vector(&x).left(&sparse, &x), &["8 features"]);
        assert_fails(product().add(&x, 1.0).left(&sparse, &x), &["[16, 4]", "[8, 4]"]);
        assert_fails(product().relu_within(2.0, 1.0).left(&sparse, &x), &["threshold 2"]);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn chosen_and_searched_algorithms_agree() {
    on_gpu(false, |_| {
        let (matrix, x) = (pruned(&[512, 1024], DType::Bf16)?, random(&[1024, 512], DType::Bf16)?);
        let (sparse, expected) = (SparseMatrix::compress(&matrix)?, numbers(&matrix.matmul(&x)?)?);
        let searched = Step::new(|[x]| sparse.matmul(x)).run([&x])?;
        assert!(searched.to_bytes()? == sparse.matmul(&x)?.to_bytes()?);
        let count = SparseProduct::new().algorithms(&sparse, &x)?;
        assert!(count > 1);
        let ways = [(8, SplitK::TwoKernels), (9, SplitK::Segments), (10, SplitK::Stream)];
        let major = Worker::stream()?.gpu().map_or(0, |gpu| gpu.target().architecture / 10).min(10);
        for (needed, way) in ways {
            match SparseProduct::new().split_k(2, way, None).left(&sparse, &x) {
                result if needed == major => compare(&numbers(&result?)?, &expected, 8e-3)?,
                result => assert_fails(result, &[&format!("needs compute capability {needed}")]),
            }
        }
        compare(&numbers(&SparseProduct::new().algorithm(count - 1).left(&sparse, &x)?)?, &expected, 8e-3)?;
        assert_fails(SparseProduct::new().algorithm(count).left(&sparse, &x), &["there is no algorithm"]);
        Ok(())
    });
}
