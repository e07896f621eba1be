//! LoRA, and the frozen base beneath it.

use hotloop::{
    AdamW, BaseStorage, DType, Linear, Lora, Params, Precision, Result, Run, Step, Tensor, Worker,
};
use tempfile::tempdir;

use crate::support::check::assert_close;
use crate::support::reference::Array;
use crate::support::{assert_fails, on_cpu};

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect())
}

/// A layer whose matrix is `weight`.
fn base_of(params: &Params, storage: BaseStorage, weight: &Tensor) -> Result<Linear> {
    let ([outputs, inputs], weight) = (weight.dims()?, weight.clone());
    Linear::without_bias(
        params.as_base(storage).starting_from(move |_, _| Ok(weight.clone())),
        inputs,
        outputs,
    )
}

on_each_device! {
    fn lora_starts_as_its_base_and_then_adds_the_scaled_change(_) {
        let (params, weight, x) = (Params::new(Precision::F32), Tensor::normal([3, 5], 0.0, 1.0)?, Tensor::normal([4, 5], 0.0, 1.0)?);
        let layer = Lora::new(params.clone(), base_of(&params, BaseStorage::Precision, &weight)?, 2)?.scale(1.5);
        assert_eq!(values(&layer.forward(&x)?)?, values(&x.linear(&weight, None)?)?);

        let adamw = AdamW::new(&params).lr(0.1);
        params.set_frozen(false);
        (0..3).try_for_each(|_| adamw.update(layer.forward(&x)?.square()?.mean()?.backward()?))?;
        let [a, b] = [params.get("lora_A.weight")?.master()?, params.get("lora_B.weight")?.master()?];
        let [w, a, b, rows] = [Array::of(&weight)?, Array::of(&a)?, Array::of(&b)?, Array::of(&x)?];
        let merged = |o, i| w.at(&[o, i]) + 1.5 * (0..2).map(|r| b.at(&[o, r]) * a.at(&[r, i])).sum::<f64>();
        let expected = Vec::from_iter((0..12).map(|at| (0..5).map(|i| rows.at(&[at / 3, i]) * merged(at % 3, i)).sum()));
        assert!(b.at(&[0, 0]) != 0.0 && values(&layer.base().weight().master()?)? == values(&weight)?);
        assert_close(&values(&layer.forward(&x)?)?, &expected, 1e-5, "the layer");
        assert_close(&values(&x.linear(&layer.merged_weight()?, None)?)?, &expected, 1e-5, "the merged weight");
        assert_fails(layer.base().weight().assign(&weight), &["belongs to a base model"]);
    }

    fn nf4_keeps_each_blocks_largest_weight_and_zeros_and_rounds_the_rest_a_little(_) {
        // A block of zeros, two whole ones and a part of one.
        let weight = Tensor::normal([151], 0.0, 3.0)?.pad(0, [64, 0], 0)?.reshape([5, 43])?;
        let stored = base_of(&Params::new(Precision::F32), BaseStorage::Nf4, &weight)?.weight().value()?;
        for (found, exact) in values(&stored)?.chunks(64).zip(values(&weight)?.chunks(64)) {
            let largest = exact.iter().fold(0f64, |most, own| most.max(own.abs()));
            assert!(std::collections::HashSet::<u64>::from_iter(found.iter().map(|own| own.to_bits())).len() <= 16);
            for (found, exact) in found.iter().zip(exact) {
                // Half of the widest gap between levels.
                let limit = if exact.abs() == largest { 0.0 } else { 0.152 * largest };
                assert!((found - exact).abs() <= limit, "{exact} became {found}");
            }
        }
    }
}

#[test]
fn a_base_is_stored_once_and_a_step_unpacks_one_matrix_at_a_time() {
    for (precision, storage, bits) in [
        (Precision::Bf16, BaseStorage::Precision, 16.0),
        (Precision::F32, BaseStorage::Bf16, 16.0),
        (Precision::Bf16, BaseStorage::Nf4, 4.5),
    ] {
        on_cpu(|device| {
            let (params, weights) = (Params::new(precision), f64::from(32 * 256 * 256));
            let base = |index| Linear::without_bias(params.as_base(storage).at(index), 256, 256);
            let layers = (0..32)
                .map(|index| Lora::new(params.at(index), base(index)?, 1))
                .collect::<Result<Vec<_>>>()?;
            let adamw = AdamW::new(&params);
            let mut step = Step::new(|[x]| {
                let y = layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))?;
                adamw.update(y.square()?.mean()?.backward()?)
            });
            step.run([Tensor::ones([1, 256], DType::F32)?])?;
            Worker::synchronize()?;
            let found = 8.0 * device.memory()?.peak as f64 / weights;
            assert!(found >= bits && found < bits + 6.0, "{storage:?}: {found} bits a weight");
            Ok(())
        });
    }
}

#[test]
fn a_checkpoint_names_the_base_by_a_hash_and_holds_what_was_frozen_later() {
    on_cpu(|_| {
        let (folder, weight) = (tempdir()?, Tensor::normal([8, 8], 0.0, 1.0)?);
        let run = |precision, weight: &Tensor| {
            let params = Params::new(precision);
            base_of(&params.at("base"), BaseStorage::Precision, weight)?;
            Linear::without_bias(params.at("head"), 8, 2)?.weight().set_frozen(true);
            Run::of(&params, &AdamW::new(&params)).steps(0).out(folder.path()).resume(true).start()?.finish()
        };
        run(Precision::F32, &weight)?;
        for file in ["model.safetensors", "checkpoints/step-000000000.safetensors"] {
            let stored = format!("{:?}", hotloop::Weights::read(folder.path().join(file))?);
            assert!(stored.contains("head.weight") && !stored.contains("base.weight"), "{stored}");
        }
        run(Precision::Bf16, &weight)?;
        assert_fails(run(Precision::F32, &weight.t()?), &["model.base was 64 weights with the hash"]);
        Ok(())
    });
}

#[test]
fn a_base_starts_from_stored_running_statistics_too() {
    crate::support::on_cpu(|_| {
        let value = |name: &str| if name.ends_with("running_var") { 4.0 } else { 1.0 };
        let stored = move |name: &str, shape: &[usize]| Tensor::full(shape, value(name), hotloop::DType::F32);
        let base = Params::new(Precision::F32).starting_from(stored).as_base(BaseStorage::Precision);
        let (norm, _evaluating) = (hotloop::BatchNorm1d::new(base.at("norm"), 1)?, hotloop::eval_mode());
        let found = norm.forward(&Tensor::from_slice(&[7f32], [1, 1])?)?.item::<f32>()?;
        assert!((found - ((7.0 - 1.0) / 2.0 + 1.0)).abs() < 1e-4, "{found}");
        Ok(())
    })
}
