//! State: the only thing that changes. It keeps its address, so that a replayed step can find it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Weak};

use hotloop_hl::{Buffer, Device, Filling, Result, Stream, Worker, ensure, error};
use hotloop_kernels::ops::copy::Paste;
use hotloop_kernels::{DType, View};
use parking_lot::{Mutex, MutexGuard, RwLock};

use crate::dispatch::{apply_to_states, copy_of, dispatch, with_buffers};
use crate::site::{blame, caller};
use crate::step::recorder;
use crate::tensor::Data;
use crate::{Tensor, no_grad, transaction};

/// A tensor that can be assigned to: a parameter, a moment, a counter, a learning rate.
///
/// Clones refer to the same state. A tensor read from it keeps its value through later assignments.
/// Inside a [`Step`](crate::Step), reads and assignments happen again at each replay, and a run that meets bad data
/// assigns nothing.
///
/// ```
/// # use hotloop_math::{DType, State, Step, Tensor};
/// let total = State::zeros([], DType::F32)?;
/// let mut add = Step::new(|[x]| total.assign(&total.get()?.add(x)?));
/// for x in [1.0, 2.0, 3.0] {
///     add.run([Tensor::full([], x, DType::F32)?])?;
/// }
/// assert_eq!(total.get()?.item::<f32>()?, 6.0);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone)]
pub struct State(Arc<Inner>);

struct Inner {
    view: View,
    buffer: Arc<Buffer>,
    /// What the tensors read since the last write share. Locked for the length of a write.
    snapshot: Mutex<Weak<Snapshot>>,
}

/// The state's own buffer, until a write gives the snapshot a copy instead.
pub(crate) struct Snapshot {
    pub device: Device,
    pub buffer: RwLock<Arc<Buffer>>,
}

impl State {
    /// A state that starts as a copy of `value`, with its type, device and order of axes in memory.
    #[track_caller]
    pub fn new(value: &Tensor) -> Result<State> {
        if matches!(value.data, Data::Recorded { .. }) {
            let reason = "a state made inside a step gets its first value outside it; use `State::init`";
            return Err(value.blame("State::new")(error!(Invalid, "{reason}")));
        }
        if let Some(state) = recorder::made_before(caller()) {
            return Ok(state);
        }
        let eager = recorder::pause();
        let view = value.view.packed_as(value.dtype())?;
        let packed = value.detach().laid_out_as(&view)?;
        let buffer = match &packed.data {
            // Nothing else has seen a copy that was made just now.
            Data::Owned(buffer) if Arc::strong_count(buffer) == 1 => buffer.clone(),
            shared => {
                let copy = copy_of(shared, view.byte_end(), &Worker::stream_on(value.device())?);
                Arc::new(copy.map_err(value.blame("State::new"))?)
            }
        };
        drop(eager);
        Ok(recorder::made(caller(), State(Arc::new(Inner { view, buffer, snapshot: Mutex::default() }))))
    }

    /// A state that starts as what `make` returns. Inside a step too, `make` runs now and only once.
    #[track_caller]
    pub fn init(make: impl FnOnce() -> Result<Tensor>) -> Result<State> {
        if let Some(state) = recorder::made_before(caller()) {
            return Ok(state);
        }
        Ok(recorder::made(caller(), Self::init_anew(make)?))
    }

    /// As [`init`](Self::init), for code that keeps the state and so never asks for it twice.
    #[doc(hidden)]
    #[track_caller]
    pub fn init_anew(make: impl FnOnce() -> Result<Tensor>) -> Result<State> {
        let _eager = recorder::pause();
        let caller = caller();
        Self::new(&make().map_err(|error| error.at(caller))?)
    }

    /// A state whose memory is `buffer`, with no copy. [`Buffer::foreign_at`] makes one of other code's memory, which then
    /// sees each assignment, and whose writes the next step reads. `view` fills the buffer, with its axes in any order.
    #[track_caller]
    pub fn from_buffer(buffer: Arc<Buffer>, view: View) -> Result<State> {
        let fits = || {
            ensure!(view.is_packed() && view.byte_end() == buffer.len(), "{view:?} does not fill {buffer:?}");
            let least = Buffer::least_alignment(buffer.device()).max(view.dtype().size());
            ensure!(
                buffer.address().is_multiple_of(least),
                "the buffer does not start at a multiple of {least}"
            );
            Ok(())
        };
        fits().map_err(blame("State::from_buffer", buffer.device()))?;
        Ok(State(Arc::new(Inner { view, buffer, snapshot: Mutex::default() })))
    }

    /// A state of zeros on the worker's device.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType) -> Result<State> {
        if let Some(state) = recorder::made_before(caller()) {
            return Ok(state);
        }
        let device = Worker::device();
        let state = View::dense(dtype, shape.as_ref()).and_then(|view| Self::blank(view, device));
        Ok(recorder::made(caller(), state.map_err(blame("State::zeros", device))?))
    }

    /// A state of zeros with this one's shape, device and order of axes in memory.
    pub fn zeros_like(&self, dtype: DType) -> Result<State> {
        Self::blank(self.view().packed_as(dtype)?, self.device())
    }

    pub(crate) fn blank(view: View, device: Device) -> Result<State> {
        let buffer = Arc::new(Buffer::zeroed(&Worker::stream_on(device)?, view.byte_end())?);
        Ok(State(Arc::new(Inner { view, buffer, snapshot: Mutex::default() })))
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.view().shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view().dtype()
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.0.buffer.device()
    }

    /// The present value. This copies nothing, unless the tensor is still alive at the next assignment.
    #[track_caller]
    pub fn get(&self) -> Result<Tensor> {
        if recorder::is_recording() {
            let data = recorder::read_state(self).map_err(blame("State::get", self.device()))?;
            return Ok(Tensor::from_parts(self.view().clone(), data));
        }
        Ok(self.share(&mut self.0.snapshot.lock()))
    }

    fn share(&self, shared: &mut Weak<Snapshot>) -> Tensor {
        let snapshot = shared.upgrade().unwrap_or_else(|| {
            Arc::new(Snapshot { device: self.device(), buffer: RwLock::new(self.0.buffer.clone()) })
        });
        *shared = Arc::downgrade(&snapshot);
        Tensor::from_parts(self.view().clone(), Data::Snapshot(snapshot))
    }

    /// The values of `states` at one moment: a step on another thread has written all of them, or none.
    #[track_caller]
    #[doc(hidden)]
    pub fn get_all(states: &[&State]) -> Result<Vec<Tensor>> {
        if recorder::is_recording() {
            return states.iter().map(|state| state.get()).collect();
        }
        // In the order in which `begin_writing` locks them.
        let ordered = BTreeMap::from_iter(states.iter().map(|state| (state.id(), state)));
        let mut locked =
            BTreeMap::from_iter(ordered.iter().map(|(id, state)| (*id, state.0.snapshot.lock())));
        Ok(states.iter().filter_map(|state| Some(state.share(locked.get_mut(&state.id())?))).collect())
    }

    /// Assigns values from any device at one moment: a step on another thread reads all of them, or none. They are
    /// all converted first, so a lack of memory changes nothing.
    #[track_caller]
    #[doc(hidden)]
    pub fn assign_all(writes: &[(&State, &Tensor)]) -> Result<()> {
        let mut devices = HashMap::<Device, (Vec<&State>, Vec<Tensor>)>::new();
        for &(state, value) in writes {
            ensure!(value.shape() == state.shape(), "cannot assign {value:?} to a state of {state:?}");
            let value = value.detach().to_device(state.device())?.laid_out_as(state.view())?;
            transaction::note(state)?;
            let (states, values) = devices.entry(state.device()).or_default();
            states.push(state);
            values.push(value);
        }
        devices.into_iter().try_for_each(|(device, (states, values))| {
            if recorder::is_recording() {
                return states.iter().zip(&values).try_for_each(|(state, value)| state.overwrite(value));
            }
            let stream = Worker::stream_on(device)?;
            let _writing = State::begin_writing(&states, &stream)?;
            let targets = Vec::from_iter(states.iter().map(|state| &**state.buffer()));
            let sources = Vec::from_iter(values.iter().map(|value| &value.data));
            with_buffers(&sources, |sources| stream.copy_all(sources, &targets))
        })
    }

    /// Replaces the value. `value` has the state's shape and device, and is converted to its type.
    #[track_caller]
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        transaction::note(self)?;
        self.overwrite(value)
    }

    /// Sets all elements to 0, even in a step that meets bad data.
    #[doc(hidden)]
    #[track_caller]
    pub fn clear(&self) -> Result<()> {
        transaction::forget(self);
        self.overwrite(&Tensor::full_on(self.device(), self.shape(), 0.into(), self.dtype())?)
    }

    /// As [`assign`](Self::assign), for a value that is right even in a step that meets bad data.
    #[doc(hidden)]
    #[track_caller]
    pub fn overwrite(&self, value: &Tensor) -> Result<()> {
        let blame = blame("assign", self.device());
        if value.shape() != self.shape() || value.device() != self.device() {
            return Err(blame(error!(Invalid, "cannot assign {value:?} to a state of {self:?}")));
        }
        let _untracked = no_grad();
        if recorder::is_recording() {
            return recorder::write_state(self, &value.laid_out_as(self.view())?.data).map_err(blame);
        }
        self.paste(value)
    }

    /// Writes `value`, which has the state's shape, over it in place.
    #[track_caller]
    pub(crate) fn paste(&self, value: &Tensor) -> Result<()> {
        let whole = Paste { axis: 0, start: 0, step: 1 };
        if value.rank() > 0 {
            return apply_to_states(whole, &[value], &[self]).map(drop);
        }
        let views = [value.view.broadcast_to(&[1])?, self.view().broadcast_to(&[1])?];
        dispatch(Arc::new(whole), views.into(), &[&value.data], &[self], self.device()).map(drop)
    }

    /// Whether both refer to the same state.
    pub fn is(&self, other: &State) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether both have one shape and device, and the same order of axes in memory.
    pub fn has_layout_of(&self, other: &State) -> bool {
        self.device() == other.device() && self.view().has_layout_of(other.view())
    }

    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Where the elements lie in the state's memory.
    #[doc(hidden)]
    pub fn view(&self) -> &View {
        &self.0.view
    }

    pub(crate) fn buffer(&self) -> &Arc<Buffer> {
        &self.0.buffer
    }

    /// Gives each state's living snapshot a copy of its own, and keeps new ones from being taken until
    /// the guards are dropped, by when the write must be queued.
    #[inline]
    pub(crate) fn begin_writing<'a>(
        states: &[&'a State],
        stream: &Stream,
    ) -> Result<Vec<MutexGuard<'a, Weak<Snapshot>>>> {
        if states.is_empty() {
            return Ok(Vec::new());
        }
        // One order of locking for all threads.
        let mut states = states.to_vec();
        states.sort_unstable_by_key(|state| state.id());
        ensure!(states.is_sorted_by(|a, b| !a.is(b)), "one operation cannot change the same state twice");
        let detach = |state: &'a State| {
            let mut shared = state.0.snapshot.lock();
            if let Some(snapshot) = shared.upgrade() {
                *snapshot.buffer.write() =
                    Arc::new(Filling::copy_of(stream, state.buffer(), 0..state.buffer().len())?);
            }
            *shared = Weak::new();
            Ok(shared)
        };
        states.into_iter().map(detach).collect()
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype(), self.shape(), self.device())
    }
}
