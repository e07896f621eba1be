//! Sending matmuls of host matrices to a GPU when that pays.

use hotloop_hl::library::Library;
use hotloop_hl::{Device, Result};

use crate::step::recorder;
use crate::{DType, Tensor};

/// Below this size on any axis, the copies cost more than the device saves.
const SMALLEST_WORTHWHILE: usize = 32;

/// Multiplies host matrices on another device when they are large enough, and brings the result back.
///
/// ```
/// # use hotloop_hl::Device;
/// # use hotloop_math::{DType, Offload, Tensor};
/// let ones = Tensor::ones([64, 64], DType::F32)?.to_device(Device::CPU)?;
/// let product = Offload::to(Device::best()).matmul(&ones, &ones)?;
/// assert_eq!((product.device(), product.to_vec::<f32>()?[0]), (Device::CPU, 64.0));
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Offload {
    device: Device,
}

impl Offload {
    /// Offloads to `device`.
    pub fn to(device: Device) -> Self {
        Self { device }
    }

    /// Whether the device can multiply `[m, k]` by `[k, n]`: it has the libraries, the type and the memory.
    ///
    /// A device that is not there is an error.
    pub fn can_run(self, sizes: [usize; 3], dtype: DType) -> Result<bool> {
        let [m, k, n] = sizes;
        let elements =
            m.saturating_mul(k).saturating_add(k.saturating_mul(n)).saturating_add(m.saturating_mul(n));
        let fits = self.device.can_allocate(elements.saturating_mul(dtype.size()))?;
        let has_libraries =
            || Library::ALL.iter().all(|library| !library.is_required() || library.load().is_ok());
        let has_type = dtype != DType::Bf16 || self.device.has_fast_bf16()?;
        Ok(fits && dtype.is_float() && (!self.device.is_cuda() || (has_type && has_libraries())))
    }

    /// Whether all of `[m, k, n]` are 32 or more, and the device [can run](Offload::can_run) the matmul.
    pub fn is_worthwhile(self, sizes: [usize; 3], dtype: DType) -> Result<bool> {
        Ok(sizes.iter().all(|&size| size >= SMALLEST_WORTHWHILE) && self.can_run(sizes, dtype)?)
    }

    /// [`Tensor::matmul`], run on the device if both operands are on the host and that is worthwhile. The
    /// result is where the operands are, and gradients take the same way. A recorded step never offloads.
    #[track_caller]
    pub fn matmul(self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let home = left.device();
        let on_host = !home.is_cuda() && right.device() == home && !recorder::is_recording();
        if on_host
            && let (&[.., m, k], &[.., other_k, n]) = (left.shape(), right.shape())
            && k == other_k
            && self.is_worthwhile([m, k, n], left.dtype().promote(right.dtype()))?
        {
            let there =
                left.to_device(self.device).and_then(|left| left.matmul(&right.to_device(self.device)?));
            match there {
                // Batches need more memory than the one matmul that was asked about.
                Err(error) if error.kind() == hotloop_hl::ErrorKind::OutOfMemory => {
                    log::debug!("not offloading: {error}")
                }
                there => return there?.to_device(home),
            }
        }
        left.matmul(right)
    }
}
