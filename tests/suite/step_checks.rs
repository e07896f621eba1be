//! A step notices that its closure has changed, and keeps the recordings that it needs.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hotloop::{DType, Linear, Params, Precision, Result, Sgd, State, Step, Switch, Tensor, Worker};

use crate::support::check::assert_values;
use crate::support::warnings::with_warnings;
use crate::support::{Outcome, assert_fails};

fn vector(values: &[f32]) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()])
}

on_each_device! {
    fn a_number_that_the_closure_changes_is_named_at_the_second_run(_) {
        let (mut n, x) = (0.0, vector(&[1.0])?);
        let (mut step, line) = (Step::new(|[x]| x.mul((n += 1.5, n).1)), line!());
        assert_values(&step.run([&x])?, &[1.5]);
        assert_fails(step.run([&x]), &["no longer does", "`mul` was 1.5, and is now 3", &format!("{}:{line}", file!())]);
        // The stale recording is gone.
        assert_values(&step.run([&x])?, &[4.5]);
    }

    fn a_rate_that_is_set_inside_the_step_is_named_and_no_weight_moves(_) {
        let (params, mut lr) = (Params::new(Precision::F32), 1.0);
        let (w, sgd) = (params.param("w", || vector(&[0.0]))?, Sgd::new(&params));
        let mut step = Step::new(|[x]| {
            sgd.set_lr(lr)?;
            lr *= 0.1;
            sgd.update(w.value()?.mul(x)?.backward()?)
        });
        step.run([vector(&[1.0])?])?;
        assert_fails(step.run([vector(&[1.0])?]), &["was 1, and is now 0.1", file!()]);
        assert_values(&w.master()?, &[-1.0]);
    }

    fn tensors_and_branches_that_change_are_noticed(_) {
        let (x, factor, state) = (vector(&[1.0])?, AtomicU32::new(2), State::new(&vector(&[2.0])?)?);
        let (rebound, read) = (Mutex::new(vector(&[2.0])?), Mutex::new(state.get()?));
        let mut steps: [(Step<1>, &str); 4] = [
            (Step::new(|[x]| x.mul(&*rebound.lock().unwrap())), "has other values"),
            (Step::new(|[x]| x.mul(&*read.lock().unwrap())), "has other values"),
            (Step::new(|[x]| x.mul(vector(&[factor.load(Relaxed) as f32])?)), "has other values"),
            (Step::new(|[x]| (1..factor.load(Relaxed)).try_fold(x.clone(), |x, _| x.add(&x))), "now also runs `add`"),
        ];
        for _ in 0..3 {
            *rebound.lock().unwrap() = vector(&[2.0])?;
            steps.iter_mut().try_for_each(|(step, _)| step.run([&x]).map(|found| assert_values(&found, &[2.0])))?;
        }
        factor.store(3, Relaxed);
        state.assign(&vector(&[3.0])?)?;
        (*rebound.lock().unwrap(), *read.lock().unwrap()) = (vector(&[3.0])?, state.get()?);
        steps.iter_mut().for_each(|(step, what)| assert_fails(step.run([&x]), &[what, file!()]));
    }

    fn what_a_closure_makes_is_made_once_however_often_it_is_checked(_) {
        let (params, inits) = (Params::new(Precision::Bf16), AtomicU32::new(0));
        let mut step = Step::new(|[x]| {
            let total = State::init(|| x.full_like(inits.fetch_add(1, Relaxed) as i64))?;
            let (zeros, layer) = (State::zeros([1], DType::F32)?, Linear::new(params.at("layer"), 1, 1)?);
            total.assign(&total.get()?.add(x)?.add(zeros.get()?)?)?;
            Ok([total.get()?, layer.forward(x)?.cast(DType::F32)?])
        });
        let first = step.run([vector(&[1.0])?])?[1].to_vec::<f32>()?;
        let generator = Worker::generator();
        for run in 2..10 {
            let [total, output] = step.run([vector(&[1.0])?])?;
            assert_eq!((total.item::<f32>()?, output.to_vec::<f32>()?), (run as f32, first.clone()));
        }
        assert_eq!((inits.load(Relaxed), Worker::generator(), params.all().len()), (1, generator, 2));
    }

    fn a_check_leaves_an_error_for_the_next_read(_) {
        let mut step = Step::new(|[index]| vector(&[5.0])?.gather_rows(index));
        let results = [3i64, 0, 0, 0].map(|index| step.run([Tensor::from_slice(&[index], [1])?]));
        assert_fails(results.into_iter().collect::<Result<Vec<_>>>()?[3].item::<f32>(), &["index 3"]);
    }
}

/// The runs, from 1, in which the closure ran, if `turns` recordings take turns.
fn runs_of_the_closure(every: Option<u64>, turns: u32, runs: u32) -> Result<Vec<u32>> {
    let (run, turn, mut seen) = (AtomicU32::new(0), Switch::new(0u32), Vec::new());
    let step = Step::new(|[]| {
        seen.push(run.load(Relaxed));
        Tensor::full([], turn.get(), DType::F32)
    });
    let mut step = if let Some(every) = every { step.check_every(every) } else { step };
    for number in 1..=runs {
        run.store(number, Relaxed);
        turn.set(number % turns);
        step.run([] as [Tensor; 0])?;
    }
    drop(step);
    Ok(seen)
}

#[test]
fn checks_follow_the_count_of_runs() -> Outcome {
    assert_eq!(
        runs_of_the_closure(None, 1, 3500)?,
        [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 3072]
    );
    assert_eq!(runs_of_the_closure(None, 2, 16)?, [1, 2, 3, 4, 7, 8, 15, 16]);
    assert_eq!(runs_of_the_closure(Some(0), 1, 1100)?, [1]);
    assert_eq!(runs_of_the_closure(Some(3), 1, 10)?, [1, 3, 6, 9]);
    Ok(())
}

#[test]
fn many_shapes_in_rotation_are_recorded_once_or_else_reported() -> Outcome {
    let rotate = |capacity: Option<usize>| {
        let mut recorded = 0;
        let step = Step::new(|[x]| x.sum().inspect(|_| recorded += 1)).check_every(0);
        let mut step = if let Some(capacity) = capacity { step.capacity(capacity) } else { step };
        for len in (0..3).flat_map(|_| 1..=200) {
            assert_values(&step.run([vector(&vec![1.0; len])?])?, &[len as f64]);
        }
        drop(step);
        Ok::<_, hotloop::Error>(recorded)
    };
    assert_eq!(with_warnings(|| rotate(None))?, (200, String::new()));
    let (recorded, warnings) = with_warnings(|| rotate(Some(199)))?;
    assert_eq!((recorded, warnings.matches("again and again").count()), (600, 1));
    Ok(())
}

#[test]
fn recordings_are_bounded_by_their_memory() -> Outcome {
    let table = vec![0u8; 8 << 20];
    let mut step = Step::new(|[x]| x.add(Tensor::from_slice(&table, [table.len()])?.index(0, 0)?));
    (1..=70).try_for_each(|len| step.run([vector(&vec![0.0; len])?]).map(drop))?;
    assert_eq!(step.recordings(), 63);
    Ok(())
}
