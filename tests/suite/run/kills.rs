//! A trainer in a process of its own, killed at random moments and resumed each time; and signals.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use hotloop::Device;
use tempfile::tempdir;

use super::*;

const FOLDER: &str = "HOTLOOP_TEST_RUN";
/// How many kills to make, in place of the few of an ordinary test run.
const KILLS: &str = "HOTLOOP_KILLS";
/// Set for a process that is to be killed. It waits for that in the end, however late the kill comes.
const DOOMED: &str = "HOTLOOP_TEST_DOOMED";
const SAVE_EVERY: u64 = 2;
/// A process is killed within about this many steps.
const REACH: u64 = 12;

/// The child: says where it starts and each step that it begins.
fn be_trainer(recipe: Recipe, folder: &Path) -> Outcome {
    let mut trainer = Trainer::new(recipe)?;
    // Makes a save long enough to be hit often.
    trainer.params.state("ballast", || Tensor::ones([1 << 19], DType::F32))?;
    let mut run = trainer.run_in(folder)?.resume(true).save_every(SAVE_EVERY).start()?;
    println!("\nat {}", run.step());
    let last = env::var_os(DOOMED).map(|_| run.step() + REACH + 4);
    while run.next_step()? {
        trainer.step(&mut run)?;
        println!("at {}", run.step());
        if Some(run.step()) == last {
            thread::sleep(Duration::from_secs(60));
        }
    }
    Ok(run.finish().map(drop)?)
}

/// A process that runs the calling test again.
fn this_test() -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    let test = thread::current().name().ok_or("a test's thread has its name")?.to_owned();
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).stdout(Stdio::piped());
    Ok(command)
}

fn is_saving(folder: &Path) -> bool {
    names_in(&folder.join("checkpoints"))
        .is_ok_and(|names| names.iter().any(|name| name.ends_with(".partial")))
}

fn killed_and_resumed(device: Device, usual_kills: u64) -> Outcome {
    let kills = env::var(KILLS).map_or(Ok(usual_kills), |kills| kills.parse())?;
    // With no convolution, a process on a GPU does not have to load cuDNN.
    let (precision, steps) = (Precision::best_for(device)?, kills * (REACH + 4) + 10);
    let recipe = Recipe { precision, steps, channels: None, ..RECIPE };
    if let Some(folder) = env::var_os(FOLDER) {
        return be_trainer(recipe, folder.as_ref());
    }
    let mut command = this_test()?;
    let (alone, folder) = (tempdir()?, tempdir()?);
    let mut trainer = Trainer::new(recipe)?;
    trainer.train(trainer.run_in(alone.path())?, NEVER)?;

    let (mut starts, mut inside_saves, mut state) = (Vec::new(), 0, 1u64);
    let mut random_below = |end: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % end
    };
    for kill in 0..kills {
        let mut child = command.env(FOLDER, folder.path()).env(DOOMED, "1").spawn()?;
        let lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines().map_while(Result::ok);
        let mut steps = lines.filter_map(|line| line.strip_prefix("at ")?.parse::<u64>().ok());
        starts.push(steps.next().ok_or("the trainer did not start")?);
        // One in five dies before it can have saved. The others have at least one new checkpoint.
        let lived =
            if kill % 5 == 4 { random_below(2) } else { 2 * SAVE_EVERY + 1 + random_below(REACH - 4) };
        steps.by_ref().take(lived as usize).for_each(drop);
        thread::sleep(Duration::from_micros(random_below(2000)));
        // Every other one waits for a save to begin.
        let waiting = Instant::now();
        while kill % 2 == 1 && !is_saving(folder.path()) && waiting.elapsed() < Duration::from_secs(2) {}
        child.kill()?;
        assert_eq!(child.wait()?.code(), None, "the trainer ended before it was killed");
        inside_saves += u64::from(is_saving(folder.path()));
    }
    assert!(command.env_remove(DOOMED).output()?.status.success());

    let distinct = BTreeSet::from_iter(starts.iter().filter(|&&step| step > 0)).len() as u64;
    println!(
        "{kills} kills on {device}, {inside_saves} inside a save; {distinct} different starts past 0: {starts:?}"
    );
    let epoch_steps = SAMPLES.div_ceil(recipe.batch) as u64;
    assert!(2 * distinct >= kills && starts.iter().any(|&step| step > epoch_steps) && inside_saves > 0);
    assert!(weights_in(&folder)? == weights_in(&alone)?, "the weights differ");
    assert_eq!(metrics_in(&folder)?, metrics_in(&alone)?);
    assert_eq!(names_in(&folder.path().join("checkpoints"))?.len(), 3);
    Ok(())
}

on_each_device! {
    fn a_run_that_is_killed_again_and_again_ends_as_one_left_alone(device) {
        killed_and_resumed(device, if device.is_cuda() { 4 } else { 12 })?;
    }
}

#[test]
#[cfg(unix)]
fn a_signal_that_no_stop_can_serve_ends_the_process() -> Outcome {
    use std::os::unix::process::ExitStatusExt;

    use signal_hook::consts::{SIGINT, SIGTERM};
    use signal_hook::low_level::raise;

    const SIGNAL: &str = "HOTLOOP_TEST_SIGNAL";
    if let Ok(signal) = env::var(SIGNAL) {
        let (signal, stop) = (signal.parse()?, Stop::on_signals()?);
        raise(signal)?;
        while !stop.is_requested() {
            thread::sleep(Duration::from_millis(1));
        }
        println!("\nheard {:?}", stop.signal());
        // Ctrl-C comes again later, and SIGTERM when the stop is gone.
        thread::sleep(Duration::from_millis(if signal == SIGINT { 1100 } else { 0 }));
        let _alive = (signal == SIGINT).then_some(stop);
        raise(signal)?;
        thread::sleep(Duration::from_secs(20));
        return Ok(());
    }
    for signal in [SIGINT, SIGTERM] {
        let output = this_test()?.env(SIGNAL, signal.to_string()).output()?;
        assert!(String::from_utf8(output.stdout)?.contains(&format!("heard Some({signal})")));
        assert_eq!(output.status.signal(), Some(signal));
    }
    Ok(())
}

on_each_device! {
    fn exit_waits_for_the_checkpoint_that_is_being_written(_) {
        if let Some(folder) = env::var_os(FOLDER) {
            let (params, adamw) = tiny(Precision::F32, 1 << 22)?;
            let mut run = Run::of(&params, &adamw).out(folder).save_every(1).start()?;
            assert!(run.next_step()? && run.next_step()?);
            std::process::exit(7);
        }
        let folder = tempdir()?;
        assert_eq!(this_test()?.env(FOLDER, folder.path()).output()?.status.code(), Some(7));
        assert_eq!(names_in(&folder.path().join("checkpoints"))?, ["step-000000001.safetensors"]);
    }
}
