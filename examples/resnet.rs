//! A small residual network for one-channel images: a stem, three blocks, global pooling and a linear head.
//!
//! `cargo run --release --example resnet [IDX folder]`

use hotloop::optim::Schedule;
use hotloop::{
    AdamW, BatchNorm2d, Conv2d, ConvOptions, Device, Linear, Params, Precision, Result, Step, Tensor, Worker,
    data,
};

const EPOCHS: usize = 5;
const BATCH: usize = 64;

/// A convolution and its batch normalisation.
struct ConvNorm(Conv2d, BatchNorm2d);

impl ConvNorm {
    fn new(params: Params, inputs: usize, outputs: usize, kernel: usize, stride: usize) -> Result<ConvNorm> {
        let options = ConvOptions::new().stride(stride).padding(kernel / 2);
        let conv = Conv2d::without_bias(params.at("conv"), inputs, outputs, kernel, options)?;
        Ok(ConvNorm(conv, BatchNorm2d::new(params.at("norm"), outputs)?))
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.1.forward(&self.0.forward(x)?)
    }
}

struct Block {
    first: ConvNorm,
    second: ConvNorm,
    /// Only where the block changes the shape.
    shortcut: Option<ConvNorm>,
}

impl Block {
    fn new(params: Params, inputs: usize, outputs: usize, stride: usize) -> Result<Block> {
        let shortcut = || ConvNorm::new(params.at("shortcut"), inputs, outputs, 1, stride);
        Ok(Block {
            first: ConvNorm::new(params.at("first"), inputs, outputs, 3, stride)?,
            second: ConvNorm::new(params.at("second"), outputs, outputs, 3, 1)?,
            shortcut: (stride > 1 || inputs != outputs).then(shortcut).transpose()?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let branch = self.second.forward(&self.first.forward(x)?.relu()?)?;
        let shortcut = self.shortcut.as_ref().map(|shortcut| shortcut.forward(x)).transpose()?;
        branch.add(shortcut.as_ref().unwrap_or(x))?.relu()
    }
}

struct ResNet {
    stem: ConvNorm,
    blocks: [Block; 3],
    head: Linear,
}

impl ResNet {
    fn new(params: &Params, classes: usize) -> Result<ResNet> {
        let block = |index, inputs, outputs, stride| {
            Block::new(params.at("blocks").at(index), inputs, outputs, stride)
        };
        Ok(ResNet {
            stem: ConvNorm::new(params.at("stem"), 1, 16, 3, 1)?,
            blocks: [block(0, 16, 16, 1)?, block(1, 16, 32, 2)?, block(2, 32, 64, 2)?],
            head: Linear::new(params.at("head"), 64, classes)?,
        })
    }

    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let mut x = self.stem.forward(&images.unsqueeze(1)?)?.relu()?;
        for block in &self.blocks {
            x = block.forward(&x)?;
        }
        self.head.forward(&x.global_avg_pool2d()?)
    }
}

fn main() -> Result<()> {
    let device = Device::best();
    let _worker = Worker::on(device).seed(1).bind()?;
    let data = std::env::args_os().nth(1).map_or_else(data::digits, data::load)?;

    let params = Params::new(Precision::best_for(device)?);
    let model = ResNet::new(&params, 10)?;
    let steps = EPOCHS * data.train.len().div_ceil(BATCH);
    let adamw = AdamW::new(&params).lr(3e-3).schedule(Schedule::cosine(steps as u64));

    let mut train =
        Step::new(|[images, labels]| adamw.update(model.forward(images)?.cross_entropy(labels)?.backward()?));
    let mut count_right = Step::new(|[images, labels]| model.forward(images)?.argmax(-1)?.eq(labels)?.sum());

    for epoch in 1..=EPOCHS {
        for batch in data.train.shuffled(BATCH) {
            train.run(batch?)?;
        }
        // Batch normalisation now uses its running statistics.
        let _evaluating = hotloop::eval_mode();
        let mut right = 0.0;
        for batch in data.test.batches(1024) {
            right += count_right.run(batch?)?.item::<f32>()?;
        }
        println!("epoch {epoch} on {device}: accuracy {:.3}", right / data.test.len() as f32);
    }
    Ok(())
}
