//! Configs, weights and adapters that cannot be run as they are meant.

use std::fs;

use hotloop::{DType, Tensor, WeightFiles};
use hotloop_lm::{Folder, Model, merge};
use serde_json::json;
use tempfile::tempdir;

use crate::support::{Outcome, assert_fails, built, edited, fixture, tiny, with_warnings};

#[test]
fn a_config_that_is_not_implemented_or_does_not_fit_is_refused_by_name() -> Outcome {
    let (out, adapter) = (tempdir()?, Folder::find(fixture("adapter"))?);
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
        (
            json!({"intermediate_size": 1u64 << 40}),
            "gate_proj.weight has shape [48, 32], not [1099511627776, 32]",
        ),
        (json!({"tie_word_embeddings": false}), "lm_head.weight is missing"),
    ] {
        let (_copy, folder) = edited("model", "config.json", keys)?;
        assert_fails(built(Model::open(&folder)), &[reason]);
        assert_fails(merge(&folder, &adapter, out.path(), DType::F32), &[reason]);
        assert_eq!(out.path().read_dir()?.count(), 0);
    }
    let (_copy, folder) = edited("model", "config.json", json!({"logit_scale": 2}))?;
    assert!(with_warnings(|| built(Model::open(&folder)))?.1.contains("has no use for logit_scale"));
    Ok(())
}

#[test]
fn no_value_of_a_setting_causes_a_panic() -> Outcome {
    let odd =
        json!([0, 1, -1, 7, 1u64 << 32, 1u64 << 62, u64::MAX, 1e-320, 1e308, null, true, "", [], {"a": 1}]);
    let (mut accepted, mut refused) = (0, 0);
    for (folder, file) in [("model", "config.json"), ("adapter", "adapter_config.json")] {
        let known: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(fixture(folder).join(file))?)?;
        for (key, _) in known.iter().filter(|(_, value)| !value.is_null()) {
            for value in odd.as_array().ok_or("a list")? {
                let (_copy, own) = edited(folder, file, json!({key: value}))?;
                let model =
                    if folder == "model" { Model::open(&own) } else { Model::open(&tiny()).adapter(&own) };
                let logits = built(model)
                    .and_then(|own| own.0.logits(&Tensor::zeros([1, 2], DType::I64)?, None)?.to_bytes());
                *if logits.is_ok() { &mut accepted } else { &mut refused } += 1;
            }
        }
    }
    assert!(accepted > 100 && refused > 100, "{accepted} and {refused}");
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
    assert_fails(merge(&tiny(), &adapter, model.path(), DType::F32), &["holds a model", "model.safetensors"]);
    for name in ["config.json", "tokenizer.json"] {
        let theirs = tempfile::tempdir()?;
        std::fs::write(theirs.path().join(name), "mine")?;
        assert_fails(merge(&tiny(), &adapter, theirs.path(), DType::F32), &["holds a model", name]);
        assert_eq!(std::fs::read_to_string(theirs.path().join(name))?, "mine");
    }
    fs::rename(model.path().join("model.safetensors"), model.path().join("pytorch_model.bin"))?;
    assert_fails(built(Model::open(&model)), &["pytorch_model.bin is a pickle"]);
    Ok(())
}

/// The tiny model, with one matrix as the E4M3 code of 1.5 and these `[rows, columns]` of scales 1, 2, 3 and so on.
fn in_fp8(
    quantization: serde_json::Value,
    (suffixes, dtype): (&[&str], &str),
    shape: [usize; 2],
) -> Outcome<hotloop::Result<Vec<f32>>> {
    const NAME: &str = "model.layers.0.mlp.gate_proj.weight";
    let (_copy, folder) = edited("model", "config.json", json!({"quantization_config": quantization}))?;
    let (files, mut header, mut data) =
        (WeightFiles::open(fixture("model"))?, serde_json::Map::new(), Vec::<u8>::new());
    let mut add = |name: &str, dtype: &str, shape: &[usize], bytes: &[u8]| {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name.to_owned(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    };
    let scales = Vec::from_iter((1..=shape[0] * shape[1]).flat_map(|own| (own as f32).to_le_bytes()));
    for suffix in suffixes {
        add(&format!("{NAME}{suffix}"), dtype, &shape, &scales);
    }
    add("model.layers.0.mlp.gate_proj.input_scale", "F32", &[], &[0; 4]);
    for name in files.names() {
        let tensor = files.read(name)?;
        let (dtype, bytes) =
            if name == NAME { ("F8_E4M3", vec![0x3C; tensor.len()]) } else { ("BF16", tensor.to_bytes()?) };
        add(name, dtype, tensor.shape(), &bytes);
    }
    let header = serde_json::to_vec(&header)?;
    fs::write(
        folder.path().join("model.safetensors"),
        [&header.len().to_le_bytes()[..], &header, &data].concat(),
    )?;
    Ok(built(Model::open(&folder)).and_then(|(model, params)| {
        // What is saved from it is no longer quantized.
        model.save(folder.path().join("out"))?;
        assert!(!fs::read_to_string(folder.path().join("out/config.json")).unwrap().contains("quantization"));
        params.get(NAME)?.master()?.to_vec()
    }))
}

#[test]
fn fp8_weights_load_with_a_scale_for_all_for_each_row_or_for_each_block() -> Outcome {
    let expected = |scale: fn(usize, usize) -> usize| {
        Vec::from_iter((0..48 * 32).map(|at| 1.5 * (1 + scale(at / 32, at % 32)) as f32))
    };
    let compressed = |kind: &str| json!({"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"type": kind, "num_bits": 8}}}});
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [32, 16]});
    assert_eq!(in_fp8(compressed("float"), (&["_scale"], "F32"), [1, 1])??, expected(|_, _| 0));
    assert_eq!(
        in_fp8(json!({"quant_method": "fbgemm_fp8"}), (&["_scale"], "F32"), [48, 1])??,
        expected(|row, _| row)
    );
    assert_eq!(
        in_fp8(blocks.clone(), (&["_scale_inv"], "F32"), [2, 2])??,
        expected(|row, column| row / 32 * 2 + column / 16)
    );
    for suffixes in [&[][..], &["_scale", "_scale_inv"]] {
        assert_fails(
            in_fp8(blocks.clone(), (suffixes, "F32"), [2, 2])?,
            &["gate_proj.weight needs its scales in one of"],
        );
    }
    assert_fails(
        in_fp8(blocks.clone(), (&["_scale"], "I32"), [2, 2])?,
        &["weight_scale, i32", "does not fit"],
    );
    assert_fails(in_fp8(blocks, (&["_scale_inv"], "F32"), [3, 2])?, &["weight_scale_inv", "does not fit"]);
    assert_fails(in_fp8(compressed("int"), (&["_scale"], "F32"), [1, 1])?, &["no other quantization"]);
    assert_fails(in_fp8(json!(null), (&["_scale"], "F32"), [1, 1])?, &["no place for", "input_scale"]);
    Ok(())
}
