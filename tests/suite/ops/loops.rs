//! The gradients of tensors that a loop uses at every turn: their values, and that their cost is in line with its length.

use hotloop::{DType, Execution, Pass, Result, Step, Tensor, checkpoint};

use crate::support::check::{assert_same_bits, assert_values, both_ways, with_all_passes, with_exact_passes};
use crate::support::on_cpu;

const TURNS: usize = 10;

/// The sum of a term for each turn, each with a factor of its own. It is f32, so that only the terms are rounded.
macro_rules! over_turns {
    (|$turn:ident| $term:expr) => {{
        let term = |$turn: usize| -> Result<_> { $term.cast(DType::F32)?.mul(1.0 - $turn as f64 / 16.0) };
        (1..TURNS).try_fold(term(0)?, |sum, turn| sum.add(&term(turn)?))
    }};
}

// The slices cover the first shape of each once, and leave a part of the second out.
check_op!(each_step, [[3, 10, 8], [2, 13, 5], [0, 10, 2]], |x| over_turns!(|t| x.slice(1, t..t + 1)?));
check_op!(through_other_views, [[10, 3, 4], [12, 2, 6]], |x| over_turns!(|t| x
    .permute([2, 0, 1])?
    .slice(1, t..t + 1)?
    .reshape([2, x.size(2)? / 2, x.size(1)?])?
    .slice(0, 1..2)?));
// The dense layout cannot express this reshape of the transposed one.
check_op!(through_a_reshape_across_axes, [[5, 4]], |x| over_turns!(|t| x
    .t()?
    .reshape([20])?
    .slice(0, 2 * t..2 * t + 2)?));
check_op!(overlapping_windows, [[2, 12, 3], [1, 40, 1]], |x| over_turns!(|t| x.slice(1, t..t + 3)?));
check_op!(uneven_and_repeated_slices, [[23, 3]], |x| over_turns!(|t| x
    .slice_by(0, t * t % 7..t * t % 7 + 2 * (1 + t % 3), 1 + t % 3)?
    .mul(&x.slice(0, t % 2..t % 2 + 1)?)?));
check_op!(half_of_the_chunks, [[10, 6]], |x| over_turns!(|t| x.chunk::<2>(1)?[t % 2].slice(0, t..t + 1)?));
check_op!(slices_beside_the_whole, [[10, 4]], |x| over_turns!(|t| x.slice(0, t..t + 1)?.mul(x)?));
check_op!(
    a_weight_and_its_bias,
    [([10, 16], [24, 16], [24]), ([10, 3], [5, 3], [5])],
    |x, weight, bias| over_turns!(|t| x
        .slice(0, t..t + 1)?
        .broadcast_to([3, x.size(1)?])?
        .linear(weight, Some(bias))?)
);
check_op!(slices_of_a_weight_on_either_side, [([10, 8], [16, 8])], |x, weight| over_turns!(|t| weight
    .slice(0, t % 2 * 8..t % 2 * 8 + 8)?
    .matmul(&x.slice(0, t..t + 1)?.t()?)?
    .add(&x.slice(0, 0..1 + t % 2)?.matmul(&weight.slice(0, 4..12)?)?.sum_keepdim(0)?)?));
check_op!(a_gain_for_columns_and_one_for_rows, [([10, 3, 4], [4], [3, 1])], |x, columns, rows| over_turns!(
    |t| x.slice(0, t..t + 1)?.mul(columns)?.mul(rows)?
));
check_op!(lookups, [[7, 8], [30, 2, 3]], |x| over_turns!(
    |t| x.gather_rows(&x.integers(&[2, 2], 1 + t % 7)?)?
));

type Turn = fn(&Tensor, &Tensor, usize) -> Result<Tensor>;

/// The gradient of `x` in a recurrence whose `turn` gives a `[2, 16]` input from `x`, the ids and the turn's number.
fn recurrence(turn: Turn, turns: usize, [x, weight, ids]: [&Tensor; 3]) -> Result<Vec<Tensor>> {
    let (x, weight, mut state) = (x.tracked()?, weight.tracked()?, Tensor::zeros([2, 16], x.dtype())?);
    for t in 0..turns {
        state = state.linear(&weight, None)?.add(turn(&x, ids, t)?)?.tanh()?;
    }
    let gradients = state.sum()?.backward()?;
    Ok(vec![gradients.of(&x)?.clone(), gradients.of(&weight)?.clone()])
}

fn operands(turns: usize, dtype: DType) -> Result<[Tensor; 3]> {
    let draw = |shape: &[usize]| Tensor::normal(shape, 0.0, 0.25)?.cast(dtype);
    Ok([
        draw(&[2, turns, 16])?,
        draw(&[16, 16])?,
        Tensor::arange(2 * turns, DType::I64)?.reshape([turns, 2])?,
    ])
}

/// The elements that the operations of a listing write.
fn written(listing: &str) -> usize {
    let results = listing.lines().filter_map(|line| Some(line.split_once(" = ")?.0));
    let shapes = results.flat_map(|results| results.split(']')).filter(|part| !part.starts_with(" by"));
    let len = |sizes: &str| sizes.split(", ").map(|size| size.parse().unwrap_or(1)).product::<usize>();
    shapes.filter_map(|shape| Some(len(shape.split_once('[')?.1))).sum()
}

#[test]
fn ten_times_the_turns_write_ten_times_the_elements() {
    let kinds: [(&str, Turn); 8] = [
        ("index", |x, _, t| x.index(1, t)),
        ("slice", |x, _, t| x.slice(1, t..=t)?.squeeze(1)),
        ("windows", |x, _, t| x.slice(1, t.saturating_sub(2)..=t)?.sum_over(1)?.cast(x.dtype())),
        ("both ends", |x, _, t| x.index(1, t)?.add(x.index(1, x.size(1)? - 1 - t)?)),
        ("a new view at each turn", |x, _, t| x.transpose(0, 1)?.flatten(2)?.index(0, t)),
        ("a slice of a slice", |x, _, t| x.slice(1, t..)?.index(1, 0)),
        ("a chunk", |x, _, t| x.chunk::<2>(0)?[t % 2].index(1, t)?.broadcast_to([2, 16])),
        ("rows", |x, ids, t| x.reshape([x.len() / 16, 16])?.gather_rows(&ids.index(0, t)?)),
    ];
    on_cpu(|_| {
        // With no pass, a recording has the operations that eager code runs.
        for ((name, turn), has_passes) in kinds.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            let cost = |turns: usize| -> Result<usize> {
                let step = Step::new(|inputs| recurrence(turn, turns, inputs));
                let mut step = Pass::ALL.iter().fold(step, |step, &pass| step.pass(pass, has_passes));
                Ok(written(&step.listing(operands(turns, DType::Bf16)?)?))
            };
            let (short, long) = (cost(20)?, cost(200)?);
            assert!(
                short > 20 * 32 && long <= 11 * short,
                "{name}, passes: {has_passes}: {short} and {long}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_weight_that_every_turn_uses_gets_one_matmul() {
    on_cpu(|_| {
        let step = Step::new(|inputs| recurrence(|x, _, t| x.index(1, t), 30, inputs));
        let listing = with_all_passes(step).listing(operands(30, DType::Bf16)?)?;
        // Forwards, backwards to each state but the first, and the weight's.
        assert_eq!(listing.matches("= matmul(").count(), 30 + 29 + 1, "{listing}");
        Ok(())
    });
}

on_each_device! {
    fn a_loops_gradients_have_the_same_bits_eagerly_recorded_and_in_checkpoints(_) {
        let inputs = operands(12, DType::Bf16)?;
        let body = |inputs: [&Tensor; 3]| recurrence(|x, _, t| x.index(1, t), 12, inputs);
        let eager = Step::new(body).execution(Execution::Eager).run(inputs.each_ref())?;
        assert_same_bits(&with_exact_passes(Step::new(body)).run(inputs.each_ref())?, &eager, "recorded");
        let kept = Step::new(|inputs| checkpoint(|| body(inputs)));
        assert_same_bits(&with_exact_passes(kept).run(inputs.each_ref())?, &eager, "in a checkpoint");
    }

    fn a_long_chain_of_slices_and_more_terms_than_may_wait_are_summed(_) {
        let x = Tensor::ones([2000], DType::F32)?.tracked()?;
        let (mut rest, mut firsts) = (x.clone(), Vec::new());
        while !rest.is_empty() {
            firsts.push(rest.index(0, 0)?.mul(firsts.len() as f64)?);
            rest = rest.slice(0, 1..)?;
        }
        assert_values(Tensor::stack(&firsts, 0)?.sum()?.backward()?.of(&x)?, &Vec::from_iter((0..2000).map(f64::from)));

        let windows = |[x]: [&Tensor; 1]| {
            let x = x.tracked()?;
            let sums = (0..24).map(|start| x.slice(0, start..start + 3)?.sum()).collect::<Result<Vec<_>>>()?;
            Tensor::stack(&sums, 0)?.sum()?.backward()?.of(&x)?.mean_over(1)
        };
        for found in both_ways([&Tensor::ones([26, 1 << 19], DType::F32)?], windows)? {
            assert_values(&found, &[&[1.0, 2.0][..], &[3.0; 22], &[2.0, 1.0]].concat());
        }
    }
}
