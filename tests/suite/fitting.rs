//! A step fits itself into memory, and changes no bit by that.

use hotloop::models::{Gpt, GptConfig};
use hotloop::{
    AdamW, BatchNorm2d, Conv2d, ConvOptions, DType, Device, ErrorKind, Params, Pass, Precision, Result, Step,
    StepMemory, Switch, Tensor, Worker,
};

use crate::support::check::with_all_passes;
use crate::support::{assert_fails, error_text};

type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
type Build = fn(&Params) -> Result<(Forward, [Tensor; 2])>;

/// On a GPU, enough that the libraries' workspaces hardly count.
fn batch() -> usize {
    if Worker::device().is_cuda() { 1024 } else { 16 }
}

fn gpt(params: &Params) -> Result<(Forward, [Tensor; 2])> {
    let mut config = GptConfig::MINI;
    (config.vocabulary, config.context, config.layers, config.width, config.heads) = (96, 64, 6, 64, 2);
    let (model, tokens) =
        (Gpt::new(params.clone(), config)?, Tensor::uniform([batch(), 64], 0.0, 90.0)?.cast(DType::I64)?);
    Ok((Box::new(move |tokens| model.forward(tokens)?.dropout(0.1)), [tokens.clone(), tokens]))
}

/// With dropout, and with batch norms, whose statistics must change once.
fn convnet(params: &Params) -> Result<(Forward, [Tensor; 2])> {
    let layer = |index: usize| {
        let (own, options) = (params.at(index), ConvOptions::new().padding(1));
        Ok((Conv2d::new(own.at("conv"), 8, 8, 3, options)?, BatchNorm2d::new(own.at("norm"), 8)?))
    };
    let layers = (0..8).map(layer).collect::<Result<Vec<_>>>()?;
    let forward = move |images: &Tensor| {
        let block = |x: Tensor, (conv, norm): &(Conv2d, BatchNorm2d)| {
            conv.forward(&norm.forward(&x)?.tanh()?.dropout(0.2)?)?.sin()?.cumsum(2)?.cos()
        };
        layers.iter().try_fold(images.clone(), block)?.mean_over([2, 3])
    };
    Ok((
        Box::new(forward),
        [Tensor::normal([batch(), 8, 24, 24], 0.0, 1.0)?, Tensor::zeros([batch()], DType::I64)?],
    ))
}

/// Lifts the limit at the end, also after a failure, since other tests share the GPU.
struct Limited(Device);

impl Drop for Limited {
    fn drop(&mut self) {
        self.0.set_memory_limit(None).unwrap();
    }
}

struct Trained {
    /// Of the losses, the weights and the buffers.
    bytes: Vec<u8>,
    memory: StepMemory,
    /// The most that was live, and what was beside the step's own memory.
    peak: usize,
    beside: usize,
}

/// Two updates of two parts each, within `limit`.
fn train(build: Build, precision: Precision, limit: Option<usize>) -> Result<Trained> {
    let device = Worker::device();
    let (_worker, _limited) = (Worker::on(device).seed(3).poison(true).bind()?, Limited(device));
    let (params, is_last) = (Params::new(precision), Switch::new(false));
    let ((forward, batch), adamw) = (build(&params)?, AdamW::new(&params).clip_norm(1.0));
    let mut step = with_all_passes(Step::new(|[inputs, labels]| {
        let loss = forward(inputs)?.cross_entropy(labels)?;
        if is_last.is_on() { adamw.update(loss.backward()?) } else { adamw.accumulate(loss.backward()?) }?;
        Ok(loss)
    }));
    device.set_memory_limit(limit)?;
    device.reset_peak_memory()?;
    let mut bytes = Vec::new();
    for part in 0..4 {
        is_last.set(part % 2 == 1);
        bytes.extend(step.run(batch.each_ref())?.to_bytes()?);
    }
    let (memory, stats) = (step.memory(batch.each_ref())?, device.memory()?);
    drop((step, _limited));
    let beside = device.memory()?.live;
    for (_, tensor) in params.snapshot()?.iter() {
        bytes.extend(tensor.to_bytes()?);
    }
    Ok(Trained { bytes, memory, peak: stats.peak, beside })
}

/// The bytes of the limit that `error` names.
fn named_limit(error: &str) -> usize {
    let figure = error.split("memory limit of ").nth(1).and_then(|rest| rest.split(' ').next());
    (figure.and_then(|own| own.parse::<f64>().ok()).expect(error) * f64::from(1 << 30)) as usize
}

on_each_device! {
    alone

    fn less_memory_means_more_recomputing_and_the_same_bits(_) {
        for (build, precision) in [(gpt as Build, Precision::Bf16), (convnet, Precision::F32)] {
            let free = train(build, precision, None)?;
            assert_eq!((free.memory.recomputed.len(), free.memory.bytes), (0, free.memory.unfitted_bytes));

            let error = error_text(train(build, precision, Some(free.beside + free.memory.bytes / 40)));
            for part in ["is out of memory", "of weights", "of the optimizer's state", "of activations and workspace"] {
                assert!(error.contains(part), "{error}");
            }
            let (least, most) = (named_limit(&error), free.beside + free.memory.bytes);
            assert!(least - free.beside < free.memory.bytes / 5 * 3, "{error}, of {}", free.memory);

            let mut added_time = 0.0;
            for limit in [most - (most - least) / 4, most - (most - least) / 3 * 2, least] {
                let fitted = train(build, precision, Some(limit))?;
                println!("{}", fitted.memory);
                assert!(fitted.bytes == free.bytes && fitted.peak <= limit, "{}", fitted.memory);
                assert!(fitted.memory.added_time > added_time && fitted.memory.added_time < if limit == least { 2.0 } else { 0.4 }, "{}", fitted.memory);
                added_time = fitted.memory.added_time;
            }
        }
    }

    fn what_is_cheapest_for_its_size_is_recomputed_first(device) {
        let (_limited, x) = (Limited(device), Tensor::zeros([4096, 1024], DType::Bf16)?);
        let weight = Tensor::zeros([1024, 1024], DType::Bf16)?;
        let step = || Step::new(|[x]| {
            // With one weight for all, a Hopper would sum its gradients in one GEMM, which needs several norms at once.
            let weights = (0..12).map(|_| weight.tracked()).collect::<Result<Vec<_>>>()?;
            let loss = weights.iter().try_fold(x.clone(), |x, weight| x.rms_norm(None, 1e-5)?.matmul(weight))?.mean()?;
            let gradients = loss.backward()?;
            weights.iter().map(|weight| gradients.of(weight)?.max()).collect::<Result<Vec<_>>>()
        });
        let whole = step().memory([&x])?.bytes;
        device.set_memory_limit(Some(device.memory()?.live + whole))?;
        let memory = step().memory([&x])?;
        assert!(!memory.recomputed.is_empty() && !memory.to_string().contains("matmul"), "{memory}");
        device.set_memory_limit(Some(device.memory()?.live + whole - 1))?;
        assert_eq!(step().pass(Pass::Fit, false).prepare([&x]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }

    fn a_recording_is_fitted_again_when_its_room_has_gone(device) {
        let (_limited, params) = (Limited(device), Params::new(Precision::F32));
        let (forward, [tokens, _]) = gpt(&params)?;
        let _evaluating = hotloop::eval_mode();
        let (first, held) = (params.all().remove(0), std::sync::OnceLock::new());
        let mut step = Step::new(|[tokens]| {
            if let (1, Some(&len)) = (tokens.size(0)?, held.get()) {
                hotloop::State::zeros([len], DType::U8)?;
            }
            Ok(first.gradient(&forward(tokens)?.cross_entropy(tokens)?.backward()?).unwrap().clone())
        });
        let whole = step.memory([&tokens])?.bytes;
        device.set_memory_limit(Some(device.memory()?.live + whole / 16))?;
        // The second recording makes a state, for which the first one's arena has to go.
        held.set(whole / 4).unwrap();
        step.run([tokens.slice(0, ..1)?])?;
        assert!(!step.memory([&tokens])?.recomputed.is_empty());
        assert!(step.run([&tokens])?.abs()?.sum()?.item::<f32>()? > 0.0);
    }

    fn an_optimizer_that_cannot_fit_says_so_and_makes_no_state(device) {
        let (_limited, params) = (Limited(device), Params::new(Precision::Bf16));
        let (weight, adamw) = (params.param("weight", || Tensor::ones([1024, 1024], DType::F32))?, AdamW::new(&params));
        let mut step = Step::new(|[]| adamw.update(weight.value()?.sum()?.backward()?));
        let live = device.memory()?.live;
        device.set_memory_limit(Some(live + (6 << 20)))?;
        assert_fails(step.run([] as [Tensor; 0]), &["6.0 MiB of weights, 8.0 MiB of the optimizer's state, 2.0 MiB of gradients"]);
        assert!(device.memory()?.live < live + (1 << 20));
    }
}
