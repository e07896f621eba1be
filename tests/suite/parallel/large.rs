//! What `check-gpu.sh parallel` runs: `gpt-mini` on two ranks, and the tests that need two launched processes.

use std::time::{Duration, Instant};

use hotloop::models::{Gpt, GptConfig};
use hotloop::parallel::{self, Parallel, rank};
use hotloop::{DType, Device, ErrorKind, Execution, Params, Precision, Sgd, Step, Tensor, Worker};

use super::gradients::{self, Task, scrambled};
use super::{collectives, failures, poisoned, shards, threads};
use crate::support::Outcome;

const LIMIT: Duration = Duration::from_secs(5);

fn compare_gpt_mini(job: &Parallel) -> Outcome {
    // A bf16 gradient is rounded on each rank, so it may differ by a few units in its last place.
    for (precision, tolerances) in [(Precision::F32, [1e-6, 1e-5]), (Precision::Bf16, [5e-3, 1e-2])] {
        let task = Task {
            precision,
            steps: 100,
            model: |params| {
                let model = Gpt::new(params.clone(), GptConfig::MINI)?;
                Ok(Box::new(move |tokens| model.forward(tokens)))
            },
            batch: |step| {
                let tokens = Tensor::from_slice(&scrambled(step, 8 * 257, 256), [8, 257])?;
                Ok([tokens.slice(1, ..256)?, tokens.slice(1, 1..)?])
            },
        };
        task.compare(job, &[7, 1], Execution::Replay, tolerances)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn two_threads_train_gpt_mini_as_one_worker() -> Outcome {
    compare_gpt_mini(&threads(Device::Cuda(0), 2))
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_reference_model_trains_with_an_empty_share() -> Outcome {
    gradients::check_empty_shares(Device::Cuda(0))
}

#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_train_gpt_mini_as_one_worker() -> Outcome {
    compare_gpt_mini(&Parallel::new())
}

#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_run_every_collective_and_agree_on_faults() -> Outcome {
    poisoned(&Parallel::new(), || {
        assert_eq!(parallel::ranks(), 2);
        collectives::check_collectives()?;
        gradients::check_mean_by_count()?;
        gradients::check_unused_parameters()?;
        gradients::check_faults_skip_everywhere()
    })?;
    Ok(())
}

/// Each in a job of its own, so that NCCL makes its connections for an all-to-all both inside a capture and outside.
#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_add_in_order() -> Outcome {
    for execution in [Execution::Eager, Execution::Replay] {
        poisoned(&Parallel::new(), || shards::check_ordered_sums(execution))?;
        println!("{execution:?} adds in order");
    }
    poisoned(&Parallel::new().bf16_gradients(true), shards::check_bf16_gradients)?;
    Ok(())
}

#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_exchange_every_type() -> Outcome {
    poisoned(&Parallel::new(), || shards::check_buffers().and_then(|()| shards::check_types()))?;
    Ok(())
}

#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_pass_gradients_through_collectives() -> Outcome {
    poisoned(&Parallel::new(), || shards::check_gradients(Execution::Replay))?;
    Ok(())
}

/// Rank 1 meets a new shape in every other step, while rank 0 replays its first graph.
#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_agree_while_one_records_again_alone() -> Outcome {
    Parallel::new().run(|| {
        let mut step = Step::new(|[x]| parallel::all_reduce(&x.sum()?, parallel::Reduction::Sum));
        for fewer in [0, 1, 0, 2, 1] {
            let sum = step.run([Tensor::ones([4 - fewer * rank()], DType::F32)?])?;
            assert_eq!(sum.item::<f32>()?, (8 - fewer) as f32);
        }
        assert_eq!(step.recordings(), 1 + 2 * rank());
        Ok(())
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_whose_calls_differ_both_get_an_error() -> Outcome {
    Parallel::new().run(|| {
        // NCCL itself runs these two to their end.
        let how = [parallel::Reduction::Sum, parallel::Reduction::Max][rank()];
        let result =
            parallel::all_reduce(&Tensor::ones([4], DType::F32)?, how).and_then(|all| all.to_bytes());
        crate::support::assert_fails(result, &["all_reduce: the ranks' calls differ"]);
        parallel::barrier()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a launcher's variables and an NVIDIA GPU"]
fn a_process_whose_peer_never_joins_gives_up() -> Outcome {
    let _worker = Worker::on(Device::Cuda(0)).bind()?;
    hotloop::hl::library::Library::Nccl.load()?;
    let began = Instant::now();
    let error = Parallel::new().time_limit(LIMIT).run(|| Ok(())).unwrap_err();
    println!("after {:?}: {error}", began.elapsed());
    assert!(error.to_string().starts_with("join: ") && began.elapsed() < LIMIT * 2);
    Ok(())
}

/// Rank 1 takes one step, and then stays alive but silent, so that only the time limit can tell.
#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn a_process_whose_peer_falls_silent_in_a_replay_gives_up_with_its_weights_whole() -> Outcome {
    Parallel::new().time_limit(LIMIT).run(|| {
        failures::check_work_alone(LIMIT)?;
        let params = Params::new(Precision::F32);
        let (w, sgd) =
            (params.param("w", || Tensor::ones([1 << 20], DType::F32))?, Sgd::new(&params).lr(0.5));
        let mut step = Step::new(|[x]| sgd.update(w.value()?.mul(x)?.sum()?.backward()?));
        let x = Tensor::ones([], DType::F32)?;
        step.run([&x])?;
        let weights = || w.master()?.to_vec::<f32>();
        assert!(weights()?.iter().all(|&weight| weight == 0.5));
        if rank() == 1 {
            std::thread::sleep(LIMIT * 3);
            return Ok(());
        }
        let began = Instant::now();
        // Nothing is read in this loop, so it is the replay itself that has to end it.
        let error = std::iter::repeat_with(|| step.run([&x])).find_map(Result::err).unwrap();
        let (at_error, at_wait) = (began.elapsed(), Worker::synchronize().unwrap_err());
        println!("after {at_error:?}: {error}; after {:?}: {at_wait}", began.elapsed());
        assert!((LIMIT..LIMIT + Duration::from_secs(2)).contains(&began.elapsed()));
        // The step begins by gathering the ranks' weights for the loss.
        assert!(error.kind() == ErrorKind::Peer && error.to_string().starts_with("all_gather: "));
        assert!(at_wait.to_string().starts_with("all_gather: "));
        assert!(weights()?.iter().all(|&weight| weight == 0.5));
        Ok(())
    })?;
    Ok(())
}
