//! State, and steps that are recorded and replayed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;

use hotloop::hl::{Buffer, HostBuffer};
use hotloop::{
    DType, Dropout, Execution, Result, State, Step, Switch, Tensor, VariadicStep, Worker, eval_mode,
};

use crate::support::check::assert_values;
use crate::support::{Outcome, assert_fails, delay};

fn vector(values: &[f32]) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()])
}

fn plus_one<'a>() -> Step<'a, 1> {
    Step::new(|[x]| x.add(1.0))
}

on_each_device! {
    fn a_tensor_read_from_a_state_keeps_its_value(_) {
        let state = State::new(&vector(&[1.0, 2.0])?)?;
        let mut double = Step::new(|[]| state.assign(&state.get()?.mul(2.0)?));
        let first = state.get()?;
        state.assign(&vector(&[3.0, 4.0])?)?;
        let second = state.get()?;
        double.run([] as [Tensor; 0])?;
        assert_values(&first, &[1.0, 2.0]);
        assert_values(&second, &[3.0, 4.0]);
        assert_values(&state.get()?, &[6.0, 8.0]);
        assert_fails(state.assign(&vector(&[1.0])?), &["cannot assign f32[1]"]);
    }

    fn a_variadic_step_takes_any_number_of_inputs(_) {
        let mut step = VariadicStep::new(|inputs| inputs.iter().map(|input| input.mul(2.0)).collect::<Result<Vec<_>>>());
        for (count, start) in [(1, 0.0), (300, 1.0), (1, 2.0), (300, 3.0)] {
            let values = Vec::from_iter((0..count).map(|index| start + index as f32));
            let inputs = values.iter().map(|&value| vector(&[value])).collect::<Result<Vec<_>>>()?;
            let doubled = Vec::from_iter(values.iter().map(|&value| 2.0 * f64::from(value)));
            assert_values(&Tensor::concat(&step.run(&inputs)?, 0)?, &doubled);
        }
        assert_eq!(step.recordings(), 2);
    }

    fn results_of_earlier_replays_are_not_overwritten(_) {
        let mut step = plus_one();
        let results = [step.run([vector(&[1.0])?])?, step.run([vector(&[2.0])?])?, step.run([vector(&[3.0])?])?];
        assert_values(&Tensor::concat(&results, 0)?, &[2.0, 3.0, 4.0]);
        assert_eq!(step.recordings(), 1);
    }

    fn each_shape_mode_and_switch_value_has_a_recording(_) {
        let (dropout, twice, recorded) = (Dropout::new(1.0)?, Switch::new(false), AtomicU32::new(0));
        let mut step = Step::new(|[x]| {
            recorded.fetch_add(1, Relaxed);
            x.add(dropout.forward(x)?)?.mul(if twice.is_on() { 2.0 } else { 1.0 })
        })
        .check_every(0);
        for _ in 0..2 {
            assert_values(&step.run([vector(&[1.0])?])?, &[1.0]);
            assert_values(&step.run([vector(&[1.0; 5000])?])?, &[1.0; 5000]);
            assert_values(&step.run([vector(&[1.0, 9.0, 2.0])?.slice_by(0, .., 2)?])?, &[1.0, 2.0]);
            let _evaluating = eval_mode();
            assert_values(&step.run([vector(&[1.0])?])?, &[2.0]);
            twice.set(true);
            assert_values(&step.run([vector(&[1.0])?])?, &[4.0]);
            twice.set(false);
        }
        assert_eq!(recorded.load(Relaxed), 5);

        let mut bounded = plus_one().capacity(2);
        for len in [1, 2, 3, 1] {
            assert_values(&bounded.run([vector(&vec![0.0; len])?])?, &vec![1.0; len]);
        }
        assert_eq!(bounded.recordings(), 2);
    }

    fn states_can_be_swapped_and_made_inside_a_step(_) {
        let (a, b) = (State::new(&vector(&[1.0])?)?, State::new(&vector(&[2.0])?)?);
        let mut total: Option<State> = None;
        let mut step = Step::new(|[x]| {
            let old = a.get()?;
            a.assign(&b.get()?)?;
            b.assign(&old)?;
            let state = total.take().map_or_else(|| State::init(|| x.full_like(10)), Ok)?;
            let total = total.insert(state);
            total.assign(&total.get()?.add(x)?)?;
            Ok([old, total.get()?, x.clone()])
        });
        for expected in [[1.0, 15.0, 5.0], [2.0, 20.0, 5.0], [1.0, 25.0, 5.0]] {
            assert_values(&Tensor::concat(&step.run([vector(&[5.0])?])?, 0)?, &expected);
        }
    }

    fn a_stepwise_run_returns_a_fault_from_its_own_call(_) {
        let mut step = Step::new(|[table, indices]| table.exp()?.gather_rows(indices)?.sum()).execution(Execution::Stepwise);
        let run = |step: &mut Step<2>, index: i64| step.run([vector(&[0.0, 0.0])?, Tensor::from_slice(&[index], [1])?]);
        assert_fails(run(&mut step, 2), &["gather: index 2"]);
        assert_values(&run(&mut step, 1)?, &[1.0]);
    }

    fn a_tensor_cannot_leave_its_recording(_) {
        let mut leaked = None;
        Step::new(|[x]| x.exp().map(|value| leaked = Some(value))).run([vector(&[1.0])?])?;
        assert_fails(leaked.unwrap().sum(), &["made while a step was being recorded"]);
    }

    fn a_step_outlives_other_steps_and_the_thread_that_recorded_it(device) {
        let operands = [Tensor::ones([64, 4096], DType::F32)?, Tensor::ones([4096, 64], DType::F32)?];
        let recorded = || -> Outcome<Step<'static, 2>> {
            let mut step = Step::new(|[a, b]| a.matmul(b));
            step.run(operands.each_ref())?;
            Ok(step)
        };
        let own = recorded()?;
        drop(recorded()?);
        for mut step in [own, thread::scope(|scope| scope.spawn(recorded).join().unwrap())?] {
            device.release_cached_memory()?;
            let bystander = Tensor::full([16 << 20], 7, DType::F32)?;
            assert_values(&step.run(operands.each_ref())?, &[4096.0; 4096]);
            assert!(!bystander.ne(7)?.max()?.item::<bool>()?);
        }
    }

    fn captures_survive_another_threads_allocations(device) {
        let done = AtomicBool::new(false);
        thread::scope(|scope| -> Outcome {
            let loader = scope.spawn(|| -> Outcome {
                let stream = Worker::stream_on(device)?;
                while !done.load(Relaxed) {
                    stream.upload(&mut HostBuffer::zeroed(device, 5 << 20)?, &Buffer::zeroed(&stream, 5 << 20)?, 0)?;
                }
                Ok(stream.synchronize()?)
            });
            let results = (0..100).map(|_| plus_one().run([vector(&[1.0, 2.0])?])?.to_vec::<f32>()).collect::<Result<Vec<_>>>();
            done.store(true, Relaxed);
            assert_eq!(results?, vec![vec![2.0, 3.0]; 100]);
            loader.join().unwrap()
        })?;
    }

    fn a_tensor_sent_to_another_worker_is_read_after_it_is_written(device) {
        let maker = thread::spawn(move || -> Outcome<Tensor> {
            let _worker = Worker::on(device).sync(false).poison(true).bind()?;
            Tensor::ones([1 << 20], DType::F32)?;
            delay(&Worker::stream()?, 50)?;
            Ok(Tensor::full([1 << 20], 2, DType::F32)?)
        });
        assert_values(&maker.join().unwrap()?.sum()?, &[2_097_152.0]);
    }

    fn an_operation_runs_on_its_operands_device_from_any_thread(device) {
        let (a, b) = (vector(&[1.0, 2.0])?, vector(&[3.0, 4.0])?);
        Worker::set_device(crate::support::fresh_cpu())?;
        for sum in [a.add(&b)?, thread::spawn(move || a.add(b)).join().unwrap()?] {
            assert_eq!(sum.device(), device);
            assert_values(&sum, &[4.0, 6.0]);
        }
    }
}

on_each_device! {
    alone

    fn a_failed_recording_leaves_nothing_behind(device) {
        let x = vector(&[1.0, 2.0])?;
        assert_values(&x.sum()?, &[3.0]);
        device.release_cached_memory()?;
        let (before, generator) = (device.memory()?, Worker::generator());
        let failing = |panics: bool| {
            let mut step = Step::new(|[x]| {
                let noise = Tensor::uniform([1 << 18], 0.0, 1.0)?;
                assert!(!panics, "on purpose");
                x.mul(noise.sum()?.item::<f32>()?)
            });
            step.run([&x])
        };
        assert_fails(failing(false), &["cannot be read on the host while a step is being recorded", file!()]);
        assert!(catch_unwind(AssertUnwindSafe(|| failing(true))).is_err());
        assert_eq!(Worker::generator(), generator);

        assert_values(&x.add(vector(&[3.0, 4.0])?)?, &[4.0, 6.0]);
        assert!(Tensor::uniform([1], 0.0, 1.0)?.item::<f32>()? > 0.0);
        assert_values(&plus_one().run([&x])?, &[2.0, 3.0]);
        device.release_cached_memory()?;
        let after = device.memory()?;
        assert_eq!((after.live, after.reserved), (before.live, before.reserved));
    }

    fn the_arena_reuses_memory_and_is_shared_by_recordings(device) {
        const BYTES: usize = 256 * 1024 * 4;
        let x = Tensor::ones([256, 1024], DType::F32)?;
        let before = device.memory()?.live;
        let mut step = Step::new(|[x]| (0..20).try_fold(x.clone(), |x, _| x.softmax(1))?.sum());
        for rows in [100, 256, 200, 100] {
            assert_values(&step.run([x.slice(0, ..rows)?])?, &[rows as f64]);
        }
        let held = device.memory()?.live - before;
        // Two matrices, and the rows' statistics.
        assert!((2 * BYTES..2 * BYTES + 8192).contains(&held), "{held}");
    }
}
