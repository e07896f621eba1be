//! ResNet-18 and ResNet-50, with the layers and names of timm and torchvision.

use crate::{BatchNorm2d, Conv2d, ConvOptions, Linear, Params, PoolOptions, Result, Tensor};

/// A convolution and its batch norm.
#[derive(Clone, Debug)]
struct ConvNorm(Conv2d, BatchNorm2d);

impl ConvNorm {
    fn new(
        [conv, norm]: [Params; 2],
        [inputs, outputs]: [usize; 2],
        kernel: usize,
        stride: usize,
    ) -> Result<ConvNorm> {
        let options = ConvOptions::new().stride(stride).padding(kernel / 2);
        Ok(ConvNorm(
            Conv2d::without_bias(conv, inputs, outputs, kernel, options)?,
            BatchNorm2d::new(norm, outputs)?,
        ))
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.1.forward(&self.0.forward(x)?)
    }
}

#[derive(Clone, Debug)]
struct Block {
    branch: Vec<ConvNorm>,
    downsample: Option<ConvNorm>,
}

impl Block {
    /// `layers` has the outputs, kernel and stride of each convolution of the branch.
    fn new(params: Params, inputs: usize, layers: &[[usize; 3]]) -> Result<Block> {
        let (mut branch, mut channels, mut stride) = (Vec::new(), inputs, 1);
        for (number, &[outputs, kernel, own_stride]) in (1..).zip(layers) {
            let places = ["conv", "bn"].map(|kind| params.at(format_args!("{kind}{number}")));
            branch.push(ConvNorm::new(places, [channels, outputs], kernel, own_stride)?);
            (channels, stride) = (outputs, stride * own_stride);
        }
        let places = [0, 1].map(|index| params.at("downsample").at(index));
        let downsample =
            (stride > 1 || channels != inputs).then(|| ConvNorm::new(places, [inputs, channels], 1, stride));
        Ok(Block { branch, downsample: downsample.transpose()? })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let first = self.branch[0].forward(x)?;
        let branch = self.branch[1..].iter().try_fold(first, |x, layer| layer.forward(&x.relu()?))?;
        branch
            .add(self.downsample.as_ref().map_or(Ok(x.clone()), |downsample| downsample.forward(x))?)?
            .relu()
    }
}

/// A residual network for RGB images of any size. Its head is `fc`, so
/// `params.load_except(&weights, &["fc"])` takes published weights for other classes.
#[derive(Clone, Debug)]
pub struct ResNet {
    stem: ConvNorm,
    blocks: Vec<Block>,
    fc: Linear,
}

impl ResNet {
    /// ResNet-18: basic blocks, two in each stage.
    pub fn resnet18(params: Params, classes: usize) -> Result<ResNet> {
        ResNet::new(params, [2, 2, 2, 2], classes, |width, stride| [[width, 3, stride], [width, 3, 1]])
    }

    /// ResNet-50: bottleneck blocks, with the stride in the 3 x 3 convolution (v1.5).
    pub fn resnet50(params: Params, classes: usize) -> Result<ResNet> {
        ResNet::new(params, [3, 4, 6, 3], classes, |width, stride| {
            [[width, 1, 1], [width, 3, stride], [4 * width, 1, 1]]
        })
    }

    fn new<const N: usize>(
        params: Params,
        depths: [usize; 4],
        classes: usize,
        branch: fn(usize, usize) -> [[usize; 3]; N],
    ) -> Result<ResNet> {
        let (mut blocks, mut channels) = (Vec::new(), 64);
        let stem = ConvNorm::new([params.at("conv1"), params.at("bn1")], [3, channels], 7, 2)?;
        for (stage, depth) in depths.into_iter().enumerate() {
            for index in 0..depth {
                let layers = branch(64 << stage, if stage > 0 && index == 0 { 2 } else { 1 });
                blocks.push(Block::new(
                    params.at(format_args!("layer{}", stage + 1)).at(index),
                    channels,
                    &layers,
                )?);
                channels = layers[N - 1][0];
            }
        }
        Ok(ResNet { stem, blocks, fc: Linear::new(params.at("fc"), channels, classes)? })
    }

    /// The logits of `[batch, 3, height, width]`.
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let x = self.stem.forward(images)?.relu()?.max_pool2d(PoolOptions::new(3).stride(2).padding(1))?;
        self.fc.forward(&self.blocks.iter().try_fold(x, |x, block| block.forward(&x))?.global_avg_pool2d()?)
    }
}
