//! Overlaps uploads with compute: while one stream multiplies a batch, another uploads the next.
//!
//! Run it with `cargo run --release --example pipeline`. It does the same work on one stream and on two,
//! and times both with events.

use hotloop::hl::HostBuffer;
use hotloop::{DType, Device, Event, Result, Stream, Tensor, Worker};

const BATCHES: usize = 16;
const LAYERS: usize = 2;

/// Passes each batch through a few layers on the worker's stream, after uploading it on `uploads`.
/// Returns the sum of the mean outputs, and the milliseconds taken.
fn run(batches: &mut [HostBuffer], weight: &Tensor, uploads: &Stream) -> Result<(f32, f64)> {
    let (compute, [width, _]) = (Worker::stream()?, weight.dims()?);
    let (start, end) = (Event::new(compute.device())?, Event::new(compute.device())?);
    let upload = |values: &mut HostBuffer| -> Result<(Tensor, Event)> {
        let _on_uploads = Worker::use_stream(uploads);
        Ok((Tensor::from_host(values, DType::F32, [width, width])?, uploads.mark()?))
    };

    // Without this, the sync flag would wait for each kernel, and nothing could overlap.
    let queued = Worker::defer_sync();
    let mut total = Tensor::zeros([], DType::F32)?;
    compute.record(&start)?;
    for values in batches {
        let (mut batch, arrived) = upload(values)?;
        // Shown for clarity: using the tensor on another stream would insert this wait by itself.
        compute.wait(&arrived)?;
        for _ in 0..LAYERS {
            batch = batch.matmul(weight)?.relu()?;
        }
        total = total.add(&batch.mean()?)?;
    }
    compute.record(&end)?;
    queued.finish()?;
    Ok((total.item()?, end.elapsed_ms_since(&start)?))
}

fn main() -> Result<()> {
    let device = Device::best();
    let _worker = Worker::on(device).seed(1).bind()?;
    let width = if device.is_cuda() { 2048 } else { 256 };
    let weight = Tensor::normal([width, width], 0.0, (2.0 / width as f64).sqrt())?;
    // In pinned memory, which a GPU copies from with no help from the host.
    let batches = (0..BATCHES)
        .map(|_| HostBuffer::from_bytes(device, &Tensor::uniform([width, width], 0.0, 1.0)?.to_bytes()?));
    let mut batches = batches.collect::<Result<Vec<_>>>()?;

    let (same, other) = (Worker::stream()?, Stream::new(device)?);
    // The first run compiles the kernels and fills the memory pool.
    run(&mut batches, &weight, &other)?;
    let (serial, serial_ms) = run(&mut batches, &weight, &same)?;
    let (overlapped, overlapped_ms) = run(&mut batches, &weight, &other)?;
    println!("{device}: one stream {serial_ms:.1} ms, two streams {overlapped_ms:.1} ms");
    assert_eq!(serial, overlapped);
    Ok(())
}
