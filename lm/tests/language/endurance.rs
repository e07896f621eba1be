//! A long run with saves and sampling leaves memory flat.
#![cfg(target_env = "gnu")]

use hotloop::data::Loader;
use hotloop::{AdamW, Device, Params, Precision, Run, Worker};
use hotloop_lm::{Documents, LoraConfig, Model, Sampler, Sampling, Tokenizer, Trainer};

use crate::support::child::in_child;
use crate::support::growth::{KIB, assert_flat};
use crate::support::{Outcome, tiny};

/// Each round makes five updates and a checkpoint. It then samples, with a kept sampler and with a new one.
fn rounds(device: Device, counts: [usize; 2]) -> Outcome {
    let (_worker, folder) = (Worker::on(device).seed(1).bind()?, tempfile::tempdir()?);
    let params = Params::new(Precision::best_for(device)?);
    let model = Model::open(&tiny()).lora(LoraConfig::new(2)).build(&params)?;
    let data = tempfile::NamedTempFile::with_suffix(".jsonl")?;
    std::fs::write(
        &data,
        String::from_iter((0..40).map(|number| format!("{{\"text\": \"line {number}\"}}\n"))),
    )?;
    let rows = Documents::read(&data, &Tokenizer::read(&tiny())?)?.pack(16)?;
    let (adamw, loader) = (AdamW::new(&params), Loader::from_source(rows, 2)?);
    let mut run =
        Run::of(&params, &adamw).data(loader).steps(u64::MAX).out(folder.path()).save_every(5).start()?;
    let sampler = || Sampler::new(&model, Sampling::default().max_tokens(3));
    let (mut trainer, mut kept) = (Trainer::new(&model, &adamw), sampler()?);
    // A checkpoint may be on its way to the disk.
    assert_flat("tuning", device, counts, [4096 * KIB, 384 * KIB, 64 * KIB, 2048 * KIB, 1, 2], |round| {
        for _ in 0..5 {
            run.next_step()?;
            let loss = trainer.update(run.fields()?)?;
            run.log("loss", &loss)?;
        }
        let prompt = vec![7; 1 + round % 20];
        assert_eq!(
            kept.generate(&[&prompt])?[0].tokens.len(),
            sampler()?.generate(&[&prompt])?[0].tokens.len()
        );
        Ok(())
    })
}

#[test]
fn tuning_leaves_memory_flat_on_a_cpu() -> Outcome {
    in_child(|_| Ok(()), |_| rounds(Device::CPU, [100, 400]))
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn tuning_leaves_memory_flat_with_cuda() -> Outcome {
    rounds(Device::Cuda(0), [100, 1000])
}
