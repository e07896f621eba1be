//! The profile of several ranks: what was not hidden, who was waited for, and the merged timeline.

use std::path::Path;
use std::time::Duration;

use hotloop::hl::Buffer;
use hotloop::hl::collective::{Collective, Communicator, Number};
use hotloop::parallel::{self, Reduction, rank};
use hotloop::profile::{self, Profile, Profiler};
use hotloop::{Device, Execution, Result, Stream, Worker};
use serde_json::Value;

use super::report::{drawn, section};
use super::{Trace, alone, trainer};
use crate::parallel::stubs::{self, Launcher, launched};
use crate::parallel::threads;
use crate::support::child::in_child;
use crate::support::{Outcome, delay};

const STEPS: u64 = 3;
/// How late one rank is in each step. It is far above what a busy machine adds.
const LATE_MS: u64 = 150;

/// The rank `late` of three has kept the others waiting in each step, with nothing to do.
fn assert_waited_for(profile: &Profile, late: usize) {
    let (ranks, most) = (profile.ranks(), 0.6 * (STEPS * LATE_MS) as f64);
    assert_eq!(Vec::from_iter(ranks.iter().map(|own| own.rank)), [0, 1, 2], "{profile}");
    assert!(profile.to_string().contains(&format!("the others waited longest for rank {late}")), "{profile}");
    for own in ranks {
        let times = [own.exposed_ms, own.waiting_ms, own.waited_for_ms];
        let is_late = own.rank == late;
        assert_eq!(times.map(|time| time > most), [!is_late, !is_late, is_late], "{profile}");
        assert!(
            own.collectives >= STEPS && own.exposed_ms.max(own.waiting_ms) <= own.communication_ms,
            "{profile}"
        );
    }
}

/// All ranks are in the session before any takes a step, and until all have.
fn profile_threads(device: Device, folder: &Path, steps: impl Fn() -> Outcome + Sync) -> Outcome<Profile> {
    let session = Profiler::new().skip(2).take(STEPS).output(folder).start()?;
    threads(device, 3).sync(false).run(|| {
        steps().unwrap();
        parallel::barrier()
    })?;
    Ok(session.finish()?)
}

fn train_with_rank_2_late(execution: Execution) -> Outcome {
    let (step, batch) = trainer("dense")?;
    let mut step = step.execution(execution);
    for _ in 0..2 + STEPS {
        std::thread::sleep(Duration::from_millis(if rank() == 2 { LATE_MS } else { 0 }));
        step.run(batch.each_ref())?;
        parallel::barrier()?;
        if rank() == 0 {
            profile::step();
        }
    }
    Ok(())
}

fn sum_zeros(stream: &Stream) -> Result<()> {
    let zeros = Buffer::zeroed(stream, 64)?;
    Communicator::current().unwrap().run(
        stream,
        Collective::AllReduce(Number::F32, Reduction::Sum),
        &zeros,
        &zeros,
    )
}

on_each_device! {
    fn the_rank_that_the_others_wait_for_is_named(device) {
        alone(|folder| {
            for execution in [Execution::Replay, Execution::Eager] {
                assert_waited_for(&profile_threads(device, folder, || train_with_rank_2_late(execution))?, 2);
                let summary: Value = serde_json::from_slice(&std::fs::read(folder.join("trace.json"))?)?;
                assert!(summary["hotloop"]["straggler"] == 2 && summary["hotloop"]["ranks"][1]["exposed_ms"].is_f64());
            }
            Ok(())
        })?;
    }
}

#[test]
fn a_wait_beside_the_ranks_own_work_is_hidden() -> Outcome {
    alone(|folder| {
        let profile = profile_threads(Device::CPU, folder, || {
            let (own, side) = (Worker::stream()?, Stream::new(Worker::device())?);
            for _ in 0..2 + STEPS {
                // Rank 2 is late. Rank 0 has work meanwhile, and rank 1 has none.
                delay(if rank() == 2 { &own } else { &side }, if rank() == 1 { 0 } else { LATE_MS })?;
                sum_zeros(&own)?;
                side.synchronize().and_then(|()| parallel::barrier())?;
                if rank() == 0 {
                    profile::step();
                }
            }
            Ok(())
        })?;
        let (most, [busy, idle, _]) = (0.6 * (STEPS * LATE_MS) as f64, profile.ranks()) else {
            panic!("{profile}")
        };
        assert!(
            busy.communication_ms > most && busy.exposed_ms < most / 2.0 && idle.exposed_ms > most,
            "{profile}"
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_the_ranks() -> Outcome {
    alone(|folder| {
        profile_threads(Device::CPU, folder, || train_with_rank_2_late(Execution::Replay))?;
        let page = drawn(folder)?;
        let ranks = section(&page, "ranks");
        assert!(ranks.matches("<tr>").count() == 4 && ranks.contains("waited longest for rank 2"), "{ranks}");
        assert!(!ranks.contains("NaN") && !ranks.contains("undefined"));
        Ok(())
    })
}

/// Runs one launched rank, of which number 1 is late in each step. With `folder`, it is profiled.
fn run_process(job: &parallel::Parallel, folder: Option<&Path>) -> Outcome<Option<Profile>> {
    let session =
        folder.map(|folder| Profiler::new().skip(1).take(STEPS).output(folder).start()).transpose()?;
    job.run(|| {
        for _ in 0..1 + STEPS {
            std::thread::sleep(Duration::from_millis(if rank() == 1 { LATE_MS } else { 0 }));
            sum_zeros(&Worker::stream()?)?;
            profile::step();
        }
        parallel::barrier()
    })?;
    Ok(session.map(|session| session.finish()).transpose()?)
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_processes_have_their_timelines_merged_on_one_clock() -> Outcome {
    in_child(stubs::cluster, |folder| {
        let out = folder.join("out");
        let Some((rank, job)) = launched() else { return Launcher::new(3)?.run(&[]) };
        // A process's clock begins with its first session, so these lie far apart.
        std::thread::sleep(Duration::from_millis([1000, 0, 500][rank]));
        let profile = run_process(&job, Some(&out))?.ok_or("no profile")?;
        if rank > 0 {
            assert!(profile.ranks().len() == 1 && out.join(format!("rank{rank}/trace.json")).exists());
            return Ok(());
        }
        assert_waited_for(&profile, 1);
        let trace = Trace::read(&out)?;
        let last_end_ms = |category: &str, process: &Value| {
            let sums = trace.with(&[("cat", category), ("name", "all_reduce")]);
            let last = sums.into_iter().rfind(|own| own["pid"] == process["pid"]).unwrap();
            (last["ts"].as_f64().unwrap() + last["dur"].as_f64().unwrap()) / 1e3
        };
        let process = |name: &str| *trace.with(&[("ph", "M"), ("name", name)]).first().unwrap();
        for name in ["rank 1 cuda:1", "rank 2 cuda:0"] {
            let gap = last_end_ms("rank", process(name)) - last_end_ms("kernel", process("cuda:0"));
            assert!(gap.abs() < 200.0, "{name} is {gap} ms off");
            assert!(std::fs::read_to_string(out.join("report.html"))?.contains(&format!("{name} stream")));
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_rank_that_is_not_profiled_is_missed_and_an_earlier_jobs_timeline_is_left_alone() -> Outcome {
    in_child(stubs::cluster, |folder| {
        let Some((rank, job)) = launched() else { return Launcher::new(2)?.run(&[]) };
        let (out, job) = (folder.join("out"), job.time_limit(Duration::from_secs(6)));
        run_process(&job, (rank == 1).then_some(&out))?;
        if let Some(profile) = run_process(&job, (rank == 0).then_some(&out))? {
            assert!(out.join("rank1/timeline.json").exists() && profile.ranks().len() == 1);
            assert!(profile.to_string().contains("1 rank(s) left no timeline"), "{profile}");
        }
        Ok(())
    })
}
