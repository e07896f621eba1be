//! A check of the links between the ranks, as `hotloop doctor` makes it.

use std::time::Instant;

use hotloop_hl::collective::{Collective, Communicator, Number};
use hotloop_hl::{Buffer, Result, Worker, error};
use hotloop_math::{Step, Tensor};

use super::{Reduction, all_gather, all_reduce, barrier, rank, ranks};

/// NCCL has a protocol for small messages, one for middling ones and one for large ones.
const CHECKED_LENS: [usize; 3] = [3, (1 << 16) + 1, (1 << 22) + 3];
/// The numbers that are added repeat after so many.
const PERIOD: usize = 41;
/// Timed sums grow from the first size until one reaches the second, or takes that many seconds.
const TIMED_BYTES: [usize; 2] = [1 << 20, 1 << 28];
const LONG_ENOUGH: f64 = 0.02;
const NAME_LEN: usize = 128;

/// What [`check_links`] found. It is the same on all ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Links {
    /// Each rank's machine and device, such as `node3 cuda:1`.
    pub members: Vec<String>,
    /// Whether they talk through NCCL, and do not exchange copies.
    pub uses_nccl: bool,
    /// The seconds that an all-reduce of one number takes.
    pub latency: f64,
    /// The size of the largest all-reduce that was timed.
    pub bytes: usize,
    /// That size over its seconds.
    pub bytes_per_s: f64,
}

impl Links {
    /// The bytes that each rank of a ring sends in a second, which can be held against the speed of its link.
    /// `nccl-tests` calls it the bus bandwidth.
    pub fn bus_bytes_per_s(&self) -> f64 {
        self.bytes_per_s * 2.0 * (self.members.len() - 1) as f64 / self.members.len() as f64
    }
}

/// Checks that the ranks' sums are right, eagerly and in a recorded step, and times some. All ranks call it.
pub fn check_links() -> Result<Links> {
    let own = Communicator::current().ok_or_else(|| error!(Invalid, "this thread is not a rank of a job"))?;
    for len in CHECKED_LENS {
        check_sum("an eager", len, |x| all_reduce(x, Reduction::Sum))?;
    }
    // The last rank then meets a new shape alone, as it does in a short batch.
    let mut step = Step::new(|[x, _]| all_reduce(x, Reduction::Sum));
    for extra in [1, 1 + usize::from(rank() + 1 == ranks())] {
        let extra = Tensor::from_slice(&vec![0u8; extra], [extra])?;
        check_sum("a recorded", CHECKED_LENS[2], |x| step.run([x, &extra]))?;
    }

    let (latency, [mut bytes, most]) = (seconds_each(&own, size_of::<f32>(), 20)?, TIMED_BYTES);
    let mut seconds = seconds_each(&own, bytes, 4)?;
    while bytes < most && seconds < LONG_ENOUGH {
        bytes *= 4;
        seconds = seconds_each(&own, bytes, 4)?;
    }
    let (members, uses_nccl) = (members(&own)?, own.can_be_captured());
    Ok(Links { members, uses_nccl, latency, bytes, bytes_per_s: bytes as f64 / seconds })
}

/// Fails on all ranks if `sum` is wrong on any. The numbers are whole, so every order of adding gives the same.
fn check_sum(kind: &str, len: usize, sum: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
    let period = |rank: usize| (0..PERIOD).map(move |at| ((7 * at + 13 * rank) % PERIOD) as f32);
    let own = Vec::from_iter(period(rank()).cycle().take(len));
    let mut expected = [0.0; PERIOD];
    (0..ranks()).for_each(|rank| expected.iter_mut().zip(period(rank)).for_each(|(sum, term)| *sum += term));
    let found = sum(&Tensor::from_slice(&own, [len])?)?.to_vec::<f32>()?;
    let is_right = found.chunks(PERIOD).all(|part| part == &expected[..part.len()]);
    let verdicts = all_gather(&Tensor::from_slice(&[is_right], [])?)?.to_vec::<bool>()?;
    match verdicts.iter().position(|is_right| !is_right) {
        Some(rank) => Err(error!(Device, "{kind} sum of {len} numbers came out wrong on rank {rank}")),
        None => Ok(()),
    }
}

/// The time of an all-reduce of `bytes`, on the slowest rank.
fn seconds_each(own: &Communicator, bytes: usize, rounds: u32) -> Result<f64> {
    let stream = Worker::stream_on(own.device())?;
    let zeros = Buffer::zeroed(&stream, bytes)?;
    let sum = || own.run(&stream, Collective::AllReduce(Number::F32, Reduction::Sum), &zeros, &zeros);
    sum().and_then(|()| barrier())?;
    let began = Instant::now();
    (0..rounds).try_for_each(|_| sum()).and_then(|()| stream.synchronize())?;
    let seconds = Tensor::from_slice(&[(began.elapsed() / rounds).as_secs_f32()], [])?;
    Ok(all_reduce(&seconds, Reduction::Max)?.item::<f32>()?.into())
}

fn members(own: &Communicator) -> Result<Vec<String>> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let mut name = format!("{} {}", host.trim(), own.device()).into_bytes();
    name.resize(NAME_LEN, b' ');
    let all = all_gather(&Tensor::from_slice(&name, [NAME_LEN])?)?.to_bytes()?;
    Ok(all.chunks(NAME_LEN).map(|name| String::from_utf8_lossy(name).trim().to_owned()).collect())
}
