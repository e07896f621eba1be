//! The step's passes: what each makes of a list, and that training is the same without it.

use hotloop::models::{Cnn, Gpt, GptConfig, Mlp};
use hotloop::{
    AdamW, Attention, CrossEntropy, DType, Execution, Params, Pass, Precision, Result, Sgd, Step, Tensor,
    Worker,
};

use crate::support::check::{
    ARCHITECTURES, assert_close, assert_near, assert_same_bits, with_all_passes, with_exact_passes,
};
use crate::support::reference::Array;
use crate::support::{Outcome, assert_fails, on_cpu};

/// The operations' names in a listing.
fn names(listing: &str) -> Vec<&str> {
    listing.lines().filter_map(|line| Some(line.split_once(" = ")?.1.split_once('(')?.0)).collect()
}

#[test]
fn dead_work_goes_and_a_chain_becomes_one_operation() {
    on_cpu(|_| {
        let mut step = Step::new(|[x]| {
            x.softmax(0)?;
            x.exp()?.t()?.add(1.0)?.slice(0, 1..)?.cast(DType::Bf16)?.sum_over(1)
        });
        assert_eq!(names(&step.listing([Tensor::ones([3, 4], DType::F32)?])?), ["sum"]);
        Ok(())
    });
}

#[test]
fn a_perceptrons_step_has_epilogues_and_one_update() {
    on_cpu(|_| {
        let params = Params::new(Precision::Bf16);
        let (mlp, adamw) = (Mlp::new(params.clone(), &[6, 8, 3])?, AdamW::new(&params));
        let mut step =
            Step::new(|[x, labels]| adamw.update(mlp.forward(x)?.cross_entropy(labels)?.backward()?));
        let listing = step.listing([Tensor::ones([4, 6], DType::F32)?, Tensor::ones([4], DType::I64)?])?;
        assert_eq!(names(&listing)[..4], ["cast", "matmul", "matmul", "cross_entropy"], "{listing}");
        assert_eq!(
            names(&listing).iter().filter(|name| ["adamw", "copy"].contains(name)).count(),
            1,
            "{listing}"
        );
        assert!(listing.contains("# Backward layers.0"), "{listing}");
        Ok(())
    });
}

/// Filters of several sizes, which other code owns in PyTorch's layout; their bf16 forms with the channels last; and the
/// gradients, which return to that layout.
fn adopted_filters(body: impl FnOnce(Step<'_, 1, Vec<Tensor>>, &Tensor, &Params) -> Outcome) -> Outcome {
    Worker::set_generator(hotloop::Generator::new(1));
    let params = Params::new(Precision::Bf16);
    let (channels, mut layers) = ([3, 5, 64, 9, 2, 7], Vec::new());
    for (index, &[inputs, outputs]) in channels.array_windows().enumerate() {
        let adopt = |name: &str, shape: &[usize]| {
            params.at(index).adopt(name, hotloop::State::new(&Tensor::normal(shape, 0.0, 0.1)?)?)
        };
        layers.push([
            adopt("weight", &[outputs, inputs, 3, 1 + index % 3])?,
            adopt("scale", &[outputs, 1, 1])?,
        ]);
    }
    let sgd = Sgd::new(&params).lr(0.1);
    let step = Step::new(|[x]| {
        let layer = |x: Tensor, [weight, _]: &[hotloop::Param; 2]| {
            x.conv2d(&weight.value()?, None, hotloop::ConvOptions::new().padding(1))
        };
        let loss = layers.iter().try_fold(x.clone(), layer)?.square()?.mean()?;
        sgd.update(loss.backward()?)?;
        layers.iter().map(|[_, scale]| scale.value()).chain([Ok(loss)]).collect()
    });
    body(step, &Tensor::normal([2, 3, 6, 6], 0.0, 1.0)?.cast(DType::Bf16)?, &params)
}

on_each_device! {
    fn casts_of_weights_and_of_their_gradients_are_batched(_) {
        let mut runs = Vec::new();
        for is_batched in [true, false] {
            adopted_filters(|step, x, params| {
                let mut step = step.pass(Pass::Copies, is_batched);
                let listing = step.listing([x])?;
                assert_eq!(listing.matches("= casts(").count(), 2 * usize::from(is_batched), "{listing}");
                let results = [step.run([x])?, step.run([x])?].concat();
                let weights = params.all().iter().map(|param| param.master()).collect::<Result<Vec<_>>>()?;
                runs.push([results, weights].concat());
                Ok(())
            })?;
        }
        assert_same_bits(&runs[0], &runs[1], "batched");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_batched_casts() {
    on_cpu(|_| {
        adopted_filters(|mut step, x, _| {
            Ok(ARCHITECTURES.into_iter().try_for_each(|own| step.compile_for([x], own))?)
        })
    });
}

/// The names of the operations that all passes leave of `body`, on inputs of ones.
fn left_of<const N: usize>(
    shapes: [&[usize]; N],
    body: impl FnMut([&Tensor; N]) -> Result<Vec<Tensor>> + Send,
) -> Result<String> {
    let inputs = shapes.iter().map(|shape| Tensor::ones(shape, DType::Bf16)).collect::<Result<Vec<_>>>()?;
    let listing =
        with_all_passes(Step::new(body)).listing(std::array::from_fn::<_, N, _>(|index| &inputs[index]))?;
    Ok(names(&listing).join(" "))
}

#[test]
fn repeated_work_and_a_cast_there_and_back_go() {
    on_cpu(|_| {
        let twice = |[x]: [&Tensor; 1]| {
            let again = x.cast(DType::F32)?.cast(DType::Bf16)?;
            Ok(vec![x.matmul(x)?.matmul(&x.matmul(x)?)?.matmul(&again)?])
        };
        assert_eq!(left_of([&[16, 16]], twice)?, "matmul matmul matmul");
        Ok(())
    });
}

#[test]
fn equal_operations_of_any_family_merge_and_unequal_ones_do_not() {
    on_cpu(|_| {
        type Operation = fn(&Tensor, bool) -> Result<Tensor>;
        let operations: [(&str, Operation); 3] = [
            ("softmax", |x, other| if other { x.log_softmax(1) } else { x.softmax(1) }),
            ("cumsum", |x, other| x.cumsum(usize::from(other))),
            ("attention", |x, other| {
                let x = x.reshape([1, 1, 16, 16])?;
                Attention::new().scale(if other { 0.5 } else { 0.25 }).forward(&x, &x, &x)
            }),
        ];
        for (name, operation) in operations {
            for (differs, expected) in [(false, 1), (true, 2)] {
                let both = |[x]: [&Tensor; 1]| Ok(vec![operation(x, false)?.add(operation(x, differs)?)?]);
                let left = left_of([&[16, 16]], both)?;
                assert_eq!(left.matches(name).count(), expected, "{name}: {left}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_loss_is_fused_when_its_labels_are_shifted_in_the_step() {
    on_cpu(|_| {
        let shifted = |[logits, tokens]: [&Tensor; 2]| {
            let labels = tokens.slice(0, 1..)?.pad(0, [0, 1], -100)?;
            let logits = logits.tracked()?;
            let loss = CrossEntropy::new().ignore(-100).mean(&logits, &labels)?;
            Ok(vec![loss.backward()?.of(&logits)?.clone(), loss])
        };
        let inputs = [Tensor::ones([6, 5], DType::F32)?, Tensor::ones([6], DType::I64)?];
        let explained = Step::new(shifted).explain(inputs)?;
        assert!(explained.contains("after loss"), "{explained}");
        Ok(())
    });
}

#[test]
fn a_norm_in_basic_operations_is_one_kernel_with_its_residual() {
    on_cpu(|_| {
        let norm = |[x, branch, weight]: [&Tensor; 3]| {
            let sum = x.add(branch)?;
            Ok(vec![sum.mul(sum.square()?.mean_keepdim(-1)?.add(1e-5)?.rsqrt()?)?.mul(weight)?, sum])
        };
        assert_eq!(left_of([&[3, 5, 96], &[3, 5, 96], &[96]], norm)?, "add+mean+rsqrt+mul");
        Ok(())
    });
}

#[test]
fn slices_and_their_concatenation_join_the_arithmetic_around_them() {
    on_cpu(|_| {
        let turn = |[x, sin]: [&Tensor; 2]| {
            let x = x.tracked()?;
            let turned =
                Tensor::concat(&[x.slice(-1, 8..)?.neg()?, x.slice(-1, ..8)?], -1)?.mul(sin)?.add(&x)?;
            Ok(vec![turned.softmax(0)?.square()?.sum()?.backward()?.of(&x)?.clone()])
        };
        let left = left_of([&[6, 16], &[16]], turn)?;
        assert!(!left.contains("concat") && !left.contains("paste") && !left.contains("full"), "{left}");
        Ok(())
    });
}

type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
/// Gives a model, its inputs and its labels.
type Build = fn(&Params) -> Result<(Forward, [Tensor; 2])>;

fn labels(shape: &[usize], classes: usize) -> Result<Tensor> {
    Tensor::uniform(shape, 0.0, classes as f64 - 0.01)?.cast(DType::I64)
}

fn mlp(params: &Params) -> Result<(Forward, [Tensor; 2])> {
    let model = Mlp::new(params.clone(), &[300, 500, 400, 5])?;
    Ok((Box::new(move |x| model.forward(x)), [Tensor::normal([9, 300], 0.0, 1.0)?, labels(&[9], 5)?]))
}

fn cnn(params: &Params) -> Result<(Forward, [Tensor; 2])> {
    let model = Cnn::new(params.clone(), &[1, 8, 12], 5)?;
    Ok((Box::new(move |x| model.forward(x)), [Tensor::normal([5, 1, 8, 12], 0.0, 1.0)?, labels(&[5], 5)?]))
}

fn gpt(params: &Params) -> Result<(Forward, [Tensor; 2])> {
    let mut config = GptConfig::MINI;
    (config.vocabulary, config.context, config.layers, config.width, config.heads) = (11, 13, 2, 40, 5);
    let model = Gpt::new(params.clone(), config)?;
    Ok((Box::new(move |x| model.forward(x)), [labels(&[3, 13], 11)?, labels(&[3, 13], 11)?]))
}

/// Runs `action` on a fresh model's training step, which returns the loss and then each gradient.
fn with_step<R>(
    build: Build,
    action: impl FnOnce(Step<'_, 2, Vec<Tensor>>, &[Tensor; 2]) -> Result<R>,
) -> Result<R> {
    with_step_in(Precision::F32, build, action)
}

fn with_step_in<R>(
    precision: Precision,
    build: Build,
    action: impl FnOnce(Step<'_, 2, Vec<Tensor>>, &[Tensor; 2]) -> Result<R>,
) -> Result<R> {
    let _seeded = Worker::on(Worker::device()).seed(3).poison(true).bind()?;
    let params = Params::new(precision);
    let ((forward, batch), sgd) = (build(&params)?, Sgd::new(&params).lr(0.05));
    let step = Step::new(|[inputs, labels]| {
        let loss = forward(inputs)?.cross_entropy(labels)?;
        let gradients = loss.backward()?;
        let each =
            Vec::from_iter(params.all().iter().filter_map(|param| param.gradient(&gradients).cloned()));
        sgd.update(gradients)?;
        Ok([vec![loss], each].concat())
    });
    action(with_all_passes(step), &batch)
}

#[test]
fn the_models_steps_have_the_fused_forms() {
    on_cpu(|_| {
        let count = |build, name: &str| {
            let listing = with_step(build, |mut step, batch| step.listing(batch.each_ref()))?;
            Outcome::Ok(names(&listing).iter().filter(|own| **own == name).count())
        };
        assert_eq!(count(mlp, "relu+sum")?, 2);
        assert_eq!((count(cnn, "relu")?, count(cnn, "max_pool2d_gradient")?), (0, 0));
        // Each norm's gradient, with the residual's and those of the weights and the bias before it.
        assert_eq!((count(gpt, "sum_parts")?, count(gpt, "gelu_tanh+sum")?), (7, 2));
        Ok(())
    });
}

#[test]
fn an_explanation_shows_the_list_after_each_pass_that_is_on() {
    on_cpu(|_| {
        let text = with_step(mlp, |step, batch| step.pass("fuse".parse()?, false).explain(batch.each_ref()))?;
        let titles = text.lines().filter_map(|line| line.strip_prefix("## ")?.split(':').next());
        let expected = [
            "recorded",
            "after loss",
            "after epilogue",
            "after decompose",
            "after fuse-reductions",
            "after in-place",
        ];
        assert_eq!(Vec::from_iter(titles), expected);
        assert_fails("fuze".parse::<Pass>(), &["no pass called \"fuze\"", "fuse, copies"]);
        Ok(())
    });
}

fn values(tensors: &[Tensor]) -> Result<Vec<f64>> {
    Ok(tensors.iter().map(|tensor| Ok(Array::of(tensor)?.values)).collect::<Result<Vec<_>>>()?.concat())
}

on_each_device! {
    fn a_tied_tables_rows_are_added_onto_the_heads_gradient(_) {
        // One index fills many runs of the scatter, and the width of the last is no whole number of vectors.
        for (dtype, width, tolerance) in [(DType::F32, 24, 1e-5), (DType::Bf16, 24, 1e-2), (DType::Bf16, 7, 1e-2)] {
            let (table, ids) = (Tensor::normal([1500, width], 0.0, 0.5)?.cast(dtype)?, labels(&[700], 60)?.maximum(45)?);
            let step = Step::new(|[table, ids]| {
                let table = table.tracked()?;
                let loss = table.gather_rows(ids)?.tanh()?.linear(&table, None)?.cross_entropy(&ids.mul(3)?)?;
                Ok(vec![loss.backward()?.of(&table)?.clone()])
            });
            let mut step = with_all_passes(step);
            let (listing, replayed) = (step.listing([&table, &ids])?, step.run([&table, &ids])?);
            assert!(names(&listing).contains(&"scatter_add") && !names(&listing).contains(&"add"), "{listing}");
            assert_near(&replayed, &step.execution(Execution::Eager).run([&table, &ids])?, tolerance)?;
        }
    }

    fn a_cross_entropys_gradient_takes_the_place_of_its_logits(_) {
        // Several rows in a block, a row in a block, and one in a cluster.
        for (rows, classes, dtype) in [(37, 10, DType::F32), (300, 8200, DType::Bf16), (40, 140_000, DType::Bf16)] {
            let (x, ids) = (Tensor::normal([rows, classes], 0.0, 2.0)?.cast(dtype)?, labels(&[rows], classes)?);
            let step = |is_on| Step::new(|[x, ids]| {
                let logits = x.mul(2)?.tracked()?;
                let loss = CrossEntropy::new().smoothing(0.1).mean(&logits, ids)?;
                Ok(vec![loss.backward()?.of(&logits)?.clone(), loss])
            }).pass(Pass::InPlace, is_on);
            let [mut apart, mut over] = [false, true].map(step);
            assert_same_bits(&over.run([&x, &ids])?, &apart.run([&x, &ids])?, "in place");
            assert!(over.listing([&x, &ids])? != apart.listing([&x, &ids])?);
        }
    }

    fn many_column_sums_are_finished_in_one_launch(_) {
        let x = Tensor::uniform([700, 72], 0.0, 4.0)?.floor()?.cast(DType::F16)?;
        let step = Step::new(|[x]| -> Result<Vec<Tensor>> {
            let types = [DType::F32, DType::Bf16, DType::F16].into_iter().cycle();
            let biases = types.zip(0..11).map(|(dtype, index)| Tensor::zeros([72 - 4 * index], dtype)?.tracked());
            let biases = biases.collect::<Result<Vec<_>>>()?;
            // Each bias's gradient is a column sum of a value that is stored too.
            let (mut loss, mut inputs) = (Tensor::zeros([], DType::F32)?, Vec::new());
            for bias in &biases {
                let own = x.slice(1, ..bias.len())?.cast(bias.dtype())?.tracked()?;
                loss = loss.add(own.add(bias)?.square()?.mul(own.detach())?.mean()?.cast(DType::F32)?)?;
                inputs.push(own);
            }
            let gradients = loss.backward()?;
            biases.iter().chain(&inputs).map(|own| gradients.of(own).cloned()).collect()
        });
        let mut step = with_all_passes(step);
        let (listing, replayed) = (step.listing([&x])?, step.run([&x])?);
        assert_eq!(names(&listing).iter().filter(|name| **name == "sum_parts").count(), 1, "{listing}");
        for (found, expected) in replayed.iter().zip(&step.execution(Execution::Eager).run([&x])?) {
            let tolerance = if found.dtype() == DType::F32 { 1e-5 } else { 8e-3 };
            assert_close(&Array::of(found)?.values, &Array::of(expected)?.values, tolerance, &format!("{found:?}"));
        }
    }

    fn training_is_the_same_without_any_one_pass(device) {
        for build in [mlp as Build, cnn, gpt] {
            let second_step = |without: Option<Pass>, execution| {
                with_step(build, |step, batch| {
                    let mut step = without.into_iter().fold(step, |step, pass| step.pass(pass, false)).execution(execution);
                    step.run(batch.each_ref())?;
                    values(&step.run(batch.each_ref())?)
                })
            };
            let expected = second_step(None, Execution::Eager)?;
            // Each new list costs a GPU several compilations.
            let passes = if device.is_cuda() { &[Pass::FuseReductions, Pass::Streams][..] } else { Pass::ALL };
            for without in passes.iter().copied().map(Some).chain([None]) {
                assert_close(&second_step(without, Execution::Replay)?, &expected, 1e-4, &format!("without {without:?}"));
            }
        }
    }

    fn passes_that_change_no_bit_change_none_in_training(_) {
        for (name, build) in [("mlp", mlp as Build), ("cnn", cnn), ("gpt", gpt)] {
            for precision in [Precision::F32, Precision::Bf16] {
                let [eager, replayed] = [Execution::Eager, Execution::Replay].map(|execution| {
                    with_step_in(precision, build, |step, batch| {
                        let mut step = with_exact_passes(step).execution(execution);
                        Ok([step.run(batch.each_ref())?, step.run(batch.each_ref())?].concat())
                    })
                });
                assert_same_bits(&replayed?, &eager?, &format!("{name} in {precision:?}"));
            }
        }
    }

    fn a_fused_reduction_keeps_its_order(_) {
        let draw = |shape: &[usize], dtype| Tensor::normal(shape, 0.0, 1.0)?.cast(dtype);
        let inputs = [draw(&[600, 600], DType::F32)?, draw(&[600, 600], DType::Bf16)?, draw(&[6], DType::F32)?];
        let step = Step::new(|[wide, narrow, short]| {
            // Once fused, the largest input has another layout, another type, and rows that are no whole vectors.
            let terms = [narrow.mul(wide.t()?)?, narrow.cast(DType::F32)?.exp()?, wide.reshape([60_000, 6])?.mul(short)?];
            terms.iter().map(Tensor::sum).chain([narrow.add(wide.t()?)?.sum_over(0)]).collect::<Result<Vec<_>>>()
        });
        let mut step = with_exact_passes(step);
        let replayed = step.run(inputs.each_ref())?;
        assert_same_bits(&replayed, &step.execution(Execution::Eager).run(inputs.each_ref())?, "sums");
    }

    fn a_matmul_makes_its_gelu_and_stores_the_pre_activation(_) {
        // The last has too ragged a width for one launch on a GPU.
        for (dtype, [rows, inputs, width], biased) in
            [(DType::Bf16, [300, 64, 256], true), (DType::F16, [70, 40, 72], false), (DType::Bf16, [33, 24, 50], true)]
        {
            let draw = |shape: &[usize]| Tensor::normal(shape, 0.0, 0.5)?.cast(dtype);
            let operands = [draw(&[rows, inputs])?, draw(&[width, inputs])?, draw(&[width])?, draw(&[24, width])?];
            let step = || Step::new(|[x, weight, bias, next]| {
                let weight = weight.tracked()?;
                let hidden = x.linear(&weight, biased.then_some(bias))?.gelu_tanh()?;
                let gradients = hidden.linear(next, None)?.square()?.sum()?.backward()?;
                Ok(vec![hidden, gradients.of(&weight)?.clone()])
            });
            let listing = step().listing(operands.each_ref())?;
            assert_eq!(names(&listing).iter().filter(|name| name.contains("gelu")).count(), 1, "{listing}");
            let eager = step().execution(Execution::Eager).run(operands.each_ref())?;
            for (found, expected) in step().run(operands.each_ref())?.iter().zip(&eager) {
                assert_close(&Array::of(found)?.values, &Array::of(expected)?.values, 1e-2, &format!("{found:?}"));
            }
        }
    }

    fn sums_of_many_or_few_long_rows_are_exact(_) {
        for [rows, width] in [[4099, 1048], [3, 40_000]] {
            let x = Tensor::uniform([rows, width], 0.0, 4.0)?.cast(DType::I64)?.cast(DType::Bf16)?;
            let sums = |execution| {
                let step = Step::new(|[x]| Ok(vec![x.sum_over(0)?, x.square()?.sum_over(0)?, x.add(1.0)?.softmax(1)?.gt(0.0)?.cast(DType::F32)?.sum_over(0)?]));
                values(&with_all_passes(step).execution(execution).run([&x])?)
            };
            assert_eq!(sums(Execution::Replay)?, sums(Execution::Eager)?);
        }
    }

    fn a_loss_whose_gradient_depends_on_it_is_found_first(_) {
        let (x, labels) = (Tensor::normal([6, 5], 0.0, 1.0)?, labels(&[6], 5)?);
        let gradient = |execution| {
            let step = Step::new(|[x]| {
                let x = x.tracked()?;
                Ok(vec![x.cross_entropy(&labels)?.square()?.backward()?.of(&x)?.clone()])
            });
            values(&step.execution(execution).run([&x])?)
        };
        assert_close(&gradient(Execution::Replay)?, &gradient(Execution::Eager)?, 1e-5, "gradient");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc() {
    on_cpu(|_| {
        for (build, architecture) in
            [mlp as Build, cnn, gpt].into_iter().flat_map(|build| ARCHITECTURES.map(|own| (build, own)))
        {
            with_step(build, |mut step, batch| step.compile_for(batch.each_ref(), architecture))?;
        }
        Ok(())
    });
}
