//! Queueing work on a stream, after the other streams' uses of its buffers.

use super::Access;
use crate::cpu::{self, Queue};
use crate::cuda::Launcher;
use crate::stream::{Engine, Stream};
use crate::{Result, error, hooks};

impl Stream {
    /// Queues `task` on a CPU stream, after the work on other streams that `access` depends on.
    ///
    /// With `inline`, an idle stream runs it on the calling thread, as an inline worker's always does. An error or a panic in the task
    /// is returned by the next wait. The task must not wait for its own stream.
    #[doc(hidden)]
    pub fn launch_cpu(
        &self,
        access: Access<'_>,
        inline: bool,
        task: impl FnOnce(&cpu::Status) + Send + 'static,
    ) -> Result<()> {
        let (queue, task) = (self.queue()?, hooks::on_cpu(self.device(), self.id(), task));
        // The task runs, and a full queue blocks, only after the buffers are unlocked.
        let claim = || match queue.status().is_inline() {
            true => Some(queue.take_ticket()),
            false => inline.then(|| queue.claim_if_idle()).flatten(),
        };
        let claimed = access.ordered(self, || match claim() {
            Some(ticket) => Ok(Some((ticket, task))),
            None => queue.push(Box::new(task)).map(|()| None),
        })?;
        match claimed {
            Some((ticket, task)) => ticket.run(|status| status.catch(|| task(status))),
            None => queue.wait_for_room(),
        }
        Ok(())
    }

    /// Runs `task` on the calling thread once the CPU stream has run its earlier work.
    pub(crate) fn run_on_caller<R>(&self, access: Access<'_>, task: impl FnOnce() -> R) -> Result<R> {
        let queue = self.queue()?;
        Ok(access.ordered(self, || Ok(queue.take_ticket()))?.run(|_| task()))
    }

    /// Lets `launch` queue work on a CUDA stream, after the work on other streams that `access`
    /// depends on. The buffers are locked meanwhile, so `launch` must use only its argument.
    pub fn launch_cuda(
        &self,
        access: Access<'_>,
        launch: impl FnOnce(&Launcher) -> Result<()>,
    ) -> Result<()> {
        let Engine::Cuda(stream) = self.engine() else {
            return Err(error!(Invalid, "CUDA work cannot run on {}", self.device()));
        };
        let _current = stream.launcher().gpu().enter()?;
        access.ordered(self, || hooks::on_gpu(self.id(), stream.launcher(), || launch(stream.launcher())))
    }

    fn queue(&self) -> Result<&Queue> {
        match self.engine() {
            Engine::Cpu(queue) => Ok(queue),
            Engine::Cuda(_) => Err(error!(Invalid, "CPU work cannot run on {}", self.device())),
        }
    }
}
