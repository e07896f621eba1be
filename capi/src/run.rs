//! Runs: the frame around a training loop, with its checkpoints and metrics.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::run::Builder;
use hotloop::{Result, Run};
use hotloop_hl::error;
use parking_lot::Mutex;

use crate::arguments::{Setting, Settings, path, text, with};
use crate::handle::{Handles, exclusive};
use crate::optimizer::{OPTIMIZERS, OptimizerHandle};
use crate::status::{Status, answer, call};
use crate::tensor::{TENSORS, TensorHandle};
use crate::worker::placed;

/// Counts a loop's steps, saves checkpoints in the background, and resumes from them bit for bit.
pub struct RunHandle;

/// None once it is finished.
pub static RUNS: Handles<RunHandle, Arc<Mutex<Option<Run>>>> = Handles::new("run");

fn with_run<T>(
    handle: *mut RunHandle,
    action: impl FnOnce(&mut Option<Run>) -> Option<Result<T>>,
) -> Result<T> {
    let run = placed().and(RUNS.get(handle))?;
    action(&mut *exclusive(&run, "run")?).unwrap_or_else(|| Err(error!(Invalid, "the run is finished")))
}

/// Starts a run in `folder`, whose checkpoints hold the optimizer, its parameters and the thread's generator.
/// The settings are "steps" (in all; else no end), "save_every" (steps; else five minutes), "keep" (3
/// checkpoints) and "resume". Without that last switch, a folder that holds a run is an error.
///
/// # Safety
/// `folder` is a C string, and there are `count` settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_run_start(
    optimizer: *mut OptimizerHandle,
    folder: *const c_char,
    settings: *const Setting,
    count: usize,
    run: Option<&mut MaybeUninit<*mut RunHandle>>,
) -> Status {
    answer(run, || {
        // SAFETY: the caller's promise.
        let (folder, settings) = unsafe { (path(folder, "the folder")?, Settings::read(settings, count)?) };
        settings.allow(&["steps", "save_every", "keep", "resume"])?;
        let run = placed().and(OPTIMIZERS.get(optimizer))?.run().out(folder);
        let run = with(run, settings.whole("steps")?, Builder::steps);
        let run = with(run, settings.whole("save_every")?, Builder::save_every);
        let run = with(run, settings.whole("keep")?, Builder::keep);
        let run = with(run, settings.switch("resume")?, Builder::resume);
        Ok(RUNS.insert(Arc::new(Mutex::new(Some(run.start()?)))))
    })
}

/// Ends the step before, and saves if that is due. Gives the number of the step to do now, from 1, or 0 when
/// all are done. Choose the batch by that number, and a resumed run gets the same ones.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_run_next(run: *mut RunHandle, step: Option<&mut MaybeUninit<u64>>) -> Status {
    let next = |run: &mut Run| Ok(if run.next_step()? { run.step() } else { 0 });
    answer(step, || with_run(run, |run| run.as_mut().map(next)))
}

/// Adds a tensor of one element to the current step's metrics, without waiting for it.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_run_log(
    run: *mut RunHandle,
    name: *const c_char,
    value: *mut TensorHandle,
) -> Status {
    call(|| {
        // SAFETY: the caller's promise.
        let (name, value) = (unsafe { text(name, "the name") }?, TENSORS.get(value)?);
        with_run(run, |run| run.as_mut().map(|run| run.log(name, &value)))
    })
}

/// Counts the current step as done, saves a checkpoint and model.safetensors, and waits until they are on the
/// disk. Releasing a run without this saves nothing more. If the checkpoint or the metrics could not be written,
/// it fails after it has written the weights.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_run_finish(run: *mut RunHandle) -> Status {
    call(|| with_run(run, |run| run.take().map(Run::finish)).map(drop))
}
