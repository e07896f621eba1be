//! How ranks find each other and use NCCL, on a machine of stubs.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use hotloop::hl::collective::{Communicator, Seat};
use hotloop::hl::library::Library;
use hotloop::parallel::{self, Parallel, Reduction, rank, ranks};
use hotloop::{Device, Result, Step, Tensor, Worker};

use super::stubs::{self, Launcher, launched};
use crate::support::child::in_child;
use crate::support::warnings::with_warnings;
use crate::support::{Outcome, assert_fails};

const GPUS: [Device; 2] = [Device::Cuda(0), Device::Cuda(1)];
const PAUSE: Duration = Duration::from_millis(300);

fn sum_ranks() -> Result<()> {
    let sum = parallel::all_reduce(&Tensor::from_slice(&[rank() as f32 + 1.0], [])?, Reduction::Sum)?;
    assert_eq!(sum.item::<f32>()?, (ranks() * (ranks() + 1) / 2) as f32);
    Ok(())
}

/// `launch` starts ranks. Each sums in two jobs, one after the other, or else fails with the words in `FAILS`.
fn with_ranks(launch: impl FnOnce(&Path) -> Outcome) -> Outcome {
    in_child(stubs::cluster, |folder| {
        let Some((rank, job)) = launched() else { return launch(folder) };
        fs::write(folder.join(format!("started-{rank}")), "")?;
        match env::var("FAILS") {
            Ok(words) => assert_fails(job.run(sum_ranks), &["join: ", &words]),
            Err(_) => (0..2).try_for_each(|_| job.run(sum_ranks).map(drop))?,
        }
        Ok(())
    })
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Some(found) => return found,
            None => assert!(began.elapsed() < Duration::from_secs(60), "it never happened"),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_ranks_meet_when_rank_0_starts_last() -> Outcome {
    with_ranks(|folder| {
        let launcher = Launcher::new(3)?;
        let others = [launcher.start(2, &[])?, launcher.start(1, &[])?];
        eventually(|| ["started-1", "started-2"].iter().all(|name| folder.join(name).exists()).then_some(()));
        thread::sleep(PAUSE);
        launcher.start(0, &[])?.passes()?;
        others.into_iter().try_for_each(stubs::Process::passes)
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_ranks_meet_when_rank_0_takes_its_own_name_for_127_0_1_1() -> Outcome {
    with_ranks(|folder| {
        let names = folder.join("names.so").display().to_string();
        Launcher::new(2)?.run(&[("MASTER_ADDR", "node0"), ("LD_PRELOAD", &names)])
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_ranks_meet_where_nccl_comm_id_says() -> Outcome {
    with_ranks(|_| {
        let launcher = Launcher::new(2)?;
        launcher.run(&[("NCCL_COMM_ID", &format!("127.0.0.1:{}", launcher.port)), ("MASTER_PORT", "")])
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_ranks_meet_despite_stray_connections() -> Outcome {
    with_ranks(|_| {
        let launcher = Launcher::new(2)?;
        let first = launcher.start(0, &[])?;
        let connect = || eventually(|| TcpStream::connect(("127.0.0.1", launcher.port)).ok());
        // One that ends at once, more silent ones than are kept, and some that say something else.
        drop(connect());
        let mut strays = Vec::from_iter((0..200).map(|_| connect()));
        for text in [&b"GET / HTTP/1.1\r\nHost: node0\r\n\r\n"[..], b"hotl", &[0xFF; 5000]] {
            strays.push(connect());
            strays.last().ok_or("no stream")?.write_all(text)?;
        }
        let of_another_job = Launcher { ranks: 4, ..launcher };
        of_another_job.start(1, &[("FAILS", "its job has 2 ranks, and this is rank 1 of 4")])?.passes()?;
        launcher.start(1, &[])?.passes().and(first.passes())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_ranks_all_learn_which_one_never_came() -> Outcome {
    with_ranks(|folder| {
        let (launcher, words) = (Launcher::new(4)?, "rank 1 and rank 3 did not take part within 2 s");
        let waiting = launcher.start(2, &[("FAILS", words)])?;
        eventually(|| folder.join("started-2").exists().then_some(()));
        launcher.start(0, &[("FAILS", words), ("LIMIT", "2")])?.passes().and(waiting.passes())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_ranks_say_what_is_wrong_with_their_port() -> Outcome {
    with_ranks(|_| {
        let launcher = Launcher::new(2)?;
        let fails = |rank, words: &str| launcher.start(rank, &[("FAILS", words), ("LIMIT", "0.3")])?.passes();
        let address = format!("127.0.0.1:{}", launcher.port);
        fails(1, &format!("rank 0 did not answer at {address} within 0.3 s: Connection refused"))?;
        let _other_program = TcpListener::bind(&address)?;
        fails(1, "another program has it")?;
        fails(0, &format!("rank 0 cannot listen at {address}"))
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_all_to_all_gives_each_rank_its_part_of_every_other() -> Outcome {
    in_child(stubs::cluster, |_| {
        let Some((_, job)) = launched() else { return Launcher::new(3)?.run(&[]) };
        job.run(|| {
            let own = Vec::from_iter((0..6).map(|at| (10 * rank() + at) as i32));
            let expected = [0, 1, 10, 11, 20, 21].map(|first| first + 2 * rank() as i32);
            assert_eq!(parallel::all_to_all(&Tensor::from_slice(&own, [6])?)?.to_vec::<i32>()?, expected);
            Ok(())
        })?;
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_link_that_spoils_one_number_on_one_rank_fails_the_check_on_all() -> Outcome {
    in_child(stubs::cluster, |_| {
        if let Some((_, job)) = launched() {
            assert_fails(
                job.run(parallel::check_links),
                &["an eager sum of 65537 numbers came out wrong on rank 1"],
            );
            return Ok(());
        }
        let launcher = Launcher::new(2)?;
        let both = [launcher.start(0, &[])?, launcher.start(1, &[("STUB_SPOILS", "1")])?];
        both.into_iter().try_for_each(stubs::Process::passes)
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_rank_records_again_alone() -> Outcome {
    in_child(stubs::cluster, |_| {
        let Some((_, job)) = launched() else { return Launcher::new(2)?.run(&[]) };
        job.run(|| {
            let mut step = Step::new(|[x]| parallel::all_reduce(&x.sum()?, Reduction::Sum));
            for len in [4, 4 - rank()] {
                step.run([Tensor::from_slice(&vec![1.0f32; len], [len])?])?;
            }
            assert_eq!(step.recordings(), 1 + rank());
            sum_ranks()
        })?;
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_threads_launch_only_while_none_of_them_does_anything_else() -> Outcome {
    in_child(stubs::cluster, |_| {
        // SAFETY: the stub has such counters.
        let counters = unsafe { Library::Driver.load()?.symbol::<&[AtomicI32; 2]>("stub_launches") };
        let launches = || counters.unwrap().each_ref().map(|count| count.load(SeqCst));
        Parallel::on(GPUS).seed(1).sync(false).run(|| {
            let mut step = Step::new(|[x]| parallel::all_reduce(&x.sum()?, Reduction::Sum));
            // Rank 1 is slow: to record, to record again alone, and to reach an eager collective.
            for len in [4, 4 - rank(), 0] {
                if rank() == 1 {
                    thread::sleep(PAUSE);
                    assert_eq!(launches()[0], launches()[1], "rank 0 has launched alone");
                }
                match len {
                    0 => sum_ranks()?,
                    _ => drop(step.run([Tensor::from_slice(&vec![1.0f32; len], [len])?])?),
                }
                assert_eq!(launches()[0], launches()[1], "a rank has gone on before the other's launch");
            }
            Ok(())
        })?;
        let silent = Parallel::on(GPUS).seed(1).run(|| if rank() == 0 { sum_ranks() } else { Ok(()) });
        assert_fails(silent, &["all_reduce: rank 1 finished after"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_nccl_before_2_23_serves_processes_but_not_threads() -> Outcome {
    in_child(
        |child| stubs::node(child, 22205),
        |_| {
            let uses_nccl = || Ok(Communicator::current().is_some_and(|own| own.can_be_captured()));
            if let Some((_, job)) = launched() {
                assert_eq!(job.run(uses_nccl)?, [true]);
                return Ok(());
            }
            let (found, warnings) = with_warnings(|| Parallel::on(GPUS).seed(1).run(uses_nccl))?;
            assert!(
                found == [false; 2] && warnings.contains("2.22.5, and the threads of one process need 2.23")
            );
            let _strict = Worker::on(Device::CPU).strict(true).bind()?;
            assert_fails(Seat::for_threads(&GPUS), &["need 2.23", "pip install nvidia-nccl-cu13"]);
            Launcher::new(2)?.run(&[])
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_settings_that_can_hang_a_job_are_kept_and_named() -> Outcome {
    const SETTINGS: [(&str, &str); 3] =
        [("NCCL_GRAPH_REGISTER", "1"), ("NCCL_COMM_BLOCKING", "1"), ("NCCL_GRAPH_MIXING_SUPPORT", "0")];
    in_child(
        |child| stubs::cluster(child).map(|()| _ = child.command.envs(SETTINGS)),
        |_| {
            let (_, warnings) = with_warnings(|| Seat::for_threads(&GPUS))?;
            for (name, value) in SETTINGS {
                assert!(warnings.contains(&format!("with {name}={value}, ")) && env::var(name)? == value);
            }
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_task_that_sees_one_gpu_takes_it_whatever_its_local_rank() -> Outcome {
    in_child(
        |child| {
            child.command.envs([("SLURM_PROCID", "5"), ("SLURM_LOCALID", "5"), ("SLURM_NTASKS", "8")]);
            stubs::machine(child, 13000, "90")
        },
        |_| {
            assert_eq!(Device::best(), Device::Cuda(0));
            Ok(())
        },
    )
}
