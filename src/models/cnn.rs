//! The small convolutional classifier.

use hotloop_hl::{ensure, error};

use crate::{BatchNorm2d, Conv2d, ConvOptions, Linear, Params, Result, Tensor};

/// Twice a 3 x 3 convolution, batch normalisation, ReLU and 2 x 2 max pooling, with 32 and 64 channels; then
/// a hidden layer of 128.
#[derive(Clone, Debug)]
pub struct Cnn {
    blocks: Vec<(Conv2d, BatchNorm2d)>,
    hidden: Linear,
    out: Linear,
}

impl Cnn {
    /// A model for images of `[height, width]` or `[channels, height, width]`, at least 4 x 4. Its layers are
    /// `blocks.0.conv`, `blocks.0.norm`, the same for block 1, `hidden` and `out`.
    #[track_caller]
    pub fn new(params: Params, image_shape: &[usize], classes: usize) -> Result<Cnn> {
        let [mut channels, height, width] = crate::check("cnn", || {
            let shape = match *image_shape {
                [height, width] => [1, height, width],
                [channels, height, width] => [channels, height, width],
                _ => return Err(error!(Invalid, "samples of shape {image_shape:?} are not images")),
            };
            ensure!(shape[1] >= 4 && shape[2] >= 4, "images of shape {image_shape:?} are smaller than 4 x 4");
            Ok(shape)
        })?;
        let mut blocks = Vec::new();
        for (index, outputs) in [32, 64].into_iter().enumerate() {
            let block = params.at("blocks").at(index);
            let conv =
                Conv2d::without_bias(block.at("conv"), channels, outputs, 3, ConvOptions::new().padding(1))?;
            blocks.push((conv, BatchNorm2d::new(block.at("norm"), outputs)?));
            channels = outputs;
        }
        let features = channels.saturating_mul(height / 4).saturating_mul(width / 4);
        let hidden = Linear::new(params.at("hidden"), features, 128)?;
        Ok(Cnn { blocks, hidden, out: Linear::new(params.at("out"), 128, classes)? })
    }

    /// The hidden layer, which is the one worth making sparse.
    pub fn feed_forward(&self) -> impl Iterator<Item = &Linear> {
        std::iter::once(&self.hidden)
    }

    /// The logits of a batch of images.
    #[track_caller]
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let mut x = if images.rank() == 3 { images.unsqueeze(1)? } else { images.clone() };
        for (conv, norm) in &self.blocks {
            x = norm.forward(&conv.forward(&x)?)?.relu()?.max_pool2d(2)?;
        }
        self.out.forward(&self.hidden.forward(&x.flatten(1)?)?.relu()?)
    }
}
