//! Training weights and moments that other code owns.

use std::sync::Arc;

use hotloop::hl::Buffer;
use hotloop::optim::Group;
use hotloop::{AdamW, DType, Params, Precision, Result, Sgd, State, Step, Tensor, View, Worker};

use crate::support::check::assert_values;
use crate::support::{assert_fails, on_cpu};

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// A state, and the same memory as its owner sees it.
fn shared(values: &[f32]) -> Result<(State, Tensor)> {
    let buffer = Arc::new(Buffer::from_bytes(&Worker::stream()?, &bytes(values))?);
    let view = View::dense(DType::F32, &[values.len()])?;
    Ok((State::from_buffer(buffer.clone(), view.clone())?, Tensor::from_buffer(buffer, view)?))
}

on_each_device! {
    fn a_replay_sees_the_owners_writes_and_a_new_rate(_) {
        for precision in [Precision::F32, Precision::Bf16] {
            let ((master, owned), params) = (shared(&[1.0, 2.0])?, Params::new(precision));
            let (weight, rate) = (params.adopt("weight", master)?, State::new(&Tensor::full([], 0.25, DType::F32)?)?);
            let sgd = Sgd::new(&params).group(Group::new(|_| true).lr_from(&rate));
            let mut step = Step::new(|[]| sgd.update(weight.value()?.square()?.sum()?.backward()?));
            step.run([] as [Tensor; 0])?;
            assert_values(&owned, &[0.5, 1.0]);
            Worker::stream()?.write(&bytes(&[8.0, -4.0]), &owned.buffer()?.0, 0)?;
            rate.assign(&Tensor::full([], 0.125, DType::F32)?)?;
            step.run([] as [Tensor; 0])?;
            assert_values(&owned, &[6.0, -3.0]);
        }
    }

    fn adamw_goes_on_from_given_moments_and_counts(_) {
        let (params, [master, mean, square]) = (Params::new(Precision::F32), [1.0, 3.0, 7.0].map(|value| shared(&[value])));
        let ((master, owned), (mean, owned_mean)) = (master?, mean?);
        let weight = params.adopt("weight", master)?;
        let adamw = AdamW::new(&params).lr(1.0).weight_decay(0.0).betas(0.5, 0.5);
        adamw.adopt_state(&weight, "exp_avg", mean)?;
        adamw.adopt_state(&weight, "exp_avg_sq", square?.0)?;
        adamw.set_counts(&[2])?;
        adamw.update(weight.value()?.sum()?.backward()?)?;
        assert_values(&owned_mean, &[2.0]);
        assert_values(&owned.neg()?.add(1.0)?, &[2.0 / 0.875 / (4.0f64 / 0.875).sqrt()]);
        assert_eq!(adamw.counts()?.to_vec::<i64>()?, [3]);

        assert_fails(adamw.adopt_state(&weight, "exp_avg", shared(&[0.0])?.0), &["already"]);
        assert_fails(adamw.adopt_state(&weight, "other", shared(&[0.0; 2])?.0), &["laid out"]);
        assert_fails(adamw.set_counts(&[]), &["0 counts for 1 parameters"]);
        assert_fails(params.adopt("half", State::zeros([1], DType::Bf16)?), &["bf16, not f32"]);
        assert_fails(State::from_buffer(owned.buffer()?.0, View::dense(DType::F32, &[2])?), &["does not fill"]);
    }
}

#[test]
fn a_cpu_state_may_start_at_any_element() {
    on_cpu(|_| {
        let (stream, mut values) = (Worker::stream()?, vec![1.0f32; 70]);
        let start = values.as_mut_ptr().expose_provenance();
        // SAFETY: `values` outlives the buffers, and is not used until the stream is idle.
        let lent = |offset: usize| unsafe { Buffer::foreign_at(&stream, start + offset, 4 * 68, || ()) };
        assert_fails(lent(2), &["a multiple of 4"]);
        let state = State::from_buffer(Arc::new(lent(4)?), View::dense(DType::F32, &[68])?)?;
        Step::new(|[]| state.assign(&state.get()?.mul(3.0)?)).run([] as [Tensor; 0])?;
        stream.synchronize()?;
        assert_eq!(values, [&[1.0][..], &[3.0; 68], &[1.0]].concat());
        Ok(())
    });
}
