//! `hotloop doctor`: shows the library's check of this machine and of the links between ranks, as text or as JSON.

use std::sync::OnceLock;
use std::time::Duration;

use hotloop::hl::collective::Placement;
use hotloop::hl::doctor::{Checkup, DeviceReport, LibraryReport, examine_only};
use hotloop::parallel::{self, Links, Parallel};
use hotloop::{Device, Error, ErrorKind, Result, Tensor};
use serde_json::{Value, json};

use crate::options::one_device;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// Checks only these devices; with several, or under a launcher, also the links between them
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = one_device)]
    device: Vec<Device>,
    /// How long a rank waits for the others
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = clap::value_parser!(u64).range(1..))]
    rank_time_limit: u64,
    /// Prints the report as one JSON object on one line
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (checkup, links) = examine(arguments);
    let (problems, links) = (&checkup.problems, links.as_ref());
    if output::is_first_rank() {
        output::print(if arguments.json {
            as_json(&checkup, links).to_string()
        } else {
            as_text(&checkup, links)
        })?;
    }
    let Some(first) = problems.first() else { return Ok(()) };
    let message = match output::is_first_rank() {
        true => format!("found {} problem(s)", problems.len()),
        false => Vec::from_iter(problems.iter().map(Error::to_string)).join("; "),
    };
    Err(Error::new(first.kind(), message))
}

/// The links come first, since a job must start before the driver does.
fn examine(Arguments { device: devices, rank_time_limit, .. }: &Arguments) -> (Checkup, Option<Links>) {
    // Bad variables are reported when the job starts.
    let is_launched = !matches!(Placement::from_environment(), Ok(None | Some(Placement { ranks: 1, .. })));
    let is_wanted =
        |gpu| if devices.is_empty() { !is_launched || gpu == Device::best() } else { devices.contains(&gpu) };
    let machine = OnceLock::new();
    let of_machine = || machine.get_or_init(|| examine_only(is_wanted));
    let on_each_rank = || {
        let links = parallel::check_links()?;
        let own = Tensor::from_slice(&[is_launched && !of_machine().problems.is_empty()], [])?;
        Ok((links, parallel::all_gather(&own)?.to_vec::<bool>()?))
    };
    let job = if devices.is_empty() { Parallel::new() } else { Parallel::on(devices.iter().copied()) };
    let job = job.seed(0).time_limit(Duration::from_secs(*rank_time_limit));
    let found = match devices[..] {
        [] | [_] if !is_launched => {
            devices.iter().try_for_each(|device| device.info().map(drop)).map(|()| None)
        }
        _ => job.run(on_each_rank).map(|mut all| all.pop()),
    };

    let mut checkup = of_machine().clone();
    let found = found.unwrap_or_else(|failure| {
        checkup.problems.push(failure);
        None
    });
    let Some((links, has_problems)) = found else { return (checkup, None) };
    for (rank, member) in links.members.iter().enumerate().skip(1) {
        if has_problems[rank] && output::is_first_rank() {
            let message = format!("rank {rank}, on {member}, has a problem that its own output names");
            checkup.problems.push(Error::new(ErrorKind::Peer, message));
        }
    }
    (checkup, Some(links))
}

/// The report for a script.
fn as_json(checkup: &Checkup, links: Option<&Links>) -> Value {
    json!({
        "ok": checkup.problems.is_empty(),
        "problems": Vec::from_iter(checkup.problems.iter().map(ToString::to_string)),
        "no_gpu": text(&checkup.no_gpu),
        "devices": Vec::from_iter(checkup.devices.iter().map(device_json)),
        "libraries": Vec::from_iter(checkup.libraries.iter().map(library_json)),
        "links": links.map(links_json),
    })
}

fn links_json(links: &Links) -> Value {
    json!({
        "ranks": links.members,
        "nccl": links.uses_nccl,
        "latency_us": links.latency * 1e6,
        "bytes": links.bytes,
        "gb_per_s": links.bytes_per_s / 1e9,
        "bus_gb_per_s": links.bus_bytes_per_s() / 1e9,
    })
}

fn text(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

fn capability(report: &DeviceReport) -> Option<String> {
    report.info.as_ref()?.compute_capability.map(|(major, minor)| format!("{major}.{minor}"))
}

fn device_json(report: &DeviceReport) -> Value {
    json!({
        "device": report.device.to_string(),
        "backend": report.device.backend(),
        "name": report.info.as_ref().map(|info| &info.name),
        "compute_capability": capability(report),
        "total_memory": report.info.as_ref().map(|info| info.total_memory),
        "free_memory": report.free_memory,
        "ok": report.error.is_none(),
        "error": text(&report.error),
    })
}

fn library_json(LibraryReport { library, path, version, error, .. }: &LibraryReport) -> Value {
    json!({
        "name": library.name(),
        "ok": error.is_none(),
        "required": library.is_required(),
        "path": path.as_ref().map(|path| path.to_string_lossy()),
        "version": text(version),
        "minimum": library.minimum().to_string(),
        "needed_for": library.needed_for(),
        "install": error.as_ref().map(|_| library.install_command()),
        "error": text(error),
    })
}

/// The report for a person.
fn as_text(checkup: &Checkup, links: Option<&Links>) -> String {
    let mut lines = vec!["Devices".to_owned()];
    lines.extend(checkup.devices.iter().map(device_line));
    lines.extend(checkup.no_gpu.iter().map(|reason| format!("  no GPU: {reason}")));
    lines.push(format!("\n{:<16}{:<10}{:<9}needed for", "Libraries", "version", "minimum"));
    lines.extend(checkup.libraries.iter().map(library_lines));
    lines.extend(links.map(links_lines));
    lines.push(String::new());
    lines.extend(checkup.problems.iter().map(|problem| format!("Problem: {problem}")));
    if checkup.problems.is_empty() {
        let aside =
            if checkup.no_gpu.is_some() { " Hotloop runs on the CPU, which needs no library." } else { "" };
        lines.push(format!("No problem found.{aside}"));
    }
    lines.join("\n")
}

fn links_lines(links: &Links) -> String {
    let way = if links.uses_nccl { "through NCCL" } else { "exchanging copies" };
    let mut lines = vec![format!("\n{} ranks met, {way}", links.members.len())];
    lines.extend(links.members.iter().enumerate().map(|(rank, member)| format!("  {rank:<8}{member}")));
    lines.push("  Their sums are right, eagerly and in a recorded step.".to_owned());
    lines.push(format!(
        "  An all-reduce of one number takes {:.0} µs. One of {} MiB runs at {:.2} GB/s, a bus bandwidth of {:.2} GB/s.",
        links.latency * 1e6,
        links.bytes >> 20,
        links.bytes_per_s / 1e9,
        links.bus_bytes_per_s() / 1e9
    ));
    lines.join("\n")
}

fn device_line(report: &DeviceReport) -> String {
    let gib = |bytes: usize| bytes as f64 / f64::from(1 << 30);
    let mut facts = Vec::from_iter(report.info.as_ref().map(|info| info.name.clone()));
    facts.extend(capability(report).map(|capability| format!("compute capability {capability}")));
    if let (Some(info), Some(free)) = (&report.info, report.free_memory) {
        facts.push(format!("{:.1} of {:.1} GiB free", gib(free), gib(info.total_memory)));
    }
    facts.push(if report.error.is_none() { "runs a kernel" } else { "CANNOT run a kernel" }.to_owned());
    format!("  {:<8}{}", report.device, facts.join(", "))
}

fn library_lines(LibraryReport { library, path, version, error, .. }: &LibraryReport) -> String {
    let version =
        text(version).unwrap_or_else(|| if path.is_some() { "unknown" } else { "missing" }.to_owned());
    let summary =
        format!("  {:<14}{version:<10}{:<9}{}", library.name(), library.minimum(), library.needed_for());
    let detail = match (path, error) {
        (Some(path), None) => path.display().to_string(),
        (Some(_), Some(error)) => error.to_string(),
        (None, _) => format!("to install: {}", library.install_command()),
    };
    format!("{summary}\n{:16}{detail}", "")
}
