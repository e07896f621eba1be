//! The sparse linear layer.

use hotloop::sparse::{Pruning, SparseMatrix, Sparsity};
use hotloop::{AdamW, DType, Device, Linear, Params, Precision, Result, Run, Step, Tensor, Weights, Worker};

use super::{compare, numbers, random};
use crate::support::assert_fails;

fn layer_of(precision: Precision, sparsity: &Sparsity) -> Result<(Params, Linear)> {
    let params = Params::new(precision);
    let layer = Linear::new(params.clone(), 40, 24)?;
    layer.sparsify(sparsity).map(|()| (params, layer))
}

fn zeros_of(weight: &Tensor) -> Result<Vec<bool>> {
    weight.eq(0)?.to_vec()
}

on_each_device! {
    fn a_sparse_layer_is_a_dense_one_with_pruned_weights(device) {
        for (is_forced, decay) in [(true, 0.0), (false, 0.5)] {
            let (_, layer) = layer_of(Precision::Bf16, &Sparsity::new().forced(is_forced).decay(decay))?;
            let (whole, slope) = (layer.weight().master()?.detach().cast(DType::Bf16)?, random(&[2, 9, 24], DType::Bf16)?);
            let mut step = Step::new(|[x]| {
                let x = x.tracked()?;
                let output = layer.forward(&x)?;
                let gradients = output.mul(&slope)?.sum()?.backward()?;
                let own = [layer.weight()].into_iter().chain(layer.bias()).filter_map(|param| param.gradient(&gradients));
                Ok(Vec::from_iter([&output, gradients.of(&x)?].into_iter().chain(own).cloned()))
            });
            let x = random(&[2, 9, 40], DType::Bf16)?;
            let matmuls = step.listing([&x])?.matches("sparse_matmul").count();
            assert_eq!(matmuls, if is_forced && matches!(device, Device::Cuda(_)) { 2 } else { 0 });

            let (weight, bias) = (SparseMatrix::prune(&whole, Pruning::Tile)?.tracked()?, layer.bias().unwrap().value()?);
            let tracked = x.tracked()?;
            let output = tracked.linear(&weight, Some(&bias))?;
            let gradients = output.mul(&slope)?.sum()?.backward()?;
            let of_weight = gradients.of(&weight)?.add(whole.sub(&weight)?.mul(decay)?)?;
            let (found, expected) = (step.run([&x])?, [&output, gradients.of(&tracked)?, &of_weight, gradients.of(&bias)?]);
            for (index, expected) in expected.into_iter().enumerate() {
                compare(&numbers(&found[index])?, &numbers(expected)?, 1e-2)?;
            }
        }
    }

    fn whole_tiles_are_packed_right_both_ways(_) {
        let layer = Linear::without_bias(Params::new(Precision::Bf16), 256, 128)?;
        layer.sparsify(&Sparsity::new().forced(true))?;
        let (x, slope) = (random(&[8, 256], DType::Bf16)?.tracked()?, random(&[8, 128], DType::Bf16)?);
        let [sparse, dense] = [layer.forward(&x)?, x.linear(&layer.weight().value()?, None)?];
        let [ours, theirs] = [&sparse, &dense].map(|output| output.mul(&slope)?.sum()?.backward());
        compare(&numbers(&sparse)?, &numbers(&dense)?, 1e-2)?;
        compare(&numbers(ours?.of(&x)?)?, &numbers(theirs?.of(&x)?)?, 1e-2)?;
    }

    fn a_mask_is_renewed_when_it_is_due(_) {
        let cases = [(Sparsity::new(), "yyyyyy"), (Sparsity::new().renew_every(3), "ynnynn"), (Sparsity::new().fixed(), "ynnnnn")];
        for (sparsity, expected) in cases {
            let (params, layer) = layer_of(Precision::F32, &sparsity)?;
            let mut step = Step::new(|[x]| Ok((layer.weight().value()?, layer.forward(x)?)));
            let (x, mut latest, mut changes) = (random(&[2, 40], DType::F32)?, Vec::new(), String::new());
            for _ in 0..6 {
                layer.weight().assign(&random(&[24, 40], DType::F32)?)?;
                let zeros = zeros_of(&step.run([&x])?.0)?;
                assert_eq!(zeros.iter().filter(|&&zero| zero).count(), 12 * 40);
                changes.push(if std::mem::replace(&mut latest, zeros) == latest { 'n' } else { 'y' });
                // An evaluation is no training pass.
                let _evaluating = hotloop::eval_mode();
                layer.forward(&x)?;
            }
            assert_eq!(changes, expected);
            assert_eq!(zeros_of(params.snapshot()?.get("weight").unwrap())?, zeros_of(&layer.weight().value()?)?);
            sparsity.set_dense(true);
            assert!(!zeros_of(&step.run([&x])?.0)?.contains(&true));
        }
    }

    fn a_sparse_run_resumes_bit_for_bit_and_saves_a_dense_model(device) {
        let x = random(&[16, 40], DType::Bf16)?;
        let train = |folder: &std::path::Path, until: u64| -> Result<(Vec<u8>, Tensor)> {
            let _worker = Worker::on(device).seed(2).bind()?;
            let (params, layer) = layer_of(Precision::Bf16, &Sparsity::new().renew_every(5).forced(true))?;
            let adamw = AdamW::new(&params).lr(0.05);
            let mut step = Step::new(|[x]| adamw.update(layer.forward(x)?.sub(1.0)?.abs()?.mean()?.backward()?));
            let mut run = Run::of(&params, &adamw).steps(9).out(folder).resume(true).save_every(3).start()?;
            while run.next_step()? && run.step() <= until {
                step.run([&x])?;
            }
            if until == 9 {
                run.finish()?;
            }
            let _evaluating = hotloop::eval_mode();
            Ok((layer.weight().master()?.to_bytes()?, layer.forward(&x)?))
        };
        let (alone, stopped) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let (master, output) = train(alone.path(), 9)?;
        train(stopped.path(), 3)?;
        assert!(std::fs::read_dir(stopped.path().join("checkpoints"))?.count() > 0);
        assert!(train(stopped.path(), 9)?.0 == master);

        let params = Params::new(Precision::Bf16);
        let dense = Linear::new(params.clone(), 40, 24)?;
        params.load(&Weights::read(stopped.path().join("model.safetensors"))?)?;
        assert!(SparseMatrix::check(&dense.weight().value()?)?.item::<bool>()?);
        compare(&numbers(&dense.forward(&x)?)?, &numbers(&output)?, 8e-3)?;
    }

    fn wrong_settings_are_named(_) {
        assert_fails(layer_of(Precision::F32, &Sparsity::new().renew_every(0)), &["sparsify", "every 0"]);
        assert_fails(layer_of(Precision::F32, &Sparsity::new().decay(f64::NAN)), &["decay is NaN"]);
        let (_, layer) = layer_of(Precision::Bf16, &Sparsity::new().forced(true))?;
        assert_fails(layer.sparsify(&Sparsity::new()), &["weight [24, 40] is sparse already"]);
        assert_fails(layer.forward(&random(&[2, 8], DType::F32)?), &["[2, 8]", "[24, 40]"]);
    }
}
