//! CUDA graphs: a sequence of launches, captured once and replayed with one call.

use std::mem::MaybeUninit;

use super::sys::{CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExec, CUgraphNode, CUstreamCaptureMode};
use super::{Args, Gpu, Grid, Kernel, Launcher, OwnedEvent, OwnedStream};
use crate::{Result, ensure};

/// Captured launches. A graph holds addresses, not buffers: its owner keeps the memory alive.
pub struct Graph {
    gpu: &'static Gpu,
    raw: CUgraphExec,
    /// What was captured. Its nodes name those of the executable form.
    captured: CUgraph,
}

/// One captured launch of a kernel.
#[derive(Clone, Copy)]
pub struct KernelNode(CUgraphNode);

// SAFETY: it is only a name within its graph.
unsafe impl Send for KernelNode {}

// SAFETY: a graph may move between threads, and `launch` takes `&mut self`.
unsafe impl Send for Graph {}

/// The streams of a capture. Work on different streams may overlap, unless one waits for the other.
pub struct CaptureStreams(Vec<OwnedStream>);

/// A point in one stream's work.
pub struct StreamMark(OwnedEvent);

impl CaptureStreams {
    /// What launches on `stream`.
    ///
    /// # Panics
    /// If the capture has no such stream; so do the other methods.
    pub fn launcher(&self, stream: usize) -> &Launcher {
        self.0[stream].launcher()
    }

    /// The point after all that `stream` has been given so far.
    pub fn mark(&self, stream: usize) -> Result<StreamMark> {
        let event = OwnedEvent::new(self.launcher(stream).gpu(), false)?;
        event.record(self.launcher(stream))?;
        Ok(StreamMark(event))
    }

    /// Makes all streams wait for all that any has been given so far.
    pub fn meet(&self) -> Result<()> {
        (1..self.0.len()).try_for_each(|stream| self.wait(0, &self.mark(stream)?))?;
        (1..self.0.len()).try_for_each(|stream| self.wait(stream, &self.mark(0)?))
    }

    /// The kernel that has just been launched on `stream`.
    pub fn latest_kernel(&self, stream: usize) -> Result<KernelNode> {
        let (stream, mut status) = (self.launcher(stream), MaybeUninit::uninit());
        let (mut id, mut graph, mut latest, mut count) = (0, std::ptr::null_mut(), std::ptr::null(), 0);
        // SAFETY: the results have valid places, and the driver's list lasts until the stream's next use.
        unsafe {
            let driver = stream.gpu().driver;
            driver.cuStreamGetCaptureInfo_v2(
                stream.raw(),
                status.as_mut_ptr(),
                &mut id,
                &mut graph,
                &mut latest,
                &mut count,
            )?;
            ensure!(count == 1, "the stream's latest work is not one kernel");
            Ok(KernelNode(*latest))
        }
    }

    /// Makes the later work of `stream` wait for `mark`.
    pub fn wait(&self, stream: usize, mark: &StreamMark) -> Result<()> {
        mark.0.hold_up(self.launcher(stream))
    }
}

/// A capture in progress. Dropping it ends the capture, also after an error or a panic.
struct Capture<'a> {
    stream: &'a Launcher,
    open: bool,
    captured: CUgraph,
}

impl Capture<'_> {
    fn end(&mut self) -> Result<()> {
        if std::mem::take(&mut self.open) {
            // SAFETY: this thread began the capture, and the result has a valid place.
            unsafe { self.stream.gpu().driver.cuStreamEndCapture(self.stream.raw(), &mut self.captured) }?;
        }
        Ok(())
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let _ = self.end();
        if !self.captured.is_null() {
            // SAFETY: this is the last use of the handle.
            let _ = unsafe { self.stream.gpu().driver.cuGraphDestroy(self.captured) };
        }
    }
}

impl Graph {
    /// Captures what `launches` queues, without running it. It must not allocate or wait.
    ///
    /// The capture has a stream of its own and is local to the thread, so that no other work can
    /// stray into it or ruin it.
    pub fn capture(gpu: &'static Gpu, launches: impl FnOnce(&Launcher) -> Result<()>) -> Result<Graph> {
        Self::capture_streams(gpu, 1, |streams| launches(streams.launcher(0)))
    }

    /// As [`capture`](Self::capture), on `count` streams that start together. The graph ends when all have.
    pub fn capture_streams(
        gpu: &'static Gpu,
        count: usize,
        launches: impl FnOnce(&CaptureStreams) -> Result<()>,
    ) -> Result<Graph> {
        let _current = gpu.enter()?;
        let streams =
            CaptureStreams((0..count.max(1)).map(|_| OwnedStream::for_capture(gpu)).collect::<Result<_>>()?);
        let stream = streams.launcher(0);
        let _capturing = gpu.capturing.read_recursive();
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive and new.
        unsafe { gpu.driver.cuStreamBeginCapture_v2(stream.raw(), mode) }?;
        let mut capture = Capture { stream, open: true, captured: std::ptr::null_mut() };
        (1..count).try_for_each(|stream| streams.wait(stream, &streams.mark(0)?))?;
        let launched = launches(&streams);
        // Also after an error, since a capture cannot end while a stream is apart.
        launched.and((1..count).try_for_each(|stream| streams.wait(0, &streams.mark(stream)?)))?;
        capture.end()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the capture succeeded, and the result has a valid place.
        unsafe { gpu.driver.cuGraphInstantiateWithFlags(&mut raw, capture.captured, 0) }?;
        Ok(Graph { gpu, raw, captured: std::mem::replace(&mut capture.captured, std::ptr::null_mut()) })
    }

    /// Gives `node` another grid and other arguments, for later replays.
    ///
    /// # Safety
    /// The node is this graph's, it launches `kernel`, and the arguments match that kernel's parameters.
    pub unsafe fn change(&mut self, node: KernelNode, kernel: Kernel, grid: Grid, args: &Args) -> Result<()> {
        let (Grid { blocks, threads, shared_bytes }, mut pointers) = (grid, args.pointers());
        // SAFETY: zero bytes are valid parameters; the driver copies them, and the rest is the caller's promise.
        unsafe {
            let mut own: CUDA_KERNEL_NODE_PARAMS = std::mem::zeroed();
            [own.gridDimX, own.gridDimY, own.gridDimZ] = blocks;
            [own.blockDimX, own.blockDimY, own.blockDimZ] = threads;
            (own.func, own.sharedMemBytes, own.kernelParams) =
                (kernel.function, shared_bytes, pointers.as_mut_ptr());
            Ok(self.gpu.driver.cuGraphExecKernelNodeSetParams_v2(self.raw, node.0, &own)?)
        }
    }

    /// Queues one replay on `stream`.
    ///
    /// # Safety
    /// All memory that the captured launches use stays valid, and free of other use, until it has run.
    pub unsafe fn launch(&mut self, stream: &Launcher) -> Result<()> {
        // SAFETY: both handles are alive; the rest is the caller's promise.
        Ok(unsafe { self.gpu.driver.cuGraphLaunch(self.raw, stream.raw()) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the handles; the driver lets queued replays finish.
        self.gpu.release(|| unsafe {
            self.gpu.driver.cuGraphExecDestroy(self.raw).and(self.gpu.driver.cuGraphDestroy(self.captured))
        });
    }
}
