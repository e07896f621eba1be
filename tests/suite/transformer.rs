//! A small GPT and a Llama-style block against PyTorch, and activation checkpointing.

use hotloop::models::{Gpt, GptConfig};
use hotloop::{
    AdamW, Attention, DType, Embedding, Generator, Linear, Params, Precision, Result, RmsNorm, State, Step,
    Tensor, Worker, checkpoint,
};

use crate::support::fixture::Fixture;
use crate::support::reference::{Array, Numbers};

const VOCABULARY: usize = 96;
const CONTEXT: usize = 48;
const WIDTH: usize = 64;
const HEADS: usize = 4;

type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;
type Build = fn(&Params) -> Result<Forward>;

fn config() -> GptConfig {
    let mut config = GptConfig::MINI;
    (config.vocabulary, config.context, config.layers, config.width, config.heads) =
        (VOCABULARY, CONTEXT, 2, WIDTH, HEADS);
    config
}

fn gpt(params: &Params) -> Result<Forward> {
    let model = Gpt::new(params.clone(), config())?;
    Ok(Box::new(move |tokens| model.forward(tokens)))
}

fn llama(params: &Params) -> Result<Forward> {
    let linear = |name: &str, inputs, outputs| Linear::without_bias(params.at(name), inputs, outputs);
    let (embed, head) =
        (Embedding::new(params.at("embed"), VOCABULARY, WIDTH)?, linear("head", WIDTH, VOCABULARY)?);
    let (first, second) = (RmsNorm::new(params.at("ln_1"), WIDTH)?, RmsNorm::new(params.at("ln_2"), WIDTH)?);
    let (q, k, v, o) = (
        linear("q", WIDTH, WIDTH)?,
        linear("k", WIDTH, WIDTH / 2)?,
        linear("v", WIDTH, WIDTH / 2)?,
        linear("o", WIDTH, WIDTH)?,
    );
    let (gate, up, down) =
        (linear("gate", WIDTH, 160)?, linear("up", WIDTH, 160)?, linear("down", 160, WIDTH)?);
    Ok(Box::new(move |tokens| {
        let (x, [batch, len]) = (embed.forward(tokens)?, tokens.dims()?);
        let (normed, positions) = (first.forward(&x)?, Tensor::arange(len, DType::I64)?);
        let heads = |layer: &Linear, count| {
            layer.forward(&normed)?.reshape([batch, len, count, WIDTH / HEADS])?.transpose(1, 2)
        };
        let (q, k) =
            (heads(&q, HEADS)?.rotary(&positions, 1e4)?, heads(&k, HEADS / 2)?.rotary(&positions, 1e4)?);
        let attended = Attention::new().causal(true).forward(&q, &k, &heads(&v, HEADS / 2)?)?;
        let x = x.add(o.forward(&attended.transpose(1, 2)?.flatten(2)?)?)?;
        let normed = second.forward(&x)?;
        head.forward(&x.add(down.forward(&gate.forward(&normed)?.silu()?.mul(up.forward(&normed)?)?)?)?)
    }))
}

/// A model with the weights that the fixture's script gives it, and its ten batches.
struct Case {
    params: Params,
    forward: Forward,
    batches: Tensor,
}

const MODELS: [(&str, Build); 2] = [("gpt", gpt), ("llama", llama)];

impl Case {
    fn new(build: Build, precision: Precision) -> Result<Case> {
        let (params, mut numbers) = (Params::new(precision), Numbers(1));
        let forward = build(&params)?;
        let batches =
            Array::from_fn(&[10, 4, CONTEXT + 1], |_| numbers.below(VOCABULARY) as f64).tensor(DType::I64)?;
        let mut sorted = params.all();
        sorted.sort_by(|a, b| a.name().cmp(b.name()));
        for param in sorted {
            let is_gain = param.name().contains("ln_") && param.name().contains("weight");
            param.assign(
                &numbers.array(param.shape()).div(16.0)?.add(f64::from(is_gain))?.tensor(DType::F32)?,
            )?;
        }
        Ok(Case { params, forward, batches })
    }

    fn loss(&self, batch: &Tensor) -> Result<Tensor> {
        (self.forward)(&batch.slice(1, ..CONTEXT)?)?.cross_entropy(&batch.slice(1, 1..)?)
    }

    /// Each parameter's first gradient, and the listing of the step that found them.
    fn gradients(&self) -> Result<(Vec<Array>, String)> {
        let mut step = Step::new(|[batch]| {
            let gradients = self.loss(batch)?.backward()?;
            Ok(Vec::from_iter(
                self.params.all().iter().map(|param| param.gradient(&gradients).unwrap().clone()),
            ))
        });
        let batch = self.batches.index(0, 0)?;
        Ok((step.run([&batch])?.iter().map(Array::of).collect::<Result<_>>()?, step.listing([&batch])?))
    }
}

fn fixture() -> Fixture {
    Fixture::parse(include_str!("../fixtures/transformer.json"))
}

fn norm(array: &Array) -> Result<f64> {
    Ok(array.square()?.sum()?.values[0].sqrt())
}

on_each_device! {
    fn ten_steps_in_f32_give_pytorchs_losses(_) {
        for (name, build) in MODELS {
            let case = Case::new(build, Precision::F32)?;
            let adamw = AdamW::new(&case.params).lr(3e-3);
            let mut step = Step::new(|[batch]| case.loss(batch).and_then(|loss| adamw.update(loss.backward()?).map(|()| loss)));
            for (index, expected) in fixture().array(&format!("{name}.losses")).values.into_iter().enumerate() {
                let found = f64::from(step.run([case.batches.index(0, index)?])?.item::<f32>()?);
                assert!((found - expected).abs() < 1e-4, "{name}, step {index}: {found}, not {expected}");
            }
        }
    }

    fn bf16_gradients_err_at_most_twice_as_much_as_pytorchs(_) {
        for (name, build) in MODELS {
            let case = Case::new(build, Precision::Bf16)?;
            let ((narrow, listing), (wide, _)) = (case.gradients()?, Case::new(build, Precision::F32)?.gradients()?);
            assert!(listing.contains("= attention(") && listing.contains("= attention_backward("), "{listing}");
            for ((param, narrow), wide) in case.params.all().iter().zip(narrow).zip(wide) {
                let [size, projection, pytorchs] = fixture().array(&format!("{name}.{}", param.name())).values[..] else { panic!() };
                // The f32 gradient stands in for the f64 one, once it is shown to be a thousand times closer to it.
                let own_projection = wide.mul(Numbers(2).array(wide.shape()))?.sum()?.values[0];
                assert!([norm(&wide)? - size, own_projection - projection].iter().all(|gap| gap.abs() < 1e-5 * size), "{name}: {param:?}");
                let error = norm(&narrow.sub(&wide)?)? / size;
                println!("{name}.{}: {:.2} times PyTorch's error", param.name(), error / pytorchs);
                assert!(error <= 2.0 * pytorchs, "{name}: {param:?} errs by {error}, and PyTorch by {pytorchs}");
            }
        }
    }

    fn a_checkpoint_keeps_masks_and_gradients_and_assigns_once(_) {
        let x = Tensor::normal([16, 16], 0.0, 1.0)?;
        let run = |checkpointed: bool| -> Result<_> {
            let calls = State::zeros([], DType::I64)?;
            let mut step = Step::new(|[x]| {
                let x = x.tracked()?;
                let block = |y: Tensor| {
                    calls.assign(&calls.get()?.add(1)?)?;
                    y.matmul(&x)?.dropout(0.3)?.cumsum(1)?.softmax(1)?.with_slice(0, 1, &y.slice(0, ..2)?)?.matmul(&x)?.tanh()?.add(y)
                };
                let layer = |y, _| if checkpointed { checkpoint(|| block(y)) } else { block(y) };
                let loss = (0..3).try_fold(x.clone(), layer)?.square()?.mean()?;
                Ok((loss.backward()?.of(&x)?.clone(), loss))
            });
            // The loss's sum then joins the last checkpoint's work on a CPU too.
            step = step.pass(hotloop::Pass::FuseReductions, true);
            Worker::set_generator(Generator::new(5));
            let (gradient, loss) = step.run([&x])?;
            // Each block has one, and so has its gradient.
            let scans = step.listing([&x])?.matches("= cumsum(").count();
            Ok(((gradient.to_bytes()?, loss.to_bytes()?, calls.get()?.item::<i64>()?), scans))
        };
        let (plain, checkpointed) = (run(false)?, run(true)?);
        assert_eq!(checkpointed.0, plain.0);
        assert_eq!((plain.0.2, plain.1, checkpointed.1), (3, 6, 9));
    }
}

/// The bytes that a training step holds beyond the weights, and the loss after one update.
fn activations(config: GptConfig, batch: usize) -> Result<(usize, f32)> {
    let (device, _seeded) = (Worker::device(), Worker::on(Worker::device()).seed(1).bind()?);
    let params = Params::new(Precision::Bf16);
    let (model, sgd) = (Gpt::new(params.clone(), config)?, hotloop::Sgd::new(&params));
    let tokens = Tensor::uniform([batch, config.context], 0.0, 90.0)?.cast(DType::I64)?;
    let mut step = Step::new(|[tokens]| {
        let loss = model.forward(tokens)?.cross_entropy(tokens)?;
        sgd.update(loss.backward()?)?;
        Ok(loss)
    });
    let before = device.memory()?.live;
    step.run([&tokens])?;
    let loss = step.run([&tokens])?.item()?;
    Ok((device.memory()?.live - before, loss))
}

on_each_device! {
    alone

    fn checkpointing_each_block_saves_three_quarters_and_keeps_the_loss(device) {
        let (mut config, batch) = if device.is_cuda() { (GptConfig::GPT2, 16) } else { (config(), 16) };
        let mut measure = |layers, checkpoint| {
            (config.layers, config.checkpoint) = (layers, checkpoint);
            activations(config, batch)
        };
        let (rest, plain, checkpointed) = (measure(0, false)?.0, measure(12, false)?, measure(12, true)?);
        println!("the blocks add {} MiB, and {} MiB when checkpointed", (plain.0 - rest) >> 20, (checkpointed.0 - rest) >> 20);
        assert_eq!(checkpointed.1, plain.1);
        assert!(4 * (checkpointed.0 - rest) <= plain.0 - rest, "{rest} {plain:?} {checkpointed:?}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU with 16 GiB"]
fn memory_grows_in_line_with_the_context_on_cuda_alone() {
    crate::support::on_gpu(true, |_| {
        let mut config = GptConfig::GPT2;
        let mut measure = |context| {
            config.context = context;
            activations(config, 1)
        };
        let (half, whole) = (measure(4096)?, measure(8192)?);
        println!("{} MiB at a context of 4096, and {} MiB at 8192", half.0 >> 20, whole.0 >> 20);
        assert!(whole.1.is_finite() && whole.0 as f64 <= 2.05 * half.0 as f64, "{half:?} {whole:?}");
        Ok(())
    });
}
