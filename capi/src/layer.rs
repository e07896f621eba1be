//! Layers, by the name of their kind.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::sparse::Sparsity;
use hotloop::{
    BatchNorm1d, BatchNorm2d, BatchNorm3d, Conv2d, ConvTranspose2d, Dropout, Embedding, GroupNorm, Gru,
    LayerNorm, Linear, Lstm, Params, Result, RmsNorm, Tensor,
};
use hotloop_hl::error;

use crate::apply::conv_options;
use crate::arguments::{Setting, Settings, text, with};
use crate::handle::Handles;
use crate::params::{PARAMS, ParamsHandle};
use crate::status::{Status, answer};
use crate::tensor::{TENSORS, TensorHandle, tensor_answer};
use crate::worker::placed;

/// A function of one tensor, with its parameters.
pub struct LayerHandle;

type Forward = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

pub static LAYERS: Handles<LayerHandle, Forward> = Handles::new("layer");

const CONV: [&str; 8] = ["inputs", "outputs", "kernel", "stride", "padding", "dilation", "groups", "bias"];

fn make(kind: &str, params: Params, settings: &Settings) -> Result<Forward> {
    macro_rules! forward {
        ($known:expr, $layer:expr) => {{
            settings.allow(&$known)?;
            let layer = $layer;
            Arc::new(move |input: &Tensor| layer.forward(input))
        }};
    }
    let (size, epsilon) = (|name| settings.size(name), settings.number("epsilon"));
    let has_bias = settings.switch("bias")?.unwrap_or(true);
    let or = |name, usual: usize| settings.whole(name).map(|value| value.unwrap_or(usual));
    let options = || -> Result<_> {
        Ok(conv_options(or("stride", 1)?, or("padding", 0)?, or("dilation", 1)?, or("groups", 1)?))
    };
    macro_rules! recurrent {
        ($kind:ident) => {{
            settings.allow(&["inputs", "outputs", "layers", "bidirectional"])?;
            let new = if settings.switch("bidirectional")? == Some(true) {
                $kind::bidirectional
            } else {
                $kind::new
            };
            let layer = new(params, size("inputs")?, size("outputs")?, or("layers", 1)?)?;
            Arc::new(move |input: &Tensor| Ok(layer.forward(input)?.0))
        }};
    }
    macro_rules! batch_norm {
        ($kind:ident) => {
            forward!(["channels", "epsilon", "momentum"], {
                let norm = with($kind::new(params, size("channels")?)?, epsilon, $kind::epsilon);
                with(norm, settings.number("momentum"), $kind::momentum)
            })
        };
    }
    Ok(match kind {
        "linear" => forward!(["inputs", "outputs", "bias", "sparse"], {
            let new = if has_bias { Linear::new } else { Linear::without_bias };
            let sparsity = settings.switch("sparse")?.filter(|&on| on).map(|_| Sparsity::new());
            let linear = new(params, size("inputs")?, size("outputs")?)?;
            sparsity.iter().try_for_each(|sparsity| linear.sparsify(sparsity))?;
            linear
        }),
        "conv2d" => forward!(CONV, {
            let new = if has_bias { Conv2d::new } else { Conv2d::without_bias };
            new(params, size("inputs")?, size("outputs")?, size("kernel")?, options()?)?
        }),
        "conv_transpose2d" => forward!([&CONV[..], &["output_padding"]].concat(), {
            let new = if has_bias { ConvTranspose2d::new } else { ConvTranspose2d::without_bias };
            let options = options()?.output_padding(or("output_padding", 0)?);
            new(params, size("inputs")?, size("outputs")?, size("kernel")?, options)?
        }),
        "group_norm" => forward!(["groups", "channels", "epsilon"], {
            with(GroupNorm::new(params, size("groups")?, size("channels")?)?, epsilon, GroupNorm::epsilon)
        }),
        "embedding" => forward!(["count", "width"], Embedding::new(params, size("count")?, size("width")?)?),
        "layer_norm" => {
            forward!(
                ["width", "epsilon"],
                with(LayerNorm::new(params, size("width")?)?, epsilon, LayerNorm::epsilon)
            )
        }
        "rms_norm" => {
            forward!(
                ["width", "epsilon"],
                with(RmsNorm::new(params, size("width")?)?, epsilon, RmsNorm::epsilon)
            )
        }
        "batch_norm1d" => batch_norm!(BatchNorm1d),
        "batch_norm2d" => batch_norm!(BatchNorm2d),
        "batch_norm3d" => batch_norm!(BatchNorm3d),
        "dropout" => forward!(["probability"], Dropout::new(settings.number("probability").unwrap_or(0.5))?),
        "lstm" => recurrent!(Lstm),
        "gru" => recurrent!(Gru),
        _ => return Err(error!(Invalid, "there is no kind of layer called {kind:?}")),
    })
}

/// A layer on the thread's device, whose parameters join `params` below `name`. docs/embedding.md lists the
/// kinds and their settings: "linear" takes "inputs" and "outputs".
///
/// # Safety
/// The texts are C strings, and there are `count` settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_layer_create(
    params: *mut ParamsHandle,
    name: *const c_char,
    kind: *const c_char,
    settings: *const Setting,
    count: usize,
    layer: Option<&mut MaybeUninit<*mut LayerHandle>>,
) -> Status {
    // SAFETY: the caller's promise.
    answer(layer, || unsafe {
        placed()?;
        let params = PARAMS.get(params)?.at(text(name, "the name")?);
        Ok(LAYERS.insert(make(text(kind, "the kind")?, params, &Settings::read(settings, count)?)?))
    })
}

/// Applies the layer to `input`.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_layer_forward(
    layer: *mut LayerHandle,
    input: *mut TensorHandle,
    output: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    tensor_answer(output, || LAYERS.get(layer)?(&*TENSORS.get(input)?))
}
