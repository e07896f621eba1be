//! Setting a job's ranks up: who takes part, and whether they talk through NCCL.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use super::nccl::{Api, Nccl, unique_id};
use super::rendezvous::{Member, Rendezvous};
use super::sys::ncclUniqueId;
use super::{Communicator, bootstrap, environment};
use crate::context::Context;
use crate::library::{Library, Version};
use crate::placement::Address;
use crate::share::{Share, allow_fallback};
use crate::{Device, Error, Placement, Result, ensure, error};

const DEFAULT_LIMIT: Duration = Duration::from_secs(300);
/// Earlier versions let a thread's kernel reach into another thread's buffers, which our pools do not allow.
const NCCL_FOR_THREADS: Version = Version::new(2, 23, 0);

/// One rank's place in a job, before its rendezvous with the others.
///
/// Making the seats of several GPUs sets environment variables for NCCL: do it before starting threads that run C code.
#[must_use = "the other ranks wait for this one to join"]
pub struct Seat {
    member: Member,
    link: Link,
    bf16_gradients: bool,
}

#[derive(Clone)]
enum Link {
    Copies,
    Nccl(ncclUniqueId),
    /// NCCL, with the id that rank 0 serves there.
    NcclAt(Address),
}

/// Why so many threads cannot use NCCL, if they cannot.
fn check_nccl(threads: usize) -> Result<()> {
    let nccl = Library::Nccl.load()?;
    match nccl.version() {
        Ok(version) if threads > 1 && version < NCCL_FOR_THREADS => Err(error!(
            Unavailable,
            "{} is version {version}, and the threads of one process need {NCCL_FOR_THREADS}; start a process for each \
             GPU, or run `{}`",
            nccl.path().display(),
            Library::Nccl.install_command()
        )),
        _ => Ok(()),
    }
}

fn fresh_job() -> u64 {
    RandomState::new().hash_one(())
}

/// Gives every rank the job's number, and returns the id that rank 0 makes.
fn share_id(address: &Address, member: &mut Member) -> Result<ncclUniqueId> {
    if member.rank == 0 {
        let id = unique_id()?;
        let bytes = [&id.internal.map(|byte| byte as u8)[..], &member.job.to_le_bytes()].concat();
        return bootstrap::serve(address, member, &bytes).map(|()| id);
    }
    let bytes = bootstrap::fetch(address, member, size_of::<ncclUniqueId>() + size_of::<u64>())?;
    member.job = u64::from_le_bytes(std::array::from_fn(|at| bytes[size_of::<ncclUniqueId>() + at]));
    Ok(ncclUniqueId { internal: std::array::from_fn(|at| bytes[at] as _) })
}

impl Seat {
    /// A seat for each of `devices`, for as many threads of this process. Distinct GPUs use NCCL, where 2.23 or
    /// later is installed.
    pub fn for_threads(devices: &[Device]) -> Result<Vec<Seat>> {
        let first = devices.first().ok_or_else(|| error!(Invalid, "the list of devices is empty"))?;
        if let Some(other) = devices.iter().find(|device| device.is_cuda() != first.is_cuda()) {
            return Err(error!(
                Invalid,
                "{first} and {other} round differently, so their weights would drift apart"
            ));
        }
        let ranks = devices.len();
        let are_distinct_gpus = first.is_cuda() && devices.iter().collect::<HashSet<_>>().len() == ranks;
        if are_distinct_gpus && ranks > 1 {
            environment::prepare();
        }
        devices.iter().try_for_each(|device| device.info().map(drop))?;
        let has_nccl = || -> Result<bool> {
            let Err(cause) = check_nccl(ranks) else { return Ok(true) };
            allow_fallback(Share::with(|share| share.strict), &cause)?;
            log::warn!("the GPUs exchange copies, which is slower: {cause}");
            Ok(false)
        };
        let link = if are_distinct_gpus && has_nccl()? { Link::Nccl(unique_id()?) } else { Link::Copies };
        let (job, rendezvous, limit) = (fresh_job(), Rendezvous::new(ranks), DEFAULT_LIMIT);
        let seat = |(rank, &device)| Seat {
            member: Member {
                job,
                rank,
                ranks,
                device,
                rendezvous: rendezvous.clone(),
                limit,
                are_threads: true,
            },
            link: link.clone(),
            bf16_gradients: false,
        };
        Ok(devices.iter().enumerate().map(seat).collect())
    }

    /// Rank 0 of a job whose other `ranks` are only simulated: in each collective, they give what this one does.
    #[doc(hidden)]
    pub fn simulated(device: Device, ranks: usize) -> Seat {
        let (job, rendezvous, limit) = (fresh_job(), Rendezvous::new(1), DEFAULT_LIMIT);
        let member =
            Member { job, rank: 0, ranks: ranks.max(1), device, rendezvous, limit, are_threads: true };
        Seat { member, link: Link::Copies, bf16_gradients: false }
    }

    /// This process's seat in a launcher's job, on `device` or else on [`Device::best`].
    ///
    /// The ranks meet at `MASTER_ADDR`, on the port after `MASTER_PORT`; or at `NCCL_COMM_ID`, if that is set.
    pub fn for_process(placement: Placement, device: Option<Device>) -> Result<Seat> {
        let Placement { rank, ranks, .. } = placement;
        ensure!(rank < ranks, "there is no rank {rank} among {ranks}");
        if ranks == 1 {
            return Ok(Self::for_threads(&[device.unwrap_or_else(Device::best)])?.remove(0));
        }
        // First, since the driver starts threads.
        environment::prepare();
        let address = Address::from_environment()?;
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
        Api::get()?;
        let (job, rendezvous, limit) = (fresh_job(), Rendezvous::new(ranks), DEFAULT_LIMIT);
        let member = Member { job, rank, ranks, device, rendezvous, limit, are_threads: false };
        Ok(Seat { member, link: Link::NcclAt(address), bf16_gradients: false })
    }

    /// Sets how long this rank waits for the others, at the start and in each collective: 5 minutes at first.
    pub fn time_limit(self, limit: Duration) -> Seat {
        Seat { member: Member { limit, ..self.member }, ..self }
    }

    /// Makes optimizers send this rank's gradients as bf16. All ranks must choose alike.
    #[doc(hidden)]
    pub fn bf16_gradients(self, on: bool) -> Seat {
        Seat { bf16_gradients: on, ..self }
    }

    /// Connects to the other ranks, which call this too.
    pub fn join(self) -> Result<Communicator> {
        let Seat { mut member, link, bf16_gradients } = self;
        let (rank, device, rendezvous) = (member.rank, member.device, member.rendezvous.clone());
        let join = || {
            let gpu = Context::of(device)?.gpu;
            let id = match link {
                Link::Copies => None,
                Link::Nccl(id) => Some(id),
                Link::NcclAt(address) => Some(share_id(&address, &mut member)?),
            };
            let nccl = gpu.zip(id).map(|(gpu, id)| Nccl::join(gpu, id, &member)).transpose()?;
            Communicator::new(member, nccl, bf16_gradients)
        };
        join().map_err(|cause| {
            rendezvous.fail(error!(Peer, "rank {rank} could not join: {}", cause.message()));
            Error::new(cause.kind(), cause.message()).during("join").on(device)
        })
    }
}
