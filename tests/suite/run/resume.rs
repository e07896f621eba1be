//! Stopping and resuming gives the run that was left alone, and a resume of anything else is refused.

use std::fs;

use hotloop::optim::Schedule;
use hotloop::{Device, Generator, Sgd, Weights};
use tempfile::tempdir;

use super::*;
use crate::support::check::assert_values;
use crate::support::child::{Child, in_child};
use crate::support::{assert_fails, error_text, fresh_cpu};

on_each_device! {
    fn a_stopped_run_ends_as_one_left_alone(_) {
        for precision in [Precision::F32, Precision::Bf16] {
            let (recipe, alone, broken) = (Recipe { precision, ..RECIPE }, tempdir()?, tempdir()?);
            assert!(!train(recipe, alone.path(), NEVER)?.stopped);
            // The folder is missing at first. The stops lie inside an epoch, at its end, and past it.
            let broken = broken.path().join("deep/er");
            for stop_at in [1, 3, 5, 8] {
                let ending = train(recipe, &broken, stop_at)?;
                assert_eq!((ending.steps, ending.stopped, ending.signal), (stop_at, true, None));
                assert_ne!(weights_in(&broken)?, weights_in(&alone)?);
            }
            // The second time there is nothing left to do.
            for _ in 0..2 {
                let (ending, warnings) = with_warnings(|| train(recipe, &broken, NEVER))?;
                assert_eq!((ending.steps, ending.stopped, warnings.as_str()), (12, false, ""));
                assert_eq!(weights_in(&broken)?, weights_in(&alone)?);
                assert_eq!(metrics_in(&broken)?, metrics_in(&alone)?);
                assert_eq!(fs::read(checkpoint_in(&broken, 12))?, fs::read(checkpoint_in(alone.path(), 12))?);
            }
            let kept = [8, 10, 12].map(|step| format!("step-{step:09}.safetensors"));
            assert_eq!(names_in(&broken.join("checkpoints"))?, kept);
        }
    }

    fn a_step_that_was_recorded_before_the_resume_sees_the_restored_state(_) {
        let (alone, broken) = (tempdir()?, tempdir()?);
        train(RECIPE, alone.path(), NEVER)?;
        train(RECIPE, broken.path(), 3)?;
        let mut trainer = Trainer::new(RECIPE)?;
        trainer.step.prepare(trainer.data.batches(8).next().unwrap()?)?;
        trainer.train(trainer.run_in(broken.path())?.resume(true), NEVER)?;
        assert_eq!(weights_in(&broken)?, weights_in(&alone)?);
    }

    fn masters_and_moments_come_back_in_f32_in_a_new_process(_) {
        let [master, moment] = [1.0 + 0.5f64.powi(10), 1.0 + 0.5f64.powi(12)];
        let build = || tiny(Precision::Bf16, 1).map(|(params, adamw)| (params, adamw.lr(0.0).betas(0.0, 0.9)));
        let save = |child: &mut Child| -> Outcome {
            let (params, adamw) = build()?;
            let weight = params.get("weight")?;
            weight.assign(&Tensor::full([1], master, DType::F32)?)?;
            let mut run = Run::of(&params, &adamw).out(child.folder()).steps(1).start()?;
            while run.next_step()? {
                adamw.update(weight.master()?.mul(moment)?.sum()?.backward()?)?;
            }
            Ok(run.finish().map(drop)?)
        };
        in_child(save, |folder| {
            let (params, adamw) = build()?;
            let weight = params.get("weight")?;
            weight.assign(&Tensor::zeros([1], DType::F32)?)?;
            assert_eq!(Run::of(&params, &adamw).out(folder).resume(true).start()?.resumed_from(), Some(1));
            assert_eq!(weight.master()?.to_bytes()?, (master as f32).to_le_bytes());
            assert_eq!(adamw.state(&weight, "exp_avg")?.to_bytes()?, (moment as f32).to_le_bytes());
            assert_values(&weight.value()?, &[1.0]);
            assert_values(&adamw.updates()?, &[1.0]);
            Ok(())
        })?;
    }

    fn further_parts_waiting_gradients_and_a_changed_rate_are_kept(_) {
        let train = |folder: &Path, steps: u64| -> Outcome<Vec<Vec<u8>>> {
            Worker::set_generator(Generator::new(2));
            let ((params, adamw), (others, _)) = (tiny(Precision::F32, 5)?, tiny(Precision::F32, 5)?);
            let (sgd, total) = (Sgd::new(&others).momentum(0.9), params.state("total", || Tensor::zeros([], DType::F32))?);
            let (weight, other) = (params.get("weight")?, others.get("weight")?);
            let run = Run::of(&params, &adamw).model("other", &others).optimizer("sgd", &sgd);
            let mut run = run.out(folder).steps(steps).resume(true).start()?;
            while run.next_step()? {
                let loss = |weight: Tensor| weight.mul(Tensor::normal([5], 0.0, 1.0)?)?.sum();
                let gradients = loss(weight.value()?)?.backward()?;
                total.assign(&total.get()?.add(gradients.loss())?)?;
                if run.step() % 3 == 0 { adamw.update(gradients) } else { adamw.accumulate(gradients) }?;
                sgd.update(loss(other.value()?)?.backward()?)?;
                if run.step() == 2 {
                    sgd.set_lr(0.5)?;
                }
            }
            run.finish()?;
            Ok(vec![weight.master()?.to_bytes()?, other.master()?.to_bytes()?, total.get()?.to_bytes()?])
        };
        let (alone, broken) = (tempdir()?, tempdir()?);
        (0..7).try_for_each(|steps| train(broken.path(), steps).map(drop))?;
        assert_eq!(train(broken.path(), 7)?, train(alone.path(), 7)?);
        let final_weights = Weights::read(broken.path().join("model.safetensors"))?;
        assert_eq!(Vec::from_iter(final_weights.iter().map(|(name, _)| name)), ["weight"]);
        let sum_len = |step| Weights::read(checkpoint_in(broken.path(), step)).map(|all| all.get("optimizer/sum/weight").map(Tensor::len));
        assert_eq!([sum_len(5)?, sum_len(6)?], [Some(5), Some(0)]);
    }

    fn a_loss_that_is_not_finite_stops_the_run_and_replaces_no_checkpoint(_) {
        for save_every in [1, 2, 100] {
            let (folder, mut trainer) = (tempdir()?, Trainer::new(RECIPE)?);
            let mut run = trainer.run_in(folder.path())?.save_every(save_every).keep(1).start()?;
            let mut train = || {
                while run.next_step()? {
                    let [images, labels] = run.batch()?;
                    let images = if run.step() == 5 { images.full_like(f32::NAN)? } else { images };
                    trainer.step.run([images, labels])?;
                }
                Ok(())
            };
            assert_fails(train(), &["the loss is not finite at step 5"]);
            assert_fails(run.finish(), &["the loss is not finite at step 5"]);
            let kept = Vec::from_iter((save_every < 5).then_some("step-000000004.safetensors"));
            assert_eq!(names_in(&folder.path().join("checkpoints"))?, kept);
            assert!(weights_in(&folder).is_err());
        }
    }

    fn weights_that_are_not_finite_replace_no_checkpoint(_) {
        // The bad one lies past the first megabyte.
        let (folder, (params, adamw)) = (tempdir()?, tiny(Precision::F32, 300_000)?);
        let weight = params.get("weight")?;
        params.buffer("mask", || Tensor::full([2], f32::NEG_INFINITY, DType::F32))?;
        let mut run = Run::of(&params, &adamw).out(folder.path()).steps(2).save_every(1).keep(1).start()?;
        while run.next_step()? {
            if run.step() == 2 {
                weight.assign(&weight.master()?.with_slice(0, 299_999, &Tensor::full([1], f32::INFINITY, DType::F32)?)?)?;
            }
        }
        assert_fails(run.finish(), &["model/weight is not finite after step 2"]);
        assert_eq!(names_in(&folder.path().join("checkpoints"))?, ["step-000000001.safetensors"]);
    }

    fn a_checkpoint_moves_to_the_cpu_and_another_precision_with_a_warning(device) {
        let folder = tempdir()?;
        train(Recipe { precision: Precision::Bf16, ..RECIPE }, folder.path(), 3)?;
        let (stopped, _cpu) = (weights_in(&folder)?, Worker::on(fresh_cpu()).bind()?);
        let trainer = Trainer::new(RECIPE)?;
        let (run, warnings) = with_warnings(|| trainer.run_in(folder.path())?.resume(true).start())?;
        assert!(warnings.contains("no longer bit-equal") && warnings.contains("precision was bf16, and is now f32"), "{warnings}");
        assert_eq!(warnings.contains("device was"), device.is_cuda(), "{warnings}");
        assert_eq!((run.finish()?.steps, weights_in(&folder)?), (3, stopped));
        assert_eq!(train(RECIPE, folder.path(), NEVER)?.steps, 12);
    }
}

on_each_device! { alone
    fn a_device_with_no_room_for_a_snapshot_saves_the_same_file(device) {
        let save = |room: Option<usize>| -> Outcome<_> {
            let (folder, (params, adamw)) = (tempdir()?, tiny(Precision::F32, 1 << 20)?);
            params.buffer("turned", || Tensor::arange(6, DType::I64)?.reshape([2, 3])?.t())?;
            let run = Run::of(&params, &adamw).out(folder.path()).start()?;
            let live = device.memory()?.live;
            device.set_memory_limit(room.map(|room| live + room))?;
            let finished = with_warnings(|| run.finish());
            device.set_memory_limit(None)?;
            Ok((finished?.1, fs::read(checkpoint_in(folder.path(), 0))?))
        };
        let ((quiet, roomy), (warnings, tight)) = (save(None)?, save(Some(1 << 20))?);
        assert!(quiet.is_empty() && warnings.contains("no room"), "{quiet}, {warnings}");
        assert!(roomy == tight);
    }
}

#[test]
fn another_model_or_recipe_is_refused_by_its_differences() {
    crate::support::on_cpu(|_| {
        let folder = tempdir()?;
        train(RECIPE, folder.path(), 3)?;
        let before = (names_in(folder.path())?, weights_in(&folder)?, metrics_in(&folder)?);
        for (recipe, difference) in [
            (
                Recipe { betas: [0.9, 0.999], ..RECIPE },
                "optimizer.beta1 was 0.8, and is now 0.9; optimizer.beta2 was 0.9,",
            ),
            (Recipe { momentum: 0.5, ..RECIPE }, "optimizer.groups.0.momentum was 0.9, and is now 0.5"),
            (
                Recipe { steps: 20, ..RECIPE },
                "schedule was a cosine over 12 steps (warm-up 2, floor 0), and is now a cosine over 20",
            ),
            (Recipe { steps: 2, ..RECIPE }, "it has done 3 steps, and this run has only 2"),
            (Recipe { batch: 9, ..RECIPE }, "batches of 9"),
            (Recipe { channels: Some(3), ..RECIPE }, "model/norm.running_var has shape [4], not [3]"),
        ] {
            assert_fails(train(recipe, folder.path(), NEVER), &["step-000000003.safetensors", difference]);
        }
        let trainer = Trainer::new(RECIPE)?;
        let head = || trainer.params.get("head.weight")?.master()?.to_bytes();
        let (untouched, resume) =
            (head()?, || Ok::<_, hotloop::Error>(trainer.run_in(folder.path())?.resume(true)));
        assert_fails(resume()?.setting("dropout", 0.5).start(), &["dropout was not set, and is now 0.5"]);
        trainer.params.buffer("new", || Tensor::zeros([1], DType::F32))?;
        assert_fails(resume()?.start(), &["model/new is missing"]);
        assert_eq!(head()?, untouched);
        assert_eq!((names_in(folder.path())?, weights_in(&folder)?, metrics_in(&folder)?), before);

        // As many bytes as the four floats that belong there.
        let moment = "optimizer/moment/norm.bias/exp_avg";
        rewrite(&checkpoint_in(folder.path(), 3), |header| {
            header[moment]["shape"] = serde_json::json!([2, 2])
        })?;
        assert_fails(train(RECIPE, folder.path(), NEVER), &[&format!("{moment} has shape [2, 2], not [4]")]);
        Ok(())
    });
}

#[test]
fn a_folder_belongs_to_one_run() {
    crate::support::on_cpu(|_| {
        let (folder, (params, adamw)) = (tempdir()?, tiny(Precision::F32, 1)?);
        let start = |resume| Run::of(&params, &adamw).out(folder.path()).resume(resume).start();
        // A run that wrote nothing leaves the folder free.
        drop(start(false)?);
        let first = start(false)?;
        for resume in [false, true] {
            assert_fails(start(resume), &[&folder.path().display().to_string(), "is in use by another run"]);
        }
        first.finish()?;
        assert_fails(start(false), &["holds an earlier run"]);
        fs::remove_dir_all(folder.path().join("checkpoints"))?;
        for resume in [false, true] {
            assert_fails(start(resume), &["holds a model.safetensors and no checkpoint"]);
        }
        let (exported, weights) = (tempdir()?, folder.path().join("model.safetensors"));
        fs::copy(weights, exported.path().join("tuned.safetensors"))?;
        let exporting = Run::of(&params, &adamw).out(exported.path()).resume(true).export(|_| Ok(()));
        assert_fails(exporting.start(), &["holds a tuned.safetensors and no checkpoint"]);
        assert_fails(
            Run::of(&params, &adamw).out(folder.path().join("model.safetensors")).start(),
            &["is a file"],
        );
        Ok(())
    });
}

#[test]
fn settings_that_cannot_work_are_errors() {
    crate::support::on_cpu(|_| {
        let (params, adamw) = tiny(Precision::F32, 1)?;
        let run = || Run::of(&params, &adamw);
        for (run, part) in [
            (run().resume(true), "needs a folder"),
            (run().save_every(0), "every 0 steps"),
            (run().keep(0), "at least one checkpoint"),
            (run().out(""), "is empty"),
            (run().model("optimizer", &params), "two parts of the run are called \"optimizer\""),
            (run().setting("a", 1).setting("a", 2), "two settings called \"a\""),
            (run().optimizer("bad", &AdamW::new(&params).lr(-1.0)), "the learning rate is -1"),
        ] {
            let text = error_text(run.start());
            assert!(text.contains(part), "{text}");
        }
        assert_fails(run().start()?.batch(), &["has no batches"]);
        Ok(())
    });
}

#[test]
fn with_other_workers_the_generator_goes_on_past_all_that_was_drawn() {
    crate::support::on_cpu(|_| {
        let (folder, (params, adamw)) = (tempdir()?, tiny(Precision::F32, 1)?);
        let start = || Run::of(&params, &adamw).out(folder.path()).resume(true).start();
        start()?.finish()?;
        rewrite(&checkpoint_in(folder.path(), 0), |header| {
            let mut record: Value =
                serde_json::from_str(header["__metadata__"]["run"].as_str().unwrap()).unwrap();
            record["generators"] =
                serde_json::json!([{"seed": u64::MAX, "offset": 10}, {"seed": 4, "offset": 30}]);
            record["machine"]["workers"] = "2".into();
            header["__metadata__"]["run"] = record.to_string().into();
        })?;
        assert!(with_warnings(start)?.1.contains("workers was 2, and is now 1"));
        assert_eq!(Worker::generator(), Generator { seed: u64::MAX, offset: 30 });
        Ok(())
    });
}

/// The sample is `RECIPE`, stopped after step 3. `HOTLOOP_NEW_SAMPLE` names a folder to make such a run in.
#[test]
fn a_checkpoint_of_format_1_resumes() {
    let _worker = Worker::on(Device::CPU).bind().unwrap();
    let check = || -> Outcome {
        if let Some(folder) = std::env::var_os("HOTLOOP_NEW_SAMPLE") {
            train(RECIPE, folder.as_ref(), 3)?;
        }
        let (alone, folder) = (tempdir()?, tempdir()?);
        fs::create_dir(folder.path().join("checkpoints"))?;
        fs::write(
            checkpoint_in(folder.path(), 3),
            include_bytes!("../../fixtures/run-1/step-000000003.safetensors"),
        )?;
        fs::write(folder.path().join("metrics.jsonl"), include_bytes!("../../fixtures/run-1/metrics.jsonl"))?;
        fs::write(
            folder.path().join("model.safetensors"),
            include_bytes!("../../fixtures/run-1/model.safetensors"),
        )?;
        let (loaded, resumed) = (Trainer::new(RECIPE)?, Trainer::new(RECIPE)?);
        loaded.params.load(&Weights::read(folder.path().join("model.safetensors"))?)?;
        loaded.params.save(folder.path().join("again"))?;
        let (_, warnings) = with_warnings(|| resumed.run_in(folder.path())?.resume(true).start()?.finish())?;
        assert!(warnings.contains("version was 0.1.0, and is now"), "{warnings}");
        assert_eq!(
            fs::read(folder.path().join("again"))?,
            include_bytes!("../../fixtures/run-1/model.safetensors")
        );
        assert_eq!(fs::read(folder.path().join("again"))?, weights_in(&folder)?);

        // Another processor made the sample, so the last bits may differ.
        train(RECIPE, alone.path(), NEVER)?;
        train(RECIPE, folder.path(), NEVER)?;
        let (expected, found) = (metrics_in(&alone)?, metrics_in(&folder)?);
        assert_eq!((expected.len(), found.len()), (12, 12));
        for (expected, found) in expected.iter().zip(&found) {
            assert!(
                (expected["loss"].as_f64().unwrap() - found["loss"].as_f64().unwrap()).abs() < 1e-4,
                "{found}"
            );
        }
        Ok(())
    };
    check().unwrap();
}

#[test]
fn a_custom_schedule_is_known_by_its_description() {
    crate::support::on_cpu(|_| {
        let folder = tempdir()?;
        let run = |factor: f64| {
            let (params, adamw) = tiny(Precision::F32, 4)?;
            let schedule = Schedule::custom(format!("times {factor}"), move |done| done.mul(factor));
            Run::of(&params, &adamw.schedule(schedule)).out(folder.path()).resume(true).start()?.finish()
        };
        run(2.0)?;
        run(2.0)?;
        assert_fails(run(3.0), &["was custom: times 2", "is now custom: times 3"]);
        Ok(())
    });
}
