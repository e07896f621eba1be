//! Our own GEMM and the passes that feed it. A CPU runs the same fused operations, so it checks the passes, and a Hopper
//! the kernel too.

use hotloop::{
    Attention, DType, Execution, Linear, Params, Pass, Precision, Result, Rotary, Sgd, Step, Tensor, Worker,
    checkpoint,
};

use crate::support::check::{assert_close, assert_near, assert_same_bits, with_all_passes};
use crate::support::reference::{Array, Numbers};
use crate::support::{Outcome, has_our_gemm, is_brief, on_cpu};

type Program<'a> = Step<'a, 0, Vec<Tensor>>;
const NO_INPUTS: [Tensor; 0] = [];

/// The multiprocessors, the tiles' width and the parts of split-K. With few of the first, small matrices take many waves.
type Tiling = [usize; 3];

fn forced<'a>(
    [multiprocessors, width, parts]: Tiling,
    mut body: impl FnMut() -> Result<Vec<Tensor>> + Send + 'a,
) -> Program<'a> {
    with_all_passes(Step::new(move |[]| body())).force_gemm(multiprocessors, Some([width, parts]))
}

/// The operations' names.
fn names(step: &mut Program) -> Result<Vec<String>> {
    let name = |line: &str| Some(line.split_once(" = ")?.1.split_once('(')?.0.to_owned());
    Ok(step.listing(NO_INPUTS)?.lines().filter_map(name).collect())
}

/// Multiples of a quarter from -1/4 to 1/4. Their matmuls are exact in any order, and in 16 bits.
fn coarse(shape: &[usize], dtype: DType) -> Result<Tensor> {
    Tensor::uniform(shape, -1.0, 1.99)?.floor()?.mul(0.25)?.cast(dtype)
}

/// A matrix that lies by rows or by columns, in lines that are longer than it needs.
fn matrix(
    draw: impl Fn(&[usize]) -> Result<Tensor>,
    [rows, columns]: [usize; 2],
    by_columns: bool,
) -> Result<Tensor> {
    let [lines, len] = if by_columns { [columns, rows] } else { [rows, columns] };
    let stored = draw(&[lines + 1, (len + 9).next_multiple_of(8)])?.slice(0, 1..)?.slice(1, 8..8 + len)?;
    if by_columns { stored.t() } else { Ok(stored) }
}

/// One of many things that follow a matmul. `others` are like `x`, like a row, like a column, and a mask.
fn follow(choice: usize, x: &Tensor, [like, row, column, mask]: &[Tensor; 4]) -> Result<Tensor> {
    let [rows, columns] = x.dims()?;
    let head = [128, 64, 16, 8].into_iter().find(|head| columns % head == 0).unwrap_or(2);
    let rotated = |rotary: Rotary| {
        let positions = Tensor::arange(rows, DType::I64)?.reshape([rows, 1])?;
        rotary.forward(&x.reshape([rows, columns / head, head])?, &positions)?.reshape([rows, columns])
    };
    match choice {
        0 => x.add(like),
        1 => x.add(row),
        2 => x.mul(column),
        3 => x.gelu(),
        4 => x.gelu_tanh(),
        5 => x.silu()?.mul(like),
        6 => x.dropout(0.25),
        7 => mask.select(x, like),
        8 => rotated(Rotary::new(100.0)),
        9 => rotated(Rotary::new(100.0).interleaved(true)),
        10 => x.cast(DType::F32)?.mul(0.3)?.tanh(),
        _ => x.mul(x.gt(column)?),
    }
}

/// Matmuls that share an operand, each with its own LoRA update, gate, epilogue and sums, as the seed has it.
fn random_case(seed: u64) -> Result<(Tiling, impl Fn() -> Result<Vec<Tensor>> + Sync)> {
    let mut numbers = Numbers(seed);
    let dtype = [DType::Bf16, DType::Bf16, DType::F16][numbers.below(3)];
    let (rows, inner) = (2 + numbers.below(420), [13 + numbers.below(200), 64, 448][numbers.below(3)]);
    let ([a_by_columns, b_by_columns, is_gated], has_rank) =
        ([2, 2, 3].map(|end| numbers.below(end) == 0), numbers.below(3) == 0);
    let draw = |shape: &[usize]| coarse(shape, dtype);
    let (x, mut branches) = (matrix(draw, [rows, inner], a_by_columns)?, Vec::new());
    let rank = 8 * (1 + numbers.below(9));
    for _ in 0..1 + numbers.below(5) / 2 {
        let columns = [8, 64, 128][numbers.below(3)] * (2 + numbers.below(4));
        let product = || -> Result<_> {
            let update =
                [matrix(draw, [rows, rank], a_by_columns)?, matrix(draw, [rank, columns], b_by_columns)?];
            Ok((matrix(draw, [inner, columns], b_by_columns)?, has_rank.then_some(update)))
        };
        let products = (0..=usize::from(is_gated)).map(|_| product()).collect::<Result<Vec<_>>>()?;
        let others =
            [draw(&[rows, columns])?, draw(&[columns])?, draw(&[rows, 1])?, draw(&[rows, columns])?.gt(0.0)?];
        let choices = Vec::from_iter((0..numbers.below(4)).map(|_| numbers.below(12)));
        branches.push((products, others, choices, numbers.below(8)));
    }
    let body = move || {
        let mut results = Vec::new();
        for (products, others, choices, extras) in &branches {
            let product = |(weight, update): &(Tensor, Option<[Tensor; 2]>)| match update {
                Some([a, b]) => x.matmul(weight)?.add(a.matmul(b)?),
                None => x.matmul(weight),
            };
            let first = product(&products[0])?;
            let gated = products.get(1).map_or(Ok(first.clone()), |up| first.sigmoid()?.mul(product(up)?))?;
            let last = choices.iter().try_fold(gated, |value, &choice| follow(choice, &value, others))?;
            let all = [first, last.square()?.sum_over(0)?, last.abs()?.sum_over(1)?];
            results.extend(
                all.into_iter().enumerate().filter(|(bit, _)| extras >> bit & 1 == 1).map(|own| own.1),
            );
            results.push(last);
        }
        Ok(results)
    };
    let multiprocessors = [2, 3, 5, 7, 132][numbers.below(5)];
    Ok(([multiprocessors, [64, 128, 192, 256, 256][numbers.below(5)], [1, 1, 2, 4][numbers.below(4)]], body))
}

fn check_random_cases(quarter: u64) -> Outcome {
    // Under a sanitizer only the replays run, since cuBLASLt's kernels take it minutes.
    let is_brief = is_brief();
    let count = if is_brief { 5 } else { 14 };
    let mut fused = 0;
    for seed in (0..count).map(|case| 4 * case + quarter) {
        let (tiling, body) = random_case(seed)?;
        let mut step = forced(tiling, &body);
        let (names, generator) = (names(&mut step)?, Worker::generator());
        let [first, second, eager] = [true, true, is_brief].map(|is_replayed| {
            Worker::set_generator(generator);
            if is_replayed { step.run(NO_INPUTS) } else { body() }
        });
        let (first, context) = (first?, format!("seed {seed}, {tiling:?}: {names:?}"));
        assert_same_bits(&second?, &first, &context);
        for (found, expected) in first.iter().zip(&eager?) {
            assert_eq!((found.dtype(), found.shape()), (expected.dtype(), expected.shape()), "{context}");
            // A value may round the other way.
            let tolerance = if found.dtype() == DType::F16 { 1e-3 } else { 8e-3 };
            assert_close(&Array::of(found)?.values, &Array::of(expected)?.values, tolerance, &context);
        }
        fused += u64::from(names.iter().any(|name| name.starts_with("matmul+")));
    }
    assert!(3 * fused >= 2 * count || !has_our_gemm()?, "only {fused} of {count} cases were fused");
    Ok(())
}

/// The weights of a Llama-like block with biases, and LoRA's if it has a `rank`.
struct Block {
    weights: Vec<Tensor>,
    rank: usize,
    x: Tensor,
}

impl Block {
    fn new([length, width]: [usize; 2], rank: usize) -> Result<Block> {
        let draw = |shape: &[usize]| {
            Tensor::normal(shape, 0.0, (shape[shape.len() - 1] as f64).powf(-0.5))?.cast(DType::Bf16)
        };
        let mut weights = Vec::new();
        for [outputs, inputs] in [[2, 2], [1, 2], [1, 2], [2, 2], [4, 2], [4, 2], [2, 4]]
            .map(|own| own.map(|size| size * width / 2))
        {
            let shapes: [&[usize]; 4] = [&[outputs, inputs], &[outputs], &[rank, inputs], &[outputs, rank]];
            weights.extend(
                shapes[..if rank > 0 { 4 } else { 2 }]
                    .iter()
                    .map(|shape| draw(shape))
                    .collect::<Result<Vec<_>>>()?,
            );
        }
        Ok(Block { weights, rank, x: Tensor::normal([2, length, width], 0.0, 1.0)?.cast(DType::Bf16)? })
    }

    /// The result, and the gradients of the input and of what trains. With `has_checkpoints`, each layer is in one.
    fn gradients(&self, has_checkpoints: bool) -> Result<Vec<Tensor>> {
        let (each, x) = (self.weights.len() / 7, self.x.tracked()?);
        let trains = |index: usize| self.rank == 0 || index % each >= 2;
        let track = |(index, weight): (usize, &Tensor)| {
            if trains(index) { weight.tracked() } else { Ok(weight.clone()) }
        };
        let weights = self.weights.iter().enumerate().map(track).collect::<Result<Vec<_>>>()?;
        let layer = |number: usize, x: &Tensor| {
            let own = &weights[number * each..][..each];
            let base = || x.linear(&own[0].mul(0.9)?, Some(&own[1]));
            let base = if has_checkpoints { checkpoint(base) } else { base() }?;
            if self.rank == 0 {
                Ok(base)
            } else {
                base.add(x.linear(&own[2], None)?.linear(&own[3], None)?.mul(0.5)?)
            }
        };
        let (normed, positions) = (x.rms_norm(None, 1e-5)?, Tensor::arange(x.size(1)?, DType::I64)?);
        let heads = |number| {
            layer(number, &normed)
                .and_then(|all| all.unflatten(-1, [all.size(-1)? / 64, 64])?.transpose(1, 2))
        };
        let [q, k] = [heads(0)?.rotary(&positions, 1e4)?, heads(1)?.rotary(&positions, 1e4)?];
        let mixed = Attention::new().causal(true).forward(&q, &k, &heads(2)?)?;
        let middle = x.add(layer(3, &mixed.transpose(1, 2)?.flatten(2)?)?)?;
        let normed = middle.rms_norm(None, 1e-5)?;
        let result = middle.add(layer(6, &layer(4, &normed)?.silu()?.mul(layer(5, &normed)?)?)?)?;
        let gradients = result.rms_norm(None, 1e-5)?.mul(&self.x)?.sum()?.backward()?;
        let trained = weights.iter().enumerate().filter(|(index, _)| trains(*index)).map(|own| own.1);
        [&x].into_iter().chain(trained).map(|own| gradients.of(own).cloned()).chain([Ok(result)]).collect()
    }
}

on_each_device! {
    fn each_layout_agrees_with_f64(_) {
        // Ragged on all sides.
        let cases = [
            ([300, 520, 200], [2, 256, 1]),
            ([250, 376, 1100], [3, 192, 2]),
            ([130, 120, 70], [2, 64, 1]),
            ([200, 264, 2000], [132, 128, 7]),
            ([700, 256, 900], [4, 256, 3]),
        ];
        for (number, ([rows, columns, inner], tiling)) in cases.into_iter().enumerate() {
            let dtype = if number == 2 { DType::F16 } else { DType::Bf16 };
            for [a_by_columns, b_by_columns] in [[false, true], [false, false], [true, false]] {
                let draw = |shape: &[usize]| Tensor::normal(shape, 0.0, 1.0)?.cast(dtype);
                let (a, b) = (matrix(draw, [rows, inner], a_by_columns)?, matrix(draw, [inner, columns], b_by_columns)?);
                let found = forced(tiling, || Ok(vec![a.matmul(&b)?])).run(NO_INPUTS)?.remove(0);
                let (a, b) = (Array::of(&a)?.values, Array::of(&b.t()?)?.values);
                let dot = |at: &[usize]| (0..inner).map(|k| a[at[0] * inner + k] * b[at[1] * inner + k]).sum();
                // One rounding.
                assert_close(&Array::of(&found)?.values, &Array::from_fn(&[rows, columns], dot).values, 4e-3, &format!("{found:?}"));
            }
        }
    }

    fn an_epilogues_functions_are_right_over_the_whole_range(_) {
        let sizes = (0..126).map(|step| 1.2f32.powi(step - 100)).chain([3e38, f32::INFINITY]);
        let values = Vec::from_iter(sizes.flat_map(|size| [size, -size]));
        // The product is zero, so the functions see the bias.
        let (zeros, bias) = (Tensor::zeros([256, 8], DType::Bf16)?, Tensor::from_slice(&values, [256])?.cast(DType::Bf16)?);
        type Function = fn(&Tensor) -> Result<Tensor>;
        let erf: Function = |x| Tensor::map([x], DType::F32, |[x]| x.erf());
        for (function, is_erf) in [(erf, true), (Tensor::exp as Function, false), (Tensor::sigmoid, false), (Tensor::relu, false)] {
            let body = |bias: &Tensor| function(&zeros.linear(&zeros, None)?.add(bias)?.cast(DType::F32)?);
            let mut step = forced([2, 256, 1], || Ok(vec![body(&bias)?, body(&bias.full_like(f64::NAN)?.contiguous()?)?]));
            let [found, of_nan] = &step.run(NO_INPUTS)?[..] else { unreachable!() };
            assert!(Array::of(of_nan)?.values.iter().all(|value| value.is_nan()));
            for (found, expected) in Array::of(found)?.values.iter().zip(Array::of(&body(&bias)?)?.values) {
                let bound = expected.abs() * if is_erf { 5e-5 } else { 2e-5 } + 2e-38;
                assert!(*found == expected || (found - expected).abs() <= bound, "{found} is not {expected}");
            }
        }
    }

    fn random_epilogues_first_quarter(_) { check_random_cases(0)?; }
    fn random_epilogues_second_quarter(_) { check_random_cases(1)?; }
    fn random_epilogues_third_quarter(_) { check_random_cases(2)?; }
    fn random_epilogues_last_quarter(_) { check_random_cases(3)?; }

    fn a_transformer_block_has_eager_codes_gradients_and_the_same_bits_with_checkpoints(_) {
        for rank in [0, 16] {
            let block = Block::new([100, 128], rank)?;
            let [plain, checkpointed] = [false, true].map(|has| forced([3, 256, 2], || block.gradients(has)).run(NO_INPUTS));
            let plain = plain?;
            assert_near(&plain, &block.gradients(false)?, 0.03)?;
            assert_same_bits(&checkpointed?, &plain, "with checkpoints");
        }
    }

    fn clipping_takes_a_weights_norm_from_its_gradients_epilogue(_) {
        // The squares of the last overflow f32.
        for size in [1.0, 1e25] {
            let (x, slope) = (Tensor::normal([200, 72], 0.0, 1.0)?, Tensor::normal([200, 136], 0.0, size)?);
            let change = |is_replayed: bool| -> Result<Tensor> {
                let params = Params::new(Precision::Bf16);
                let (layer, sgd) = (Linear::without_bias(params.clone(), 72, 136)?, Sgd::new(&params).lr(1.0).clip_norm(1.0));
                layer.weight().assign(&Tensor::zeros([136, 72], DType::F32)?)?;
                let body = || sgd.update(layer.forward(&x)?.mul(&slope)?.sum()?.backward()?).map(|_| Vec::new());
                let mut step = forced([2, 128, 2], body);
                assert!(names(&mut step)?.contains(&"matmul+norm".to_owned()) || !has_our_gemm()?);
                if is_replayed { step.run(NO_INPUTS) } else { body() }?;
                layer.weight().master()
            };
            let found = change(true)?;
            assert_close(&[found.square()?.sum()?.item::<f32>()?.into()], &[1.0], 1e-5, &format!("the norm at {size}"));
            assert_near(&[found], &[change(false)?], 1e-3)?;
        }
    }

    fn thin_matmuls_that_share_a_matrix_run_as_one_and_factors_move_off_it(_) {
        let draw = |shape: &[usize]| coarse(shape, DType::Bf16);
        let (x, small) = (draw(&[1100, 1000])?, [draw(&[16, 1000])?, draw(&[8, 1000])?, draw(&[1000, 16])?]);
        let body = || -> Result<Vec<Tensor>> {
            let tracked = small.iter().map(Tensor::tracked).collect::<Result<Vec<_>>>()?;
            let [first, second] = [x.linear(&tracked[0], None)?, x.linear(&tracked[1], None)?];
            let loss = first.linear(&tracked[2], None)?.mul(0.5)?.mul(&x)?.sum()?.add(second.square()?.sum()?)?;
            let gradients = loss.backward()?;
            tracked.iter().map(|own| gradients.of(own).cloned()).chain([first, second, loss].map(Ok)).collect()
        };
        let step = |is_on| Step::new(|[]| body()).pass(Pass::LowRank, is_on).pass(Pass::Fuse, false).pass(Pass::FuseReductions, false);
        let count = |is_on, wanted: &str| step(is_on).listing(NO_INPUTS).map(|listing| listing.matches(wanted).count());
        assert_eq!([count(false, "= matmul(")?, count(true, "= matmul(")?], [7, 5]);
        assert_eq!(count(false, "1100, 1000] = mul(")? - count(true, "1100, 1000] = mul(")?, 2);
        assert_near(&step(true).run(NO_INPUTS)?, &step(true).execution(Execution::Eager).run(NO_INPUTS)?, 0.01)?;
    }
}

#[test]
fn a_large_block_gets_one_launch_for_each_shared_operand_by_the_model_alone() {
    on_cpu(|_| {
        for (rank, expected) in [(0, 12), (16, 30)] {
            let block = Block::new([2048, 1024], rank)?;
            let names = names(&mut with_all_passes(Step::new(|[]| block.gradients(false))))?;
            let matmuls = Vec::from_iter(names.iter().filter(|name| name.starts_with("matmul")));
            assert_eq!(matmuls.len(), expected, "{names:?}");
            assert!(matmuls.iter().any(|name| name.contains("rotary")), "{names:?}");
            assert!(!names.iter().any(|name| name.starts_with("silu")), "{names:?}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc() {
    on_cpu(|_| {
        for seed in 0..8 {
            let (tiling, body) = random_case(seed)?;
            forced(tiling, body).compile_for(NO_INPUTS, 90)?;
        }
        let block = Block::new([100, 128], 16)?;
        Ok(forced([3, 256, 2], || block.gradients(false)).compile_for(NO_INPUTS, 90)?)
    });
}
