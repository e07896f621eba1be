//! The calling thread's recording in progress. Nothing runs while it is made.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hotloop_hl::{Device, Error, Result, Worker, ensure, error};
use hotloop_kernels::{Call, DType, View};

use super::Switch;
use super::list::{List, Node, Origin, ValueId};
use crate::dispatch::{Tensors, copy_of};
use crate::formula::Draw;
use crate::site::Site;
use crate::tensor::Data;
use crate::{State, Tensor};

/// What running a step's closure leaves behind.
#[derive(Clone, Default)]
pub(super) struct Recording {
    pub list: List,
    /// How far each run moves the generator.
    pub draws: u64,
    /// The recording holds while each of these has the value beside it.
    pub switches: Vec<(Switch, u64)>,
}

struct Recorder {
    id: u64,
    device: Device,
    recording: Recording,
    /// The value that each state holds at this point, by its id.
    states: HashMap<usize, ValueId>,
    /// The value of each constant, by its address; with the data, so that no other can take that address.
    constants: HashMap<usize, (Data, ValueId)>,
    generator: Option<[ValueId; 2]>,
}

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(crate) fn is_recording() -> bool {
    ACTIVE.get()
}

/// Puts back the recorder, or none, that the thread had. Also after an error or a panic.
pub(crate) struct Restore(Option<Recorder>);

fn swap(recorder: Option<Recorder>) -> Option<Recorder> {
    ACTIVE.set(recorder.is_some());
    RECORDER.try_with(|current| current.replace(recorder)).ok().flatten()
}

impl Drop for Restore {
    fn drop(&mut self) {
        swap(self.0.take());
    }
}

/// Makes operations run at once until the guard is dropped.
pub(crate) fn pause() -> Restore {
    Restore(swap(None))
}

fn with_recorder<R>(action: impl FnOnce(&mut Recorder) -> Result<R>) -> Result<R> {
    RECORDER.with_borrow_mut(|recorder| action(recorder.as_mut().ok_or_else(escaped)?))
}

pub(crate) fn escaped() -> Error {
    error!(
        Invalid,
        "this tensor was made while a step was being recorded, and has no values; return it from the step"
    )
}

/// Records what `body` does with stand-ins for inputs of these dense views.
pub(super) fn record_body(
    device: Device,
    inputs: &[View],
    body: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Recording> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let mut recorder = Recorder {
        id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        device,
        recording: Recording::default(),
        states: HashMap::new(),
        constants: HashMap::new(),
        generator: None,
    };
    let inputs: Vec<Tensor> = inputs
        .iter()
        .enumerate()
        .map(|(position, view)| recorder.tensor(Origin::Input(position), view))
        .collect();
    let _restore = Restore(swap(Some(recorder)));
    let outputs =
        body(&inputs)?.iter().map(|output| output.detach().contiguous()).collect::<Result<Vec<_>>>()?;
    with_recorder(|recorder| {
        for output in outputs {
            let value = recorder.value_of(&output.data)?;
            recorder.recording.list.outputs.push((value, output.view));
        }
        Ok(std::mem::take(&mut recorder.recording))
    })
}

/// Appends `call`, whose inputs are `data` and then `states`.
pub(crate) fn record(call: &Call, data: &[&Data], states: &[&State], device: Device) -> Result<Tensors> {
    with_recorder(|recorder| {
        recorder.check(device)?;
        let mut inputs = data.iter().map(|data| recorder.value_of(data)).collect::<Result<Vec<_>>>()?;
        inputs.extend(states.iter().map(|state| recorder.value_in(state)));
        let views = call.inputs()[call.first_updated()..].iter().chain(call.outputs());
        let first = recorder.recording.list.values.len();
        let mut tensors: Tensors = views.map(|view| recorder.tensor(Origin::Node, view)).collect();
        let results = (first..first + tensors.len()).collect();
        recorder.recording.list.nodes.push(Node {
            call: call.clone(),
            inputs,
            results,
            site: Site::current(),
        });
        for (index, state) in states.iter().enumerate() {
            recorder.write(state, first + index);
        }
        tensors.drain(..states.len());
        Ok(tensors)
    })
}

pub(crate) fn read_state(state: &State) -> Result<Data> {
    with_recorder(|recorder| {
        recorder.check(state.device())?;
        let value = recorder.value_in(state);
        Ok(recorder.data(value))
    })
}

/// `data` holds the new value from its start, in the state's layout.
pub(crate) fn write_state(state: &State, data: &Data) -> Result<()> {
    with_recorder(|recorder| {
        let value = recorder.value_of(data)?;
        recorder.write(state, value);
        Ok(())
    })
}

/// Sets aside `count` random numbers of each run, if a step is being recorded.
pub(crate) fn draw(count: u64) -> Option<Draw> {
    let draw = |recorder: &mut Recorder| {
        let list = &mut recorder.recording.list;
        let values = *recorder
            .generator
            .get_or_insert_with(|| [Origin::Seed, Origin::Position].map(|origin| list.add_value(origin, 8)));
        let scalar = View::dense(DType::I64, &[])?;
        let distance = recorder.recording.draws;
        recorder.recording.draws = distance.wrapping_add(count);
        Ok(Draw::Recorded(
            Box::new(values.map(|value| Tensor::from_parts(scalar.clone(), recorder.data(value)))),
            distance,
        ))
    };
    is_recording().then(|| with_recorder(draw).ok()).flatten()
}

/// Notes that the recording, if there is one, holds only while `switch` has `value`.
pub(super) fn watch(switch: &Switch, value: u64) {
    if is_recording() {
        let _ = with_recorder(|recorder| {
            let switches = &mut recorder.recording.switches;
            if !switches.iter().any(|(known, _)| known.is(switch)) {
                switches.push((switch.clone(), value));
            }
            Ok(())
        });
    }
}

impl Recorder {
    fn check(&self, device: Device) -> Result<()> {
        ensure!(
            device == self.device,
            "a step runs on one device, {}, and cannot use a tensor on {device}",
            self.device
        );
        Ok(())
    }

    fn data(&self, value: ValueId) -> Data {
        Data::Recorded { recording: self.id, value, device: self.device }
    }

    fn tensor(&mut self, origin: Origin, view: &View) -> Tensor {
        let value = self.recording.list.add_value(origin, view.byte_end());
        Tensor::from_parts(view.clone(), self.data(value))
    }

    fn value_of(&mut self, data: &Data) -> Result<ValueId> {
        self.check(data.device())?;
        let address = match data {
            Data::Recorded { recording, value, .. } => {
                return if *recording == self.id { Ok(*value) } else { Err(escaped()) };
            }
            Data::Owned(buffer) => Arc::as_ptr(buffer).addr(),
            Data::Snapshot(snapshot) => Arc::as_ptr(snapshot).addr(),
        };
        if let Some((_, value)) = self.constants.get(&address) {
            return Ok(*value);
        }
        let buffer = match data {
            Data::Owned(buffer) => buffer.clone(),
            // A tensor read from a state keeps its value, while the state's buffer will change.
            Data::Snapshot(snapshot) => {
                let len = snapshot.buffer.read_recursive().len();
                Arc::new(copy_of(data, len, &Worker::stream_on(self.device)?)?)
            }
            Data::Recorded { .. } => return Err(escaped()),
        };
        let len = buffer.len();
        let value = self.recording.list.add_value(Origin::Constant(buffer), len);
        self.constants.insert(address, (data.clone(), value));
        Ok(value)
    }

    fn value_in(&mut self, state: &State) -> ValueId {
        let list = &mut self.recording.list;
        *self
            .states
            .entry(state.id())
            .or_insert_with(|| list.add_value(Origin::State(state.clone()), state.buffer().len()))
    }

    fn write(&mut self, state: &State, value: ValueId) {
        self.states.insert(state.id(), value);
        let writes = &mut self.recording.list.writes;
        match writes.iter_mut().find(|(known, _)| known.is(state)) {
            Some(write) => write.1 = value,
            None => writes.push((state.clone(), value)),
        }
    }
}
