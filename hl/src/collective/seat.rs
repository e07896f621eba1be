//! Setting a job's ranks up: who takes part, and whether they talk through NCCL.

use std::collections::HashSet;
use std::time::Duration;

use super::Communicator;
use super::nccl::{Api, Nccl, unique_id};
use super::rendezvous::{Member, Rendezvous};
use super::sys::ncclUniqueId;
use crate::context::Context;
use crate::share::{Share, allow_fallback};
use crate::{Device, Error, Placement, Result, ensure, error};

const DEFAULT_LIMIT: Duration = Duration::from_secs(300);

/// One rank's place in a job, before its rendezvous with the others.
#[must_use = "the other ranks wait for this one to join"]
pub struct Seat {
    member: Member,
    /// None where the ranks exchange copies.
    id: Option<ncclUniqueId>,
}

impl Seat {
    /// A seat for each of `devices`, for as many threads of this process. Distinct GPUs use NCCL, where it is installed.
    pub fn for_threads(devices: &[Device]) -> Result<Vec<Seat>> {
        let first = devices.first().ok_or_else(|| error!(Invalid, "the list of devices is empty"))?;
        if let Some(other) = devices.iter().find(|device| device.is_cuda() != first.is_cuda()) {
            return Err(error!(
                Invalid,
                "{first} and {other} round differently, so their weights would drift apart"
            ));
        }
        devices.iter().try_for_each(|device| device.info().map(drop))?;
        let are_distinct = devices.iter().collect::<HashSet<_>>().len() == devices.len();
        let has_nccl = || -> Result<bool> {
            let Err(cause) = Api::get() else { return Ok(true) };
            allow_fallback(Share::with(|share| share.strict), &cause)?;
            log::warn!("the GPUs exchange copies, which is slower: {cause}");
            Ok(false)
        };
        let id = (first.is_cuda() && are_distinct && has_nccl()?).then(unique_id).transpose()?;
        let (ranks, rendezvous) = (devices.len(), Rendezvous::new(devices.len()));
        let seat = |(rank, &device)| Seat {
            member: Member { rank, ranks, device, rendezvous: rendezvous.clone(), limit: DEFAULT_LIMIT },
            id,
        };
        Ok(devices.iter().enumerate().map(seat).collect())
    }

    /// This process's seat in a launcher's job, on `device` or else on [`Device::best`].
    ///
    /// The rendezvous is at `MASTER_ADDR`, on the port after `MASTER_PORT`. NCCL reads that from the variable
    /// `NCCL_COMM_ID`, which this sets if it is unset: call it before starting threads that run C code.
    pub fn for_process(placement: Placement, device: Option<Device>) -> Result<Seat> {
        let Placement { rank, ranks, .. } = placement;
        ensure!(rank < ranks, "there is no rank {rank} among {ranks}");
        if ranks == 1 {
            return Ok(Self::for_threads(&[device.unwrap_or_else(Device::best)])?.remove(0));
        }
        // First, since the driver starts threads.
        Placement::announce()?;
        let device = device.unwrap_or_else(Device::best);
        if !device.is_cuda() {
            let reason =
                crate::cuda::device_count().err().map_or(String::new(), |cause| format!(" ({cause})"));
            return Err(error!(
                Unavailable,
                "a launcher started {ranks} processes, which need GPUs to talk, but this one is on {device}{reason}; \
                 on CPUs, give one process a list of devices"
            ));
        }
        device.info()?;
        let member = Member { rank, ranks, device, rendezvous: Rendezvous::new(ranks), limit: DEFAULT_LIMIT };
        Ok(Seat { member, id: Some(unique_id()?) })
    }

    /// Sets how long this rank waits for the others, at the start and in each collective: 5 minutes at first.
    pub fn time_limit(self, limit: Duration) -> Seat {
        Seat { member: Member { limit, ..self.member }, ..self }
    }

    /// Connects to the other ranks, which call this too.
    pub fn join(self) -> Result<Communicator> {
        let Seat { member, id } = self;
        let (rank, device, rendezvous) = (member.rank, member.device, member.rendezvous.clone());
        let join = || {
            let nccl = Context::of(device)?.gpu.zip(id);
            let nccl = nccl.map(|(gpu, id)| Nccl::join(gpu, id, &member)).transpose()?;
            Communicator::new(member, nccl)
        };
        join().map_err(|cause| {
            rendezvous.fail(error!(Peer, "rank {rank} could not join: {}", cause.message()));
            Error::new(cause.kind(), cause.message()).during("join").on(device)
        })
    }
}
