//! The tensor type: a view, the data behind it, and its place in the gradient graph.

use std::fmt;
use std::sync::Arc;

use hotloop_hl::{Buffer, Device, Error, Result};
use hotloop_kernels::{DType, View};

use crate::Axis;
use crate::autograd::{Edge, Note};
use crate::state::Snapshot;
use crate::step::ValueId;

/// An array of numbers on one device. It never changes, and a clone shares its memory.
///
/// Shapes are in PyTorch's order. New tensors are made on the calling worker's device, and an
/// operation runs on its operands' device. A tensor can be sent to any thread at any time.
///
/// Arithmetic is by methods, since each can fail. They take tensors, which broadcast, and numbers.
///
/// ```
/// # use hotloop_math::{DType, Tensor};
/// let x = Tensor::arange(6, DType::F32)?.reshape([2, 3])?;
/// let centred = x.sub(x.mean_keepdim(-1)?)?.mul(2)?;
/// assert_eq!(centred.to_vec::<f32>()?, [-2.0, 0.0, 2.0, -2.0, 0.0, 2.0]);
/// assert_eq!(centred.matmul(&x.t()?)?.shape(), [2, 2]);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) view: View,
    pub(crate) data: Data,
    pub(crate) edge: Option<Edge>,
    pub(crate) note: Option<Arc<Note>>,
}

#[derive(Clone)]
pub(crate) enum Data {
    Owned(Arc<Buffer>),
    /// What a state held when it was read.
    Snapshot(Arc<Snapshot>),
    /// A value of a step that is being recorded. It has no memory.
    Recorded {
        recording: u64,
        value: ValueId,
        device: Device,
    },
}

impl Data {
    #[inline]
    pub fn device(&self) -> Device {
        match self {
            Data::Owned(buffer) => buffer.device(),
            Data::Snapshot(snapshot) => snapshot.device,
            Data::Recorded { device, .. } => *device,
        }
    }

    /// The same for clones, and for no other data that is alive in the same recording.
    pub fn id(&self) -> usize {
        match self {
            Data::Owned(buffer) => Arc::as_ptr(buffer).addr(),
            Data::Snapshot(snapshot) => Arc::as_ptr(snapshot).addr(),
            // An address is even.
            Data::Recorded { value, .. } => 2 * value + 1,
        }
    }
}

impl Tensor {
    pub(crate) fn from_parts(view: View, data: Data) -> Tensor {
        Tensor { view, data, edge: None, note: None }
    }

    /// The same data under another view, with no gradient.
    pub(crate) fn with_view(&self, view: View) -> Tensor {
        Tensor::from_parts(view, self.data.clone())
    }

    /// Whether both are one view of the same data.
    pub(crate) fn is(&self, other: &Tensor) -> bool {
        self.data.id() == other.data.id() && self.view == other.view
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    /// The shape, which must have `N` axes: `let [batch, width] = x.dims()?`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self.view.dims().map_err(self.blame("dims"))
    }

    /// The size of one axis.
    #[track_caller]
    pub fn size(&self, axis: impl Axis) -> Result<usize> {
        Ok(self.shape()[axis.resolve(self.shape()).map_err(self.blame("size"))?])
    }

    /// The elements between neighbours in memory on each axis.
    pub fn strides(&self) -> &[usize] {
        self.view.strides()
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.view.rank()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.view.is_empty()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype()
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.data.device()
    }

    /// Makes an error name `operation`, this tensor's device and the caller.
    #[track_caller]
    #[inline]
    pub(crate) fn blame<'a>(&self, operation: &'a str) -> impl Fn(Error) -> Error + Copy + use<'a> {
        crate::site::blame(operation, self.device())
    }
}

/// Returns an error that names the operation, the tensor's device and the caller, unless the condition holds.
macro_rules! require {
    ($tensor:expr, $operation:expr, $condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($tensor.blame($operation)(hotloop_hl::error!(Invalid, $($message)+)));
        }
    }};
}
pub(crate) use require;

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Tensor {
        self
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on {}", self.dtype(), self.shape(), self.device())
    }
}
