//! The one place that every operation passes through: it is launched now, or appended to a recording.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use hotloop_hl::{Buffer, Device, Filling, Result, Stream, Worker, error};
use hotloop_kernels::{Call, Op, Prepared, View, Views};
use smallvec::SmallVec;

use crate::site::caller;
use crate::step::recorder;
use crate::tensor::Data;
use crate::{State, Tensor, profile, transaction};

pub(crate) type Tensors = SmallVec<[Tensor; 1]>;

/// Runs `op`, and returns new values for the inputs that it updates, and then its outputs. They have no gradient.
#[track_caller]
pub(crate) fn apply(op: impl Op, inputs: &[&Tensor]) -> Result<Tensors> {
    let views = inputs.iter().map(|input| input.view.clone()).collect();
    let data: SmallVec<[&Data; 4]> = inputs.iter().map(|input| &input.data).collect();
    let device = inputs.first().map_or_else(Worker::device, |input| input.device());
    dispatch(Arc::new(op), views, &data, &[], device)
}

/// As [`apply`], for an operation with `N` results.
#[track_caller]
pub(crate) fn apply_n<const N: usize>(op: impl Op, inputs: &[&Tensor]) -> Result<[Tensor; N]> {
    let results = apply(op, inputs)?.into_vec();
    results.try_into().map_err(|found: Vec<_>| error!(Invalid, "expected {N} results, found {}", found.len()))
}

/// Runs an operation whose last inputs, which it changes in place, are `states`. Returns its outputs.
///
/// No [transaction](crate::transaction) takes that change back.
#[track_caller]
pub(crate) fn apply_to_states(op: impl Op, inputs: &[&Tensor], states: &[&State]) -> Result<Tensors> {
    let views = inputs
        .iter()
        .map(|input| &input.view)
        .chain(states.iter().map(|state| state.view()))
        .cloned()
        .collect();
    let data: Vec<&Data> = inputs.iter().map(|input| &input.data).collect();
    let device = states.first().map_or_else(Worker::device, |state| state.device());
    dispatch(Arc::new(op), views, &data, states, device)
}

/// `views` are those of `data` and then those of `states`.
#[track_caller]
pub(crate) fn dispatch(
    op: Arc<dyn Op>,
    views: Views,
    data: &[&Data],
    states: &[&State],
    device: Device,
) -> Result<Tensors> {
    let call = Call::new(op, views, caller()).map_err(|error| error.on(device))?;
    let mut devices = data.iter().map(|data| data.device()).chain(states.iter().map(|state| state.device()));
    if let Some(other) = devices.find(|&other| other != device) {
        return Err(
            call.blame(error!(Invalid, "the operands are on different devices, {device} and {other}"))
        );
    }
    let results = if recorder::is_recording() {
        recorder::record(&call, data, states, device)
    } else {
        launch(&call, data, states, device)
    };
    let risk = if call.op().can_fault() { transaction::after_risk(results.is_err()) } else { Ok(()) };
    results.and_then(|results| risk.map(|()| results)).map_err(|error| call.blame(error).on(device))
}

#[inline]
fn launch(call: &Call, data: &[&Data], states: &[&State], device: Device) -> Result<Tensors> {
    let stream = Worker::stream_on(device)?;
    let _profiled = profile::eager(call);
    let _writing = State::begin_writing(states, &stream)?;
    let (kept, updated) = data.split_at(call.first_updated().min(data.len()));
    // A tensor is a value, so it is a copy that gets changed.
    let views = &call.inputs()[kept.len()..];
    let mut copies = Vec::new();
    for (data, view) in updated.iter().zip(views) {
        copies.push(copy_of(data, view.byte_end(), &stream)?);
    }
    let outputs = with_buffers(kept, |buffers| {
        let mut all = SmallVec::<[&Buffer; 4]>::from_slice(buffers);
        copies.iter().chain(states.iter().map(|state| &**state.buffer())).for_each(|buffer| all.push(buffer));
        call.launch(&stream, &all)
    })?;

    let mut results = Tensors::new();
    let mut add = |(buffer, view): (Buffer, &View)| {
        results.push(Tensor::from_parts(view.clone(), Data::Owned(Arc::new(buffer))))
    };
    copies.into_iter().zip(views).for_each(&mut add);
    outputs.into_iter().zip(call.outputs()).for_each(add);
    Ok(results)
}

/// Runs an operation with one output as [`dispatch`] does, but remembers its plan: eager code repeats itself,
/// and making a small operation costs the host more than all else but its launch.
///
/// `is_same` says whether an earlier call with these views and this caller had the operation that `make` makes.
#[track_caller]
#[inline]
pub(crate) fn dispatch_repeated<O: Op>(
    is_same: impl Fn(&O) -> bool,
    make: impl FnOnce() -> O,
    views: &Views,
    data: &[&Data],
    device: Device,
) -> Result<Tensor> {
    const KEPT: usize = 64;
    thread_local! {
        static RECENT: RefCell<VecDeque<Rc<Prepared>>> = const { RefCell::new(VecDeque::new()) };
    }
    if recorder::is_recording() || data.iter().any(|data| data.device() != device) {
        return only(dispatch(Arc::new(make()), views.clone(), data, &[], device)?);
    }
    let (stream, caller) = (Worker::stream_on(device)?, caller());
    let fits = |known: &&Rc<Prepared>| {
        let call = known.call();
        std::ptr::eq(call.caller(), caller)
            && known.is_for(&stream)
            && call.inputs() == &views[..]
            && call.op_as().is_some_and(&is_same)
    };
    let prepared = match RECENT.try_with(|recent| recent.borrow().iter().rfind(fits).cloned()) {
        Ok(Some(known)) => known,
        _ => {
            let call =
                Call::new(Arc::new(make()), views.clone(), caller).map_err(|error| error.on(device))?;
            let prepared = Rc::new(call.prepare(&stream, hotloop_kernels::Tuning::Off)?);
            let _ = RECENT.try_with(|recent| {
                let mut recent = recent.borrow_mut();
                if recent.len() == KEPT {
                    recent.pop_front();
                }
                recent.push_back(prepared.clone());
            });
            prepared
        }
    };
    let call = prepared.call();
    let _profiled = profile::eager(call);
    let launched = with_buffers(data, |buffers| only(prepared.launch(&stream, buffers)?).map(Arc::new));
    Ok(Tensor::from_parts(
        call.outputs()[0].clone(),
        Data::Owned(launched.map_err(|error| call.blame(error))?),
    ))
}

/// The result of an operation that has one.
#[inline]
pub(crate) fn only<T>(mut results: SmallVec<[T; 1]>) -> Result<T> {
    results.pop().ok_or_else(|| error!(Invalid, "an operation gave no result"))
}

/// A new buffer with the first `len` bytes of `data`.
pub(crate) fn copy_of(data: &Data, len: usize, stream: &Stream) -> Result<Buffer> {
    with_buffers(&[data], |buffers| Filling::copy_of(stream, buffers[0], 0..len))
}

/// Calls `action` with the buffer of each of `data`. No state can take one of them back meanwhile.
#[inline]
pub(crate) fn with_buffers<R>(data: &[&Data], action: impl FnOnce(&[&Buffer]) -> Result<R>) -> Result<R> {
    let mut guards = SmallVec::<[_; 4]>::new();
    for data in data {
        if let Data::Snapshot(snapshot) = data {
            guards.push(snapshot.buffer.read_recursive());
        }
    }
    let (mut guards, mut buffers) = (guards.iter(), SmallVec::<[&Buffer; 4]>::new());
    for data in data {
        match data {
            Data::Owned(buffer) => buffers.push(buffer),
            Data::Snapshot(_) => buffers.extend(guards.next().map(|guard| &***guard)),
            Data::Recorded { .. } => return Err(recorder::escaped()),
        }
    }
    action(&buffers)
}
