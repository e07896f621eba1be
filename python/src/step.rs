//! The recorded step, whose body is a Python function that runs only while it is recorded.

use std::collections::HashSet;
use std::sync::Arc;

use hotloop::hl::Download;
use hotloop::{Generator, Modes, Scope, Switch, VariadicStep, Worker};
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::error::{Result, call_back, invalid};
use crate::memory::{Memory, Stream};
use crate::tensor::Tensor;

type Recorded = VariadicStep<'static, Vec<hotloop::Tensor>>;

/// The recordings of any number of bodies, which share one arena.
#[pyclass(frozen, module = "hotloop._native")]
pub struct Step {
    stream: Stream,
    recorded: Mutex<Recorded>,
    /// Which body is meant.
    key: Switch,
    /// Held only during a call, since Python's collector cannot see a cycle that goes through here.
    body: Arc<Mutex<Option<Py<PyAny>>>>,
    /// A read that follows an earlier run on a GPU. Nothing else would bring that run's error to the host.
    probe: Mutex<Option<Download>>,
}

/// Which recording a call means, and how to make it.
#[derive(FromPyObject)]
struct Body {
    key: u64,
    tf32: bool,
    fp8: bool,
    record: Py<PyAny>,
}

impl Step {
    fn locked(&self) -> hotloop::Result<MutexGuard<'_, Recorded>> {
        self.recorded.try_lock().ok_or_else(|| invalid("the step is running already"))
    }

    /// With the GIL released, and in order with PyTorch's stream `theirs`.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        body: Body,
        inputs: &[Memory],
        theirs: usize,
        action: impl FnOnce(&mut Recorded, &[hotloop::Tensor]) -> hotloop::Result<T> + Send,
    ) -> Result<T> {
        let mut recorded = self.locked()?;
        let (recorded, tf32, fp8) = (&mut *recorded, body.tf32, body.fp8);
        self.key.set(body.key);
        *self.body.lock() = Some(body.record);
        let result = py.detach(|| {
            let _modes = Modes::current().with_tf32(tf32).with_fp8(fp8).enter();
            self.stream.between(theirs, || {
                action(recorded, &inputs.iter().map(Memory::shared).collect::<hotloop::Result<Vec<_>>>()?)
            })
        });
        self.body.lock().take();
        Ok(result?)
    }
}

#[pymethods]
impl Step {
    #[new]
    fn new(stream: Stream) -> Step {
        let (key, body) = (Switch::new(0u64), Arc::<Mutex<Option<Py<PyAny>>>>::default());
        let (watched, current) = (key.clone(), body.clone());
        let recorded = VariadicStep::new(move |inputs| {
            watched.get();
            let outputs: Vec<Tensor> = call_back(|py| {
                let body = current.lock().as_ref().map_or_else(|| py.None(), |body| body.clone_ref(py));
                body.bind(py).call1((Vec::from_iter(inputs.iter().cloned().map(Tensor)),))?.extract()
            })?;
            Ok(outputs.into_iter().map(|output| output.0).collect())
        });
        // A body follows a trace, which never changes.
        Step { stream, recorded: Mutex::new(recorded.check_every(0)), key, body, probe: Mutex::default() }
    }

    /// Returns what it takes of memory in words, and whether it recomputes anything to fit.
    fn prepare(
        &self,
        py: Python<'_>,
        body: Body,
        inputs: Vec<Memory>,
        theirs: usize,
    ) -> Result<(String, bool)> {
        let memory = self.with(py, body, &inputs, theirs, |recorded, inputs| recorded.memory(inputs))?;
        Ok((memory.to_string(), !memory.recomputed.is_empty()))
    }

    /// Drops the recordings of all bodies but these.
    fn retain(&self, py: Python<'_>, keys: HashSet<u64>) -> Result<()> {
        let recorded = &mut *self.locked()?;
        py.detach(|| recorded.retain(&self.key, |key| keys.contains(&key)));
        Ok(())
    }

    fn listing(&self, py: Python<'_>, body: Body, inputs: Vec<Memory>, theirs: usize) -> Result<String> {
        self.with(py, body, &inputs, theirs, |recorded, inputs| recorded.listing(inputs))
    }

    /// If an earlier run is known to have met bad data, this raises that and queues nothing. With several ranks it does
    /// not look, since each would find out in another call.
    fn run(
        &self,
        py: Python<'_>,
        body: Body,
        inputs: Vec<Memory>,
        outputs: Vec<Memory>,
        theirs: usize,
        seed: u64,
    ) -> Result<()> {
        self.with(py, body, &inputs, theirs, |recorded, inputs| {
            let mut probe = self.probe.lock();
            if let Some(read) = probe.take_if(|read| read.is_ready().unwrap_or(true)) {
                read.wait()?;
            }
            Worker::set_generator(Generator::new(seed));
            let results = recorded.run(inputs)?;
            outputs.iter().zip(&results).try_for_each(|(output, result)| output.fill(result))?;
            let wants_probe = probe.is_none() && self.stream.is_alone();
            if let Some(loss) = results.first().filter(|loss| wants_probe && loss.device().is_cuda()) {
                *probe = Some(self.stream.0.start_read(&loss.buffer()?.0, 0, loss.dtype().size())?);
            }
            Ok(())
        })
    }
}

/// Calls `body`, and labels its operations with the path of a module.
#[pyfunction]
pub fn in_layer<'py>(path: &str, body: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let _scope = Scope::layer(path);
    body.call0()
}

/// Calls `body`, whose work the backward pass repeats.
#[pyfunction]
pub fn checkpoint<'py>(body: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    hotloop::checkpoint(|| body.call0())
}
