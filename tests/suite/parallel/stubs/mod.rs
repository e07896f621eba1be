//! A machine of stubs on which ranks can join, record steps and exchange bytes, and a launcher for it.

use std::io::Read;
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use hotloop::parallel::Parallel;

use crate::support::Outcome;
use crate::support::child::Child;

/// Gives the child a driver for CUDA `version` with `cards`, and the folders `a` and `b` to search.
pub fn machine(child: &mut Child, version: u32, cards: &str) -> Outcome {
    let folder = child.folder();
    fs::write(folder.join("driver.c"), include_str!("../../support/driver.c"))?;
    child
        .command
        .env("LD_LIBRARY_PATH", folder.join("driver"))
        .env("HOTLOOP_CACHE_DIR", folder.join("cache"));
    let source = format!("#define VERSION {version}\n#define CARDS {cards}\n{}", include_str!("machine.c"));
    child.library("driver/libcuda.so.1", &source)?;
    child.search(&["a", "b"])
}

pub fn nvrtc(child: &mut Child, folder: &str, [major, minor]: [u32; 2], cards: &str) -> Outcome {
    let defines = format!("#define MAJOR {major}\n#define MINOR {minor}\n#define ARCHITECTURES {cards}\n");
    child.library(&format!("{folder}/libnvrtc.so.{major}"), &(defines + include_str!("nvrtc.c")))
}

/// Two A100s with NCCL of `version`.
pub fn node(child: &mut Child, version: u32) -> Outcome {
    child.command.env_remove("NCCL_COMM_ID").env_remove("NCCL_GRAPH_REGISTER");
    machine(child, 13000, "80, 80")?;
    nvrtc(child, "a", [13, 0], "80")?;
    child.library("a/libnccl.so.2", &format!("#define VERSION {version}\n{}", include_str!("nccl.c")))
}

/// A node whose NCCL is recent, with `names.so` in its folder.
pub fn cluster(child: &mut Child) -> Outcome {
    node(child, 22809)?;
    child.library("names.so", include_str!("names.c"))
}

/// This process's rank and job, if a [`Launcher`] started it.
pub fn launched() -> Option<(usize, Parallel)> {
    let seconds = env::var("LIMIT").map_or(60.0, |text| text.parse().unwrap());
    let job = Parallel::new().seed(1).time_limit(Duration::from_secs_f64(seconds));
    Some((env::var("RANK").ok()?.parse().unwrap(), job))
}

/// Runs the calling test again as the ranks of a job, which meet on a free port of the loopback address.
pub struct Launcher {
    pub ranks: usize,
    pub port: u16,
}

/// One rank's process. Dropping it kills that.
pub struct Process(std::process::Child);

impl Launcher {
    pub fn new(ranks: usize) -> Outcome<Launcher> {
        Ok(Launcher { ranks, port: TcpListener::bind("127.0.0.1:0")?.local_addr()?.port() })
    }

    pub fn start(&self, rank: usize, variables: &[(&str, &str)]) -> Outcome<Process> {
        let numbers =
            [("RANK", rank), ("WORLD_SIZE", self.ranks), ("MASTER_PORT", usize::from(self.port - 1))];
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args().skip(1)).envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env("MASTER_ADDR", "127.0.0.1").envs(variables.iter().copied());
        Ok(Process(command.stdout(Stdio::piped()).spawn()?))
    }

    /// Starts all ranks in order, and expects them to pass.
    pub fn run(&self, variables: &[(&str, &str)]) -> Outcome {
        let all = (0..self.ranks).map(|rank| self.start(rank, variables)).collect::<Outcome<Vec<_>>>()?;
        all.into_iter().try_for_each(Process::passes)
    }
}

impl Process {
    pub fn passes(mut self) -> Outcome {
        let mut text = String::new();
        self.0.stdout.take().ok_or("no output")?.read_to_string(&mut text)?;
        assert!(self.0.wait()?.success() && text.contains(" 1 passed"), "{text}");
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
