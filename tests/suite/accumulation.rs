//! However a batch is cut, into accumulated parts or over ranks, the update has the whole batch's gradient.

use std::ops::Range;

use hotloop::optim::Optimizer;
use hotloop::parallel::rank;
use hotloop::{
    CrossEntropy, DType, Device, Execution, Gradients, Param, Params, Precision, Result, Sgd, Step, Switch,
    Tensor, Worker,
};

use crate::parallel::{Spy, threads};
use crate::support::check::{assert_close, assert_values};
use crate::support::reference::{Array, Numbers};
use crate::support::{Outcome, assert_fails};

const ROWS: usize = 9;
const WIDTH: usize = 4;

/// What the terms of a loss are made from, for some rows.
struct Pieces {
    /// `[rows, WIDTH]` each: the outputs of two models, and a mask.
    output: Tensor,
    other: Tensor,
    mask: Tensor,
    /// A third of them are -1.
    labels: Tensor,
    weight: Tensor,
    table: Tensor,
    /// A learned scalar.
    gain: Tensor,
}

type Term = fn(&Pieces) -> Result<Tensor>;

/// Ways in which people average over a batch.
const MEANS: &[Term] = &[
    |p| p.output.square()?.mean(),
    |p| p.output.square()?.mean_over(1)?.mean(),
    |p| p.output.square()?.mean_over(0)?.mean(),
    |p| p.output.square()?.mean_over(0)?.sum(),
    |p| p.output.square()?.sum_over(1)?.mean()?.mean(),
    |p| p.other.t()?.abs()?.mean_keepdim(1)?.mul(0.5)?.mean_keepdim(0)?.reshape([]),
    |p| p.output.mean_over(1)?.tanh()?.mean(),
    |p| p.output.sin()?.mean_over(1)?.add(p.other.cos()?.sum_over(1)?)?.mean(),
    |p| p.other.mean_squared_error(&p.mask.cast(DType::F32)?),
    |p| p.output.cross_entropy(&p.labels.abs()?),
    |p| CrossEntropy::new().ignore(-1).mean(&p.output, &p.labels),
    |p| CrossEntropy::new().ignore(-1).each(&p.other, &p.labels)?.sum()?.div(p.labels.ne(-1)?.sum()?),
    |p| p.output.square()?.mul(&p.mask)?.sum()?.div(p.mask.sum()?),
    |p| p.mask.select(p.other.exp()?, 0.0)?.sum()?.div(p.mask.sum()?.maximum(1)?.cast(DType::F32)?),
    |p| {
        p.output
            .sin()?
            .mul(&p.mask)?
            .sum_over(1)?
            .sum()?
            .mul(p.mask.cast(DType::F32)?.sum()?.clamp(1.0, 1e9)?.recip()?)
    },
    |p| p.output.cos()?.mul(p.mask.div(p.mask.sum()?)?)?.sum(),
    |p| p.output.cos()?.mul(&p.mask)?.mean()?.div(p.mask.mean()?),
    |p| p.other.square()?.mul(&p.mask)?.sum_over(1)?.div(p.mask.sum_over(1)?.maximum(1)?)?.mean(),
    |p| p.output.square()?.sum()?.div(Tensor::full([], p.labels.len(), DType::F32)?),
    |p| p.output.square()?.sum_over(1)?.add(p.weight.square()?.mean()?)?.mean(),
    |p| p.table.gather_rows(&p.labels.abs()?)?.square()?.mean(),
    |p| p.other.cross_entropy(&p.labels.abs()?)?.div(Tensor::full([], -4.0, DType::F32)?),
    |p| p.output.sin()?.mul(p.mask.div(p.mask.sum()?)?.mul(0.25)?)?.sum(),
    |p| {
        let masked = p.table.mul(Tensor::arange(WIDTH, DType::F32)?.gt(0)?)?;
        p.output.detach().matmul(&masked)?.square()?.mean()?.add(masked.square()?.sum()?)
    },
    |p| p.gain.exp()?.mul(p.other.square()?.mul(&p.mask)?.sum()?.div(p.mask.sum()?)?),
    |p| {
        let columns = (0..WIDTH).map(|column| p.output.index(1, column)?.square()?.mean());
        Tensor::stack(&columns.collect::<Result<Vec<_>>>()?, 0)?.mean()
    },
];

const PENALTIES: &[Term] = &[
    |p| p.weight.square()?.mean(),
    |p| p.weight.square()?.sum()?.sqrt(),
    |p| p.table.abs()?.sum(),
    |p| p.weight.matmul(&Tensor::ones([WIDTH, 2], DType::F32)?)?.square()?.mean(),
    |p| p.weight.sub(Tensor::ones([WIDTH], DType::F32)?)?.square()?.mean(),
    |p| p.table.sub(Tensor::ones([WIDTH], DType::F32)?)?.square()?.sum(),
];

/// Losses that do not show what they average over, each with what a mean of three equal parts is of the whole.
const HIDDEN: &[(Term, f64)] = &[
    (|p| p.output.square()?.sum(), 1.0 / 3.0),
    (|p| p.output.square()?.sum()?.div(p.labels.len()), 1.0),
    (|p| p.output.square()?.mean_over(1)?.sum(), 1.0 / 3.0),
    (|p| p.output.square()?.sum_over(0)?.mean(), 1.0 / 3.0),
    (|p| p.output.flatten(0)?.unsqueeze(0)?.matmul(&p.other.flatten(0)?.unsqueeze(1)?), 1.0 / 3.0),
    (|p| p.table.gather_rows(&p.labels.abs()?)?.sum()?.add(p.weight.sum()?.mul(0.0)?), 1.0 / 3.0),
    (|p| p.other.mean()?.mul(0.0)?.add(p.output.square()?.sum()?), 1.0 / 3.0),
    (
        |p| {
            let rows = (0..p.labels.len()).map(|row| p.output.index(0, row)?.square()?.mean());
            rows.collect::<Result<Vec<_>>>()?
                .iter()
                .try_fold(p.gain.mul(0.0)?, |sum, row| sum.add(row))?
                .div(p.labels.len())
        },
        1.0,
    ),
];

struct Problem {
    params: Params,
    each: [Param; 4],
    batch: [Tensor; 3],
    terms: Vec<Term>,
}

impl Problem {
    fn new(seed: u64, terms: &[Term]) -> Result<Problem> {
        let (params, mut numbers) = (Params::new(Precision::F32), Numbers(seed));
        for (name, shape) in
            [("first", &[3, WIDTH][..]), ("second", &[3, WIDTH]), ("table", &[WIDTH, WIDTH]), ("gain", &[])]
        {
            params.param(name, || numbers.array(shape).mul(0.5)?.tensor(DType::F32))?;
        }
        let inputs = numbers.array(&[ROWS, 3]).tensor(DType::F32)?;
        // Some rows have nothing that counts.
        let mask = Array::from_fn(&[ROWS, WIDTH], |index| {
            f64::from(index[0] == 4 || index[0] % 3 > 0 && numbers.below(2) > 0)
        });
        let labels = Array::from_fn(&[ROWS], |index| {
            if index[0] % 3 == seed as usize % 3 { -1.0 } else { numbers.below(WIDTH) as f64 }
        });
        let batch = [inputs, mask.tensor(DType::Bool)?, labels.tensor(DType::I64)?];
        Ok(Problem { each: params.all().try_into().unwrap(), params, batch, terms: terms.to_vec() })
    }

    fn gradients(&self, [inputs, mask, labels]: [&Tensor; 3]) -> Result<Gradients> {
        let [first, second, table, gain] = &self.each;
        let (weight, table, gain) = (first.value()?, table.value()?, gain.value()?);
        let (output, other) = (inputs.matmul(&weight)?, inputs.matmul(&second.value()?)?);
        let pieces =
            Pieces { output, other, mask: mask.clone(), labels: labels.clone(), weight, table, gain };
        let mut loss = self.terms[0](&pieces)?;
        for (index, term) in self.terms.iter().enumerate().skip(1) {
            loss = if index % 2 == 0 {
                loss.scaled_add(0.5, &term(&pieces)?, 2.0)
            } else {
                loss.sub(term(&pieces)?.mul(0.3)?)
            }?;
        }
        loss.backward()
    }

    fn whole(&self) -> Result<Vec<f64>> {
        let gradients = self.gradients(self.batch.each_ref())?;
        let each = self.each.iter().map(|param| {
            param.gradient(&gradients).map_or_else(|| param.master()?.full_like(0), |own| Ok(own.clone()))
        });
        Ok(each.map(|gradient| Ok(Array::of(&gradient?)?.values)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The gradient that the update gets from `parts`; with `weighted`, each is given its rows as its weight.
    fn in_parts(&self, parts: &[Range<usize>], execution: Execution, weighted: bool) -> Result<Vec<f64>> {
        let (spy, is_last) = (Optimizer::with_rule(&self.params, Spy), Switch::new(false));
        let step = Step::new(|batch: [&Tensor; 3]| {
            let gradients = self.gradients(batch)?;
            let gradients = if weighted { gradients.with_weight(batch[2].len())? } else { gradients };
            if is_last.is_on() { spy.update(gradients) } else { spy.accumulate(gradients) }
        });
        let mut step = step.execution(execution);
        for (index, rows) in parts.iter().enumerate() {
            is_last.set(index + 1 == parts.len());
            let [inputs, mask, labels] = self.batch.each_ref().map(|whole| whole.slice(0, rows.clone()));
            step.run([inputs?, mask?, labels?])?;
        }
        Worker::synchronize()?;
        let each = self
            .each
            .iter()
            .map(|param| spy.state(param, "gradient").or_else(|_| param.master()?.full_like(0)));
        Ok(each.map(|gradient| Ok(Array::of(&gradient?)?.values)).collect::<Result<Vec<_>>>()?.concat())
    }
}

/// The gradient that each rank's update gets, if each takes as many of `parts` as the others.
fn on_ranks(
    device: Device,
    ranks: usize,
    seed: u64,
    terms: &[Term],
    parts: &[Range<usize>],
    execution: Execution,
) -> Result<Vec<Vec<f64>>> {
    let own = |rank: usize| {
        Problem::new(seed, terms)?.in_parts(
            parts.chunks(parts.len() / ranks).nth(rank).unwrap(),
            execution,
            false,
        )
    };
    if ranks == 1 { Ok(vec![own(0)?]) } else { threads(device, ranks).run(|| own(rank())) }
}

fn check_random_losses(device: Device, seeds: Range<u64>) -> Outcome {
    for seed in seeds {
        let mut numbers = Numbers(seed);
        // Each kind of mean comes alone first.
        let (means, penalties) =
            if seed < MEANS.len() as u64 { (0, 0) } else { (numbers.below(3), numbers.below(3)) };
        let mut terms = vec![MEANS[seed as usize % MEANS.len()]];
        for list in [[MEANS].repeat(means), [PENALTIES].repeat(penalties)].concat() {
            terms.insert(numbers.below(terms.len() + 1), list[numbers.below(list.len())]);
        }
        let ranks = 1 + numbers.below(3);
        let count = ranks * (1 + numbers.below(2) + usize::from(ranks == 1));
        let mut ends = Vec::from_iter((1..count).map(|_| numbers.below(ROWS + 1)).chain([0, ROWS]));
        ends.sort_unstable();
        let parts = Vec::from_iter(ends.windows(2).map(|pair| pair[0]..pair[1]));
        let execution = if numbers.below(2) == 0 { Execution::Eager } else { Execution::Replay };
        let context = format!("seed {seed}: {parts:?} on {ranks} ranks, {execution:?}");
        let whole = Problem::new(seed, &terms)?.whole()?;
        assert!(
            whole.iter().all(|value| value.is_finite()) && whole.iter().any(|value| value.abs() > 1e-3),
            "{context}"
        );
        for found in on_ranks(device, ranks, seed, &terms, &parts, execution)
            .map_err(|error| format!("{context}: {error}"))?
        {
            assert_close(&found, &whole, 2e-5, &context);
        }
    }
    Ok(())
}

on_each_device! {
    fn a_mean_of_means_is_weighted_alike_where_a_size_is_1(device) {
        let update = |parts: &[&[f32]]| {
            let params = Params::new(Precision::F32);
            let (w, sgd) = (params.param("w", || Tensor::zeros([], DType::F32))?, Sgd::new(&params).lr(1.0));
            for (index, rows) in parts.iter().enumerate() {
                let x = Tensor::from_slice(rows, [rows.len(), 1])?.broadcast_to([rows.len(), 100])?;
                let gradients = w.value()?.mul(x)?.mean_over(1)?.mean()?.backward()?;
                if index + 1 < parts.len() { sgd.accumulate(gradients) } else { sgd.update(gradients) }?;
            }
            w.master().map(|found| assert_values(&found, &[-2.0]))
        };
        let parts: [&[f32]; 2] = [&[1.0; 3], &[5.0]];
        update(&parts)?;
        threads(device, 2).run(|| update(&[parts[rank()]]))?;
    }

    fn random_losses_and_cuts_give_the_whole_batchs_gradient(device) {
        // On a GPU most of the time goes to compiling.
        check_random_losses(device, if device.is_cuda() { 100..108 } else { 0..400 })?;
    }

    fn a_loss_that_hides_its_weight_averages_equal_parts_and_refuses_others(device) {
        for (index, &(term, share)) in HIDDEN.iter().enumerate().take(if device.is_cuda() { 2 } else { HIDDEN.len() }) {
            let (problem, context) = (Problem::new(1, &[term])?, format!("loss {index}"));
            let expected = Vec::from_iter(problem.whole()?.iter().map(|value| value * share));
            for (ranks, execution) in [(1, Execution::Eager), (1, Execution::Replay), (3, Execution::Replay)] {
                assert_close(&on_ranks(device, ranks, 1, &[term], &[0..3, 3..6, 6..9], execution)?[0], &expected, 2e-5, &context);
                assert_fails(on_ranks(device, ranks, 1, &[term], &[0..4, 4..8, 8..9], execution), &["differ in size at step 1", "with_weight", file!()]);
            }
            if share == 1.0 {
                assert_close(&problem.in_parts(&[0..4, 4..8, 8..9], Execution::Replay, true)?, &expected, 2e-5, &context);
            }
        }
    }

    fn samples_and_tasks_of_different_sizes_are_weighted_as_in_the_whole_batch(_) {
        type Loss = fn(Vec<Tensor>, &[Tensor]) -> Result<Tensor>;
        // Each part is some vectors, and its loss is made from the means of w times each.
        let gradient = |parts: [&[&[f32]]; 2], loss: Loss| {
            let params = Params::new(Precision::F32);
            let (w, sgd) = (params.param("w", || Tensor::zeros([], DType::F32))?, Sgd::new(&params).lr(1.0));
            for (index, part) in parts.iter().enumerate() {
                let vectors = part.iter().map(|own| Tensor::from_slice(own, [own.len()])).collect::<Result<Vec<_>>>()?;
                let means = vectors.iter().map(|x| w.value()?.mul(x)?.mean()).collect::<Result<Vec<_>>>()?;
                let gradients = loss(means, &vectors)?.backward()?;
                if index == 0 { sgd.accumulate(gradients) } else { sgd.update(gradients) }?;
            }
            w.master()?.neg()
        };
        let (samples, tasks): (Loss, Loss) = (|means, _| Tensor::stack(&means, 0)?.mean(), |means, _| means[0].add(&means[1]));
        assert_values(&gradient([&[&[1.0], &[1.0; 2]], &[&[5.0; 3], &[5.0; 2]]], samples)?, &[3.0]);
        assert_values(&gradient([&[&[1.0; 2], &[1.0; 2], &[1.0; 2]], &[&[5.0; 2]]], samples)?, &[2.0]);
        assert_values(&gradient([&[&[1.0; 3], &[1.0; 3]], &[&[5.0; 3], &[5.0]]], tasks)?, &[3.0 + 2.0]);
        let padded: Loss = |means, x| means[0].broadcast_to([3])?.sum()?.div(x[0].ne(0)?.sum()?.item::<i64>()?);
        assert_fails(gradient([&[&[1.0; 3]], &[&[5.0, 0.0, 0.0]]], padded), &["differ in size", "with_weight"]);
    }

    fn a_weight_that_is_negative_or_not_finite_is_refused(_) {
        let params = Params::new(Precision::F32);
        let (w, sgd) = (params.param("w", || Tensor::zeros([], DType::F32))?, Sgd::new(&params).lr(1.0));
        for weight in [-1.0, f64::NAN, f64::INFINITY] {
            sgd.accumulate(w.value()?.mul(0.0)?.backward()?.with_weight(weight)?)?;
            assert_fails(sgd.update(w.value()?.mul(1.0)?.backward()?), &["weight of a loss is negative or not finite"]);
        }
        assert_values(&w.master()?, &[0.0]);
    }
}

#[test]
fn a_loss_whose_terms_cannot_be_weighted_apart_says_so() -> Outcome {
    let many: Term =
        |p| (0..9).try_fold(p.gain.clone(), |sum, _| sum.add(p.output.sum()?.div(p.mask.sum()?)?));
    let scaled: Term = |p| p.output.mean()?.add(p.other.sum()?.div(p.mask.sum()?)?)?.mul(&p.gain);
    for term in [many, scaled] {
        let problem = Problem::new(1, &[term])?;
        assert_fails(
            problem.in_parts(&[0..5, 5..9], Execution::Eager, false),
            &["cannot be weighted", "with_weight"],
        );
        assert_close(
            &problem.in_parts(std::slice::from_ref(&(0..9)), Execution::Eager, false)?,
            &problem.whole()?,
            0.0,
            "whole",
        );
    }
    Ok(())
}
