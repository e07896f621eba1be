//! Published language models on Hotloop: loading, fine-tuning and sampling.
//!
//! Models, tokenizers and adapters are read and written as `transformers` and `peft` have them. The repository's
//! `docs/language-models.md` is the manual.
//!
//! ```no_run
#![doc = include_str!("../examples/finetune.rs")]
//! ```

#![forbid(unsafe_code)]

#[macro_use]
mod error;

mod adapter;
mod config;
mod data;
mod decoder;
mod folder;
mod hub;
mod json;
mod merge;
mod model;
mod published;
mod room;
mod sample;
mod text;
mod train;

pub use adapter::LoraConfig;
pub use config::Config;
pub use data::{Documents, Rows};
pub use folder::Folder;
pub use hub::Hub;
pub use merge::merge;
pub use model::{IGNORED, Model, ModelBuilder};
pub use sample::{Completion, Sampler, Sampling};
pub use text::{Message, TextStream, Tokenizer};
pub use train::{Trainer, mean_loss};
