//! A trainer with a model of its own: a residual network of linear layers, with dropout.
//!
//! `cargo run --release --example trainer [IDX folder]`

use hotloop::optim::Schedule;
use hotloop::{AdamW, Device, Dropout, Linear, Params, Precision, Result, Step, Tensor, Worker, data};

const EPOCHS: usize = 10;
const BATCH: usize = 64;

struct Model {
    stem: Linear,
    block: Linear,
    dropout: Dropout,
    head: Linear,
}

impl Model {
    fn new(params: &Params, inputs: usize) -> Result<Model> {
        Ok(Model {
            stem: Linear::new(params.at("stem"), inputs, 256)?,
            block: Linear::new(params.at("block"), 256, 256)?,
            dropout: Dropout::new(0.1)?,
            head: Linear::new(params.at("head"), 256, 10)?,
        })
    }

    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let x = self.stem.forward(&images.flatten(1)?)?.relu()?;
        let x = x.add(self.dropout.forward(&self.block.forward(&x)?.relu()?)?)?;
        self.head.forward(&x)
    }
}

fn main() -> Result<()> {
    let device = Device::best();
    let _worker = Worker::on(device).seed(1).bind()?;
    let data = std::env::args_os().nth(1).map_or_else(data::digits, data::load)?;

    let params = Params::new(Precision::best_for(device)?);
    let model = Model::new(&params, data.train.sample_shape().iter().product())?;
    let steps = EPOCHS * data.train.len().div_ceil(BATCH);
    let adamw = AdamW::new(&params).lr(3e-3).schedule(Schedule::cosine(steps as u64));

    let mut train =
        Step::new(|[images, labels]| adamw.update(model.forward(images)?.cross_entropy(labels)?.backward()?));
    let mut count_right = Step::new(|[images, labels]| model.forward(images)?.argmax(-1)?.eq(labels)?.sum());

    for epoch in 1..=EPOCHS {
        for batch in data.train.shuffled(BATCH) {
            train.run(batch?)?;
        }
        let _evaluating = hotloop::eval_mode();
        let mut right = 0.0;
        for batch in data.test.batches(1024) {
            right += count_right.run(batch?)?.item::<f32>()?;
        }
        println!("epoch {epoch} on {device}: accuracy {:.3}", right / data.test.len() as f32);
    }
    Ok(())
}
