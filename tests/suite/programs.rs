//! Random programs mean the same compiled as they do run eagerly.

use hotloop::{
    Attention, ConvOptions, DType, Execution, Generator, Result, State, Step, Tensor, Worker, checkpoint,
};

use crate::support::Outcome;
use crate::support::check::{assert_close, assert_same_bits, with_all_passes, with_exact_passes};
use crate::support::reference::{Array, Inputs, Numbers};

/// The sides of the square values: ragged and whole pieces, within a warp and across several.
const SIDES: [usize; 8] = [4, 4, 6, 8, 12, 20, 36, 200];

/// A random program, as it grows: views, broadcasts, reductions, matmuls, convolutions, attention, random numbers,
/// checkpoints and assignments.
struct Program<'a> {
    numbers: Numbers,
    values: Vec<Tensor>,
    states: &'a [State; 2],
    tokens: &'a Tensor,
    /// Tied: the embedding, the LM head, and any layers between.
    table: Tensor,
    /// Of all convolutions.
    filters: Tensor,
}

impl Program<'_> {
    fn grow(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let value = self.next_value()?.cast(self.table.dtype())?;
            self.values.push(value);
        }
        Ok(())
    }

    fn next_value(&mut self) -> Result<Tensor> {
        let Program { numbers, values, states, tokens, table, filters } = self;
        let [a, b] = [0; 2].map(|_| values[values.len() - 1 - numbers.below(values.len().min(4))].clone());
        let (side, half) = (a.size(0)?, a.size(0)? / 2);
        let (axis, position, state) = (numbers.below(2), numbers.below(side), &states[numbers.below(2)]);
        match numbers.below(26) {
            0 => a.add(b),
            1 => a.mul(b.tanh()?),
            2 => a.t(),
            3 => a.t()?.reshape([2, side * half])?.t()?.reshape([side, side]),
            4 => a.slice(axis, position..=position)?.broadcast_to([side, side]),
            5 => a.sub(b.mean_keepdim(axis)?),
            6 => a.matmul(&b.sin()?.div(half as f64)?)?.add(b)?.silu(),
            7 => a.with_slice(axis, position / 2, &b.slice_by(axis, .., 2)?),
            8 => a.softmax(axis),
            9 => a.dropout(0.3),
            10 => Tensor::concat(&[a, b], axis)?.cos()?.slice(axis, position..position + side),
            11 => a.mul(a.square()?.mean_keepdim(axis)?.add(0.5)?.rsqrt()?)?.mul(b.index(0, position)?),
            12 => a.layer_norm(Some(&b.index(axis, position)?), Some(&a.index(0, 0)?), 0.5),
            13 => Tensor::concat(&[a.slice(axis, half..)?.neg()?, b.slice(axis, ..half)?], axis),
            14 => a.add(a.mul(&b)?.sum_keepdim(axis)?.div(side as f64)?),
            15 => a.sub(b.detach().max_keepdim(axis)?)?.sigmoid(),
            16 => a.reshape([2, half, side])?.mul(b.slice(0, ..half)?.cos()?)?.reshape([side, side]),
            17 => a.add(table.gather_rows(tokens)?),
            18 => a.linear(table, Some(&b.index(axis, position)?))?.gelu_tanh(),
            19 => {
                let (images, bias) =
                    (a.reshape([1, 4, half, half])?, b.index(axis, position)?.slice(0, ..4)?);
                images.conv2d(filters, Some(&bias), ConvOptions::new().padding(1))?.reshape([side, side])
            }
            20 => {
                let heads = |rows: Tensor| rows.reshape([1, side, 2, half])?.transpose(1, 2);
                let [q, k, v] = [heads(a.sin()?)?, heads(b.tanh()?)?, heads(a)?];
                Attention::new().causal(axis == 0).forward(&q, &k, &v)?.transpose(1, 2)?.reshape([side, side])
            }
            // Later values may read those inside it too.
            21 | 22 => checkpoint(|| self.grow(2).and_then(|()| self.next_value())),
            23 => state.get(),
            _ => state.assign(&a).map(|()| b),
        }
    }
}

/// The last values of the program that `seed` chooses, its loss, and its gradients.
fn random_program(
    seed: u64,
    [x, table, filters, tokens]: [&Tensor; 4],
    states: &[State; 2],
) -> Result<Vec<Tensor>> {
    let (x, table, filters) = (x.tracked()?, table.tracked()?, filters.tracked()?);
    let values = vec![x.clone(), states[0].get()?];
    let mut program = Program { numbers: Numbers(seed), values, states, tokens, table, filters };
    program.grow(14)?;
    let Program { mut values, table, filters, .. } = program;
    let last = values.split_off(values.len() - 3);
    let head = last[2].linear(&table, None)?.cross_entropy(tokens)?;
    let loss = Tensor::stack(&last, 0)?.add(&x)?.sin()?.sum()?.add(&head)?.add(filters.square()?.sum()?)?;
    let gradients = loss.backward()?;
    let each = [&x, &table, &filters].map(|input| gradients.of(input).cloned());
    last.into_iter().chain([head]).map(Ok).chain(each).collect()
}

type Compiled<'a> = Step<'a, 4, Vec<Tensor>>;

/// The results of two runs, and then the states.
fn outcome(seed: u64, side: usize, dtype: DType, how: fn(Compiled) -> Compiled) -> Outcome<Vec<Tensor>> {
    let mut numbers = Numbers(seed);
    let mut draw = |shape: &[usize], divisor: f64| numbers.array(shape).div(divisor)?.tensor(dtype);
    let (table, filters) = (draw(&[side, side], (side as f64).sqrt())?, draw(&[4, 4, 3, 3], 8.0)?);
    let (tokens, mut input) = (table.integers(&[side], side)?, || draw(&[side, side], 1.0));
    let states = [State::new(&input()?)?, State::new(&input()?.t()?)?];
    let mut step = how(Step::new(|inputs| random_program(seed, inputs, &states)));
    Worker::set_generator(Generator::new(seed));
    let mut run = || step.run([&input()?, &table, &filters, &tokens]);
    Ok([run()?, run()?, vec![states[0].get()?, states[1].get()?]].concat())
}

fn values(tensors: &[Tensor]) -> Result<Vec<f64>> {
    Ok(tensors.iter().map(|tensor| Ok(Array::of(tensor)?.values)).collect::<Result<Vec<_>>>()?.concat())
}

/// Checks every fourth seed from `first` on, so that four tests share the time.
fn check(first: u64, on_gpu: bool) -> Outcome {
    // Each new program costs a GPU several compilations, and a large one costs a CPU time.
    let (end, sides) = if on_gpu { (24, &SIDES[..]) } else { (600, &SIDES[..6]) };
    for seed in (first..end).step_by(4) {
        let side = sides[(seed + seed / 4) as usize % sides.len()];
        for dtype in [DType::F32, DType::Bf16] {
            let (run, context) = (|how| outcome(seed, side, dtype, how), format!("seed {seed} in {dtype}"));
            let expected = run(|step| step.execution(Execution::Eager))?;
            assert_same_bits(&run(with_exact_passes)?, &expected, &context);
            // In bf16 a program magnifies one rounding too much for any bound. A GPU has all passes by default.
            if dtype == DType::F32 {
                let expected = values(&expected)?;
                assert_close(&values(&run(with_all_passes)?)?, &expected, 1e-4, &context);
                if !on_gpu {
                    assert_close(&values(&run(|step| step)?)?, &expected, 1e-4, &context);
                }
            }
        }
    }
    Ok(())
}

/// On a CPU device of its own, since a limit holds for all of a device's threads.
#[test]
fn fitting_into_less_memory_changes_no_bit() {
    crate::support::on_cpu(|device| {
        let mut fitted = 0;
        for seed in 0..60 {
            device.set_memory_limit(None)?;
            device.reset_peak_memory()?;
            let expected = values(&outcome(seed, 36, DType::F32, with_all_passes)?)?;
            device.set_memory_limit(Some(device.memory()?.peak / 10 * 9))?;
            match outcome(seed, 36, DType::F32, with_all_passes) {
                Ok(found) => {
                    device.set_memory_limit(None)?;
                    assert!(values(&found)? == expected, "seed {seed}");
                    fitted += 1;
                }
                Err(error) => assert!(error.to_string().contains("out of memory"), "{error}"),
            }
        }
        assert!(fitted >= 20, "only {fitted} fitted");
        Ok(())
    });
}

on_each_device! {
    fn first_quarter(device) { check(0, device.is_cuda())?; }
    fn second_quarter(device) { check(1, device.is_cuda())?; }
    fn third_quarter(device) { check(2, device.is_cuda())?; }
    fn last_quarter(device) { check(3, device.is_cuda())?; }
}
