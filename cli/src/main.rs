//! The `hotloop` command. Results go to standard output; progress and logs go to standard error.

#![forbid(unsafe_code)]

mod bench;
mod convnext;
mod doctor;
mod encoders;
mod generate;
mod images;
mod llama;
mod merge;
mod model;
mod options;
mod output;
mod predict;
mod profile;
mod progress;
mod published;
mod recurrent;
mod resnet;
mod schedule;
mod train;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use clap::{Parser, Subcommand};

/// Trains, samples and benchmarks deep-learning models on a CPU or an NVIDIA GPU.
#[derive(Parser)]
#[command(name = "hotloop", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trains a reference model or fine-tunes a published language model, and reports how it does on held-out data.
    Train(Box<train::Arguments>),
    /// Prints a trained model's prediction for each sample of new data.
    Predict(predict::Arguments),
    /// Continues a prompt with a published language model.
    Generate(generate::Arguments),
    /// Folds a LoRA adapter into its model, and writes a folder that transformers loads.
    Merge(merge::Arguments),
    /// Times one training step of each workload, on random inputs.
    Bench(bench::Arguments),
    /// Checks this machine's devices and NVIDIA libraries, and says how to install what is missing.
    Doctor(doctor::Arguments),
}

fn main() -> ExitCode {
    let started = Instant::now();
    output::start_logging();
    // A write past `ulimit -f` then fails as on a full disk, where it would end the process.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false)));
    let result = match Arguments::parse().command {
        Command::Train(arguments) => {
            profile::around(&arguments.options, arguments.steps, || train::run(&arguments))
        }
        Command::Predict(arguments) => predict::run(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Generate(arguments) => generate::run(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Merge(arguments) => merge::run(&arguments).map(|()| ExitCode::SUCCESS),
        Command::Bench(arguments) => bench::run(&arguments, started).map(|()| ExitCode::SUCCESS),
        Command::Doctor(arguments) => doctor::run(&arguments).map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(output::fail)
}
