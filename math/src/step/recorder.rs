//! The calling thread's recording in progress. Nothing runs while it is made.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use hotloop_hl::{Device, Error, Result, Worker, ensure, error};
use hotloop_kernels::{Call, DType, View};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Switch;
use super::list::{List, Node, Origin, ValueId, ValueIds};
use crate::dispatch::{Tensors, copy_of};
use crate::formula::Draw;
use crate::region::Region;
use crate::site::{Caller, Label};
use crate::state::Snapshot;
use crate::tensor::Data;
use crate::{State, Tensor, transaction};

/// Roughly what a recorded operation takes, with its plan and its part of a graph; and what a recording does besides.
const NODE_BYTES: usize = 4 << 10;
const BASE_BYTES: usize = 64 << 10;

/// What running a step's closure leaves behind.
#[derive(Clone, Default)]
pub(super) struct Recording {
    pub list: List,
    /// How far each run moves the generator.
    pub draws: u64,
    /// The recording holds while each of these has the value beside it.
    pub switches: Vec<(Switch, u64)>,
    /// For the constants that are the recording's own.
    pub sources: HashMap<ValueId, Source>,
    /// The states that the closure made, by the line that did.
    pub made: HashMap<Caller, VecDeque<State>>,
}

/// What decides a constant's contents, so that two can be compared without waiting for the device.
#[derive(Clone)]
pub(super) enum Source {
    /// The hash of bytes from the host.
    Host(u64),
    Snapshot(Weak<Snapshot>),
}

impl Source {
    pub fn is(&self, other: &Source) -> bool {
        match (self, other) {
            (Source::Host(own), Source::Host(other)) => own == other,
            (Source::Snapshot(own), Source::Snapshot(other)) => own.ptr_eq(other),
            _ => false,
        }
    }
}

impl Recording {
    /// An estimate of the memory that keeping it takes.
    pub fn bytes(&self) -> usize {
        let constants: usize = self.sources.keys().map(|&value| self.list.values[value].len).sum();
        BASE_BYTES + NODE_BYTES * self.list.nodes.len() + constants
    }
}

struct Recorder {
    id: u64,
    device: Device,
    recording: Recording,
    /// The states so far, and their positions by their ids.
    states: Vec<State>,
    positions: FxHashMap<usize, usize>,
    /// For each of those, the value that it holds at this point, and its place among the list's writes.
    held: Vec<(Option<ValueId>, Option<usize>)>,
    /// The ids of the switches that are watched.
    watched: FxHashSet<usize>,
    /// The value of each constant, by its address; with the data, so that no other can take that address.
    constants: HashMap<usize, (Data, ValueId)>,
    /// The hash of each tensor that has come from the host, likewise.
    uploads: HashMap<usize, (Data, u64)>,
    generator: Option<[ValueId; 2]>,
    /// What the recording that is being checked has made, and this one has not asked for yet.
    made_before: HashMap<Caller, VecDeque<State>>,
}

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread is recording a step.
#[inline]
pub fn is_recording() -> bool {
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
pub(crate) fn pause() -> (Restore, transaction::Restore) {
    (Restore(swap(None)), transaction::suspend())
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

/// Records what `body` does with stand-ins for inputs of these dense views. In place of new states, it gets those
/// that were `made_before`.
pub(super) fn record_body(
    device: Device,
    inputs: &[View],
    made_before: HashMap<Caller, VecDeque<State>>,
    body: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Recording> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let mut recorder = Recorder {
        id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        device,
        recording: Recording::default(),
        states: Vec::new(),
        positions: FxHashMap::default(),
        held: Vec::new(),
        watched: FxHashSet::default(),
        constants: HashMap::new(),
        uploads: HashMap::new(),
        generator: None,
        made_before,
    };
    let inputs: Vec<Tensor> = inputs
        .iter()
        .enumerate()
        .map(|(position, view)| recorder.tensor(Origin::Input(position), view))
        .collect();
    let _restore = (Restore(swap(Some(recorder))), transaction::suspend());
    let outputs = transaction::run(|| body(&inputs))?;
    let outputs = outputs.iter().map(|output| output.detach().contiguous()).collect::<Result<Vec<_>>>()?;
    with_recorder(|recorder| {
        for output in outputs {
            let value = recorder.value_of(&output.data)?;
            recorder.recording.list.outputs.push((value, output.view));
        }
        recorder.recording.list.states = Arc::new(std::mem::take(&mut recorder.states));
        Ok(std::mem::take(&mut recorder.recording))
    })
}

/// Appends `call`, whose inputs are `data` and then `states`.
pub(crate) fn record(call: &Call, data: &[&Data], states: &[&State], device: Device) -> Result<Tensors> {
    with_recorder(|recorder| {
        recorder.check(device)?;
        let mut inputs = data.iter().map(|data| recorder.value_of(data)).collect::<Result<ValueIds>>()?;
        let states = Vec::from_iter(states.iter().map(|state| recorder.position_of(state)));
        inputs.extend(states.iter().map(|&state| recorder.value_in(state)));
        let mut views = call.inputs()[call.first_updated()..].iter().chain(call.outputs());
        let first = recorder.recording.list.values.len();
        for (state, view) in states.into_iter().zip(&mut views) {
            let value = recorder.recording.list.add_value(Origin::Node, view.byte_end());
            recorder.write(state, value);
        }
        let tensors = views.map(|view| recorder.tensor(Origin::Node, view)).collect();
        let results = (first..recorder.recording.list.values.len()).collect();
        let (call, region) = (recorder.recording.list.intern(call.clone()), Region::current());
        recorder.recording.list.nodes.push(Node { call, inputs, results, region, label: Label::current() });
        Ok(tensors)
    })
}

/// The state that `caller` made at this point of the recording that is being checked, if one is.
pub(crate) fn made_before(caller: Caller) -> Option<State> {
    let next =
        |recorder: &mut Recorder| Ok(recorder.made_before.get_mut(caller).and_then(VecDeque::pop_front));
    is_recording().then(|| with_recorder(next).ok()).flatten().flatten()
}

/// Notes that `caller` has made `state`, and returns it.
pub(crate) fn made(caller: Caller, state: State) -> State {
    if is_recording() {
        let _ = with_recorder(|recorder| {
            recorder.recording.made.entry(caller).or_default().push_back(state.clone());
            Ok(())
        });
    }
    state
}

/// Notes that `data` holds `bytes`.
pub(crate) fn uploaded(data: &Data, bytes: &[u8]) {
    if is_recording() {
        let mut hasher = DefaultHasher::new();
        hasher.write(bytes);
        let _ =
            with_recorder(|recorder| Ok(recorder.uploads.insert(data.id(), (data.clone(), hasher.finish()))));
    }
}

pub(crate) fn read_state(state: &State) -> Result<Data> {
    with_recorder(|recorder| {
        recorder.check(state.device())?;
        let state = recorder.position_of(state);
        let value = recorder.value_in(state);
        Ok(recorder.data(value))
    })
}

/// `data` holds the new value from its start, in the state's layout.
pub(crate) fn write_state(state: &State, data: &Data) -> Result<()> {
    with_recorder(|recorder| {
        let (value, state) = (recorder.value_of(data)?, recorder.position_of(state));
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
            if recorder.watched.insert(switch.id()) {
                recorder.recording.switches.push((switch.clone(), value));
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
        if let Data::Recorded { recording, value, .. } = data {
            return if *recording == self.id { Ok(*value) } else { Err(escaped()) };
        }
        if let Some((_, value)) = self.constants.get(&data.id()) {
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
        self.constants.insert(data.id(), (data.clone(), value));
        let source = match data {
            Data::Snapshot(snapshot) => Some(Source::Snapshot(Arc::downgrade(snapshot))),
            _ => self.uploads.get(&data.id()).map(|(_, hash)| Source::Host(*hash)),
        };
        self.recording.sources.extend(source.map(|source| (value, source)));
        Ok(value)
    }

    fn position_of(&mut self, state: &State) -> usize {
        *self.positions.entry(state.id()).or_insert_with(|| {
            self.states.push(state.clone());
            self.held.push((None, None));
            self.states.len() - 1
        })
    }

    fn value_in(&mut self, state: usize) -> ValueId {
        let unread =
            || self.recording.list.add_value(Origin::State(state), self.states[state].buffer().len());
        *self.held[state].0.get_or_insert_with(unread)
    }

    fn write(&mut self, state: usize, value: ValueId) {
        let ((held, place), writes) = (&mut self.held[state], &mut self.recording.list.writes);
        let place = *place.get_or_insert_with(|| {
            writes.push((state, value));
            writes.len() - 1
        });
        (*held, writes[place].1) = (Some(value), value);
    }
}
