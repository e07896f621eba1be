//! The step's passes: what they make of a list, and that any program keeps its meaning.

use hotloop::models::Mlp;
use hotloop::{AdamW, DType, Execution, Generator, Params, Precision, Result, State, Step, Tensor, Worker};

use crate::support::check::assert_close;
use crate::support::reference::{Array, Numbers};
use crate::support::{Outcome, on_cpu};

/// The operations' names in a listing.
fn names(listing: &str) -> Vec<&str> {
    listing.lines().filter_map(|line| Some(line.split_once(" = ")?.1.split_once('(')?.0)).collect()
}

#[test]
fn dead_work_goes_and_a_chain_becomes_one_operation() {
    on_cpu(|_| {
        let mut step = Step::new(|[x]| {
            x.softmax(0)?;
            x.exp()?.t()?.add(1.0)?.slice(0, 1..)?.cast(DType::BF16)?.sum_over(1)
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

/// A program of views, broadcasts, products, random numbers, gradients and assignments, chosen by `seed`.
fn random_program(seed: u64, x: &Tensor, states: &[State; 2]) -> Result<Vec<Tensor>> {
    let mut numbers = Numbers(seed);
    let x = x.tracked()?;
    let mut values = vec![x.clone(), states[0].get()?];
    for _ in 0..14 {
        let [a, b] = [0; 2].map(|_| values[values.len() - 1 - numbers.below(values.len().min(4))].clone());
        let (axis, position, state) = (numbers.below(2), numbers.below(4), &states[numbers.below(2)]);
        values.push(match numbers.below(14) {
            0 => a.add(b)?,
            1 => a.mul(b.tanh()?)?,
            2 => a.t()?,
            3 => a.t()?.reshape([2, 8])?.t()?.reshape([4, 4])?,
            4 => a.slice(axis, position..=position)?.broadcast_to([4, 4])?,
            5 => a.sub(b.mean_keepdim(axis)?)?,
            6 => a.matmul(&b.sin()?)?.add(b)?.relu()?,
            7 => a.with_slice(axis, position / 2, &b.slice_by(axis, .., 2)?)?,
            8 => a.softmax(axis)?,
            9 => a.dropout(0.3)?,
            10 => Tensor::concat(&[a, b], axis)?.cos()?.slice(axis, position..position + 4)?,
            11 => state.get()?,
            _ => {
                state.assign(&a)?;
                b
            }
        });
    }
    let last = values.split_off(values.len() - 3);
    let gradients = Tensor::stack(&last, 0)?.add(&x)?.sin()?.sum()?.backward()?;
    Ok([last, vec![gradients.of(&x)?.clone()]].concat())
}

fn outcome(seed: u64, execution: Execution) -> Outcome<Vec<f64>> {
    let mut numbers = Numbers(seed);
    let mut input = || numbers.array(&[4, 4]).tensor(DType::F32);
    let states = [State::new(&input()?)?, State::new(&input()?.t()?)?];
    let mut step = Step::new(|[x]| random_program(seed, x, &states)).execution(execution);
    Worker::set_generator(Generator::new(seed));
    let results =
        [step.run([input()?])?, step.run([input()?])?, vec![states[0].get()?, states[1].get()?]].concat();
    Ok(Array::of(&Tensor::stack(&results, 0)?)?.values)
}

on_each_device! {
    fn random_programs_replay_as_they_run_eagerly(device) {
        // Each new program costs a GPU several compilations.
        for seed in 0..if device.is_cuda() { 25 } else { 1000 } {
            assert_close(&outcome(seed, Execution::Replay)?, &outcome(seed, Execution::Eager)?, 1e-4, &format!("seed {seed}"));
        }
    }
}
