//! cuSPARSELt's plans, which take longer to make than most matmuls take to run, and so are kept.
//!
//! The sparse matrix is always the library's left operand. A matmul with it on the right is the same one with its
//! result stored by columns, so one packed matrix serves both sides, and a bias always goes with its rows.

use std::sync::Arc;

use hotloop_hl::cuda::{Gpu, Launcher};
use hotloop_hl::library::Version;
use hotloop_hl::{ALIGNMENT, Result, ensure, error};

use super::library::{CusparseLt, Handle, Layout, Object, element};
use super::{Activation, Algorithm, SparseMatmul, SplitK};
use crate::cache::{Cache, or_refusal};
use crate::cuda::attribute;
use crate::{DType, Frame, View};

/// Attributes of a matmul.
#[derive(Clone, Copy)]
enum Setting {
    Relu,
    ReluBound,
    ReluThreshold,
    Gelu,
    GeluScale,
    AlphaVector,
    BetaVector,
    BiasAddress = 8,
}

/// Attributes of an algorithm.
#[derive(Clone, Copy)]
enum Choice {
    Config = 0,
    Configs = 1,
    Parts = 3,
    Joining = 4,
    Buffers = 5,
}

/// A matmul's descriptors and plan. Each object comes before those that it points to, and so is dropped first.
pub(super) struct Plan {
    plan: Object,
    _selection: Object,
    description: Object,
    _matrices: [Object; 3],
    handle: &'static Handle,
    op: SparseMatmul,
    /// The rows of the dense operand, and the bytes between its matrices.
    dense: [usize; 2],
    pub workspace: usize,
    /// How many kernels the library has for the matmul.
    pub configs: u32,
}

impl Plan {
    /// What `make` gave for this problem and `purpose`, a refusal included, but not a lack of memory.
    pub fn kept(
        gpu: &Gpu,
        op: &SparseMatmul,
        dense: &View,
        purpose: &str,
        make: impl FnOnce() -> Result<Plan>,
    ) -> Result<Arc<Plan>> {
        static PLANS: Cache<String, Result<Arc<Plan>>> = Cache::new("plans for sparse matmuls", 1024);
        PLANS.get(format!("{} {purpose} {}", gpu.device(), Self::name(op, dense)), || {
            or_refusal(gpu.device(), make().map(Arc::new))
        })?
    }

    /// All that a plan depends on.
    pub fn name(op: &SparseMatmul, dense: &View) -> String {
        format!("{op:?} {:?} {:?}", dense.shape(), dense.strides())
    }

    pub fn new(gpu: &'static Gpu, op: &SparseMatmul, dense: &View) -> Result<Plan> {
        let handle = Handle::of(gpu)?;
        let (_current, _turn) = (gpu.enter()?, handle.turn.lock());
        let (library, raw, packing) = (handle.library, handle.raw(), op.packing);
        let ([_, m, k], n, strides) = (packing.shape, dense.dims::<3>()?[1], dense.strides());
        let is_along_k = strides[2] == 1;
        let b = Layout {
            shape: if is_along_k { [n, k] } else { [k, n] },
            leading: strides[1].max(strides[2]),
            is_sparse: false,
            ..packing.layout()
        };
        let result = Layout {
            element: element(op.output, None),
            shape: [m, n],
            by_column: !op.transposed,
            leading: if op.transposed { n } else { m },
            is_sparse: false,
        };
        let matrices = [packing.layout().describe(handle)?, b.describe(handle)?, result.describe(handle)?];
        let [a, b, result] = matrices.each_ref().map(Object::raw);
        let (turn_a, turn_b) = (packing.transposed.into(), is_along_k.into());
        // The library's numbers for sums in i32 and in f32.
        let compute = if packing.dtype == DType::I8 { 0 } else { 2 };
        // SAFETY: the struct has room, and the matrices outlive it.
        let description = Object::new(handle, None, |own| unsafe {
            library.cusparseLtMatmulDescriptorInit(raw, own, turn_a, turn_b, a, b, result, result, compute)
        })?;
        describe_epilogue(handle, &description, op)?;

        // SAFETY: as above.
        let selection =
            Object::new(handle, Some(CusparseLt::cusparseLtMatmulAlgSelectionDestroy), |own| unsafe {
                library.cusparseLtMatmulAlgSelectionInit(raw, own, description.raw(), 0)
            })?;
        let mut configs = 0;
        // SAFETY: the attribute is an int.
        unsafe {
            library.cusparseLtMatmulAlgGetAttribute(
                raw,
                selection.raw(),
                Choice::Configs as i32,
                &mut configs,
                4,
            )
        }?;
        let (Algorithm { config, split, buffers }, configs) = (op.algorithm, configs as u32);
        if let Some(config) = config {
            ensure!(
                config < configs,
                "there is no algorithm {config}: cuSPARSELt has {configs} for this matmul"
            );
        }
        let [parts, joining] = split.map_or(Ok([None; 2]), |split| split_attributes(gpu, split))?;
        for (which, value) in [
            (Choice::Config, config.or_else(|| first_choice(handle, op, n, configs))),
            (Choice::Parts, parts),
            (Choice::Joining, joining),
            (Choice::Buffers, buffers),
        ] {
            if let Some((value, size)) = value.as_ref().map(attribute) {
                // SAFETY: each of these attributes is an int.
                unsafe {
                    library.cusparseLtMatmulAlgSetAttribute(raw, selection.raw(), which as i32, value, size)
                }?;
            }
        }
        // SAFETY: the struct has room, and the other two outlive it.
        let plan = Object::new(handle, Some(CusparseLt::cusparseLtMatmulPlanDestroy), |own| unsafe {
            library.cusparseLtMatmulPlanInit(raw, own, description.raw(), selection.raw())
        })?;
        let mut workspace = 0;
        // SAFETY: the plan is alive, and the result has a valid place.
        unsafe { library.cusparseLtMatmulGetWorkspace(raw, plan.raw(), &mut workspace) }?;
        let dense = [n, strides[0] * packing.dtype.size()];
        Ok(Plan {
            plan,
            _selection: selection,
            description,
            _matrices: matrices,
            handle,
            op: *op,
            dense,
            workspace,
            configs,
        })
    }

    /// # Safety
    /// The frame holds the matmul's operands and workspace until the work has run.
    pub unsafe fn launch(&self, stream: &Launcher, frame: &Frame) -> Result<()> {
        let (op, handle, inputs, zero) = (&self.op, self.handle, frame.inputs, 0.0f32);
        let (_turn, [batch, m, _], [n, between]) = (handle.turn.lock(), op.packing.shape, self.dense);
        let [alpha, beta] = match &op.scalars {
            Some(scalars) => scalars.each_ref().map(|own| std::ptr::from_ref(own).expose_provenance()),
            None => [inputs[inputs.len() - 2], inputs[inputs.len() - 1]],
        };
        let beta = if op.addend { beta } else { (&raw const zero).expose_provenance() };
        for item in 0..batch {
            if op.bias {
                // A plan reads its description at each launch.
                let bias = inputs[2 + usize::from(op.addend)] + item * m * op.bias_type(handle.gpu).size();
                set(handle, &self.description, Setting::BiasAddress, bias)?;
            }
            let (sparse, dense) = (inputs[0] + item * op.packing.bytes, inputs[1] + item * between);
            let [addend, out] = [if op.addend { inputs[2] } else { frame.outputs[0] }, frame.outputs[0]]
                .map(|first| first + item * m * n * op.output.size());
            #[rustfmt::skip]
            // SAFETY: the plan is alive; the rest is the caller's promise.
            unsafe {
                handle.library.cusparseLtMatmul(
                    handle.raw(), self.plan.raw(), alpha, sparse, dense, beta, addend, out,
                    frame.workspace, &mut stream.handle(), 1,
                )?;
            };
        }
        Ok(())
    }
}

/// The kernel to start from, where one is known to beat the library's default.
///
/// With long sums the kernels' results differ in their last bits, so a search cannot leave the first one's group.
/// On an H100, 0.8.0's default takes twice as long as its widest kernels on large 16-bit matmuls.
fn first_choice(handle: &Handle, op: &SparseMatmul, n: usize, configs: u32) -> Option<u32> {
    let (packing, [_, m, k]) = (op.packing, op.packing.shape);
    let is_known = handle.version() == Some(Version::new(0, 8, 0)) && handle.gpu.target().architecture == 90;
    if !is_known || packing.dtype.size() != 2 || m.min(n).min(k) < 2048 {
        return None;
    }
    match (packing.transposed, op.transposed, configs) {
        (false, true, 21) => Some(20),
        (false, false, 21) => Some(17),
        (true, false, 20) => Some(16),
        _ => None,
    }
}

/// The values of the attributes for the parts and their joining, or the hardware that they need.
fn split_attributes(gpu: &Gpu, (parts, joining): (u32, SplitK)) -> Result<[Option<u32>; 2]> {
    let (needed, cards) = match joining {
        SplitK::OneKernel | SplitK::TwoKernels => (80..90, "8 (an A100, say)"),
        SplitK::Segments => (90..100, "9.0 (an H100)"),
        _ => (100..u32::MAX, "10.0 (a B200 or later)"),
    };
    let (found, device) = (gpu.target().architecture, gpu.device());
    if !needed.contains(&found) {
        let (major, minor) = (found / 10, found % 10);
        return Err(error!(
            Unavailable,
            "SplitK::{joining:?} needs compute capability {cards}, and {device} has {major}.{minor}"
        ));
    }
    // The library takes -1 parts for segments.
    Ok(if joining == SplitK::Segments { [Some(u32::MAX), None] } else { [Some(parts), Some(joining as u32)] })
}

fn set<T>(handle: &Handle, description: &Object, which: Setting, value: T) -> Result<()> {
    let (value, size) = attribute(&value);
    // SAFETY: the library checks the value's size.
    Ok(unsafe {
        handle.library.cusparseLtMatmulDescSetAttribute(
            handle.raw(),
            description.raw(),
            which as i32,
            value,
            size,
        )
    }?)
}

fn describe_epilogue(handle: &Handle, description: &Object, op: &SparseMatmul) -> Result<()> {
    let turn_on = |which| set(handle, description, which, 1i32);
    match op.activation {
        Some(Activation::Relu { threshold, bound }) => {
            turn_on(Setting::Relu)?;
            set(handle, description, Setting::ReluThreshold, threshold)?;
            set(handle, description, Setting::ReluBound, bound)?;
        }
        Some(Activation::Gelu { scale }) => {
            turn_on(Setting::Gelu)?;
            set(handle, description, Setting::GeluScale, scale)?;
        }
        None => {}
    }
    if op.scalars.is_none() {
        turn_on(Setting::AlphaVector)?;
        if op.addend {
            turn_on(Setting::BetaVector)?;
        }
    }
    if op.bias {
        // Any aligned address tells the library that there is a bias. Each launch sets the true one.
        set(handle, description, Setting::BiasAddress, ALIGNMENT)?;
    }
    Ok(())
}
