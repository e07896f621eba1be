//! A decoder that is sharded over ranks.

use hotloop::parallel::{Parallel, Sharding, alone, rank};
use hotloop::{AdamW, BaseStorage, DType, Device, Params, Precision, Result, Tensor, Weights};
use hotloop_lm::{Config, LoraConfig, Model, Trainer, mean_loss};

const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 259, "num_hidden_layers": 2, "hidden_size": 256,
    "intermediate_size": 264, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
    "tie_word_embeddings": true}"#;

/// The losses of two updates and of an evaluation, and the saved weights. Rank 0 has 3 rows, rank 1 has 1 and rank 2 none.
fn trained(
    sharding: Sharding,
    base: Option<BaseStorage>,
    micro_batch: usize,
) -> Result<(Vec<f64>, Vec<Vec<f32>>)> {
    let folder = tempfile::tempdir().expect("a folder");
    let mut losses = Parallel::on([0, 1, 2].map(Device::Cpu)).seed(1).run(|| {
        let (params, model) =
            (Params::new(Precision::F32).with_sharding(sharding), Model::random(Config::parse(CONFIG)?));
        let model = base
            .into_iter()
            .fold(model, |model, base| model.base(base).lora(LoraConfig::new(4)))
            .build(&params)?;
        let adamw = AdamW::new(&params).clip_norm(1.0);
        let rows = [3, 1, 0][rank()];
        let tokens = Tensor::arange(rows * 8, DType::I64)?.add(30 * rank() as i64)?.reshape([rows, 8])?;
        let batch = [tokens.clone(), tokens.add(1)?, Tensor::arange(8, DType::I64)?.broadcast_to([rows, 8])?];
        let mut trainer = Trainer::new(&model, &adamw).micro_batch(micro_batch);
        let mut update = || trainer.update(batch.clone())?.item::<f32>().map(f64::from);
        let losses = vec![update()?, update()?, mean_loss(&model, [Ok(batch.clone())])?];
        alone(|| model.save(folder.path())).map(|_| losses)
    })?;
    let name = if base.is_some() { "adapter_model.safetensors" } else { "model.safetensors" };
    let weights = Weights::read(folder.path().join(name))?
        .iter()
        .map(|(_, own)| own.to_vec())
        .collect::<Result<_>>()?;
    Ok((losses.swap_remove(0), weights))
}

#[test]
fn sharded_ranks_train_and_save_what_whole_ones_do() -> Result<()> {
    for (base, micro_batch) in [(None, usize::MAX), (Some(BaseStorage::Precision), 1)] {
        let expected = trained(Sharding::None, base, micro_batch)?;
        assert!(expected.0[2] < expected.0[0]);
        for sharding in [Sharding::State, Sharding::All] {
            assert!(trained(sharding, base, micro_batch)? == expected, "{sharding} over {base:?}");
        }
    }
    Ok(())
}

#[test]
fn ranks_with_fewer_micro_batches_take_part_in_all() -> Result<()> {
    let (expected, found) = (trained(Sharding::None, None, 1)?.0, trained(Sharding::All, None, 1)?.0);
    assert!(
        found.iter().zip(&expected).all(|(own, other)| (own - other).abs() < 1e-4),
        "{found:?} {expected:?}"
    );
    Ok(())
}
