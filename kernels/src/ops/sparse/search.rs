//! Choosing among cuSPARSELt's kernels by timing them. The library's own search could pick one with other roundings.

use std::sync::{Arc, OnceLock};

use hotloop_hl::cuda::{Args, Gpu, Grid, Launcher};
use hotloop_hl::{Access, Buffer, Result, Stream};

use super::library::Handle;
use super::plan::Plan;
use super::{Algorithm, Packing, SparseMatmul};
use crate::autotuner::{self, Autotuner};
use crate::cache::or_refusal;
use crate::cuda::{Compiler, THREADS};
use crate::{Call, DType, Frame, Tuning, View};

/// A smaller matmul takes little more than its launch, whatever the kernel.
const LEAST_FLOPS: u64 = 1 << 28;

pub(super) fn best(
    gpu: &'static Gpu,
    op: &SparseMatmul,
    call: &Call,
    compiler: &Compiler,
) -> Result<Arc<Plan>> {
    let (dense, tuning) = (&call.inputs()[1], compiler.tuning());
    let first = Plan::kept(gpu, op, dense, "", || Plan::new(gpu, op, dense))?;
    // Random bytes are partly NaN in fp8, so a trial would find all kernels' results equal.
    let can_compare = op.packing.fp8.is_none() || tuning == Tuning::Any;
    let is_open = op.algorithm == Algorithm::default() && call.cost().flops >= LEAST_FLOPS;
    if tuning == Tuning::Off || !can_compare || !is_open {
        return Ok(first);
    }
    let tuned = Plan::kept(gpu, op, dense, &format!("{tuning:?}"), || {
        let with = |config: usize| SparseMatmul {
            algorithm: Algorithm { config: Some(config as u32), ..op.algorithm },
            ..*op
        };
        let mut plans = vec![Plan::new(gpu, op, dense)?];
        for config in 0..first.configs as usize {
            plans.extend(or_refusal(gpu.device(), Plan::new(gpu, &with(config), dense))?);
        }
        // Floats of 16 bits are random enough as bytes.
        let dtype = if dense.dtype().is_float() { dense.dtype() } else { DType::Bf16 };
        let packed = OnceLock::new();
        let launch = |index: usize, stream: &Launcher, frame: &Frame| {
            let packed = packed.get_or_init(|| random_packed(gpu, op.packing, dtype, compiler));
            let inputs = [&[packed.as_ref().map_err(Clone::clone)?.address()], frame.inputs].concat();
            // SAFETY: the trial's buffers have the sizes of the call's.
            unsafe { plans[index].launch(stream, &Frame { inputs: &inputs, ..*frame }) }
        };
        let workspaces = Vec::from_iter(plans.iter().map(|plan| plan.workspace));
        let autotuner = Autotuner {
            key: format!("{}\n{:?} {workspaces:?}", Plan::name(op, dense), Handle::of(gpu)?.version()),
            dtype,
            inputs: call.inputs()[1..].iter().map(View::byte_end).collect(),
            output: (op.output, call.outputs()[0].len()),
            flops: call.cost().flops,
            workspaces,
            launch: &launch,
        };
        let winner = autotuner.winner(gpu, compiler)?;
        Ok(plans.swap_remove(winner))
    });
    Ok(autotuner::if_memory_allows(tuned)?.unwrap_or(first))
}

/// A packed matrix of random `dtype` bits. A trial cannot fill one itself, since random places are not valid.
fn random_packed(gpu: &'static Gpu, packing: Packing, dtype: DType, compiler: &Compiler) -> Result<Buffer> {
    let (stream, handle, [fill, _]) =
        (Stream::new(gpu.device())?, Handle::of(gpu)?, autotuner::kernels(dtype, compiler)?);
    let dense = Buffer::zeroed(&stream, packing.shape.iter().product::<usize>() * packing.dtype.size())?;
    let (packed, workspace) = (
        Buffer::zeroed(&stream, packing.shape[0] * packing.bytes)?,
        Buffer::zeroed(&stream, packing.workspace)?,
    );
    let (address, mut args) = (dense.address(), Args::new());
    args.address(address).size(dense.len() / dtype.size()).size(usize::MAX);
    stream.launch_cuda(Access { reads: &[], writes: &[&dense, &packed, &workspace] }, |launcher| {
        const STRIP: i32 = 1;
        let (_turn, transpose) = (handle.turn.lock(), packing.transposed.into());
        let matrix = packing.layout().describe(handle)?;
        #[rustfmt::skip]
        // SAFETY: the arguments match the kernel, and the buffers have the packing's sizes.
        unsafe {
            launcher.launch(fill, Grid::linear(1024, THREADS as u32)?, &args)?;
            for item in (0..dense.len()).step_by(dense.len() / packing.shape[0]).map(|start| address + start) {
                handle.library.cusparseLtSpMMAPrune2(
                    handle.raw(), matrix.raw(), 1, transpose, item, item, STRIP, launcher.handle(),
                )?;
            }
            packing.launch(handle, &matrix, launcher, [address, packed.address(), workspace.address()])?;
        };
        Ok(())
    })?;
    stream.synchronize().map(|()| packed)
}
