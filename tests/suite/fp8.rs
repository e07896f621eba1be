//! Matmuls in fp8, against f64 arithmetic on operands that are rounded by a search among all values of the format.

use hotloop::{
    AdamW, BaseStorage, DType, Embedding, Linear, Lora, Modes, Params, Pass, Precision, Result, RmsNorm,
    Step, Tensor, Worker,
};

use crate::support::check::{assert_same_bits, with_all_passes};
use crate::support::reference::{Array, Numbers};
use crate::support::{Outcome, assert_fails, fresh_cpu, has_our_gemm};

/// The bits of the fraction, the least exponent, and the largest value.
type Format = (i32, i32, f64);
const E4M3: Format = (3, -6, 448.0);
const E5M2: Format = (2, -14, 57344.0);

/// With the least power of two as its scale at which nothing is clipped. Ties go to the even code.
fn rounded(tensor: &Tensor, (fraction, least, largest): Format) -> Result<Array> {
    let mut array = Array::of(tensor)?;
    let maximum = array.values.iter().fold(0.0f64, |most, own| most.max(own.abs()));
    let scale = 2f64.powf((maximum / largest).log2().ceil().max(-126.0));
    let level =
        |code: i32| match (code >> fraction, f64::from(code % (1 << fraction)) / f64::from(1 << fraction)) {
            (0, part) => part * 2f64.powi(least),
            (exponent, part) => (1.0 + part) * 2f64.powi(least + exponent - 1),
        };
    let levels = Vec::from_iter((0..128).map(level).filter(|&own| own <= largest));
    for value in &mut array.values {
        let above = levels.partition_point(|&own| own < value.abs() / scale).max(1);
        let [down, up] = [value.abs() / scale - levels[above - 1], levels[above] - value.abs() / scale];
        let code = if down < up || down == up && above % 2 == 1 { above - 1 } else { above };
        *value = (levels[code] * scale).copysign(*value);
    }
    Ok(array)
}

/// The norm of the difference, as a share of `expected`'s.
fn error(found: &Tensor, expected: &Array) -> Result<f64> {
    let norm = |array: &Array| array.values.iter().map(|own| own * own).sum::<f64>().sqrt();
    Ok(norm(&Array::of(found)?.sub(expected)?) / norm(expected))
}

fn draw(numbers: &mut Numbers, shape: &[usize], size: f64) -> Result<Tensor> {
    // Cubes have a wide range.
    let values = numbers.array(shape);
    values.mul(&values)?.mul(&values)?.mul(size)?.tensor(DType::Bf16)
}

/// A layer with a residual, and its gradients for the given one.
fn layer<'a>() -> Step<'a, 5, [Tensor; 3]> {
    let step = Step::new(|[x, weight, bias, residual, gradient]| {
        let (x, weight, _modes) = (x.tracked()?, weight.tracked()?, Modes::current().with_fp8(true).enter());
        let y = x.linear(&weight, Some(bias))?.add(residual)?;
        let gradients = y.cast(DType::F32)?.mul(gradient)?.sum()?.backward()?;
        Ok([y, gradients.of(&x)?.clone(), gradients.of(&weight)?.clone()])
    });
    step.force_fp8()
}

fn operands([m, n, k]: [usize; 3], size: f64) -> Result<[Tensor; 5]> {
    let numbers = &mut Numbers(m as u64);
    let (x, weight) = (draw(numbers, &[m, k], size)?, draw(numbers, &[n, k], 0.02 / size)?);
    Ok([x, weight, draw(numbers, &[n], 0.02)?, draw(numbers, &[m, n], 0.02)?, draw(numbers, &[m, n], 1e-6)?])
}

/// A gated pair with LoRA updates and the layer after it, on our GEMM with these multiprocessors, tile width and parts of split-K.
/// Gives each product, and the input's gradient for the given ones of the gate's and the other's.
fn gated<'a>([multiprocessors, width, parts]: [usize; 3]) -> Step<'a, 8, [Tensor; 5]> {
    let step = Step::new(|[x, gate, up, down, first, second, gate_slope, up_slope]| {
        let x = x.tracked()?;
        let in_fp8 = |x: &Tensor, weight| {
            let _modes = Modes::current().with_fp8(true).enter();
            x.linear(weight, None)
        };
        let gate = in_fp8(&x, gate)?.add(x.linear(first, None)?.linear(second, None)?)?;
        let up = in_fp8(&x, up)?;
        let hidden = gate.silu()?.mul(&up)?;
        let y = in_fp8(&hidden, down)?;
        let loss = gate.mul(gate_slope)?.sum()?.add(up.mul(up_slope)?.sum()?)?;
        Ok([loss.backward()?.of(&x)?.clone(), gate, up, hidden, y])
    });
    with_all_passes(step).force_fp8().force_gemm(multiprocessors, Some([width, parts]))
}

/// A gated pair, perhaps a residual and a norm, and a layer. Gives that layer's input and its weight's gradient, the first input's, and the result.
fn gated_backward<'a>(has_norm: bool) -> Step<'a, 4, [Tensor; 4]> {
    let step = Step::new(move |[x, gate, up, down]| {
        let (x, down, _modes) = (x.tracked()?, down.tracked()?, Modes::current().with_fp8(true).enter());
        let hidden = x.linear(gate, None)?.gelu()?.mul(x.linear(up, None)?)?;
        let vectors = [up.index(1, 0)?, gate.index(1, 0)?];
        let hidden = if has_norm {
            hidden.add(x.linear(gate, None)?.tanh()?.detach())?.layer_norm(
                Some(&vectors[0]),
                Some(&vectors[1]),
                1e-5,
            )?
        } else {
            hidden
        };
        let y = hidden.linear(&down, None)?;
        let gradients = y.mul(x.detach())?.sum()?.backward()?;
        Ok([hidden, gradients.of(&down)?.clone(), gradients.of(&x)?.clone(), y])
    });
    with_all_passes(step).force_fp8().force_gemm(3, None)
}

/// The inputs of [`gated`], whose two slopes have these sizes.
fn gated_operands([m, n, k]: [usize; 3], slopes: [f64; 2]) -> Result<[Tensor; 8]> {
    let numbers = &mut Numbers(n as u64);
    let shapes = [[m, k], [n, k], [n, k], [k, n], [16, k], [n, 16], [m, n], [m, n]];
    let sizes = [1.0, 0.3, 40.0, 1e-3, 0.3, 0.5, slopes[0], slopes[1]];
    let all = shapes.iter().zip(sizes).map(|(shape, size)| draw(numbers, shape, size));
    Ok(all.collect::<Result<Vec<_>>>()?.try_into().unwrap())
}

struct Model {
    params: Params,
    table: Embedding,
    blocks: Vec<(RmsNorm, [Linear; 3])>,
    head: Linear,
}

impl Model {
    fn new(precision: Precision, width: usize, hidden: usize) -> Result<Model> {
        let params = Params::new(precision);
        let block = |own: Params| {
            let layer = |name, inputs, outputs| Linear::without_bias(own.at(name), inputs, outputs);
            let layers =
                [layer("gate", width, hidden)?, layer("up", width, hidden)?, layer("down", hidden, width)?];
            Ok((RmsNorm::new(own.at("norm"), width)?, layers))
        };
        let blocks = (0..2).map(|index| block(params.at(index))).collect::<Result<_>>()?;
        let (table, head) =
            (Embedding::new(params.at("table"), 64, width)?, Linear::new(params.at("head"), width, 64)?);
        Ok(Model { params, table, blocks, head })
    }

    /// Learns a function of the sum of two tokens, which the embeddings alone cannot.
    fn step<'a>(&'a self, adamw: &'a AdamW) -> Step<'a, 1> {
        Step::new(|[tokens]| {
            let [first, second] = [tokens.index(0, 0)?, tokens.index(0, 1)?];
            let x = self.table.forward(&first)?.add(self.table.forward(&second.add(32)?)?)?;
            let x = self.blocks.iter().try_fold(x, |x, (norm, [gate, up, down])| {
                let normed = norm.forward(&x)?;
                x.add(down.forward(&gate.forward(&normed)?.silu()?.mul(up.forward(&normed)?)?)?)
            })?;
            let loss = self.head.forward(&x)?.cross_entropy(&first.add(second)?)?;
            adamw.update(loss.backward()?)?;
            Ok(loss)
        })
    }
}

fn tokens(rows: usize) -> Result<Tensor> {
    Tensor::uniform([2, rows], 0.0, 11.99)?.cast(DType::I64)
}

on_each_device! {
    fn a_layer_and_its_gradients_are_those_of_the_rounded_operands(_) {
        // Whole and ragged tiles; rows that are cut for their maxima; and scales that are far from 1.
        for (sizes, size) in [([128, 256, 128], 1.0), ([48, 144, 272], 1e-12), ([16, 32, 7200], 3e9)] {
            let (inputs, mut step) = (operands(sizes, size)?, layer());
            let [x, weight, bias, residual, gradient] = &inputs;
            let (x, weight, gradient) = (rounded(x, E4M3)?, rounded(weight, E4M3)?, rounded(gradient, E5M2)?);
            let y = x.matmul(&weight.t()?)?.add(Array::of(bias)?)?.add(Array::of(residual)?)?;
            let expected = [y, gradient.matmul(&weight)?, gradient.t()?.matmul(&x)?];
            for (found, expected) in step.run(inputs.each_ref())?.iter().zip(&expected) {
                // Rounding the result to bf16 makes 0.0017 of this. The operands' roundings are 0.03 or more.
                assert!(error(found, expected)? < 0.004, "{sizes:?}: {}", error(found, expected)?);
            }
            let listing = step.listing(inputs.each_ref())?;
            assert_eq!(["= matmul_fp8(", "= to_fp8(", "= matmul(", "= add("].map(|own| listing.matches(own).count()), [3, 3, 0, 0], "{listing}");
        }
    }

    fn our_gemm_adds_products_with_different_scales_and_finds_maxima(_) {
        // Ragged on all sides; parts that start in each pair; scales that are far apart, and those of zeros.
        let cases = [
            ([272, 400, 208], [2, 256, 1], [1e-4, 1e-6]),
            ([144, 528, 400], [132, 128, 4], [1e-9, 1e3]),
            ([304, 272, 528], [5, 192, 2], [1e12, 0.0]),
            ([48, 144, 64], [3, 64, 1], [0.0, 1e-20]),
        ];
        for (sizes, tiling, slopes) in cases {
            let (inputs, mut step) = (gated_operands(sizes, slopes)?, gated(tiling));
            let [x, gate, up, down, first, second, gate_slope, up_slope] = &inputs;
            let found = step.run(inputs.each_ref())?;
            let narrow = |array: Array| Array::of(&array.tensor(DType::Bf16)?);
            let (first, second, codes) = (Array::of(first)?, Array::of(second)?, rounded(x, E4M3)?);
            let (gate, up) = (rounded(gate, E4M3)?, rounded(up, E4M3)?);
            let update = narrow(Array::of(x)?.matmul(&first.t()?)?)?.matmul(&second.t()?)?;
            let through_update = narrow(Array::of(gate_slope)?.matmul(&second)?)?.matmul(&first)?;
            let gradient = rounded(gate_slope, E5M2)?.matmul(&gate)?.add(rounded(up_slope, E5M2)?.matmul(&up)?)?;
            let expected = [
                gradient.add(through_update)?,
                codes.matmul(&gate.t()?)?.add(update)?,
                codes.matmul(&up.t()?)?,
                Array::of(&found[1]).and_then(|own| own.mul(own.sigmoid()?))?.mul(Array::of(&found[2])?)?,
                rounded(&found[3], E4M3)?.matmul(&rounded(down, E4M3)?.t()?)?,
            ];
            for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
                assert!(error(found, expected)? < 0.004, "{sizes:?}, result {at}: {}", error(found, expected)?);
            }
            assert_same_bits(&step.run(inputs.each_ref())?, &found, "again");
            let listing = step.listing(inputs.each_ref())?;
            let launches = [" = matmul_fp8", " = matmul_fp8+mul+amax("].map(|own| listing.matches(own).count());
            assert!(launches == [3, 1] || !has_our_gemm()?, "{listing}");
        }
        let mut inputs = gated_operands([32, 128, 32], [1.0; 2])?;
        inputs[2] = inputs[2].with_slice(0, 100, &Tensor::full([1, 32], f64::NAN, DType::Bf16)?)?;
        let [gradient, .., y] = gated([2, 256, 1]).run(inputs.each_ref())?;
        assert!([gradient, y].iter().all(|own| own.to_vec::<f32>().unwrap().iter().all(|own| own.is_nan())));
    }

    fn an_activations_codes_are_made_again_for_the_weights_gradient(_) {
        let [x, gate, up, down, ..] = gated_operands([272, 400, 208], [1.0; 2])?;
        for mut step in [false, true].map(gated_backward) {
            let [hidden, found, ..] = step.run([&x, &gate, &up, &down])?;
            let error = error(&found, &rounded(&x, E5M2)?.t()?.matmul(&rounded(&hidden, E4M3)?)?)?;
            let listing = step.listing([&x, &gate, &up, &down])?;
            let is_late = |line: &str| line.contains("u8[400, 272] = to_fp8(") && line.contains("Backward");
            assert!(error < 0.004 && listing.lines().any(is_late), "{error} in {listing}");
        }
    }

    fn zeros_stay_zeros_and_what_is_not_finite_is_not_hidden(_) {
        let mut inputs = operands([32, 32, 32], 1.0)?;
        inputs[4] = inputs[4].full_like(0)?;
        assert_eq!(layer().run(inputs.each_ref())?[2].abs()?.max()?.item::<f32>()?, 0.0);
        for bad in [f64::INFINITY, f64::NAN] {
            inputs[0] = inputs[0].with_slice(0, 3, &Tensor::full([1, 32], bad, DType::Bf16)?)?;
            assert!(layer().run(inputs.each_ref())?[0].index(0, 3)?.to_vec::<f32>()?.iter().all(|own| !own.is_finite()));
        }
    }

    fn a_model_learns_as_in_bf16_and_repeats(device) {
        let train = |precision, seed| -> Result<Tensor> {
            let _worker = Worker::on(device).seed(seed).bind()?;
            let model = Model::new(precision, 32, 64)?;
            let adamw = AdamW::new(&model.params).lr(4e-3);
            let mut step = with_all_passes(model.step(&adamw)).force_fp8();
            Tensor::stack(&(0..60).map(|_| step.run([tokens(128)?])).collect::<Result<Vec<_>>>()?, 0)
        };
        // The last losses of one seed move by a tenth with the order of a sum.
        let runs = |precision| Tensor::stack(&(4..8).map(|seed| train(precision, seed)).collect::<Result<Vec<_>>>()?, 0);
        let (narrow, wide) = (runs(Precision::Fp8)?, runs(Precision::Bf16)?);
        let mean = |losses: &Tensor, steps| losses.slice(1, steps)?.mean()?.item::<f32>();
        let (own, usual) = (mean(&narrow, 50..60)?, mean(&wide, 50..60)?);
        assert!(own != usual && own < mean(&wide, 0..1)? / 3.0 && (own / usual - 1.0).abs() < 0.1, "{own} and {usual}");
        assert_same_bits(&[train(Precision::Fp8, 4)?], &[narrow.index(0, 0)?], "again");
    }

    fn codes_from_the_master_weights_are_those_of_their_bf16_copy(device) {
        let train = |reads_first: bool| -> Result<(String, Vec<Tensor>)> {
            let (_worker, params) = (Worker::on(device).seed(1).bind()?, Params::new(Precision::Fp8));
            let (layer, adamw) = (Linear::new(params.clone(), 2048, 2048)?, AdamW::new(&params).lr(1e-2));
            let halve = || layer.weight().assign(&layer.weight().master()?.detach().mul(0.5)?);
            let mut halve = Step::new(|[]: [&Tensor; 0]| halve());
            let mut step = Step::new(|[x]| {
                let (x, y) = x.tracked().and_then(|x| Ok((x.clone(), layer.forward(&x)?)))?;
                let gradients = y.square()?.mean()?.backward()?;
                let slope = gradients.of(&x)?.clone();
                adamw.update(gradients).map(|()| [y, slope])
            })
            .force_fp8();
            if reads_first {
                layer.weight().value()?;
            }
            let (listing, mut all) = (step.listing([Tensor::zeros([4096, 2048], DType::Bf16)?])?, Vec::new());
            for _ in 0..2 {
                all.extend(step.run([Tensor::normal([16, 2048], 0.0, 1.0)?.cast(DType::Bf16)?])?);
                halve.run([] as [&Tensor; 0])?;
            }
            Ok((listing, [all, vec![layer.weight().value()?]].concat()))
        };
        let ((kept, expected), (dropped, found)) = (train(true)?, train(false)?);
        assert_eq!([kept, dropped].map(|own| own.contains("to a state of bf16[2048, 2048]")), [true, false]);
        assert_same_bits(&found, &expected, "with no copy");
    }

    fn an_fp8_base_is_read_as_it_is_stored(_) {
        let numbers = &mut Numbers(5);
        let (x, weight) = (draw(numbers, &[32, 144], 1.0)?, draw(numbers, &[160, 144], 0.1)?);
        let (params, stored) = (Params::new(Precision::Fp8), weight.clone());
        let base = params.starting_from(move |_, _| Ok(stored.clone())).as_base(BaseStorage::Fp8);
        let layer = Lora::new(params.at("layer"), Linear::without_bias(base.at("layer"), 144, 160)?, 8)?;
        let weight = rounded(&weight, E4M3)?;
        assert_eq!(Array::of(&layer.base().weight().value()?)?.values, weight.values);

        let mut step = Step::new(|[x]| {
            let (x, y) = x.tracked().and_then(|x| Ok((x.clone(), layer.forward(&x)?)))?;
            Ok([y.mul(y.detach())?.sum()?.backward()?.of(&x)?.clone(), y])
        })
        .force_fp8();
        let [gradient, y] = step.run([&x])?;
        assert!(error(&y, &rounded(&x, E4M3)?.matmul(&weight.t()?)?)? < 0.004);
        assert!(error(&gradient, &rounded(&y, E5M2)?.matmul(&weight)?)? < 0.004);
        assert!(!step.listing([&x])?.contains("= fp8("), "{}", step.listing([&x])?);
    }
}

#[test]
fn shapes_choose_the_matmuls_and_each_maximum_is_found_where_its_tensor_is_made() -> Outcome {
    let _worker = Worker::on(fresh_cpu()).seed(1).bind()?;
    let listing = |precision, width, hidden, rows, has_gemm| {
        let model = Model::new(precision, width, hidden)?;
        with_all_passes(model.step(&AdamW::new(&model.params)))
            .pass(Pass::Gemm, has_gemm)
            .listing([tokens(rows)?])
    };
    for (precision, width, rows) in [
        (Precision::Bf16, 1536, 16384),
        (Precision::Fp8, 768, 16384),
        (Precision::Fp8, 1536, 512),
        (Precision::Fp8, 1536, 16380),
    ] {
        assert!(
            !listing(precision, width, 2048, rows, true)?.contains("fp8"),
            "{precision}, {width}, {rows}"
        );
    }
    // All but the head's. Only the weights, and the gradient that comes from the head, are read again for their maxima. Our
    // GEMM takes the gate and its partner as one, each way.
    let fused = listing(Precision::Fp8, 1536, 2048, 16384, true)?;
    let counts = ["= matmul_fp8", "= amax(", "= matmul_fp8+mul+amax(", "= matmul_fp8+mul+silu+amax("];
    assert_eq!(counts.map(|own| fused.matches(own).count()), [14, 7, 2, 2], "{fused}");
    let listing = listing(Precision::Fp8, 1536, 2048, 16384, false)?;
    assert_eq!(counts.map(|own| listing.matches(own).count()), [18, 7, 0, 0], "{listing}");
    // SwiGLU stores its product and that one's maxima, and not the gate's activation.
    let stored = listing
        .lines()
        .filter_map(|line| line.split_once(" = mul+amax("))
        .map(|own| own.0.matches('v').count());
    assert_eq!(stored.take(2).collect::<Vec<_>>(), [2, 2], "{listing}");
    Ok(())
}

#[test]
fn a_narrow_layer_runs_in_fp8_only_beside_a_wide_one() -> Outcome {
    let (_worker, params) = (Worker::on(fresh_cpu()).bind()?, Params::new(Precision::Fp8));
    let [wide, narrow, thin] =
        [2048, 512, 64].map(|outputs| Linear::without_bias(params.at(outputs), 2048, outputs));
    let (layers, x) = ([wide?, narrow?, thin?], Tensor::zeros([8192, 2048], DType::Bf16)?);
    for (first, expected) in [(0, 2), (1, 0)] {
        let mut step =
            Step::new(|[x]| layers[first..].iter().map(|own| own.forward(x)).collect::<Result<Vec<_>>>());
        assert_eq!(step.listing([&x])?.matches("= matmul_fp8(").count(), expected);
    }
    Ok(())
}

#[test]
fn a_card_without_fp8_is_refused() -> Outcome {
    let _worker = Worker::on(fresh_cpu()).bind()?;
    assert_fails(
        layer().compile_for(operands([32; 3], 1.0)?, 86),
        &["8.9 or later", "this one has 8.6; use bf16"],
    );
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc() -> Outcome {
    let (_worker, params) = (Worker::on(fresh_cpu()).bind()?, Params::new(Precision::Fp8));
    let base = Linear::without_bias(params.as_base(BaseStorage::Fp8), 32, 32)?;
    let step = Step::new(|[x]| {
        x.tracked().and_then(|x| Ok(base.forward(&x)?.square()?.sum()?.backward()?.of(&x)?.clone()))
    });
    step.force_fp8().compile_for([Tensor::zeros([32, 32], DType::Bf16)?], 89)?;
    let [x, gate, up, down, ..] = gated_operands([272, 400, 208], [1.0; 2])?;
    for mut step in [false, true].map(gated_backward) {
        step.compile_for([&x, &gate, &up, &down], 90)?;
    }
    let wide = Linear::without_bias(params.at("wide"), 2048, 2048)?;
    Step::new(|[x]| wide.forward(x)).compile_for([Tensor::zeros([4096, 2048], DType::Bf16)?], 90)?;
    for tiling in [[2, 256, 1], [5, 192, 2]] {
        gated(tiling).compile_for(gated_operands([272, 400, 208], [1.0; 2])?, 90)?;
    }
    Ok(layer().compile_for(operands([32; 3], 1.0)?, 90)?)
}
