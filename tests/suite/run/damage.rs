//! Cut files, flipped bits and disks that take no more.

use std::fs;

use hotloop::Weights;
use tempfile::tempdir;

use super::*;
use crate::support::{assert_fails, on_cpu};

#[test]
fn any_cut_or_flipped_bit_of_a_checkpoint_is_an_error_that_names_it() {
    on_cpu(|_| {
        let (folder, (params, adamw)) = (tempdir()?, tiny(Precision::F32, 3)?);
        let start = || Run::of(&params, &adamw).out(folder.path()).resume(true).start();
        start()?.finish()?;
        let path = checkpoint_in(folder.path(), 0);
        let whole = fs::read(&path)?;
        for place in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[place] ^= 1 << (place % 8);
            for bytes in [&flipped, &whole[..place]] {
                fs::write(&path, bytes)?;
                assert_fails(start(), &["no good checkpoint", "step-000000000.safetensors: "]);
            }
        }
        fs::write(&path, whole)?;
        assert_eq!(start()?.resumed_from(), Some(0));
        Ok(())
    });
}

#[test]
fn damaged_weights_are_an_error_that_names_them() {
    on_cpu(|_| {
        let (folder, (params, _)) = (tempdir()?, tiny(Precision::F32, 3)?);
        let path = folder.path().join("own.safetensors");
        params.save(&path)?;
        let mut flipped = fs::read(&path)?;
        *flipped.last_mut().unwrap() ^= 1;
        for (bytes, reason) in [
            (&flipped[..], "checksum is wrong"),
            (&flipped[..20], "has 20 bytes, and claims a header"),
            (&[], "ends after 0 bytes"),
            (&[0xFF; 9], "claims a header of 18446744073709551615"),
            (b"PK\x03\x04 of a zip archive", "torch.save"),
        ] {
            fs::write(&path, bytes)?;
            assert_fails(Weights::read(&path), &["own.safetensors: ", reason]);
        }
        assert_fails(params.save(folder.path().join("no/such")), &["no/such: No such file"]);
        Ok(())
    });
}

#[test]
fn a_resume_falls_back_to_the_last_good_checkpoint_and_says_so() {
    on_cpu(|_| {
        let (alone, folder) = (tempdir()?, tempdir()?);
        train(RECIPE, alone.path(), NEVER)?;
        train(RECIPE, folder.path(), 7)?;
        let [cut, flipped] = [7, 6].map(|step| checkpoint_in(folder.path(), step));
        fs::File::options().write(true).open(cut)?.set_len(2000)?;
        let mut bytes = fs::read(&flipped)?;
        *bytes.last_mut().unwrap() ^= 4;
        fs::write(flipped, bytes)?;

        let (_, warnings) = with_warnings(|| train(RECIPE, folder.path(), NEVER))?;
        for part in [
            "07.safetensors: this is not a whole",
            "06.safetensors: this file is damaged",
            "falling back to",
            "04.safetensors",
        ] {
            assert!(warnings.contains(part), "{warnings}");
        }
        assert_eq!((weights_in(&folder)?, metrics_in(&folder)?), (weights_in(&alone)?, metrics_in(&alone)?));
        let names = names_in(&folder.path().join("checkpoints"))?;
        assert_eq!((names.len(), names.iter().filter(|name| name.ends_with(".damaged")).count()), (5, 2));
        Ok(())
    });
}

#[test]
fn a_newer_format_is_refused_and_not_taken_for_damage() {
    on_cpu(|_| {
        let folder = tempdir()?;
        train(RECIPE, folder.path(), 3)?;
        let newest = checkpoint_in(folder.path(), 3);
        rewrite(&newest, |header| header["__metadata__"]["hotloop_checkpoint"] = "5".into())?;
        assert_fails(train(RECIPE, folder.path(), NEVER), &["03.safetensors: this checkpoint has format 5"]);
        assert!(newest.exists());
        let weights = folder.path().join("model.safetensors");
        rewrite(&weights, |header| header["__metadata__"]["hotloop_weights"] = "3".into())?;
        assert_fails(Weights::read(weights), &["model.safetensors: this file of weights has format 3"]);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn metrics_on_a_full_disk_fail_the_run_by_name_after_the_weights_are_written() {
    on_cpu(|_| {
        let folder = tempdir()?;
        std::os::unix::fs::symlink("/dev/full", folder.path().join("metrics.jsonl"))?;
        assert_fails(train(RECIPE, folder.path(), NEVER), &["metrics.jsonl: No space left on device"]);
        assert!(Weights::read(folder.path().join("model.safetensors"))?.get("head.weight").is_some());
        Ok(())
    });
}

#[test]
fn a_checkpoint_that_cannot_be_written_costs_neither_the_training_nor_the_weights() {
    on_cpu(|_| {
        let alone = tempdir()?;
        train(RECIPE, alone.path(), NEVER)?;
        for blocked in [&[2, 4, 6, 8, 10, 12][..], &[12], &[2, 4]] {
            let (folder, mut trainer, (average, _)) =
                (tempdir()?, Trainer::new(RECIPE)?, tiny(Precision::F32, 3)?);
            let mut run =
                trainer.run_in(folder.path())?.model("average", &average).save_every(2).keep(9).start()?;
            // No file can be renamed over a folder.
            blocked.iter().try_for_each(|&step| fs::create_dir(checkpoint_in(folder.path(), step)))?;
            while run.next_step()? {
                trainer.step(&mut run)?;
            }
            if blocked.contains(&12) {
                assert_fails(run.finish(), &["step-000000012.safetensors: ", "the weights are in"]);
                assert!(Weights::read(folder.path().join("average.safetensors"))?.get("weight").is_some());
            } else {
                run.finish()?;
            }
            assert_eq!(
                (weights_in(&folder)?, metrics_in(&folder)?),
                (weights_in(&alone)?, metrics_in(&alone)?)
            );
        }
        Ok(())
    });
}
