//! The gradient graph: what it finds, what it refuses, and that it is freed.

use std::sync::Arc;
use std::thread;

use hotloop::{DType, Linear, Params, Precision, Result, Tensor, Worker, no_grad};

use crate::support::check::{assert_values, both_ways};
use crate::support::{Outcome, assert_fails, fresh_cpu};

fn tracked(values: &[f32], shape: &[usize]) -> Result<Tensor> {
    Tensor::from_slice(values, shape)?.tracked()
}

on_each_device! {
    fn gradients_are_summed_over_broadcast_axes(_) {
        let (a, b) = (tracked(&[1.0, 2.0], &[2, 1])?, tracked(&[10.0, 20.0, 30.0], &[1, 3])?);
        let gradients = a.mul(&b)?.sum()?.backward()?;
        assert_eq!((gradients.of(&a)?.shape(), gradients.of(&b)?.shape()), (a.shape(), b.shape()));
        assert_values(gradients.of(&a)?, &[60.0, 60.0]);
        assert_values(gradients.of(&b)?, &[3.0, 3.0, 3.0]);
    }

    fn a_fused_operation_has_its_gradient_in_any_layout(_) {
        let strided = Tensor::zeros([4], DType::F32)?.slice_by(0, .., 2)?;
        for x in [tracked(&[0.0, 0.0], &[2])?, strided.tracked()?] {
            assert_values(x.softmax(0)?.index(0, 0)?.backward()?.of(&x)?, &[0.25, -0.25]);
        }
    }

    fn a_missing_gradient_is_an_error(_) {
        let x = tracked(&[1.0, 2.0], &[2])?;
        let (cube, line) = (Tensor::map([&x], DType::F32, |[x]| x * x * x)?, line!());
        assert_fails(cube.sum()?.backward(), &["map has no gradient", &format!("{}:{line}", file!())]);
        let cube = cube.with_gradient(&[&x], |back, _| back.inputs[0].square()?.mul(3.0)?.mul(back.gradient));
        assert_values(cube.sum()?.backward()?.of(&x)?, &[3.0, 12.0]);
    }

    fn detaching_and_no_grad_stop_gradients(_) {
        let (x, unused) = (tracked(&[3.0], &[1])?, tracked(&[1.0], &[1])?);
        let gradients = x.mul(x.detach())?.backward()?;
        assert_values(gradients.of(&x)?, &[3.0]);
        assert_fails(gradients.of(&unused), &["does not depend on it"]);
        assert_fails(x.broadcast_to([2])?.backward(), &["a loss has one element"]);
        let _untracked = no_grad();
        assert_fails(x.square()?.backward(), &["depends on no tracked tensor"]);
    }

    fn gradients_cross_devices(_) {
        let x = tracked(&[1.0, 2.0], &[2])?;
        let gradients = x.to_device(fresh_cpu())?.square()?.sum()?.backward()?;
        assert_eq!(gradients.of(&x)?.device(), x.device());
        assert_values(gradients.of(&x)?, &[2.0, 4.0]);
    }

    fn many_gradients_of_one_tensor_are_summed_in_f32(_) {
        let layer = Linear::without_bias(Params::new(Precision::Bf16), 2, 1)?;
        let gradient = |[row]: [&Tensor; 1]| {
            let weight = layer.weight().value()?.t()?;
            let loss = (0..512).try_fold(Tensor::zeros([], DType::F32)?, |sum, _| sum.add(row.matmul(&weight)?.sum()?))?;
            Ok(layer.weight().gradient(&loss.backward()?).unwrap().clone())
        };
        for found in both_ways([&Tensor::ones([1, 2], DType::Bf16)?], gradient)? {
            assert_values(&found, &[512.0, 512.0]);
        }
        for (dtype, uses) in [(DType::Bf16, 300), (DType::F16, 2100)] {
            let x = Tensor::ones([1], dtype)?.tracked()?;
            let hidden = x.mul(1.0)?;
            let loss = Tensor::concat(&vec![&hidden; uses], 0)?.sum()?;
            assert_values(loss.backward()?.of(&x)?, &[uses as f64]);
        }
    }

    fn a_loss_that_uses_a_gradient_is_an_error_until_that_is_detached(_) {
        let (w, x) = (tracked(&[3.0], &[])?, tracked(&[1.0], &[])?);
        let score = w.mul(&x)?;
        let slope = score.backward()?.of(&x)?.clone();
        let (penalised, line) = (score.add(slope.reshape([1])?.square()?.sum()?)?, line!());
        assert_fails(penalised.backward(), &["uses a gradient", "detach", &format!("{}:{line}", file!())]);
        assert_fails(slope.square()?.backward(), &["uses a gradient"]);
        assert_values(score.add(slope.detach().square()?)?.backward()?.of(&w)?, &[1.0]);
        let moved = w.sub(&slope)?.tracked()?;
        assert_values(moved.mul(2.0)?.backward()?.of(&moved)?, &[2.0]);
        assert!(!slope.is_tracked());
    }

    fn a_scaled_mean_still_knows_what_it_averaged_over(_) {
        let x = tracked(&[1.0; 6], &[2, 3])?;
        assert_values(&x.mean()?.mul(0.5)?.add(x.square()?.sum()?)?.backward()?.weight()?, &[6.0]);
        assert_values(&x.sum()?.backward()?.weight()?, &[1.0]);
    }
}

on_each_device! {
    alone

    fn a_graph_that_never_sees_backward_is_freed(device) {
        let layer = Linear::new(Params::new(Precision::F32), 4, 4)?;
        let (before, token) = (device.memory()?.live, Arc::new(()));
        for _ in 0..10_000 {
            // A new input and a gradient rule that holds the token, so that a node that stays alive shows in both.
            let x = {
                let (x, held) = (Tensor::ones([2, 4], DType::F32)?.tracked()?, token.clone());
                x.detach().with_gradient(&[&x], move |back, _| {
                    let _held = &held;
                    Ok(back.gradient.clone())
                })
            };
            let output = layer.forward(&x)?;
            assert!(layer.weight().value()?.abs()?.max()?.item::<f32>()? > 0.0 && output.is_tracked());
            drop(x);
            assert_eq!(Arc::strong_count(&token), 2);
            drop(output);
            assert_eq!((device.memory()?.live, Arc::strong_count(&token)), (before, 1));
        }
    }
}

#[test]
fn a_long_chain_needs_no_deep_stack() -> Outcome {
    const LINKS: usize = 200_000;
    let chains = || -> Outcome {
        let _worker = Worker::on(fresh_cpu()).bind()?;
        let x = tracked(&[0.0], &[1])?;
        let sum = || (0..LINKS).try_fold(x.clone(), |y, _| y.add(1.0));
        let y = sum()?;
        assert_values(&y, &[LINKS as f64]);
        assert_values(y.backward()?.of(&x)?, &[1.0]);
        drop(sum()?);
        let written = (0..LINKS).try_fold(Tensor::ones([2], DType::F32)?, |y, _| y.with_slice(0, 1, &x))?;
        assert_values(&written, &[1.0, 0.0]);
        assert_values(written.sum()?.backward()?.of(&x)?, &[1.0]);
        Ok(())
    };
    thread::Builder::new().stack_size(2 << 20).spawn(chains)?.join().unwrap()
}
