//! Which of cuBLASLt's algorithms a matmul gets.

use std::ffi::c_int;

use hotloop_hl::Result;
use hotloop_hl::cuda::Launcher;

use super::sys::{cublasLtMatmulPreferenceAttributes_t, cublasLtReductionScheme_t, cublasStatus_t};
use super::{Algorithm, Extras, Plan, Problem};
use crate::Frame;
use crate::autotuner::Autotuner;
use crate::cuda::{Compiler, attribute};

/// What NVIDIA recommends for Hopper. An algorithm states how much of it it needs.
const LARGEST_WORKSPACE: u64 = 32 << 20;
/// How many of the library's suggestions are timed.
const RIVALS: usize = 8;

impl Plan {
    /// The fastest algorithm that `tuner` allows, or else the library's first choice, if it has any.
    pub(super) fn choose(
        &mut self,
        problem: &Problem,
        tuner: Option<&Compiler>,
    ) -> Result<Option<Algorithm>> {
        self.state_limits(problem)?;
        let mut algorithms = self.suggestions(1)?;
        if let Some(compiler) = tuner.filter(|_| !algorithms.is_empty()) {
            let mut rivals = self.suggestions(RIVALS)?;
            // With no workspace the library needs no launch to clear it, which can be worth more than its uses.
            self.limit_workspace(0)?;
            rivals.extend(self.suggestions(RIVALS / 2)?);
            for rival in rivals {
                if !algorithms.iter().any(|known| {
                    (known.algo.data, known.workspaceSize) == (rival.algo.data, rival.workspaceSize)
                }) {
                    algorithms.push(rival);
                }
            }
            algorithms[0] = algorithms[self.fastest(problem, &algorithms, compiler)?];
        }
        Ok(algorithms.first().copied())
    }

    fn state_limits(&mut self, problem: &Problem) -> Result<()> {
        use cublasLtMatmulPreferenceAttributes_t::*;
        let Problem { dtype, sizes: [batch, m, n, _], a, b, .. } = *problem;
        // Every matrix of a batch must be aligned, and every line of each.
        let aligned = |first: usize, leading: usize, batch_stride: usize, size: usize| {
            let steps = (leading | if batch > 1 { batch_stride } else { 0 }) * size;
            1u32 << (first | steps).trailing_zeros()
        };
        let [a, b] = [a, b].map(|operand| {
            aligned(operand.alignment, operand.storage.leading, operand.batch_stride, problem.operand_size())
        });
        let result = aligned(hotloop_hl::ALIGNMENT, n, m * n, dtype.size());
        // The partial sums of split-K are reduced in f32 and in a fixed order; the other schemes round or race.
        let schemes = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let library = self.library;

        // SAFETY: as in `describe`.
        unsafe {
            library.cublasLtMatmulPreferenceCreate(&mut self.preference)?;
            for (which, (value, size)) in [
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, attribute(&schemes)),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, attribute(&b)),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, attribute(&a)),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, attribute(&result)),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, attribute(&result)),
            ] {
                library.cublasLtMatmulPreferenceSetAttribute(self.preference, which, value, size)?;
            }
        }
        self.limit_workspace(LARGEST_WORKSPACE)
    }

    fn limit_workspace(&mut self, bytes: u64) -> Result<()> {
        let which = cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        let (value, size) = attribute(&bytes);
        // SAFETY: the preference is alive, and the attribute has the type that NVIDIA documents.
        Ok(unsafe { self.library.cublasLtMatmulPreferenceSetAttribute(self.preference, which, value, size) }?)
    }

    /// Up to `most` algorithms, the likeliest first. The same problem always gets the same ones.
    fn suggestions(&self, most: usize) -> Result<Vec<Algorithm>> {
        let (mut results, mut found, [b, a, out]) = (vec![self.algorithm; most], 0, self.layouts);
        #[rustfmt::skip]
        // SAFETY: the descriptors are alive, and there is room for the results that are asked for.
        let asked = unsafe {
            self.library.cublasLtMatmulAlgoGetHeuristic(
                self.handle, *self.description.lock(), b, a, out, out, self.preference,
                most as c_int, results.as_mut_ptr(), &mut found,
            )
        };
        match asked {
            Err(failure) if failure.status == Some(cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as i32) => {
                found = 0
            }
            other => other?,
        }
        results.truncate(found as usize);
        Ok(results)
    }

    fn fastest(&self, problem: &Problem, algorithms: &[Algorithm], compiler: &Compiler) -> Result<usize> {
        let (Problem { op, dtype, sizes, .. }, [a, b, result]) = (*problem, problem.bytes());
        let launch = |index: usize, stream: &Launcher, frame: &Frame| {
            let (operands, extra) = ([frame.inputs[0], frame.inputs[1]], frame.inputs[2]);
            let extras =
                Extras { bias: op.bias.then_some(extra), addend: op.addend.then_some(extra), scales: None };
            let outputs = [frame.outputs[0], frame.outputs[0] + result];
            // SAFETY: the buffers have the sizes stated below; the third serves as both bias and addend, and a
            // kept sum follows the result.
            unsafe { self.launch(&algorithms[index], stream, operands, extras, outputs, frame.workspace) }
        };
        let names = Vec::from_iter(algorithms.iter().map(|own| (own.algo.data, own.workspaceSize)));
        let autotuner = Autotuner {
            key: format!("{problem:?}\n{:?} {names:x?}", self.library.library.version().ok()),
            dtype,
            inputs: vec![a, b, if op.addend { result } else { sizes[2] * dtype.size() }],
            output: (problem.result_type(), op.results() * sizes[..3].iter().product::<usize>()),
            flops: sizes.iter().fold(2u64, |flops, &size| flops.saturating_mul(size as u64)),
            workspaces: algorithms.iter().map(|own| own.workspaceSize).collect(),
            launch: &launch,
        };
        autotuner.winner(self.gpu, compiler)
    }
}
