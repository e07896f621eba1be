//! Errors cite the user's line, and never one of Hotloop's own.

use hotloop::data::{Dataset, Loader};
use hotloop::models::{Cnn, Gpt, GptConfig, LstmClassifier, Mlp};
use hotloop::sparse::Sparsity;
use hotloop::{
    AdamW, BatchNorm2d, Conv2d, ConvOptions, ConvTranspose2d, DType, Embedding, GroupNorm, LayerNorm, Linear,
    Lstm, Params, Precision, RmsNorm, Run, Step, Tensor, Worker,
};

use crate::support::warnings::with_warnings;
use crate::support::{error_text, on_cpu};

/// Asserts that `result` is an error which cites the line of this call.
#[track_caller]
fn cites<T>(result: hotloop::Result<T>) {
    let (text, line) = (error_text(result), std::panic::Location::caller().line());
    assert!(text.ends_with(&format!("{}:{line})", file!())), "line {line}: {text}");
}

fn params() -> Params {
    Params::new(Precision::F32)
}

on_each_device! {
    fn layers_and_models_cite_their_caller(_) {
        let (x, ids) = (Tensor::ones([2, 3, 4, 4], DType::F32)?, Tensor::full([1, 2], 99, DType::I64)?);
        cites(Linear::new(params(), usize::MAX, 2));
        cites(Embedding::new(params(), usize::MAX, 2));
        cites(LayerNorm::new(params(), usize::MAX));
        cites(BatchNorm2d::new(params(), usize::MAX));
        cites(Mlp::new(params(), &[usize::MAX, 2]));
        cites(Linear::new(params(), 5, 2)?.forward(&x));
        cites(Conv2d::new(params(), 5, 2, 1, ConvOptions::new())?.forward(&x));
        cites(ConvTranspose2d::new(params(), 5, 2, 1, ConvOptions::new())?.forward(&x));
        cites(LayerNorm::new(params(), 5)?.forward(&x));
        cites(RmsNorm::new(params(), 5)?.forward(&x));
        cites(GroupNorm::new(params(), 1, 5)?.forward(&x));
        cites(BatchNorm2d::new(params(), 5)?.forward(&x));
        cites(Lstm::new(params(), 5, 2, 1)?.forward(&x));
        cites(Embedding::new(params(), 5, 2)?.forward(&ids));
        cites(Mlp::new(params(), &[5, 2])?.forward(&x));
        cites(Cnn::new(params(), &[4, 4], 2)?.forward(&x));
        cites(hotloop::Gru::bidirectional(params(), 5, 2, 1)?.forward(&x));
        cites(LstmClassifier::new(params(), 5, 2, 2, 1, 2)?.forward(&ids, None));
        let sparse = Linear::new(params(), 8, 4)?;
        sparse.sparsify(&Sparsity::new())?;
        cites(sparse.forward(&x));
    }

    fn an_error_that_a_kernel_raises_later_cites_the_call_of_the_model(device) {
        let _worker = Worker::on(device).sync(false).bind()?;
        let mut config = GptConfig::MINI;
        (config.vocabulary, config.context, config.layers, config.width, config.heads) = (11, 4, 1, 8, 2);
        let (gpt, ids) = (Gpt::new(params(), config)?, Tensor::full([1, 2], 99, DType::I64)?);
        cites(gpt.forward(&ids)?.to_bytes());
        cites(Step::new(|[ids]| gpt.forward(ids)).run([&ids])?.to_bytes());
    }

    fn weights_and_runs_cite_their_caller(_) {
        let (own, x) = (params(), Tensor::ones([2], DType::F32)?);
        own.param("w", || Ok(x.clone()))?;
        cites(own.load(&params().snapshot()?));
        cites(Loader::new(&Dataset::new(&x, &x)?, 0));
        cites(Run::of(&own, &AdamW::new(&own)).start()?.batch());
    }
}

#[test]
fn a_cpu_stream_that_ends_with_an_error_says_so() {
    on_cpu(|device| {
        let ((), warnings) = with_warnings(|| {
            let _worker = Worker::on(device).cpu_threads(hotloop::CpuThreads::Inline).sync(false).bind()?;
            Tensor::ones([2], DType::F32)?.gather_rows(&Tensor::full([1], 7, DType::I64)?).map(drop)
        })?;
        assert!(warnings.contains("nothing had waited for") && warnings.contains("index 7"), "{warnings}");
        Ok(())
    });
}
