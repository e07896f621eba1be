//! No rank waits for ever.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use hotloop::data::{Dataset, Loader};
use hotloop::hl::collective::Seat;
use hotloop::parallel::{self, Reduction, rank};
use hotloop::{DType, Device, Error, ErrorKind, Linear, Params, Precision, Result, Sgd, Step, Tensor};

use super::threads;
use crate::support::{Outcome, assert_fails, fresh_cpu};

const LIMIT: Duration = Duration::from_millis(500);

fn sum_ones(len: usize) -> Result<Vec<f32>> {
    parallel::all_reduce(&Tensor::ones([len], DType::F32)?, Reduction::Sum)?.to_vec()
}

#[test]
fn a_rank_that_never_joins_ends_the_start() -> Outcome {
    let (mut seats, began) = (Seat::for_threads(&[fresh_cpu(), fresh_cpu()])?, Instant::now());
    assert_fails(seats.remove(0).time_limit(LIMIT).join(), &["join: rank 1 did not take part within 0.5 s"]);
    assert!((LIMIT..LIMIT * 10).contains(&began.elapsed()));
    assert_fails(seats.remove(0).join(), &["join: rank 1 did not take part"]);
    Ok(())
}

#[test]
fn a_silent_rank_ends_the_others_and_then_itself() -> Outcome {
    let over = Barrier::new(3);
    threads(Device::CPU, 3).time_limit(LIMIT).run(|| {
        sum_ones(1)?;
        let wake = |who: bool| _ = who.then(|| over.wait());
        wake(rank() == 1);
        assert_fails(sum_ones(1), &["all_reduce: rank 1 did not take part within 0.5 s", "failures.rs"]);
        wake(rank() != 1);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_rank_that_fails_is_named_by_the_others_and_its_error_is_returned() {
    let result = threads(Device::CPU, 2).run(|| {
        sum_ones(1)?;
        if rank() == 1 {
            return Err(Error::new(ErrorKind::Io, "the disk is full"));
        }
        assert_fails(sum_ones(1), &["all_reduce: rank 1 failed: the disk is full"]);
        parallel::barrier()
    });
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::Io, "rank 1: the disk is full"));
}

#[test]
fn a_rank_that_panics_ends_the_others() {
    let seen = std::sync::OnceLock::new();
    let job = || {
        threads(Device::CPU, 2).run(|| {
            if rank() == 0 {
                std::panic::resume_unwind(Box::new(()));
            }
            parallel::barrier().inspect_err(|error| _ = seen.set(error.to_string()))
        })
    };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(job)).is_err());
    assert!(seen.get().unwrap().starts_with("barrier: rank 0 failed: it panicked"), "{seen:?}");
}

#[test]
fn calls_that_differ_fail_at_once_with_both() {
    let result = threads(Device::CPU, 2).run(|| sum_ones(2 + rank()));
    assert_fails(
        result,
        &["rank 0 has AllReduce(F32, Sum) on 8 bytes", "rank 1 has AllReduce(F32, Sum) on 12 bytes"],
    );
}

#[test]
fn uneven_batch_counts_finish_equal_with_a_loader_and_fail_at_once_without() -> Outcome {
    let train = |batches: fn(&Dataset) -> Result<Vec<[Tensor; 2]>>| {
        threads(Device::CPU, 2).run(|| {
            let data = Dataset::new(
                &Tensor::ones([5, 2], DType::F32)?,
                &Tensor::from_slice(&[0i64, 1, 2, 0, 1], [5])?,
            )?;
            let params = Params::new(Precision::F32);
            let (layer, sgd) = (Linear::new(params.clone(), 2, 3)?, Sgd::new(&params));
            let mut step =
                Step::new(|[x, labels]| sgd.update(layer.forward(x)?.cross_entropy(labels)?.backward()?));
            batches(&data)?.into_iter().try_for_each(|batch| step.run(batch))?;
            Ok((sgd.updates()?.item::<i64>()?, params.get("weight")?.master()?.to_bytes()?))
        })
    };
    let both = train(|data| Loader::new(data, 4)?.epoch().collect())?;
    assert!(both[0] == both[1] && both[0].0 == 2);
    let uneven = train(|data| Loader::new(data, 4)?.take(2 - rank()).collect());
    assert_fails(
        uneven,
        &["all_gather: rank 1 finished after 8 collectives, but another rank calls number 9"],
    );
    Ok(())
}

/// For a job whose limit is `limit`.
pub fn check_work_alone(limit: Duration) -> Result<()> {
    let mut step = Step::new(|[x]| parallel::all_reduce(x, Reduction::Sum));
    let mut count = || step.run([Tensor::ones([1], DType::F32)?])?.to_vec::<f32>();
    assert_eq!(count()?, [2.0]);
    let slow = parallel::alone(|| {
        std::thread::sleep(limit * 3 / 2);
        count()
    })?;
    assert_eq!(slow, (rank() == 0).then(|| vec![1.0]));
    let failed = parallel::alone::<()>(|| Err(Error::new(ErrorKind::Io, "no room")));
    assert_fails(failed, &[if rank() == 0 { "no room" } else { "rank 0 failed in work that it did alone" }]);
    assert_eq!(count()?, [2.0]);
    Ok(())
}

#[test]
fn work_done_alone_has_no_limit_and_the_limit_comes_back() -> Outcome {
    let over = Barrier::new(2);
    threads(Device::CPU, 2).time_limit(LIMIT).run(|| {
        check_work_alone(LIMIT)?;
        if rank() == 1 {
            assert_fails(parallel::barrier(), &["barrier: rank 0 did not take part"]);
        }
        over.wait();
        Ok(())
    })?;
    Ok(())
}
