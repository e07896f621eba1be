//! An LSTM classifier on sequences of different lengths, padded to buckets that are recorded ahead of time.
//!
//! Each generated sequence is noise with two markers in it, and its class is the marker that comes last.
//!
//! `cargo run --release --example lstm`

use hotloop::data::Buckets;
use hotloop::optim::Schedule;
use hotloop::{AdamW, Device, Embedding, Linear, Lstm, Params, Precision, Result, Step, Tensor, Worker};

/// The first tokens are the markers, one for each class.
const CLASSES: usize = 4;
const TOKENS: usize = 20;
const LONGEST: usize = 48;
const BATCH: usize = 32;
const STEPS: usize = 400;

struct Model {
    embedding: Embedding,
    lstm: Lstm,
    head: Linear,
}

impl Model {
    fn new(params: &Params) -> Result<Model> {
        Ok(Model {
            embedding: Embedding::new(params.at("embedding"), TOKENS, 16)?,
            lstm: Lstm::new(params.at("lstm"), 16, 32, 2)?,
            head: Linear::new(params.at("head"), 64, CLASSES)?,
        })
    }

    /// Classifies by the top layer's last output and its largest. Neither sees the padding.
    fn forward(&self, tokens: &Tensor, lengths: &Tensor) -> Result<Tensor> {
        let (outputs, last) =
            self.lstm.forward_with(&self.embedding.forward(tokens)?, None, Some(lengths))?;
        self.head.forward(&Tensor::concat(&[last.hidden.index(0, 1)?, outputs.sequence_max(lengths)?], 1)?)
    }
}

/// A linear congruential generator of sequences.
struct Source(u64);

impl Source {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % end
    }

    /// A sequence of 2 to `longest` tokens, and its class.
    fn sample(&mut self, longest: usize) -> (Vec<i64>, i64) {
        let len = 2 + self.below(longest - 1);
        let mut tokens: Vec<_> = (0..len).map(|_| (CLASSES + self.below(TOKENS - CLASSES)) as i64).collect();
        let last = 1 + self.below(len - 1);
        for position in [self.below(last), last] {
            tokens[position] = self.below(CLASSES) as i64;
        }
        let class = tokens[last];
        (tokens, class)
    }

    /// Padded tokens, lengths and labels.
    fn batch(&mut self, buckets: &Buckets, size: usize, longest: usize) -> Result<[Tensor; 3]> {
        let (sequences, labels): (Vec<_>, Vec<_>) = (0..size).map(|_| self.sample(longest)).unzip();
        let [tokens, lengths] = buckets.pad(&sequences, 0)?;
        Ok([tokens, lengths, Tensor::from_slice(&labels, [size])?])
    }
}

fn main() -> Result<()> {
    let device = Device::best();
    let _worker = Worker::on(device).seed(1).bind()?;
    let params = Params::new(Precision::best_for(device)?);
    let model = Model::new(&params)?;
    let adamw = AdamW::new(&params).lr(1e-2).clip_norm(1.0).schedule(Schedule::cosine(STEPS as u64));
    let mut train = Step::new(|[tokens, lengths, labels]| {
        let loss = model.forward(tokens, lengths)?.cross_entropy(labels)?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    });

    // Only shapes and types matter here. The longest goes first, because it sizes the memory that all share.
    let buckets = Buckets::new([12, 24, LONGEST])?;
    for &steps in buckets.lengths().iter().rev() {
        let [tokens, lengths] = buckets.pad(&vec![vec![0i64; steps]; BATCH], 0)?;
        train.prepare([&tokens, &lengths, &lengths])?;
    }

    let mut source = Source(1);
    for step in 1..=STEPS {
        let longest = 2 + source.below(LONGEST - 1);
        let loss = train.run(source.batch(&buckets, BATCH, longest)?)?;
        if step % 100 == 0 {
            println!("step {step}: loss {:.4}", loss.item::<f32>()?);
        }
    }

    let _untracked = hotloop::no_grad();
    let [tokens, lengths, labels] = source.batch(&buckets, 1000, LONGEST)?;
    let accuracy = model.forward(&tokens, &lengths)?.argmax(-1)?.eq(&labels)?.mean()?.item::<f32>()?;
    println!("accuracy {accuracy:.3} on {device}, from {} recordings", train.recordings());
    Ok(())
}
