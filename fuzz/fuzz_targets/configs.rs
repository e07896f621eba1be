//! The JSON of a published model and of its adapter. Each input takes the place of both files in turn.

#![no_main]

use std::fs;

use hotloop::{Params, Precision};
use hotloop_fuzz::targets::Target;
use hotloop_fuzz::tiny_model;
use hotloop_lm::{Folder, Model};

const FILES: [[&str; 3]; 2] = [
    ["model", "config.json", "model.safetensors"],
    ["adapter", "adapter_config.json", "adapter_model.safetensors"],
];

const CONFIGS: Target = Target {
    seeds: |_| FILES.map(|[kind, config, _]| fs::read(tiny_model(kind).join(config)).unwrap()).into(),
    read: |folder, input| {
        for [kind, config, weights] in FILES {
            fs::write(folder.join(config), input).unwrap();
            fs::copy(tiny_model(kind).join(weights), folder.join(weights)).unwrap();
        }
        let [own, tiny] = [folder, &tiny_model("model")].map(|path| Folder::find(path).unwrap());
        let models = [Model::open(&own), Model::open(&tiny).adapter(&own)];
        models.map(|model| model.build(&Params::new(Precision::F32)).is_ok()).contains(&true)
    },
};

hotloop_fuzz::fuzz!(CONFIGS);
