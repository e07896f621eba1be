//! Recorded steps, whose body is a C function.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::{Modes, Tensor, VariadicStep};
use hotloop_hl::{ensure, error};
use parking_lot::Mutex;

use crate::handle::{Handles, exclusive, with_temporaries};
use crate::status::{Status, answer, call, call_back, place_for};
use crate::tensor::{TensorHandle, handle_of, tensors};
use crate::worker::placed;

/// A function of tensors that is recorded once and then replayed: as one CUDA graph on a GPU.
pub struct StepHandle;

/// What a step does. It sets each output, and returns 0 or a status. Its inputs, and the tensors and gradients
/// that it makes, are released when it returns.
pub type StepFunction = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        inputs: *const *mut TensorHandle,
        outputs: *mut *mut TensorHandle,
    ) -> c_int,
>;

pub struct Recorded {
    inputs: usize,
    outputs: usize,
    run: Mutex<VariadicStep<'static, Vec<Tensor>>>,
}

pub static STEPS: Handles<StepHandle, Arc<Recorded>> = Handles::new("step");

/// Of inputs, and of outputs. A larger count is a mistake, such as a negative one.
const MOST_TENSORS: usize = 1 << 16;

/// A step of up to 65,536 inputs. `function` is called with `context`, inside hotloop_step_run, for each new set of
/// input shapes and types, modes and stream. Nothing runs then, and what it reads on the host is frozen.
/// It is called again now and then, to check that it still does the same: see hotloop_step_check_every. So
/// `context`, and the handles that the function uses, must stay valid for as long as the step is run.
///
/// # Safety
/// `function` can be called with `context`, on any thread that runs the step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_step_create(
    function: StepFunction,
    context: *mut c_void,
    input_count: usize,
    output_count: usize,
    step: Option<&mut MaybeUninit<*mut StepHandle>>,
) -> Status {
    answer(step, || {
        let function = function.ok_or_else(|| error!(Invalid, "the step's function is null"))?;
        let context = context.expose_provenance();
        for (count, what) in [(input_count, "inputs"), (output_count, "outputs")] {
            ensure!(count <= MOST_TENSORS, "a step has at most {MOST_TENSORS} {what}, not {count}");
        }
        let body = move |inputs: &[Tensor]| {
            // The function may be called in any run, so a mode that it sets must not outlast it.
            let _modes = Modes::current().enter();
            let inputs = Vec::from_iter(inputs.iter().cloned().map(handle_of));
            let mut outputs = vec![std::ptr::null_mut(); output_count];
            // SAFETY: the creator's promise; both arrays have the lengths that it gave.
            unsafe {
                call_back(|| function(context as *mut c_void, inputs.as_ptr(), outputs.as_mut_ptr()))?;
                tensors(outputs.as_ptr(), output_count).map_err(|error| error.during("a step's output"))
            }
        };
        let run = Mutex::new(VariadicStep::new(move |inputs| with_temporaries(|| body(inputs))));
        Ok(STEPS.insert(Arc::new(Recorded { inputs: input_count, outputs: output_count, run })))
    })
}

/// Makes the step call its function again in every so many runs, or never with 0. Unless this is set, it does so
/// in runs 2, 4, 8 and so on, and then in at least every 1,024. If the function no longer does what was recorded,
/// as when it reads a host value that has changed, hotloop_step_run fails and says what differs.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_step_check_every(step: *mut StepHandle, runs: u64) -> Status {
    call(|| {
        let step = STEPS.get(step)?;
        let mut step = exclusive(&step.run, "step")?;
        *step = std::mem::replace(&mut *step, VariadicStep::new(|_| Ok(Vec::new()))).check_every(runs);
        Ok(())
    })
}

/// Records the step for such inputs, and gives the most bytes of activations and workspace that a run takes. They are fewer
/// than `unfitted_bytes` if the step recomputes activations to fit into memory.
///
/// # Safety
/// The array has the length that the step was made with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_step_memory(
    step: *mut StepHandle,
    inputs: *const *mut TensorHandle,
    bytes: Option<&mut MaybeUninit<usize>>,
    unfitted_bytes: Option<&mut MaybeUninit<usize>>,
) -> Status {
    call(|| {
        let (bytes, unfitted_bytes, step) =
            (place_for(bytes)?, place_for(unfitted_bytes)?, placed().and(STEPS.get(step))?);
        // SAFETY: the caller's promise.
        let memory = exclusive(&step.run, "step")?.memory(&unsafe { tensors(inputs, step.inputs) }?)?;
        bytes.write(memory.bytes);
        unfitted_bytes.write(memory.unfitted_bytes);
        Ok(())
    })
}

/// Queues one run, and gives new tensors that later runs do not overwrite. A step serves one call at a time.
///
/// # Safety
/// The arrays have the lengths that the step was made with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_step_run(
    step: *mut StepHandle,
    inputs: *const *mut TensorHandle,
    outputs: *mut *mut TensorHandle,
) -> Status {
    call(|| {
        let step = placed().and(STEPS.get(step))?;
        ensure!(step.outputs == 0 || !outputs.is_null(), "the place for the outputs is null");
        // SAFETY: the caller's promise.
        let results = exclusive(&step.run, "step")?.run(&unsafe { tensors(inputs, step.inputs) }?)?;
        for (index, result) in results.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { outputs.add(index).write(handle_of(result)) };
        }
        Ok(())
    })
}
