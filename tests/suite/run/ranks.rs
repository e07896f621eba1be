//! A run on several ranks.

use hotloop::parallel::rank;
use hotloop::{Device, Error, ErrorKind, Sgd};
use tempfile::tempdir;

use super::*;
use crate::parallel::threads;
use crate::support::{assert_fails, on_cpu};

/// A folder of rank 0's, as if the others were on machines that cannot see it.
fn seen_by_rank_0(folder: &Path) -> PathBuf {
    if rank() == 0 { folder.to_owned() } else { folder.join("elsewhere") }
}

on_each_device! {
    fn a_stop_on_one_rank_ends_all_at_one_step_and_they_resume_bit_for_bit(device) {
        let (alone, folder) = (tempdir()?, tempdir()?);
        let train = |folder: &Path, stop_at| {
            threads(device, 3).sync(false).run(|| train(RECIPE, &seen_by_rank_0(folder), if rank() == 2 { stop_at } else { NEVER }))
        };
        train(alone.path(), NEVER)?;
        let endings = train(folder.path(), 5)?;
        assert!(endings.iter().all(|ending| ending.stopped && ending.steps == 7), "{endings:?}");
        assert!(train(folder.path(), NEVER)?.iter().all(|ending| !ending.stopped && ending.steps == 12));
        assert!(weights_in(&folder)? == weights_in(&alone)?);
        assert_eq!(metrics_in(&folder)?, metrics_in(&alone)?);
        assert!(!folder.path().join("elsewhere").exists());
    }
}

/// From a weight of 0, step 1 accumulates each rank's `firsts`, and step 2 updates with a gradient of 1 on each.
/// Returns the weight, and a state in which each rank has kept what it was first given.
fn in_two_parts(folder: &Path, firsts: &[f64], steps: u64) -> Result<[f32; 2]> {
    let params = Params::new(Precision::F32);
    let zero = || Tensor::zeros([], DType::F32);
    let (w, own, sgd) = (params.param("w", zero)?, params.state("own", zero)?, Sgd::new(&params).lr(1.0));
    let gradients = |x: &Tensor| w.value()?.mul(x)?.mean()?.backward();
    let mut run = Run::of(&params, &sgd).steps(steps).out(seen_by_rank_0(folder)).resume(true).start()?;
    while run.next_step()? {
        if run.step() == 1 {
            own.assign(&zero()?.add(firsts[rank()])?)?;
            sgd.accumulate(gradients(&own.get()?.reshape([1])?)?)?;
        } else {
            sgd.update(gradients(&Tensor::ones([1], DType::F32)?)?)?;
        }
    }
    run.finish()?;
    Ok([w.master()?.item()?, own.get()?.item()?])
}

on_each_device! {
    fn a_checkpoint_between_parts_holds_every_ranks_share(device) {
        for (firsts, ranks, weight) in [(&[1.0, 9.0][..], 2, -3.0), (&[1.0, 10.0], 1, -4.0), (&[2.0, 10.0], 3, -3.0), (&[10.0], 2, -4.0)] {
            let folder = tempdir()?;
            threads(device, firsts.len()).run(|| in_two_parts(folder.path(), firsts, 1))?;
            let found = threads(device, ranks).run(|| in_two_parts(folder.path(), &[], 2))?;
            let own = |rank: usize| firsts[if ranks == firsts.len() { rank } else { 0 }] as f32;
            assert_eq!(found, Vec::from_iter((0..ranks).map(|rank| [weight, own(rank)])), "{firsts:?} on {ranks}");
        }
    }
}

/// `HOTLOOP_NEW_SAMPLE` names a folder in which to make a sample of the present format.
#[test]
fn the_stored_samples_with_parts_that_wait_resume() -> Outcome {
    if let Some(folder) = std::env::var_os("HOTLOOP_NEW_SAMPLE") {
        threads(Device::CPU, 2).run(|| in_two_parts(folder.as_ref(), &[1.0, 9.0], 1))?;
    }
    let format_1: &[u8] = include_bytes!("../../fixtures/run-1/between-parts.safetensors");
    let format_2: &[u8] = include_bytes!("../../fixtures/run-2/between-parts.safetensors");
    for (bytes, expected) in [(format_1, &[[-5.0, 9.0]][..]), (format_2, &[[-3.0, 1.0], [-3.0, 9.0]])] {
        let folder = tempdir()?;
        std::fs::create_dir(folder.path().join("checkpoints"))?;
        std::fs::write(checkpoint_in(folder.path(), 1), bytes)?;
        assert_eq!(
            threads(Device::CPU, expected.len()).run(|| in_two_parts(folder.path(), &[], 2))?,
            expected
        );
    }
    Ok(())
}

#[test]
fn a_run_that_loses_a_rank_resumes_on_any_number() {
    on_cpu(|device| {
        let folder = tempdir()?;
        let lost = threads(device, 2).run(|| {
            let mut trainer = Trainer::new(RECIPE)?;
            let mut run = trainer.run_in(folder.path())?.save_every(2).start()?;
            while run.next_step()? && (rank(), run.step()) != (1, 6) {
                trainer.step(&mut run)?;
            }
            Err::<(), _>(Error::new(ErrorKind::Device, "lost"))
        });
        assert_fails(lost, &["rank 1: lost"]);
        let (ending, warnings) = with_warnings(|| train(RECIPE, folder.path(), 8))?;
        assert!(ending.steps == 8 && warnings.contains("workers was 2, and is now 1"), "{warnings}");
        assert_eq!(threads(device, 4).run(|| train(RECIPE, folder.path(), NEVER))?[3].steps, 12);
        assert_eq!(metrics_in(&folder)?.len(), 12);
        Ok(())
    });
}

#[test]
fn the_logged_value_is_the_mean_over_the_whole_batch() -> Outcome {
    let folder = tempdir()?;
    threads(Device::CPU, 3).run(|| {
        let ((params, adamw), labels) =
            (tiny(Precision::F32, 1)?, Tensor::from_slice(&[1i64, 3, 4, 8, 6], [5])?);
        let loader = Loader::new(&Dataset::new(&labels.unsqueeze(1)?, &labels)?, 4)?.in_order();
        let mut run = Run::of(&params, &adamw).data(loader).steps(2).out(folder.path()).start()?;
        while run.next_step()? {
            let mean = run.batch()?[1].cast(DType::F32)?.mean()?;
            run.log("label", &mean)?;
        }
        run.finish()
    })?;
    assert_eq!(
        Vec::from_iter(metrics_in(&folder)?.iter().map(|line| line["label"].as_f64())),
        [Some(4.0), Some(6.0)]
    );
    Ok(())
}

#[test]
fn ranks_whose_weights_or_settings_differ_save_nothing() -> Outcome {
    let folder = tempdir()?;
    let parted = threads(Device::CPU, 2).run(|| {
        let (params, adamw) = tiny(Precision::F32, 3)?;
        let run = Run::of(&params, &adamw).out(folder.path()).start()?;
        params.get("weight")?.assign(&Tensor::ones([3], DType::F32)?.mul(rank() as f64)?)?;
        run.finish()
    });
    assert_fails(parted, &["\"weight\" differ between rank 0 and rank 1"]);
    assert!(!checkpoint_in(folder.path(), 0).exists());

    let uneven = threads(Device::CPU, 2).run(|| {
        let (params, adamw) = tiny(Precision::F32, 3)?;
        Run::of(&params, &adamw).steps(2 - rank() as u64).start()?.finish()
    });
    assert_fails(uneven, &["rank 1's run differs from rank 0's", "was 2 steps", "now 1 steps"]);
    Ok(())
}
