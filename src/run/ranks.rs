//! What a run does differently when it has several ranks. Rank 0 alone has the folder, so the machines need no
//! shared disk unless they write shards, and the ranks vote on all that depends on a clock or a signal.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use hotloop_hl::collective::{Collective, Communicator, Number, Reduction};
use hotloop_hl::{Buffer, HostBuffer, ensure, error};
use hotloop_math::collective::checksum;
use serde_json::{from_slice, json};

use super::record::{Record, Settings, differences};
use crate::parallel::{all_gather, barrier, broadcast, rank, ranks};
use crate::{DType, Device, Error, Generator, Result, State, Tensor, Worker};

/// A vote is counted this many steps after it was cast, so that no rank waits for its device to count it.
const LAG: usize = 2;

/// What one rank, or any of them, asks for between two steps.
#[derive(Clone, Copy, Default)]
pub(super) struct Vote {
    pub stop: bool,
    pub signal: Option<i32>,
    /// The step of the latest checkpoint, or 0, if it is time for another.
    pub stale: Option<u64>,
}

pub(super) struct Votes {
    ranks: Communicator,
    cast: VecDeque<HostBuffer>,
}

impl Votes {
    /// None if this is the only rank.
    pub fn new() -> Option<Votes> {
        let ranks = Communicator::current().filter(|own| own.ranks() > 1)?;
        Some(Votes { ranks, cast: VecDeque::new() })
    }

    /// Casts `own`, and returns what any rank asked for a few steps ago: the same on all of them.
    pub fn agree(&mut self, own: Vote) -> Result<Vote> {
        let words =
            [own.stop.into(), own.signal.map_or(-1, i64::from), own.stale.map_or(-1, |step| step as i64)];
        let (device, bytes) = (self.ranks.device(), words.map(i64::to_ne_bytes).concat());
        let stream = Worker::stream_on(device)?;
        let (buffer, mut result) =
            (Buffer::from_bytes(&stream, &bytes)?, HostBuffer::zeroed(device, bytes.len())?);
        self.ranks.run(&stream, Collective::AllReduce(Number::I64, Reduction::Max), &buffer, &buffer)?;
        stream.download(&buffer, 0, &mut result)?;
        self.cast.push_back(result);

        let is_due = self.cast.len() > LAG;
        let Some(oldest) = self.cast.pop_front_if(|_| is_due) else { return Ok(Vote::default()) };
        let words = oldest.bytes()?.as_chunks().0;
        let [stop, signal, stale] = [0, 1, 2].map(|index| i64::from_ne_bytes(words[index]));
        Ok(Vote {
            stop: stop > 0,
            signal: (signal >= 0).then_some(signal as i32),
            stale: stale.try_into().ok(),
        })
    }
}

/// Each rank's generator.
pub(super) fn generators() -> Result<Vec<Generator>> {
    let own = Worker::generator();
    if ranks() == 1 {
        return Ok(vec![own]);
    }
    let all =
        all_gather(&Tensor::from_slice(&[own.seed as i64, own.offset as i64], [2])?)?.to_vec::<i64>()?;
    Ok(all
        .as_chunks()
        .0
        .iter()
        .map(|&[seed, offset]| Generator { seed: seed as u64, offset: offset as u64 })
        .collect())
}

/// The `value` of rank `root`, as JSON.
fn of_rank(root: usize, value: serde_json::Value) -> Result<Vec<u8>> {
    let mut bytes = value.to_string().into_bytes();
    bytes
        .resize(broadcast(&Tensor::from_slice(&[bytes.len() as i64], [])?, root)?.item::<i64>()? as usize, 0);
    broadcast(&Tensor::from_slice(&bytes, [bytes.len()])?, root)?.to_bytes()
}

fn foreign() -> Error {
    error!(Data, "rank 0 is not starting a run, or has another version of Hotloop")
}

/// Rank 0's `settings`.
pub(super) fn broadcast_settings(settings: Option<Settings>) -> Result<Option<Settings>> {
    if ranks() == 1 { Ok(settings) } else { from_slice(&of_rank(0, json!(settings))?).map_err(|_| foreign()) }
}

/// Fails unless this rank's `settings` are those of rank 0. Otherwise they would part ways only later, and wait.
pub(super) fn check_same(settings: &Settings) -> Result<()> {
    if ranks() > 1 {
        let first = from_slice(&of_rank(0, json!(settings))?).map_err(|_| foreign())?;
        let found = differences(&first, settings);
        ensure!(found.is_empty(), "rank {}'s run differs from rank 0's, where {}", rank(), found.join("; "));
    }
    Ok(())
}

/// Fails unless this rank finds, in its `folder`, the file that rank 0 has left in its own under the name `probe`.
pub(super) fn check_shared(folder: &Path, probe: Option<String>) -> Result<()> {
    let probe: String = from_slice(&of_rank(0, json!(probe))?).map_err(|_| foreign())?;
    ensure!(
        folder.join(probe).exists(),
        "each rank writes its shards of a checkpoint, so all need the same folder, and rank {}'s {} is not rank 0's",
        rank(),
        folder.display()
    );
    barrier()
}

/// Sends the `tensors` of rank `root`, one at a time. The ranks that `keep` them get them on the host.
fn send(root: usize, tensors: &[(String, Tensor)], keep: bool) -> Result<Vec<(String, Tensor)>> {
    const TYPES: [DType; 9] = {
        use DType::*;
        [Bool, U8, I8, U16, I32, I64, F16, Bf16, F32]
    };
    let entries = Vec::from_iter(tensors.iter().map(|(name, own)| (name, own.dtype().name(), own.shape())));
    let entries: Vec<(String, String, Vec<usize>)> =
        from_slice(&of_rank(root, json!(entries))?).map_err(|_| foreign())?;
    let mut kept = Vec::new();
    for (index, (name, dtype, shape)) in entries.into_iter().enumerate() {
        let dtype = TYPES.into_iter().find(|known| known.name() == dtype).ok_or_else(foreign)?;
        let own = if rank() == root {
            tensors[index].1.to_device(Worker::device())
        } else {
            Tensor::zeros(shape, dtype)
        }?;
        let sent = if own.is_empty() { own } else { broadcast(&own, root)? };
        if keep {
            kept.push((name, sent.to_device(Device::CPU)?));
        }
    }
    Ok(kept)
}

/// What the names of a rank's own tensors begin with. No part of a run has the empty name.
pub(super) fn rank_prefix(rank: usize) -> String {
    if rank == 0 { String::new() } else { format!("/rank/{rank}/") }
}

/// The values of this rank's `states` that differ from rank 0's.
pub(super) fn differing(states: Vec<(String, State)>) -> Result<Vec<(String, Tensor)>> {
    if states.is_empty() {
        return Ok(Vec::new());
    }
    let sums = states.iter().map(|(_, state)| checksum(state)?.to_device(Worker::device()));
    let sums = Tensor::stack(&sums.collect::<Result<Vec<_>>>()?, 0)?;
    let differs = broadcast(&sums, 0)?.ne(&sums)?.to_vec::<bool>()?;
    let own = states.into_iter().zip(differs).filter(|(_, differs)| *differs);
    own.map(|((name, state), _)| Ok((name, state.get()?))).collect()
}

/// On rank 0, the `own` tensors of all others, under their ranks' names.
pub(super) fn to_rank_0(own: Vec<(String, Tensor)>) -> Result<Vec<(String, Tensor)>> {
    let mut all = Vec::new();
    for root in 1..ranks() {
        let sent = send(root, if rank() == root { &own } else { &[] }, rank() == 0)?;
        all.extend(sent.into_iter().map(|(name, tensor)| (rank_prefix(root) + &name, tensor)));
    }
    Ok(all)
}

/// The newest checkpoint that is whole.
pub(super) struct Found {
    pub path: PathBuf,
    pub record: Record,
    pub tensors: BTreeMap<String, Tensor>,
    /// The JSON that describes its shards, if it has any.
    pub index: Option<String>,
    /// The newer ones that are not.
    pub damaged: Vec<PathBuf>,
}

/// The checkpoint that rank 0 has `found`, on every rank.
pub(super) fn broadcast_checkpoint(found: Option<Found>) -> Result<Option<Found>> {
    if ranks() == 1 {
        return Ok(found);
    }
    let head = found.as_ref().map(|own| (own.path.display().to_string(), own.record.to_json(), &own.index));
    let head: Option<(String, String, Option<String>)> =
        from_slice(&of_rank(0, json!(head))?).map_err(|_| foreign())?;
    let Some((path, record, index)) = head else { return Ok(None) };
    let own = Vec::from_iter(found.iter().flat_map(|own| own.tensors.clone()));
    let tensors = BTreeMap::from_iter(send(0, &own, found.is_none())?);
    let record = Record::from_json(&record).ok_or_else(foreign)?;
    Ok(found.or(Some(Found { path: PathBuf::from(path), record, tensors, index, damaged: Vec::new() })))
}
