//! `hotloop merge`.

use std::path::PathBuf;

use hotloop::{Device, Precision, Result, Worker};
use hotloop_lm::Folder;

use crate::options::PrecisionName;
use crate::output::wrong_usage;

#[derive(clap::Args)]
pub struct Arguments {
    /// The base model's folder, or its name on the Hugging Face Hub
    #[arg(long, value_name = "FOLDER|HUB_NAME")]
    model: PathBuf,
    /// A LoRA adapter of that model
    #[arg(long, value_name = "FOLDER")]
    adapter: PathBuf,
    /// A new folder for the merged model
    #[arg(long, value_name = "FOLDER")]
    out: PathBuf,
    /// The type of the merged weights; bf16 takes half the room, and rounds small changes away
    #[arg(long, default_value = "f32")]
    precision: PrecisionName,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if matches!(arguments.precision, PrecisionName::Fp8) {
        wrong_usage("merged weights are f32 or bf16, since fp8 would round the adapter's changes away");
    }
    // The disk sets the pace, so a GPU would gain nothing.
    let _worker = Worker::on(Device::CPU).seed(0).bind()?;
    let (adapter, model) = (Folder::find(&arguments.adapter)?, Folder::find(&arguments.model)?);
    hotloop_lm::merge(&model, &adapter, &arguments.out, Precision::from(arguments.precision).dtype())?;
    log::info!("the merged model is in {}", arguments.out.display());
    Ok(())
}
