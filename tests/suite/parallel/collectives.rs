//! Each collective against arithmetic on the host, and what the ranks of a job start with.

use hotloop::data::{Dataset, Loader};
use hotloop::hl::collective::{Communicator, Seat};
use hotloop::parallel::{self, Parallel, Reduction, rank, ranks};
use hotloop::{DType, Device, Execution, Linear, Params, Precision, Result, Sgd, Step, Tensor, Worker};

use super::{poisoned, threads};
use crate::support::child::in_child;
use crate::support::{Outcome, assert_fails, delay, fresh_cpu, on_gpu};

/// Whole numbers, so that every type holds them and every order of adding gives the same.
fn values(rank: usize, len: usize) -> Vec<f32> {
    (0..len).map(|index| ((index * 7 + rank * 13) % 41) as f32 - 20.0).collect()
}

pub fn check_collectives() -> Result<()> {
    let (rank, ranks) = (rank(), ranks());
    let cases = [(DType::F32, 1031), (DType::Bf16, 3), (DType::I32, 1), (DType::I64, 5), (DType::F32, 0)];
    for execution in [Execution::Eager, Execution::Replay, Execution::Stepwise] {
        let mut step = Step::new(|[x]| {
            let x = x.t()?;
            let reduced =
                [Reduction::Sum, Reduction::Max, Reduction::Min].map(|how| parallel::all_reduce(&x, how));
            let moved = [
                parallel::reduce_scatter(&x, Reduction::Sum),
                parallel::all_gather(&x),
                parallel::broadcast(&x, ranks - 1),
            ];
            reduced.into_iter().chain(moved).collect::<Result<Vec<_>>>()
        })
        .execution(execution);
        for (dtype, width) in cases.into_iter().chain([cases[0]]) {
            let len = 2 * ranks * width;
            let own = Tensor::from_slice(&values(rank, len), [2 * ranks, width])?.cast(dtype)?;
            let found = step.run([own.t()?])?;

            let all = Vec::from_iter((0..ranks).map(|other| values(other, len)));
            let fold = |combine: fn(f32, f32) -> f32| {
                Vec::from_iter((0..len).filter_map(|index| all.iter().map(|own| own[index]).reduce(combine)))
            };
            let sums = fold(|a, b| a + b);
            let part = sums[rank * 2 * width..][..2 * width].to_vec();
            let expected = [sums, fold(f32::max), fold(f32::min), part, all.concat(), all[ranks - 1].clone()];
            for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
                assert_eq!(found.to_vec::<f32>()?, expected, "{execution:?} {dtype} result {index}");
            }
            assert_eq!(
                (found[3].shape(), found[4].shape()),
                (&[2, width][..], &[ranks, 2 * ranks, width][..])
            );
            assert_eq!(own.to_vec::<f32>()?, all[rank]);
        }
    }
    parallel::barrier()
}

on_each_device! {
    fn collectives_match_the_host_for_any_number_of_ranks(device) {
        for count in [1, 2, 3] {
            poisoned(&threads(device, count), check_collectives)?;
        }
    }

    fn a_collective_waits_for_each_ranks_stream(device) {
        let sums = threads(device, 2).sync(false).run(|| {
            delay(&Worker::stream()?, 50 * rank() as u64).unwrap();
            let own = Tensor::ones([1 << 16], DType::F32)?.mul(rank() as f64 + 1.0)?;
            parallel::all_reduce(&own, Reduction::Sum)?.sum()?.item::<f32>()
        })?;
        assert_eq!(sums, [3.0 * 65536.0; 2]);
    }

    fn ranks_start_with_one_workers_weights_and_drop_out_differently(device) {
        let start = || {
            let params = Params::new(Precision::F32);
            Linear::new(params.clone(), 5, 3)?;
            let drawn_again = Params::new(Precision::Bf16);
            let bias = drawn_again.param("bias", || Tensor::zeros([4], DType::F32))?;
            bias.assign(&Tensor::normal([4], 0.0, 1.0)?)?;
            let _optimizer = Sgd::new(&drawn_again);
            let weights = [params.get("weight")?.master()?, bias.master()?, bias.value()?];
            let mask = Tensor::ones([256], DType::F32)?.dropout(0.5)?;
            Ok((weights.map(|own| own.to_vec::<f32>().unwrap()), mask.to_vec::<f32>()?))
        };
        let (one, three) = (threads(device, 1).run(start)?, threads(device, 3).run(start)?);
        assert!(three.iter().all(|own| own.0 == one[0].0));
        assert!(three[0].1 == one[0].1 && three[0].1 != three[1].1 && three[1].1 != three[2].1);
        assert_eq!(three, poisoned(&threads(device, 3), start)?);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn one_nccl_rank_runs_every_collective() {
    on_gpu(false, |device| {
        let own = Seat::for_threads(&[device])?.remove(0).join()?;
        assert!(own.can_be_captured());
        let _current = Communicator::make_current(Some(&own));
        super::shards::check_all()?;
        Ok(check_collectives()?)
    });
}

#[test]
fn a_sharded_shuffle_changes_by_epoch_covers_all_and_repeats() -> Outcome {
    let epochs = || {
        let numbers = Tensor::from_slice(&Vec::from_iter(0..100i64), [100])?;
        let mut loader = Loader::new(&Dataset::new(&numbers.cast(DType::F32)?.unsqueeze(1)?, &numbers)?, 16)?;
        let mut epoch = || {
            Ok(loader.epoch().map(|batch| batch?[1].to_vec::<i64>()).collect::<Result<Vec<_>>>()?.concat())
        };
        Ok([epoch() as Result<_>, epoch()].map(Result::unwrap))
    };
    let shards = threads(Device::CPU, 2).run(epochs)?;
    assert_eq!(shards, threads(Device::CPU, 2).run(epochs)?);
    assert_ne!(shards[0][0], shards[0][1]);
    // With no seed, the ranks must still agree on one.
    for shards in [shards, Parallel::on([fresh_cpu(), fresh_cpu()]).run(epochs)?] {
        for (first, second) in shards[0].iter().zip(&shards[1]) {
            let mut both = [&first[..], second].concat();
            both.sort_unstable();
            assert_eq!((first.len(), both), (50, Vec::from_iter(0..100)));
        }
    }
    Ok(())
}

#[test]
fn threads_that_share_a_data_set_go_through_the_same_epochs() -> Outcome {
    let numbers = Tensor::from_bytes(&[0, 1, 2, 3, 4, 5, 6, 7], DType::U8, [8], Device::CPU)?;
    let data = Dataset::new(&numbers.unsqueeze(1)?, &numbers)?;
    let shards = threads(Device::CPU, 2).run(|| data.shuffled(8).next().unwrap()?[1].to_vec::<i64>())?;
    let mut both = shards.concat();
    both.sort_unstable();
    assert_eq!(both, Vec::from_iter(0..8));
    Ok(())
}

#[test]
fn a_mean_over_ranks_goes_by_their_counts() -> Outcome {
    let means = threads(Device::CPU, 3).run(|| {
        let (value, count) = [(1.0, 3), (5.0, 1), (f32::NAN, 0)][rank()];
        parallel::mean(&Tensor::from_slice(&[value], [])?, count)?.item::<f32>()
    })?;
    assert_eq!(means, [2.0; 3]);
    Ok(())
}

#[test]
fn collectives_that_cannot_work_say_why() -> Outcome {
    threads(Device::CPU, 2).run(|| {
        let three = Tensor::ones([3], DType::F32)?.tracked()?;
        assert_fails(parallel::all_to_all(&three), &["[3] does not divide among 2 ranks"]);
        assert_fails(parallel::all_gather_shards(&three, 8), &["shard has 4 of the 8 rows, not shape [3]"]);
        assert_fails(parallel::reduce_scatter(&three.sum()?, Reduction::Sum), &["a scalar has no axis"]);
        assert_fails(parallel::ordered_sum(&three.cast(DType::I32)?), &["expected floats, not i32"]);
        assert_fails(parallel::broadcast(&three, 2), &["broadcast: there is no rank 2 among 2"]);
        assert_fails(parallel::all_gather(&three.to_device(fresh_cpu())?), &["cannot use stream"]);
        assert_fails(Parallel::new().run(|| Ok(())), &["a rank of a job already"]);
        Ok(())
    })?;
    assert_fails(Parallel::on([]).run(|| Ok(())), &["the list of devices is empty"]);
    assert_fails(Parallel::on([Device::CPU, Device::Cuda(0)]).run(|| Ok(())), &["cpu and cuda:0", "drift"]);
    Ok(())
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_driver_has_the_best_device_follow_slurms_local_rank() -> Outcome {
    in_child(
        |child| {
            child.command.envs([("SLURM_PROCID", "6"), ("SLURM_LOCALID", "1"), ("SLURM_NTASKS", "8")]);
            child.command.env_remove("MASTER_ADDR").env_remove("NCCL_COMM_ID");
            child.driver(&[])
        },
        |_| {
            assert_eq!(Device::best(), Device::Cuda(1));
            assert_fails(Parallel::new().run(|| Ok(())), &["set MASTER_ADDR"]);
            assert_fails(
                Parallel::on([0, 1].map(Device::Cuda)).run(|| Ok(())),
                &["8 processes", "a list of 2"],
            );
            Ok(())
        },
    )
}
