//! Living inside another program: a worker's share of the machine, shared memory, polled reads and snapshots.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use hotloop::hl::{Access, Buffer};
use hotloop::parallel::{self, Parallel};
use hotloop::{
    AdamW, BatchNorm2d, CpuThreads, DType, Device, Linear, Params, Precision, Priority, Step, Stream, Tensor,
    View, Worker,
};
use parking_lot::Mutex;

use crate::support::child::in_child;
use crate::support::{Outcome, assert_fails, delay, fresh_cpu};

/// The names of this process's threads.
fn thread_names() -> Outcome<Vec<String>> {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
    Ok(std::fs::read_dir("/proc/self/task")?.flatten().filter_map(name).collect())
}

/// Trains with work that is large enough for a pool, on two streams, and returns the weights' bits.
fn train(threads: CpuThreads, while_bound: impl FnOnce() -> Outcome) -> Outcome<Vec<u8>> {
    let _worker = Worker::on(Device::CPU).seed(3).sync(false).cpu_threads(threads).bind()?;
    let params = Params::new(Precision::F32);
    let (layer, adamw) = (Linear::new(params.clone(), 96, 64)?, AdamW::new(&params));
    let mut step = Step::new(|[x]| adamw.update(layer.forward(x)?.square()?.mean()?.backward()?));
    let other = Stream::new(Device::CPU)?;
    for _ in 0..3 {
        let scope = Worker::use_stream(&other);
        let x = Tensor::normal([128, 96], 0.0, 1.0)?;
        drop(scope);
        step.run([x])?;
    }
    let bytes = params.snapshot()?.get("weight").ok_or("no weight")?.to_bytes()?;
    while_bound().map(|()| bytes)
}

#[test]
fn inline_starts_no_thread_and_a_private_pool_only_its_own() -> Outcome {
    let body = |_: &Path| {
        let before = thread_names()?;
        let inline = train(CpuThreads::Inline, || {
            let ranks = Parallel::on([Device::Cpu(0), Device::Cpu(1)]).run(|| {
                let sum =
                    parallel::all_reduce(&Tensor::ones([1 << 17], DType::F32)?, parallel::Reduction::Sum)?;
                Ok((sum.sum()?.item::<f32>()?, hotloop_hl::cpu_threads()))
            })?;
            assert_eq!(ranks, [(262_144.0, 1); 2]);
            let mut now = thread_names()?;
            now.retain(|name| !name.starts_with("hotloop-rank"));
            assert_eq!(now, before);
            Ok(())
        })?;
        let private = train(CpuThreads::Private(3), || {
            let deadline = std::time::Instant::now() + std::time::Duration::from_secs(10);
            // A thread names itself once it runs.
            while thread_names()?.iter().filter(|name| name.starts_with("hotloop-cpu")).count() != 3 {
                assert!(std::time::Instant::now() < deadline, "{:?}", thread_names()?);
                std::thread::yield_now();
            }
            Ok(())
        })?;
        assert!(inline == private && inline == train(CpuThreads::Shared, || Ok(()))?);
        Ok(())
    };
    assert_fails(Worker::on(Device::CPU).cpu_threads(CpuThreads::Private(0)).bind(), &["threads, not 0"]);
    in_child(|_| Ok(()), body)
}

#[test]
fn an_inline_worker_waits_for_other_streams() -> Outcome {
    let device = fresh_cpu();
    let _worker = Worker::on(device).sync(false).bind()?;
    delay(&Worker::stream()?, 50)?;
    let late = Tensor::full([4], 3.0, DType::F32)?;
    let _inline = Worker::on(device).sync(false).cpu_threads(CpuThreads::Inline).bind()?;
    let doubled = late.mul(2.0)?;
    assert!(Worker::stream()?.is_idle()?);
    assert_eq!(doubled.to_vec::<f32>()?, [6.0; 4]);
    Ok(())
}

/// Two layers whose every weight is the version: the output is that of one version only if both agree.
fn versioned(params: &Params) -> hotloop::Result<[Linear; 2]> {
    Ok([Linear::new(params.at(0), 48, 48)?, Linear::new(params.at(1), 48, 48)?])
}

on_each_device! {
    fn foreign_memory_is_used_in_place_and_released_after_its_last_use(device) {
        let stream = Worker::stream()?;
        let values = Vec::from_iter((0..64).flat_map(|value| (value as f32).to_le_bytes()));
        // Twelve bytes in, so that it is aligned only for its elements.
        let theirs = Arc::new(Buffer::from_bytes(&stream, &values)?);
        let (address, kept) = (theirs.address() + 12, theirs.clone());
        // SAFETY: the bytes live until the release, and are written only on this stream.
        let (buffer, offset) = unsafe { Buffer::foreign(&stream, address, 48 * 4, move || drop(kept)) };
        let buffer = Arc::new(buffer);
        let beyond = View::strided(DType::F32, &[49], &[1], offset / 4)?;
        assert_fails(Tensor::from_buffer(buffer.clone(), beyond), &["do not fit"]);
        let x = Tensor::from_buffer(buffer, View::strided(DType::F32, &[3, 16], &[16, 1], offset / 4)?)?;
        let (own, view) = x.buffer()?;
        assert_eq!(own.address() + view.byte_offset(), address);
        drop(own);

        let ones = Tensor::ones([16, 1], DType::F32)?;
        let sums = [168.0, 424.0, 680.0];
        assert_eq!(x.matmul(&ones)?.to_vec::<f32>()?, sums);
        assert_eq!(Step::new(|[x]| x.sum_over(1)).run([&x])?.to_vec::<f32>()?, sums);
        stream.fill_bytes(&theirs, 12..12 + 64, 0)?;
        assert_eq!(x.sum_over(1)?.to_vec::<f32>()?, [0.0, 424.0, 680.0]);

        let _deferred = Worker::defer_sync();
        delay(&stream, 300)?;
        let late = x.sum_over(1)?;
        drop(x);
        assert_eq!(Arc::strong_count(&theirs), 2, "released while a kernel still needs it on {device}");
        assert_eq!(late.to_vec::<f32>()?[2], 680.0);
        // Another test's wait may be the one that releases it.
        while Arc::strong_count(&theirs) > 1 {
            stream.synchronize()?;
        }
    }

    fn a_read_can_be_polled_and_reports_bad_data(device) {
        let _worker = Worker::on(device).sync(false).priority(Priority::High).sleeping_waits(true).bind()?;
        let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?.t()?;
        assert_eq!(x.start_read::<i64>()?.wait()?, [1, 3, 2, 4]);
        delay(&Worker::stream()?, 300)?;
        let read = x.start_read::<i64>()?;
        assert!(!read.is_ready()?);
        while !read.is_ready()? {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        assert_eq!(read.wait()?, [1, 3, 2, 4]);
        assert!(x.slice(0, 0..0)?.start_read::<f32>()?.wait()?.is_empty());

        let loss = x.cross_entropy(&Tensor::from_slice(&[0i64, 7], [2])?)?;
        assert_fails(loss.start_read::<f32>()?.wait(), &["7"]);
        assert_eq!(x.to_vec::<f32>()?, [1.0, 3.0, 2.0, 4.0]);
    }

    fn four_actors_never_see_a_mix_of_two_versions(device) {
        const ADOPTIONS: usize = 40;
        Worker::set_sync_flag(false);
        let params = Params::new(Precision::F32);
        let _layers = versioned(&params)?;
        params.all().iter().try_for_each(|param| param.assign(&param.master()?.detach().full_like(0)?))?;
        let mut learn = Step::new(|[]| params.all().iter().try_for_each(|param| param.assign(&param.master()?.add(1)?)));
        let (latest, running) = (Mutex::new(Arc::new(params.snapshot()?)), AtomicUsize::new(4));
        let (start, failed) = (Barrier::new(5), AtomicBool::new(false));

        let act = |worker: Worker| -> Outcome {
            start.wait();
            let _worker = worker.sync(false).bind()?;
            let own = Params::new(Precision::F32);
            let _layers = versioned(&own)?;
            let mut range = Step::new(|[]| {
                let all = own.all().iter().map(|param| param.value()?.flatten(0)).collect::<Result<Vec<_>, _>>()?;
                let all = Tensor::concat(&all, 0)?;
                Tensor::stack(&[all.min()?, all.max()?], 0)
            });
            let (mut version, mut adopted) = (-1.0, 0);
            while adopted < ADOPTIONS && !failed.load(SeqCst) {
                let snapshot = latest.lock().clone();
                own.load(&snapshot)?;
                let seen = range.run([] as [Tensor; 0])?.to_vec::<f32>()?;
                if seen[0] != seen[1] || seen[0] < version {
                    return Err(format!("saw {seen:?} after version {version}").into());
                }
                adopted += usize::from(seen[0] > version);
                version = seen[0];
            }
            assert_eq!(range.recordings(), 1);
            Ok(())
        };
        let workers = [
            Worker::on(device),
            Worker::on(device).cpu_threads(CpuThreads::Inline),
            Worker::on(fresh_cpu()),
            Worker::on(fresh_cpu()).cpu_threads(CpuThreads::Inline),
        ];
        std::thread::scope(|scope| -> Outcome {
            let actors = workers.map(|worker| scope.spawn(|| (act(worker), running.fetch_sub(1, SeqCst)).0));
            start.wait();
            let mut learner = || -> Outcome {
                while running.load(SeqCst) > 0 && !actors.iter().all(|actor| actor.is_finished()) {
                    learn.run([] as [Tensor; 0])?;
                    let snapshot = Arc::new(params.snapshot()?);
                    *latest.lock() = snapshot;
                    learn.run([] as [Tensor; 0])?;
                    Worker::synchronize()?;
                }
                Ok(())
            };
            learner().inspect_err(|_| failed.store(true, SeqCst))?;
            actors.into_iter().try_for_each(|actor| actor.join().expect("an actor panicked"))
        })?;
    }

    fn a_load_and_a_snapshot_are_whole_beside_another_threads_steps(device) {
        let params = Params::new(Precision::F32);
        let all = Vec::from_iter((0..32).map(|index| params.param(&index.to_string(), || Tensor::zeros([], DType::F32)).unwrap()));
        let (zeros, done) = (params.snapshot()?, AtomicBool::new(false));
        let spread = |values: Vec<Tensor>| Tensor::stack(&values, 0).and_then(|all| all.max()?.sub(all.min()?));
        let mut step = Step::new(|[]| {
            let values = all.iter().map(|param| param.master()).collect::<hotloop::Result<Vec<_>>>()?;
            all.iter().zip(&values).try_for_each(|(param, value)| param.assign(&value.add(1)?))?;
            spread(values)
        });
        std::thread::scope(|scope| -> Outcome {
            let loader = scope.spawn(|| -> Outcome {
                let _worker = Worker::on(device).bind()?;
                while !done.load(SeqCst) {
                    let values = Vec::from_iter(params.snapshot()?.iter().map(|(_, value)| value.clone()));
                    assert_eq!(spread(values)?.item::<f32>()?, 0.0);
                    params.load(&zeros)?;
                }
                Ok(())
            });
            let seen = (0..1000).map(|_| step.run([] as [Tensor; 0])?.item::<f32>()).collect::<hotloop::Result<Vec<_>>>();
            done.store(true, SeqCst);
            assert!(seen?.iter().all(|&spread| spread == 0.0));
            loader.join().expect("a snapshot was torn")
        })?;
    }

    fn a_snapshot_keeps_ties_buffers_and_its_values(_) {
        let model = |precision| -> Outcome<(Params, Linear)> {
            let params = Params::new(precision);
            let first = Linear::without_bias(params.at("first"), 2, 2)?;
            BatchNorm2d::new(params.at("norm"), 2)?;
            let tied = Linear::tied(params.at("second"), first.weight())?;
            Ok((params, tied))
        };
        let ((learner, source), (actor, layer)) = (model(Precision::F32)?, model(Precision::Bf16)?);
        source.weight().assign(&Tensor::full([2, 2], 2.0, DType::F32)?)?;
        learner.buffers()[0].1.assign(&Tensor::full([2], 5.0, DType::F32)?)?;
        let snapshot = learner.snapshot()?;
        source.weight().assign(&Tensor::zeros([2, 2], DType::F32)?)?;
        actor.load(&snapshot)?;
        assert_eq!(layer.forward(&Tensor::ones([1, 2], DType::F32)?)?.to_vec::<f32>()?, [4.0; 2]);
        assert_eq!(actor.buffers()[0].1.get()?.to_vec::<f32>()?, [5.0; 2]);
        assert_fails(actor.at("first").load(&snapshot), &["a snapshot", "weight is missing"]);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_steps_run_on_a_stream_of_other_code() -> Outcome {
    crate::support::on_gpu(false, |device| {
        let (theirs, mut native) = (Stream::new(device)?, std::ptr::null_mut());
        theirs.launch_cuda(Access::default(), |launcher| {
            native = launcher.handle();
            Ok(())
        })?;
        {
            // SAFETY: `theirs` outlives this block, and with it all that is used on the stream.
            let lent = unsafe { Stream::from_native(device, native) }?;
            let _scope = Worker::use_stream(&lent);
            let (mut step, x) = (Step::new(|[x]| x.mul(2)), Tensor::ones([3], DType::F32)?);
            step.run([&x])?;
            delay(&theirs, 200)?;
            let read = step.run([&x])?.start_read::<f32>()?;
            assert!(!read.is_ready()?);
            assert_eq!(read.wait()?, [2.0; 3]);
        }
        Ok(theirs.synchronize()?)
    });
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn priority_reaches_the_kernels_of_a_replay_cuda_alone() {
    use hotloop_hl::cuda::{Args, Grid, Launcher};
    const CROWD: &str = r#"extern "C" __global__ void crowd() {
        unsigned long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 100000);
    }"#;
    crate::support::on_gpu(true, |device| {
        let background = Stream::new(device)?;
        let gpu = background.gpu().ok_or("no GPU")?;
        // Blocks of a tenth of a millisecond, which keep every multiprocessor full for 4000 rounds.
        let mut grid = Grid::linear(1, 1024)?;
        grid.blocks[0] = 8000 * gpu.target().multiprocessors;
        let kernel = gpu.kernel(CROWD, "crowd")?;
        let mut shares = Vec::new();
        for priority in [Priority::Normal, Priority::High] {
            let _worker = Worker::on(device).sync(false).priority(priority).bind()?;
            let mut step = Step::new(|[x]| x.matmul(x)?.softmax(-1)?.matmul(x)?.sum());
            let x = Tensor::ones([64, 64], DType::F32)?;
            step.run([&x])?.start_read::<f32>()?.wait()?;
            let start = std::time::Instant::now();
            // SAFETY: the kernel has no arguments, and touches no memory.
            let launch = |own: &Launcher| unsafe { own.launch(kernel, grid, &Args::new()) };
            background.launch_cuda(Access::default(), launch)?;
            std::thread::sleep(std::time::Duration::from_millis(20));
            assert_eq!(step.run([&x])?.start_read::<f32>()?.wait()?, [4096.0]);
            let served = start.elapsed();
            background.synchronize()?;
            shares.push(served.div_duration_f64(start.elapsed()));
        }
        println!(
            "the step ended after these shares of the long kernel, without and with priority: {shares:.3?}"
        );
        assert!(shares[0] > 0.5 && shares[1] < 0.5, "{shares:?}");
        Ok(())
    });
}

/// The table in docs/embedding.md.
const _: fn() = || {
    fn shared<T: Send + Sync>() {}
    fn moved<T: Send>() {}
    shared::<(Tensor, hotloop::State, Params, Linear, AdamW, hotloop::Gradients, hotloop::Weights)>();
    shared::<(Stream, hotloop::Event, Buffer, hotloop::SplitMatrix, hotloop::sparse::SparseMatrix)>();
    moved::<(Step<2>, hotloop::Run, hotloop::data::Loader, hotloop::PendingRead<f32>)>();
};
