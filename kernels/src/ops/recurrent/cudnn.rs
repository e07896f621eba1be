//! cuDNN's RNN interface: the descriptors of one stack, and the calls that run it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use hotloop_hl::cuda::Launcher;
use hotloop_hl::{Result, Stream, entry_points};

use super::{Cell, Sizes, Stack};
use crate::cudnn::sys::*;
use crate::cudnn::{Handle, data_type, describe};
use crate::{DType, Frame};

type Rnn = cudnnRNNDescriptor_t;
type Data = cudnnRNNDataDescriptor_t;
type Plain = cudnnTensorDescriptor_t;
type In = *const c_void;
type Out = *mut c_void;

entry_points! {
    struct Library for Cudnn like crate::cudnn::sys, describe describe;
    fn cudnnCreateRNNDescriptor(rnn: *mut Rnn);
    fn cudnnDestroyRNNDescriptor(rnn: Rnn);
    fn cudnnCreateRNNDataDescriptor(data: *mut Data);
    fn cudnnDestroyRNNDataDescriptor(data: Data);
    fn cudnnCreateTensorDescriptor(tensor: *mut Plain);
    fn cudnnDestroyTensorDescriptor(tensor: Plain);
    fn cudnnSetTensorNdDescriptor(
        tensor: Plain, dtype: cudnnDataType_t, rank: c_int, shape: *const c_int, strides: *const c_int,
    );
    fn cudnnSetRNNDescriptor_v8(
        rnn: Rnn, algorithm: cudnnRNNAlgo_t, cell: cudnnRNNMode_t, bias: cudnnRNNBiasMode_t,
        direction: cudnnDirectionMode_t, input: cudnnRNNInputMode_t, dtype: cudnnDataType_t,
        sums: cudnnDataType_t, math: cudnnMathType_t, inputs: i32, hidden: i32, projected: i32, layers: i32,
        dropout: cudnnDropoutDescriptor_t, flags: u32,
    );
    fn cudnnSetRNNDataDescriptor(
        data: Data, dtype: cudnnDataType_t, layout: cudnnRNNDataLayout_t, steps: c_int, batch: c_int,
        width: c_int, lengths: *const c_int, padding: Out,
    );
    fn cudnnGetRNNTempSpaceSizes(
        handle: cudnnHandle_t, rnn: Rnn, mode: cudnnForwardMode_t, input: Data, workspace: *mut usize,
        reserve: *mut usize,
    );
    fn cudnnGetRNNWeightSpaceSize(handle: cudnnHandle_t, rnn: Rnn, bytes: *mut usize);
    fn cudnnGetRNNWeightParams(
        handle: cudnnHandle_t, rnn: Rnn, layer: i32, bytes: usize, weights: In, part: i32, matrix: Plain,
        matrix_at: *mut Out, bias: Plain, bias_at: *mut Out,
    );
    fn cudnnRNNForward(
        handle: cudnnHandle_t, rnn: Rnn, mode: cudnnForwardMode_t, lengths: *const i32, input: Data, x: In,
        output: Data, y: Out, hidden: Plain, hx: In, hy: Out, cell: Plain, cx: In, cy: Out,
        weight_bytes: usize, weights: In, workspace_bytes: usize, workspace: Out, reserve_bytes: usize,
        reserve: Out,
    );
    fn cudnnRNNBackwardData_v8(
        handle: cudnnHandle_t, rnn: Rnn, lengths: *const i32, output: Data, y: In, dy: In, input: Data, dx: Out,
        hidden: Plain, hx: In, dhy: In, dhx: Out, cell: Plain, cx: In, dcy: In, dcx: Out, weight_bytes: usize,
        weights: In, workspace_bytes: usize, workspace: Out, reserve_bytes: usize, reserve: Out,
    );
    fn cudnnRNNBackwardWeights_v8(
        handle: cudnnHandle_t, rnn: Rnn, mode: cudnnWgradMode_t, lengths: *const i32, input: Data, x: In,
        hidden: Plain, hx: In, output: Data, y: In, weight_bytes: usize, gradient: Out, workspace_bytes: usize,
        workspace: Out, reserve_bytes: usize, reserve: Out,
    );
}

/// How cuDNN runs a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Method {
    pub algorithm: cudnnRNNAlgo_t,
    pub dtype: DType,
    pub tf32: bool,
}

/// One stack and the shape of its input, described to cuDNN.
pub(super) struct Network {
    library: &'static Library,
    handle: Arc<Handle>,
    cell: Cell,
    mode: cudnnForwardMode_t,
    rnn: Rnn,
    /// Of the input and of the output.
    data: [Data; 2],
    /// Of a state, and two for cuDNN to fill.
    plain: [Plain; 3],
    pub weight_bytes: usize,
    pub workspace: usize,
    pub reserve: usize,
}

// SAFETY: once set up, the descriptors are used only under the handle's lock.
unsafe impl Send for Network {}
// SAFETY: as above.
unsafe impl Sync for Network {}

fn pointers<const N: usize>(addresses: &[usize]) -> [Out; N] {
    std::array::from_fn(|index| addresses[index] as Out)
}

impl Network {
    /// Whether the sizes are within what cuDNN can index.
    pub fn can_index(sizes: Sizes) -> bool {
        let largest = sizes.steps.max(sizes.layers) * sizes.batch * sizes.inputs.max(sizes.gates());
        sizes.steps <= usize::from(u16::MAX) && i32::try_from(largest.max(sizes.weights())).is_ok()
    }

    /// `op`'s sizes must pass [`can_index`](Self::can_index).
    pub fn new(op: &Stack, method: Method, stream: &Stream) -> Result<Network> {
        let (library, handle) = (Library::get()?, Handle::of(stream)?);
        let mut network = Network {
            library,
            handle: handle.clone(),
            cell: op.sizes.cell,
            mode: match op.training {
                true => cudnnForwardMode_t::CUDNN_FWD_MODE_TRAINING,
                false => cudnnForwardMode_t::CUDNN_FWD_MODE_INFERENCE,
            },
            rnn: null_mut(),
            data: [null_mut(); 2],
            plain: [null_mut(); 3],
            weight_bytes: 0,
            workspace: 0,
            reserve: 0,
        };
        let Sizes { cell, steps, batch, inputs, hidden, layers } = op.sizes;
        let lengths = vec![steps as i32; batch];
        let [steps, batch, inputs, hidden, layers] = [steps, batch, inputs, hidden, layers].map(|n| n as i32);
        let math = match method.dtype {
            DType::F32 if method.tf32 => cudnnMathType_t::CUDNN_DEFAULT_MATH,
            DType::F32 => cudnnMathType_t::CUDNN_FMA_MATH,
            _ => cudnnMathType_t::CUDNN_TENSOR_OP_MATH,
        };
        let (dtype, layout) =
            (data_type(method.dtype), cudnnRNNDataLayout_t::CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED);
        let Network { rnn, data, plain, weight_bytes, workspace, reserve, mode, .. } = &mut network;
        // SAFETY: each descriptor is made before it is used, and each array has the length given with it.
        handle.lend(|handle| unsafe {
            library.cudnnCreateRNNDescriptor(rnn)?;
            library.cudnnSetRNNDescriptor_v8(
                *rnn,
                method.algorithm,
                if cell == Cell::Lstm { cudnnRNNMode_t::CUDNN_LSTM } else { cudnnRNNMode_t::CUDNN_GRU },
                cudnnRNNBiasMode_t::CUDNN_RNN_DOUBLE_BIAS,
                cudnnDirectionMode_t::CUDNN_UNIDIRECTIONAL,
                cudnnRNNInputMode_t::CUDNN_LINEAR_INPUT,
                dtype,
                cudnnDataType_t::CUDNN_DATA_FLOAT,
                math,
                inputs,
                hidden,
                hidden,
                layers,
                null_mut(),
                0,
            )?;
            for (data, width) in data.iter_mut().zip([inputs, hidden]) {
                library.cudnnCreateRNNDataDescriptor(data)?;
                let lengths = lengths.as_ptr();
                library.cudnnSetRNNDataDescriptor(
                    *data,
                    dtype,
                    layout,
                    steps,
                    batch,
                    width,
                    lengths,
                    null_mut(),
                )?;
            }
            plain.iter_mut().try_for_each(|plain| library.cudnnCreateTensorDescriptor(plain))?;
            let (shape, strides) = ([layers, batch, hidden], [batch * hidden, hidden, 1]);
            library.cudnnSetTensorNdDescriptor(plain[0], dtype, 3, shape.as_ptr(), strides.as_ptr())?;
            library.cudnnGetRNNWeightSpaceSize(handle, *rnn, weight_bytes)?;
            Ok(library.cudnnGetRNNTempSpaceSizes(handle, *rnn, *mode, data[0], workspace, reserve)?)
        })?;
        Ok(network)
    }

    /// Where cuDNN expects a matrix and its bias, in weights at `address`. The parts are the gates of the
    /// input, and then those of the recurrence.
    pub fn locate(&self, address: usize, layer: usize, part: usize) -> Result<[usize; 2]> {
        let (mut matrix, mut bias) = (null_mut(), null_mut());
        #[rustfmt::skip]
        // SAFETY: the call only works out addresses, and fills the two spare descriptors.
        self.handle.lend(|handle| unsafe {
            Ok(self.library.cudnnGetRNNWeightParams(
                handle, self.rnn, layer as i32, self.weight_bytes, address as In, part as i32,
                self.plain[1], &mut matrix, self.plain[2], &mut bias,
            )?)
        })?;
        Ok([matrix as usize, bias as usize])
    }

    /// The addresses of cell states, which are null where there are none.
    fn cells<const N: usize>(&self, addresses: [Out; N]) -> [Out; N] {
        if self.cell == Cell::Lstm { addresses } else { [null_mut(); N] }
    }

    /// # Safety
    /// The frame is that of a [`Stack`] with these sizes, weights, workspace and reserve.
    pub unsafe fn forward(&self, stream: &Launcher, frame: &Frame) -> Result<()> {
        let ([x, weights, hx, cx], [y, hy, cy, reserve]) = (pointers(frame.inputs), pointers(frame.outputs));
        let ([input, output], state, [cx, cy]) = (self.data, self.plain[0], self.cells([cx, cy]));
        let reserve = if self.reserve == 0 { null_mut() } else { reserve };
        #[rustfmt::skip]
        // SAFETY: the caller's promise.
        let call = |handle| unsafe {
            Ok(self.library.cudnnRNNForward(
                handle, self.rnn, self.mode, null_mut(), input, x, output, y, state, hx, hy, state, cx, cy,
                self.weight_bytes, weights, self.workspace, frame.workspace as Out, self.reserve, reserve,
            )?)
        };
        self.handle.launch(stream, call)
    }

    /// With `weights`, also adds the weights' gradient to its output.
    ///
    /// # Safety
    /// The frame is that of a [`StackGradient`](super::StackGradient) with these sizes, weights, workspace and reserve.
    pub unsafe fn backward(&self, stream: &Launcher, frame: &Frame, weights: bool) -> Result<()> {
        let ([x, w, hx, cx, y, dy, dhy, dcy, reserve], [dx, dw, dhx, dcx]) =
            (pointers(frame.inputs), pointers(frame.outputs));
        let ([input, output], state, workspace) = (self.data, self.plain[0], frame.workspace as Out);
        let [cx, dcy, dcx] = self.cells([cx, dcy, dcx]);
        #[rustfmt::skip]
        // SAFETY: the caller's promise.
        let calls = |handle| unsafe {
            self.library.cudnnRNNBackwardData_v8(
                handle, self.rnn, null_mut(), output, y, dy, input, dx, state, hx, dhy, dhx, state, cx, dcy, dcx,
                self.weight_bytes, w, self.workspace, workspace, self.reserve, reserve,
            )?;
            if weights {
                self.library.cudnnRNNBackwardWeights_v8(
                    handle, self.rnn, cudnnWgradMode_t::CUDNN_WGRAD_MODE_ADD, null_mut(), input, x, state, hx,
                    output, y, self.weight_bytes, dw, self.workspace, workspace, self.reserve, reserve,
                )?;
            }
            Ok(())
        };
        self.handle.launch(stream, calls)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // SAFETY: this is the last use of each descriptor that was made. They hold only host memory.
        unsafe {
            if !self.rnn.is_null() {
                let _ = self.library.cudnnDestroyRNNDescriptor(self.rnn);
            }
            for data in self.data.into_iter().filter(|data| !data.is_null()) {
                let _ = self.library.cudnnDestroyRNNDataDescriptor(data);
            }
            for plain in self.plain.into_iter().filter(|plain| !plain.is_null()) {
                let _ = self.library.cudnnDestroyTensorDescriptor(plain);
            }
        }
    }
}
