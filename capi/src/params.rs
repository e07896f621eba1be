//! A model's parameters: adding, reading, saving and handing them to other threads.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::{BaseStorage, DType, Param, Params, Precision, Result, StatePrecision, WeightFiles, Weights};
use hotloop_hl::{ensure, error};

use crate::arguments::{path, text};
use crate::handle::Handles;
use crate::status::{Status, answer, call};
use crate::tensor::{TENSORS, TensorHandle, dtype_of, tensor_answer};

/// The parameters of a model, by name.
pub struct ParamsHandle;

/// A copy of a model's weights at one moment.
pub struct SnapshotHandle;

pub static PARAMS: Handles<ParamsHandle, Params> = Handles::new("set of parameters");
pub static SNAPSHOTS: Handles<SnapshotHandle, Arc<Weights>> = Handles::new("snapshot");

/// The parameters that have a name which fits `pattern`. There is at least one.
pub fn matching(params: &Params, pattern: &str) -> Result<Vec<Param>> {
    let own = glob::Pattern::new(pattern).map_err(|cause| error!(Invalid, "{pattern:?}: {cause}"))?;
    let found =
        Vec::from_iter(params.named().into_iter().filter(|(name, _)| own.matches(name)).map(|own| own.1));
    ensure!(!found.is_empty(), "no parameter's name fits {pattern:?}");
    Ok(found)
}

/// An empty set whose layers compute in HOTLOOP_F32 or HOTLOOP_BF16. The master weights are always floats.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_params_create(
    dtype: i32,
    params: Option<&mut MaybeUninit<*mut ParamsHandle>>,
) -> Status {
    answer(params, || match dtype_of(dtype)? {
        DType::F32 => Ok(PARAMS.insert(Params::new(Precision::F32))),
        DType::Bf16 => Ok(PARAMS.insert(Params::new(Precision::Bf16))),
        other => Err(error!(Invalid, "layers compute in f32 or bf16, not {other}")),
    })
}

/// As hotloop_params_create, by name: `precision` is "f32", "bf16" or "fp8", and `state` is "f32" or "bf16".
///
/// # Safety
/// Both are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_create_named(
    precision: *const c_char,
    state: *const c_char,
    params: Option<&mut MaybeUninit<*mut ParamsHandle>>,
) -> Status {
    answer(params, || {
        // SAFETY: the caller's promise.
        let [precision, state] = unsafe { [text(precision, "the precision")?, text(state, "the state")?] };
        let precision = match precision {
            "f32" => Precision::F32,
            "bf16" => Precision::Bf16,
            "fp8" => Precision::Fp8,
            other => return Err(error!(Invalid, "the precision is f32, bf16 or fp8, not {other:?}")),
        };
        let state = match state {
            "f32" => StatePrecision::F32,
            "bf16" => StatePrecision::Bf16,
            other => return Err(error!(Invalid, "the state is f32 or bf16, not {other:?}")),
        };
        Ok(PARAMS.insert(Params::new(precision).with_state(state)))
    })
}

/// Another handle of the same set. In a group, each rank holds only a shard of the large matrices that are added through
/// it: `sharding` is "none", "state" for the optimizer's state and the gradients, or "all" for the weights too.
///
/// # Safety
/// `sharding` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_with_sharding(
    params: *mut ParamsHandle,
    sharding: *const c_char,
    sharded: Option<&mut MaybeUninit<*mut ParamsHandle>>,
) -> Status {
    answer(sharded, || {
        // SAFETY: the caller's promise.
        let sharding = unsafe { text(sharding, "the sharding") }?.parse()?;
        Ok(PARAMS.insert(PARAMS.get(params)?.with_sharding(sharding)))
    })
}

/// Another handle of the same set. What is added through it is a base: frozen for good, and left out of checkpoints,
/// hotloop_params_save and hotloop_params_load. So give it its values with hotloop_params_starting_from. Its
/// matrices are stored once, and `storage` is "precision" for the layers' type, "bf16", "fp8" or "nf4".
///
/// # Safety
/// `storage` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_as_base(
    params: *mut ParamsHandle,
    storage: *const c_char,
    base: Option<&mut MaybeUninit<*mut ParamsHandle>>,
) -> Status {
    answer(base, || {
        // SAFETY: the caller's promise.
        let storage = match unsafe { text(storage, "the storage") }? {
            "precision" => BaseStorage::Precision,
            "bf16" => BaseStorage::Bf16,
            "fp8" => BaseStorage::Fp8,
            "nf4" => BaseStorage::Nf4,
            other => {
                return Err(error!(Invalid, "the storage is precision, bf16, fp8 or nf4, not {other:?}"));
            }
        };
        Ok(PARAMS.insert(PARAMS.get(params)?.as_base(storage)))
    })
}

/// Another handle of the same set. A parameter or a buffer that is added through it starts as the tensor of its name in `file`: a
/// safetensors file, an index of shards, or a folder with one. Only one tensor is read at a time, and others may remain.
///
/// # Safety
/// `file` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_starting_from(
    params: *mut ParamsHandle,
    file: *const c_char,
    loading: Option<&mut MaybeUninit<*mut ParamsHandle>>,
) -> Status {
    answer(loading, || {
        // SAFETY: the caller's promise.
        let files = WeightFiles::open(unsafe { path(file, "the path") }?)?;
        Ok(PARAMS.insert(PARAMS.get(params)?.starting_from(move |name, _| files.read(name))))
    })
}

/// Adds a parameter that starts as a copy of `value`, on its device.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_add(
    params: *mut ParamsHandle,
    name: *const c_char,
    value: *mut TensorHandle,
) -> Status {
    call(|| {
        // SAFETY: the caller's promise.
        let (name, value) = (unsafe { text(name, "the name") }?, TENSORS.get(value)?);
        PARAMS.get(params)?.param(name, || Ok(value.detach())).map(drop)
    })
}

/// The value to compute with of a parameter, such as "hidden.weight". Called in a step's function, it is read
/// again in each run.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_get(
    params: *mut ParamsHandle,
    name: *const c_char,
    value: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    // SAFETY: the caller's promise.
    tensor_answer(value, || PARAMS.get(params)?.get(unsafe { text(name, "the name") }?)?.value())
}

/// Replaces a parameter's value by one of its shape and device.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_set(
    params: *mut ParamsHandle,
    name: *const c_char,
    value: *mut TensorHandle,
) -> Status {
    // SAFETY: the caller's promise.
    call(|| PARAMS.get(params)?.get(unsafe { text(name, "the name") }?)?.assign(&*TENSORS.get(value)?))
}

/// Freezes or thaws the parameters whose names fit `pattern`, such as "encoder.*". It may have *, ?, [a] and [!a], and must fit
/// at least one. A frozen parameter gets no gradient and no update. Steps that use it are recorded again.
///
/// # Safety
/// `pattern` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_set_frozen(
    params: *mut ParamsHandle,
    pattern: *const c_char,
    frozen: bool,
) -> Status {
    call(|| {
        // SAFETY: the caller's promise.
        let found = matching(&PARAMS.get(params)?, unsafe { text(pattern, "the pattern") }?)?;
        found.iter().for_each(|param| param.set_frozen(frozen));
        Ok(())
    })
}

/// Writes the weights to a safetensors file, with PyTorch's names and layouts.
///
/// # Safety
/// `file` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_save(params: *mut ParamsHandle, file: *const c_char) -> Status {
    // SAFETY: the caller's promise.
    call(|| PARAMS.get(params)?.save(unsafe { path(file, "the path") }?))
}

/// Loads the weights from a safetensors file. If any is missing, extra or of another shape, nothing changes.
///
/// # Safety
/// `file` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_params_load(params: *mut ParamsHandle, file: *const c_char) -> Status {
    // SAFETY: the caller's promise.
    call(|| PARAMS.get(params)?.load(&Weights::read(unsafe { path(file, "the path") }?)?))
}

/// Queues a copy of the weights. It holds one version, also while another thread runs a step that updates them.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_params_snapshot(
    params: *mut ParamsHandle,
    snapshot: Option<&mut MaybeUninit<*mut SnapshotHandle>>,
) -> Status {
    answer(snapshot, || Ok(SNAPSHOTS.insert(Arc::new(PARAMS.get(params)?.snapshot()?))))
}

/// Loads a snapshot of a model of the same shape, from any thread or device. Steps are not recorded again.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_params_adopt(params: *mut ParamsHandle, snapshot: *mut SnapshotHandle) -> Status {
    call(|| PARAMS.get(params)?.load(&*SNAPSHOTS.get(snapshot)?))
}
