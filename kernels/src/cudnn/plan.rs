//! From a graph of operations to cuDNN's execution plans for it.

use std::sync::Arc;

use hotloop_hl::cuda::{Gpu, Launcher};
use hotloop_hl::{Result, error};
use parking_lot::Mutex;

use super::Handle;
use super::backend::Descriptor;
use super::sys::cudnnBackendAttributeName_t::*;
use super::sys::cudnnBackendDescriptorType_t::*;
use super::sys::{cudnnBackendHeurMode_t, cudnnBackendNumericalNote_t as Note};
use crate::cache::or_refusal;

/// The most suggestions of a heuristic that are looked at.
const SUGGESTIONS: usize = 64;

/// Descriptors that each refer only to those before them, and to those of the earlier chain.
struct Chain {
    gpu: &'static Gpu,
    own: Vec<Descriptor>,
    _earlier: Option<Arc<Chain>>,
}

impl Chain {
    fn last(&self) -> &Descriptor {
        &self.own[self.own.len() - 1]
    }

    fn then(self: &Arc<Self>, own: Vec<Descriptor>) -> Chain {
        Chain { gpu: self.gpu, own, _earlier: Some(self.clone()) }
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // Each goes before its parts, with the context current that holds a plan's kernels.
        self.gpu.release(|| {
            self.own.drain(..).rev().for_each(drop);
            Ok(())
        });
        // Any that are left belong to a process that is exiting.
        std::mem::forget(std::mem::take(&mut self.own));
    }
}

/// What cuDNN says of an engine's arithmetic.
pub(crate) struct Notes(Vec<u32>);

impl Notes {
    pub fn has(&self, note: Note) -> bool {
        self.0.contains(&(note as u32))
    }
}

/// A finished graph of operations.
pub(crate) struct Operations<'a> {
    handle: &'a Handle,
    graph: Arc<Chain>,
}

impl<'a> Operations<'a> {
    /// `parts` are the descriptors that the `operations` refer to.
    pub fn new(handle: &'a Handle, mut parts: Vec<Descriptor>, operations: Vec<Descriptor>) -> Result<Self> {
        let graph = handle.lend(|raw| {
            Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
                .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &raw)?
                .list(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operations)?
                .finish()
        });
        parts.extend(operations);
        parts.push(graph?);
        Ok(Operations { handle, graph: Arc::new(Chain { gpu: handle.gpu, own: parts, _earlier: None }) })
    }

    /// The first plans that a heuristic suggests, up to `most` and at least one, whose engines are allowed and need
    /// no more than `workspace` bytes.
    pub fn plans(
        &self,
        mode: cudnnBackendHeurMode_t,
        most: usize,
        workspace: usize,
        allows: impl Fn(&Notes) -> bool,
    ) -> Result<Vec<Plan>> {
        self.handle.lend(|raw| {
            let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
                .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, self.graph.last())?
                .set(CUDNN_ATTR_ENGINEHEUR_MODE, &mode)?
                .finish()?;
            let heuristic = Arc::new(self.graph.then(vec![heuristic]));
            let (name, kind) = (CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
            let (mut plans, mut refusal) =
                (Vec::new(), error!(Unavailable, "it has no engine that keeps to the modes"));
            for config in heuristic.last().children(name, kind, SUGGESTIONS)? {
                if plans.len() == most || !notes(&config)?.is_some_and(|notes| allows(&notes)) {
                    continue;
                }
                // A heuristic also lists engines that turn out not to support the problem.
                let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                    .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &raw)?
                    .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &config)
                    .and_then(Descriptor::finish);
                let plan = or_refusal(self.handle.gpu.device(), plan)?;
                let Ok(plan) = plan.map_err(|error| refusal = error) else { continue };
                let needed = plan.size(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
                if needed <= workspace {
                    plans.push(Plan {
                        chain: Mutex::new(heuristic.then(vec![config, plan])),
                        workspace: needed,
                    });
                }
            }
            if plans.is_empty() { Err(refusal) } else { Ok(plans) }
        })
    }
}

fn notes(config: &Descriptor) -> Result<Option<Notes>> {
    let engine = config.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?.pop();
    engine.map(|engine| engine.numerical_notes().map(Notes)).transpose()
}

/// A compiled graph, for any handle of one GPU.
pub(crate) struct Plan {
    /// The execution plan is last. Locked while a launch is queued, since two threads may not run one plan at once.
    chain: Mutex<Chain>,
    pub workspace: usize,
}

impl Plan {
    /// Queues the plan, with an address for each of its tensors' `ids`.
    ///
    /// # Safety
    /// The addresses hold those tensors and the plan's workspace, until the work has run.
    pub unsafe fn launch(
        &self,
        handle: &Handle,
        stream: &Launcher,
        ids: &[i64],
        addresses: &[usize],
        workspace: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        handle
            .launch(stream, |raw| unsafe { self.chain.lock().last().execute(raw, ids, addresses, workspace) })
    }
}
