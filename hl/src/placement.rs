//! What a launcher tells a process about its place in the job.

use std::fmt;

use crate::{Result, ensure, error};

/// The place of this process among those that `torchrun`, `mpirun` or `srun` started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Its number among all processes, from 0.
    pub rank: usize,
    /// Its number among those on its machine.
    pub local_rank: usize,
    /// How many processes there are.
    pub ranks: usize,
}

/// The variables of rank, local rank and size, innermost launcher first: `srun` may start the other two.
const LAUNCHERS: [[&str; 3]; 5] = [
    ["RANK", "LOCAL_RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"],
    ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"],
];

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

impl Placement {
    /// The place that the environment gives this process; none if no launcher started it.
    pub fn from_environment() -> Result<Option<Placement>> {
        Self::read(&variable)
    }

    fn read(get: Lookup) -> Result<Option<Placement>> {
        let is_set = |name: &str| get(name).is_some();
        let found = LAUNCHERS.into_iter().find(|[rank, _, size]| is_set(rank) && is_set(size));
        let Some([rank_name, local_name, size_name]) = found else { return Ok(None) };
        let number = |name: &str| {
            let parse = |text: String| {
                text.trim()
                    .parse::<u16>()
                    .map_err(|_| error!(Invalid, "{name}={text} is not a number from 0 to 65535"))
            };
            get(name).map(parse).transpose().map(|number| number.map(usize::from))
        };
        let (rank, ranks) = (number(rank_name)?.unwrap_or(0), number(size_name)?.unwrap_or(0));
        // A batch script has its job's size and rank 0, but is no step: no other task has been started.
        if size_name == "SLURM_NTASKS" && rank == 0 && is_set("SLURM_JOB_ID") && !is_set("SLURM_STEP_ID") {
            return Ok(None);
        }
        ensure!(rank < ranks, "{rank_name}={rank} is not below {size_name}={ranks}");
        // `srun --mpi=pmi2` sets PMI's rank, and only its own local one.
        let local_rank = number(local_name)?.or(number("SLURM_LOCALID")?).unwrap_or(rank);
        Ok(Some(Placement { rank, local_rank, ranks }))
    }
}

/// Where the processes of a job meet.
#[derive(Clone, Debug)]
pub(crate) struct Address {
    /// A name, or an IP address with no brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn from_environment() -> Result<Address> {
        Self::read(&variable)
    }

    /// `NCCL_COMM_ID`; or else the port after `MASTER_PORT`, since `torchrun` itself listens on that one.
    fn read(get: Lookup) -> Result<Address> {
        let at = |host: &str, port| Address { host: host.trim().trim_matches(['[', ']']).to_owned(), port };
        if let Some(text) = get("NCCL_COMM_ID") {
            let parts =
                text.rsplit_once(':').and_then(|(host, port)| Some(at(host, port.trim().parse().ok()?)));
            return parts.ok_or_else(|| error!(Invalid, "NCCL_COMM_ID={text} is not HOST:PORT"));
        }
        let (Some(host), Some(port)) = (get("MASTER_ADDR"), get("MASTER_PORT")) else {
            return Err(error!(
                Invalid,
                "the ranks have nowhere to meet: set MASTER_ADDR to the machine of rank 0, and MASTER_PORT"
            ));
        };
        match port.trim().parse::<u16>() {
            Ok(u16::MAX) => Ok(at(&host, u16::MAX - 1)),
            Ok(port @ 1..) => Ok(at(&host, port + 1)),
            _ => Err(error!(Invalid, "MASTER_PORT={port} is not a port from 1 to 65535")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Address { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(text: &str) -> impl Fn(&str) -> Option<String> {
        move |name| {
            text.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=').map(str::to_owned))
        }
    }

    fn read(text: &str) -> Result<Option<[usize; 3]>> {
        Ok(Placement::read(&lookup(text))?.map(|place| [place.rank, place.local_rank, place.ranks]))
    }

    #[test]
    fn each_launcher_is_read_and_the_innermost_wins() {
        let slurm = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_NTASKS=4";
        for (text, expected) in [
            (format!("{slurm} RANK=9 LOCAL_RANK=1 WORLD_SIZE=16"), [9, 1, 16]),
            (
                format!("{slurm} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_SIZE=6"),
                [5, 2, 6],
            ),
            ("PMI_RANK=3 MPI_LOCALRANKID=1 PMI_SIZE=4".to_owned(), [3, 1, 4]),
            (format!("{slurm} PMI_RANK=1 PMI_SIZE=4"), [1, 0, 4]),
            (format!("{slurm} SLURM_STEP_NUM_TASKS=2"), [1, 0, 2]),
            (slurm.to_owned(), [1, 0, 4]),
        ] {
            assert_eq!(read(&text).unwrap(), Some(expected), "{text}");
        }
    }

    #[test]
    fn a_batch_script_or_a_stray_variable_is_no_launcher() {
        for text in ["", "RANK=3", "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=16"] {
            assert_eq!(read(text).unwrap(), None, "{text}");
        }
    }

    #[test]
    fn bad_values_are_named() {
        assert!(read("RANK=x WORLD_SIZE=2").unwrap_err().message().contains("RANK=x is not a number"));
        assert!(
            read("RANK=2 WORLD_SIZE=2").unwrap_err().message().contains("RANK=2 is not below WORLD_SIZE=2")
        );
        let place = |text| Address::read(&lookup(text)).map(|address| address.to_string());
        assert!(place("MASTER_PORT=1").unwrap_err().message().contains("set MASTER_ADDR"));
        assert!(place("MASTER_ADDR=::1 MASTER_PORT=70000").unwrap_err().message().contains("not a port"));
        assert_eq!(place("MASTER_ADDR=127.0.0.1 MASTER_PORT=29500").unwrap(), "127.0.0.1:29501");
        assert_eq!(place("MASTER_ADDR=::1 MASTER_PORT=65535").unwrap(), "[::1]:65534");
        assert_eq!(place("MASTER_ADDR=a MASTER_PORT=1 NCCL_COMM_ID=[::1]:7").unwrap(), "[::1]:7");
        assert!(place("NCCL_COMM_ID=node").unwrap_err().message().contains("not HOST:PORT"));
    }
}
