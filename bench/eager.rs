//! The host's cost of one eager elementwise operation with the sync flag off.
//!
//! `cargo run --release --example eager-cost`

use std::time::Instant;

use hotloop::{DType, Device, Result, Tensor, Worker};

/// Few enough for the device's queue, so that the host never waits for room in it.
const CALLS: u32 = 500;
const ROUNDS: usize = 41;

/// The median microseconds of a call, with the allocation and the drop of its result.
fn microseconds(operation: impl Fn() -> Result<Tensor>) -> Result<f64> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        Worker::synchronize()?;
        let start = Instant::now();
        for _ in 0..CALLS {
            operation()?;
        }
        rounds.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS));
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

fn main() -> Result<()> {
    let _worker = Worker::on(Device::best()).sync(false).bind()?;
    let (a, b) = (Tensor::ones([4, 16], DType::F32)?, Tensor::ones([4, 16], DType::F32)?);
    println!("on {}:", Worker::device());
    println!("a.add(&b)   {:.2} us", microseconds(|| a.add(&b))?);
    println!("a.mul(2.0)  {:.2} us", microseconds(|| a.mul(2.0))?);
    println!("a.relu()    {:.2} us", microseconds(|| a.relu())?);
    Ok(())
}
