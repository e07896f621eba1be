//! Checkpoints that ranks write side by side.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use hotloop::parallel::Parallel;
use hotloop::{Device, Run, Sgd, Weights};
use tempfile::tempdir;

use super::*;
use crate::parallel::threads;
use crate::support::check::assert_same_bits;
use crate::support::warnings::with_warnings;
use crate::support::{Outcome, assert_fails};

const IN_PARTS: Recipe = Recipe {
    sharding: Sharding::All,
    depth: 2,
    parts: 3,
    has_own_rules: true,
    has_convolution: true,
    ..RECIPE
};

/// Trains in `folder` until `parts` are done, and returns where it resumed. It saves after each second part.
fn run_in(job: &Parallel, recipe: Recipe, folder: &Path, parts: u64) -> Result<Option<u64>> {
    let resumed = job.run(|| {
        let model = Model::new(recipe)?;
        let mut run = Run::of(&model.params, &model.adamw)
            .steps(parts)
            .out(folder)
            .resume(true)
            .save_every(2)
            .keep(2)
            .start()?;
        let (mut train, resumed) = (model.trainer(), run.resumed_from());
        while run.next_step()? {
            train(run.step())?;
            if rank() == 0 && env::var_os(FOLDER).is_some() {
                println!("\nat {}", run.step());
            }
        }
        run.finish().map(|_| resumed)
    })?;
    Ok(resumed[0])
}

fn weights_in(folder: impl AsRef<Path>) -> Result<Vec<Tensor>> {
    Ok(Weights::read(folder)?.iter().map(|(_, own)| own.clone()).collect())
}

fn files_in(folder: impl AsRef<Path>) -> Outcome<Vec<String>> {
    let entries = fs::read_dir(folder.as_ref().join("checkpoints"))?;
    let mut names =
        entries.map(|own| Ok(own?.file_name().display().to_string())).collect::<Outcome<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

fn file(folder: impl AsRef<Path>, name: &str) -> PathBuf {
    folder.as_ref().join("checkpoints").join(name)
}

fn copy_run(from: impl AsRef<Path>) -> Outcome<tempfile::TempDir> {
    let copy = tempdir()?;
    fs::create_dir(copy.path().join("checkpoints"))?;
    files_in(&from)?.iter().try_for_each(|name| fs::copy(file(&from, name), file(&copy, name)).map(drop))?;
    Ok(copy)
}

on_each_device! {
    fn the_same_ranks_resume_bit_for_bit_between_parts(device) {
        let narrow = Recipe { sharding: Sharding::State, precision: Precision::Bf16, state: StatePrecision::Bf16, ..IN_PARTS };
        for recipe in [IN_PARTS, narrow] {
            let (job, alone, folder) = (threads(device, 3), tempdir()?, tempdir()?);
            run_in(&job, recipe, alone.path(), 9)?;
            for (parts, resumed) in [(3, None), (5, Some(3)), (9, Some(5))] {
                assert_eq!(run_in(&job, recipe, folder.path(), parts)?, resumed);
            }
            assert_same_bits(&weights_in(&folder)?, &weights_in(&alone)?, &format!("{recipe:?}"));
            let of_step = |step| ["", ".shard-0000-of-0003", ".shard-0001-of-0003", ".shard-0002-of-0003"].map(|own| format!("step-00000000{step}{own}.safetensors"));
            assert_eq!(files_in(&folder)?, [of_step(8), of_step(9)].concat());
        }
    }
}

#[test]
fn any_number_of_ranks_resumes_with_any_sharding() -> Outcome {
    for saver in [Sharding::All, Sharding::None] {
        let (saved, job) = (tempdir()?, threads(Device::CPU, 3));
        run_in(&job, Recipe { sharding: saver, ..IN_PARTS }, saved.path(), 5)?;
        let same = copy_run(&saved)?;
        run_in(&job, Recipe { sharding: saver, ..IN_PARTS }, same.path(), 6)?;
        let moved = distance(&weights_in(&same)?, &weights_in(&saved)?)?;
        for (ranks, sharding) in
            [(1, Sharding::All), (2, Sharding::None), (2, Sharding::State), (8, Sharding::All)]
        {
            let (folder, job, recipe) =
                (copy_run(&saved)?, threads(Device::CPU, ranks), Recipe { sharding, ..IN_PARTS });
            assert_eq!(run_in(&job, recipe, folder.path(), 5)?, Some(5));
            assert_same_bits(&weights_in(&folder)?, &weights_in(&saved)?, "as loaded");
            run_in(&job, recipe, folder.path(), 6)?;
            let error = distance(&weights_in(&folder)?, &weights_in(&same)?)?;
            assert!(error < moved / 50.0, "{saver} to {ranks} with {sharding}: {error} of {moved}");
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_counts_only_when_all_its_shards_are_whole() -> Outcome {
    let (saved, job, recipe) =
        (tempdir()?, threads(Device::CPU, 2), Recipe { sharding: Sharding::State, depth: 0, ..RECIPE });
    run_in(&job, recipe, saved.path(), 4)?;
    let (main, shard) = ("step-000000004.safetensors", "step-000000004.shard-0001-of-0002.safetensors");

    // As when a rank was killed before its shard was done.
    let folder = copy_run(&saved)?;
    fs::rename(file(&folder, main), file(&folder, &format!("{main}.pending")))?;
    fs::rename(file(&folder, shard), file(&folder, &format!("{shard}.7-0.partial")))?;
    assert_eq!(run_in(&job, recipe, folder.path(), 2)?, Some(2));
    assert!(files_in(&folder)?.iter().all(|name| name.starts_with("step-000000002")));

    type Damage = fn(&Path) -> std::io::Result<()>;
    let cases: [(Damage, &str); 4] = [
        (|path| fs::remove_file(path), "this shard of a checkpoint is missing"),
        (|path| fs::write(path, &fs::read(path)?[..5000]), "not a whole safetensors file"),
        (
            |path| {
                fs::write(
                    path,
                    fs::read(path)?
                        .iter()
                        .enumerate()
                        .map(|(at, byte)| byte ^ u8::from(at == 5000))
                        .collect::<Vec<_>>(),
                )
            },
            "its checksum is wrong",
        ),
        (
            |path| {
                fs::copy(path.with_file_name("step-000000002.shard-0001-of-0002.safetensors"), path).map(drop)
            },
            "is of another checkpoint",
        ),
    ];
    for (damage, words) in cases {
        let folder = copy_run(&saved)?;
        damage(&file(&folder, shard))?;
        let (resumed, warnings) = with_warnings(|| run_in(&job, recipe, folder.path(), 4))?;
        assert!(resumed == Some(2) && warnings.contains(words), "{warnings}");
        assert!(file(&folder, "step-000000004.shard-0000-of-0002.safetensors.damaged").exists());
        assert_same_bits(&weights_in(&folder)?, &weights_in(&saved)?, words);
    }
    Ok(())
}

#[test]
fn ranks_that_do_not_share_the_folder_are_told_before_they_train() -> Outcome {
    let folder = tempdir()?;
    let started = threads(Device::CPU, 2).run(|| {
        let model = Model::new(Recipe { sharding: Sharding::State, depth: 0, ..RECIPE })?;
        Run::of(&model.params, &model.adamw).out(folder.path().join(rank().to_string())).start().map(drop)
    });
    assert_fails(started, &["all need the same folder, and rank 1's"]);
    Ok(())
}

#[test]
fn checkpoints_that_never_get_a_shard_leave_nothing_behind() -> Outcome {
    let root = tempdir()?;
    let [folder, link] = ["run", "link"].map(|name| root.path().join(name));
    std::os::unix::fs::symlink(&folder, &link)?;
    let most = threads(Device::CPU, 2).run(|| {
        let model = Model::new(Recipe { sharding: Sharding::State, depth: 0, ..RECIPE })?;
        let out = if rank() == 0 { &folder } else { &link };
        let mut run = Run::of(&model.params, &model.adamw).out(out).steps(8).save_every(1).start()?;
        if rank() == 1 {
            fs::remove_file(&link).and_then(|()| fs::create_dir_all(link.join("checkpoints"))).unwrap();
        }
        let (mut train, mut most) = (model.trainer(), 0);
        while run.next_step()? {
            train(run.step())?;
            most = most.max(files_in(&folder).unwrap().len());
        }
        run.finish().map(|_| most)
    })?;
    assert!(most[0] <= 4 && files_in(&folder)?.is_empty(), "{most:?}");
    Ok(())
}

#[test]
fn a_part_that_reaches_a_matrix_on_one_rank_alone_is_saved() -> Outcome {
    let trained = |folder: &Path, parts: u64| {
        threads(Device::CPU, 2).run(|| {
            let params = Params::new(Precision::F32).with_sharding(Sharding::State);
            let ones = |name| params.param(name, || Tensor::ones([TOKENS, WIDTH], DType::F32));
            let (weights, adamw) = ([ones("a")?, ones("b")?], AdamW::new(&params));
            let mut run = Run::of(&params, &adamw).steps(parts).out(folder).resume(true).start()?;
            while run.next_step()? {
                let gradients = weights[rank()].value()?.square()?.mean()?.backward()?;
                if run.step() == 1 { adamw.accumulate(gradients) } else { adamw.update(gradients) }?;
            }
            run.finish().map(drop)
        })
    };
    let (alone, folder) = (tempdir()?, tempdir()?);
    trained(alone.path(), 2)?;
    [1, 2].into_iter().try_for_each(|parts| trained(folder.path(), parts).map(drop))?;
    assert_same_bits(&weights_in(&folder)?, &weights_in(&alone)?, "resumed");
    Ok(())
}

#[test]
fn a_checkpoint_has_what_other_code_wrote_into_adopted_weights() -> Outcome {
    let folder = tempdir()?;
    let resumed = |value: f64| {
        threads(Device::CPU, 2).run(|| {
            let params = Params::new(Precision::F32).with_sharding(Sharding::State);
            let theirs = hotloop::State::new(&Tensor::zeros([TOKENS, WIDTH], DType::F32)?)?;
            params.adopt("w", theirs.clone())?;
            let mut run =
                Run::of(&params, &Sgd::new(&params)).steps(1).out(folder.path()).resume(true).start()?;
            while run.next_step()? {
                theirs.assign(&theirs.get()?.add(value)?)?;
            }
            run.finish().and_then(|_| theirs.get()?.min()?.item::<f32>())
        })
    };
    assert_eq!([resumed(3.0)?, resumed(5.0)?], [[3.0; 2]; 2]);
    Ok(())
}

const FOLDER: &str = "HOTLOOP_TEST_SHARDS";

#[test]
fn ranks_that_are_killed_in_their_saves_end_as_ones_left_alone() -> Outcome {
    let (job, recipe, parts) = (threads(Device::CPU, 3), Recipe { has_convolution: false, ..IN_PARTS }, 60);
    if let Some(folder) = env::var_os(FOLDER) {
        run_in(&job, recipe, folder.as_ref(), parts)?;
        return Ok(());
    }
    let (alone, folder, mut unfinished) = (tempdir()?, tempdir()?, 0);
    let test = thread::current().name().ok_or("a test's thread has its name")?.to_owned();
    let is_saving =
        || files_in(&folder).is_ok_and(|all| all.iter().any(|name| !name.ends_with(".safetensors")));
    for kill in 0..8 {
        let mut command = Command::new(env::current_exe()?);
        let mut child = command
            .args([&test, "--exact", "--nocapture"])
            .env(FOLDER, folder.path())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines().map_while(Result::ok);
        lines.by_ref().filter(|line| line.starts_with("at ")).take(2 + kill % 4).for_each(drop);
        let waiting = Instant::now();
        while !is_saving() && waiting.elapsed() < Duration::from_secs(2) {}
        thread::sleep(Duration::from_micros(500 * (kill as u64 / 2)));
        child.kill()?;
        child.wait()?;
        unfinished += usize::from(is_saving());
    }
    run_in(&job, recipe, alone.path(), parts)?;
    assert!(run_in(&job, recipe, folder.path(), parts)?.is_some() && unfinished > 0);
    assert_same_bits(&weights_in(&folder)?, &weights_in(&alone)?, "resumed");
    assert_eq!(files_in(&folder)?, files_in(&alone)?);
    Ok(())
}

/// A matrix that lies by columns gets one part, and then another and the update. Every number is exact.
fn by_columns(job: &Parallel, folder: &Path, parts: u64) -> Result<Vec<Tensor>> {
    job.run(|| {
        let params =
            Params::new(Precision::Bf16).with_state(StatePrecision::Bf16).with_sharding(Sharding::All);
        let rows = || Tensor::arange(128, DType::F32)?.broadcast_to([513, 128])?.contiguous()?.t();
        let (weight, sgd) = (params.param("w", rows)?, Sgd::new(&params).lr(1.0));
        let mut run = Run::of(&params, &sgd).steps(parts).out(folder).resume(true).start()?;
        while run.next_step()? {
            let loss = weight.value()?.mul(if run.step() == 1 { 4.0 } else { 2.0 })?.sum()?;
            let gradients = loss.backward()?.with_weight(1.0 / ranks() as f64)?;
            if run.step() == 1 { sgd.accumulate(gradients) } else { sgd.update(gradients) }?;
        }
        run.finish()?;
        weight.master()?.sub(rows()?)
    })
}

/// `HOTLOOP_NEW_SAMPLE` names a folder in which to make a sample of the present format.
#[test]
fn the_stored_sample_of_format_4_resumes() -> Outcome {
    if let Some(folder) = env::var_os("HOTLOOP_NEW_SAMPLE") {
        by_columns(&threads(Device::CPU, 2), folder.as_ref(), 1)?;
    }
    for ranks in [1, 2, 4] {
        let folder = copy_run(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/run-4"))?;
        let moved = by_columns(&threads(Device::CPU, ranks), folder.path(), 2)?;
        assert_eq!(moved[0].ne(-3.0)?.sum()?.item::<i64>()?, 0);
        assert!(file(&folder, "step-000000001.shard-0001-of-0002.safetensors").exists());
    }
    Ok(())
}
