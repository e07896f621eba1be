//! Configs, weights and adapters that cannot be run as they are meant.

use std::fs;

use hotloop::{DType, WeightFiles};
use hotloop_lm::{Folder, Model, merge};
use serde_json::json;
use tempfile::tempdir;

use crate::support::{Outcome, assert_fails, built, edited, fixture, tiny, with_warnings};

#[test]
fn a_config_that_is_not_implemented_or_does_not_fit_is_refused_by_name() -> Outcome {
    for (keys, reason) in [
        (json!({"model_type": "mixtral"}), "model_type is \"mixtral\", which Hotloop does not implement"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "quantization_config"),
        (json!({"rope_scaling": {"type": "longrope"}}), "rope_scaling: type is \"longrope\""),
        (json!({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 0.7}}), "mscale is 0.7"),
        (json!({"rope_parameters": {"rope_type": "linear"}}), "factor is missing"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor is 0.5"),
        (json!({"hidden_act": "xielu"}), "hidden_act is \"xielu\""),
        (json!({"layer_types": ["full_attention", "linear_attention"]}), "layer_types"),
        (json!({"num_key_value_heads": 3}), "it must divide the 4 heads"),
        (json!({"num_key_value_heads": 0}), "it must divide the 4 heads"),
        (json!({"num_attention_heads": 0}), "it must be above 0"),
        (json!({"hidden_size": "32"}), "hidden_size: invalid type"),
        (json!({"num_hidden_layers": 3}), "model.layers.2.input_layernorm.weight is missing"),
        (json!({"num_hidden_layers": 1}), "no place for model.layers.1.input_layernorm.weight"),
        (json!({"intermediate_size": 1u64 << 40}), "gate_proj.weight is bf16 of shape [48, 32]"),
        (json!({"tie_word_embeddings": false}), "lm_head.weight is missing"),
    ] {
        let (_copy, folder) = edited("model", "config.json", keys)?;
        assert_fails(built(Model::open(&folder)), &[reason]);
    }
    let (_copy, folder) = edited("model", "config.json", json!({"logit_scale": 2}))?;
    assert!(with_warnings(|| built(Model::open(&folder)))?.1.contains("has no use for logit_scale"));
    Ok(())
}

#[test]
fn a_tied_head_may_be_stored_too_if_it_is_the_same() -> Outcome {
    let ((_copy, folder), files) =
        (edited("model", "config.json", json!({}))?, WeightFiles::open(fixture("model"))?);
    let mut shapes =
        Vec::from_iter(files.names().map(|name| (name.to_owned(), files.shape(name).unwrap().to_vec())));
    shapes.push(("lm_head.weight".to_owned(), vec![288, 32]));
    let with_head =
        |factor: f64| {
            WeightFiles::write(folder.path().join("model.safetensors"), DType::F32, &shapes, |name, _| {
                match name {
                    "lm_head.weight" => files.read("model.embed_tokens.weight")?.mul(factor),
                    _ => files.read(name),
                }
            })?;
            built(Model::open(&folder))
        };
    assert_eq!(with_head(1.0)?.1.all().len(), shapes.len() - 1);
    assert_fails(with_head(2.0), &["differ, but tie_word_embeddings is true"]);
    Ok(())
}

#[test]
fn an_adapter_that_is_not_plain_lora_or_does_not_fit_is_refused_and_merges_nothing() -> Outcome {
    let out = tempdir()?;
    for (keys, reason) in [
        (json!({"peft_type": "IA3"}), "peft_type is \"IA3\""),
        (json!({"use_dora": true}), "use_dora is true"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"alpha_pattern": {"q_proj": 2}}), "alpha_pattern"),
        (json!({"bias": "all"}), "bias is \"all\""),
        (json!({"init_lora_weights": "pissa"}), "init_lora_weights"),
        (json!({"r": 4}), "lora_A.weight has shape [3, "),
    ] {
        let (_copy, adapter) = edited("adapter", "adapter_config.json", keys)?;
        assert_fails(built(Model::open(&tiny()).adapter(&adapter)), &[reason]);
        assert_fails(merge(&tiny(), &adapter, out.path(), DType::F32), &[reason]);
        assert_eq!(out.path().read_dir()?.count(), 0);
    }
    let (_copy, adapter) = edited("adapter", "adapter_config.json", json!({}))?;
    let shapes = [("base_model.model.lm_head.lora_A.weight".to_owned(), vec![3, 32])];
    let zeros = |_: &str, shape: &[usize]| hotloop::Tensor::zeros(shape, DType::F32);
    WeightFiles::write(adapter.path().join("adapter_model.safetensors"), DType::F32, &shapes, zeros)?;
    assert_fails(built(Model::open(&tiny()).adapter(&adapter)), &["no place for", "lm_head.lora_A"]);
    assert_fails(merge(&tiny(), &adapter, out.path(), DType::F32), &["no place for", "lm_head.lora_A"]);
    Ok(())
}

#[test]
fn the_wrong_folder_is_named_for_what_it_is_and_no_model_is_overwritten() -> Outcome {
    let ((_copy, model), adapter) =
        (edited("model", "config.json", json!({}))?, Folder::find(fixture("adapter"))?);
    assert_fails(built(Model::open(&adapter)), &["this is an adapter, not a model"]);
    assert_fails(built(Model::open(&model).adapter(&model)), &["this is not an adapter"]);
    assert_fails(Folder::find(fixture("model/config.json")), &["is a file"]);
    assert_fails(Folder::find(fixture("nothing")), &["there is no such folder"]);
    assert_fails(built(Model::open(&model))?.0.save(model.path()), &["the model's own folder"]);
    assert_fails(merge(&tiny(), &adapter, model.path(), DType::F32), &["holds a model.safetensors"]);
    fs::rename(model.path().join("model.safetensors"), model.path().join("pytorch_model.bin"))?;
    assert_fails(built(Model::open(&model)), &["pytorch_model.bin is a pickle"]);
    Ok(())
}
