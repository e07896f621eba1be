//! Saving a model's weights as safetensors, and loading such files.

use hotloop::models::{Gpt, GptConfig};
use hotloop::{
    BatchNorm2d, Conv2d, ConvOptions, DType, Embedding, Linear, Params, Precision, Result, Tensor,
    WeightFiles, Weights, bf16,
};
use serde_json::{Map, json};

use crate::support::check::assert_values;
use crate::support::fixture::Fixture;
use crate::support::{assert_fails, on_cpu};

fn file(tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    file_with(Map::new(), tensors)
}

fn file_with(mut header: Map<String, serde_json::Value>, tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let mut data = Vec::new();
    for (name, tensor) in tensors {
        let start = data.len();
        data.extend(tensor.to_bytes()?);
        let dtype = tensor.dtype().name().to_uppercase();
        header.insert(
            name.clone(),
            json!({"dtype": dtype, "shape": tensor.shape(), "data_offsets": [start, data.len()]}),
        );
    }
    let header = serde_json::to_vec(&header).unwrap();
    Ok([&(header.len() as u64).to_le_bytes()[..], &header, &data].concat())
}

fn read(bytes: &[u8]) -> Result<Weights> {
    let file = tempfile::Builder::new().suffix(".safetensors").tempfile().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Weights::read(&file)
}

fn weights(tensors: &[(&str, &Tensor)]) -> Result<Weights> {
    read(&file(&Vec::from_iter(tensors.iter().map(|&(name, tensor)| (name.to_owned(), tensor.clone()))))?)
}

on_each_device! {
    fn a_tied_weight_loads_under_either_name(_) {
        let params = Params::new(Precision::Bf16).at("model");
        let embed = Embedding::new(params.at("embed"), 2, 2)?;
        let head = Linear::tied(params.at("head"), embed.weight())?;
        let stored = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.0].map(bf16::from_f32), [2, 2])?;
        for names in [&["embed.weight"][..], &["head.weight"], &["embed.weight", "head.weight"]] {
            embed.weight().assign(&stored.full_like(0)?)?;
            params.load(&weights(&Vec::from_iter(names.iter().map(|&name| (name, &stored))))?)?;
            assert_values(&embed.weight().master()?, &[1.0, 2.0, 3.0, 4.0]);
            assert_values(&head.weight().value()?, &[1.0, 2.0, 3.0, 4.0]);
        }
        let alias = Map::from_iter([("__metadata__".into(), json!({"head.weight": "embed.weight", "format": "pt"}))]);
        let aliased = read(&file_with(alias, &[("embed.weight".into(), stored.t()?)])?)?;
        params.load(&aliased)?;
        assert_values(&head.weight().value()?, &[1.0, 3.0, 2.0, 4.0]);
        embed.weight().assign(&stored.full_like(5)?)?;
        assert_values(&head.weight().value()?, &[5.0; 4]);
        // A model that does not tie them gets the same values twice.
        let untied = Params::new(Precision::F32);
        let (_, own_head) = (Embedding::new(untied.at("embed"), 2, 2)?, Linear::without_bias(untied.at("head"), 2, 2)?);
        untied.load(&aliased)?;
        assert_values(&own_head.weight().value()?, &[1.0, 3.0, 2.0, 4.0]);

        let unequal = weights(&[("embed.weight", &stored), ("head.weight", &stored.t()?)])?;
        assert_fails(params.load(&unequal), &["embed.weight and head.weight are tied, but differ"]);
    }

    fn saved_weights_are_f32_in_logical_order_under_every_name(_) {
        let (params, folder) = (Params::new(Precision::Bf16).at("model"), tempfile::tempdir()?);
        let conv = Conv2d::without_bias(params.at("conv"), 2, 1, 2, ConvOptions::new())?;
        let values = Vec::from_iter((0..8).map(|index| 1.0 + index as f32 / 1024.0));
        conv.weight().assign(&Tensor::from_slice(&values, [1, 2, 2, 2])?)?;
        params.tie("again", conv.weight())?;
        BatchNorm2d::new(params.at("norm"), 1)?;
        params.buffer("empty", || Tensor::zeros([0, 2], DType::U8))?;
        params.save(folder.path().join("own"))?;

        let bytes = std::fs::read(folder.path().join("own"))?;
        let mut stored = safetensors::SafeTensors::deserialize(&bytes)?.tensors();
        stored.sort_by(|first, second| first.0.cmp(&second.0));
        let names = ["again", "conv.weight", "empty", "norm.bias", "norm.running_mean", "norm.running_var", "norm.weight"];
        assert_eq!(Vec::from_iter(stored.iter().map(|(name, _)| name)), names);
        for (_, view) in &stored[..2] {
            assert_eq!(view.shape(), [1, 2, 2, 2]);
            assert_eq!(view.data(), Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())));
        }

        // PyTorch's files have one more buffer for each batch norm.
        let mut theirs = Vec::from_iter(read(&bytes)?.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())));
        theirs.push(("norm.num_batches_tracked".into(), Tensor::zeros([], DType::I64)?));
        conv.weight().assign(&conv.weight().master()?.full_like(0)?)?;
        params.load(&read(&file(&theirs)?)?)?;
        params.save(folder.path().join("own"))?;
        assert_eq!(std::fs::read(folder.path().join("own"))?, bytes);
    }

    fn every_misfit_is_listed_and_nothing_changes(_) {
        let params = Params::new(Precision::F32);
        let (first, _second) = (Linear::new(params.at("a"), 2, 3)?, Linear::without_bias(params.at("b"), 2, 3)?);
        let (before, ones) = (first.weight().master()?.to_bytes()?, Tensor::ones([3, 2], DType::F32)?);
        let stored = weights(&[("a.weight", &ones), ("b.weight", &ones.t()?), ("c", &ones)])?;
        assert_fails(params.load(&stored), &[".safetensors: ", "a.bias is missing", "b.weight has shape [2, 3], not [3, 2]", "c is not in the model"]);
        assert_eq!(first.weight().master()?.to_bytes()?, before);
        let whole = file(&[("x".into(), ones)])?;
        assert_fails(read(&whole[..whole.len() - 1]), &[".safetensors: this is not a whole safetensors file"]);
    }

    fn tied_names_survive_a_snapshot_and_must_agree(_) {
        let model = |ties: [&str; 2], other: &str| -> Result<Params> {
            let params = Params::new(Precision::F32);
            params.tie(ties[1], &params.param(ties[0], || Tensor::ones([2], DType::F32))?)?;
            params.param(other, || Tensor::zeros([2], DType::F32)).map(|_| params)
        };
        let snapshot = model(["a", "b"], "c")?.snapshot()?;
        assert_eq!(Vec::from_iter(snapshot.iter().map(|(name, _)| name)), ["a", "b", "c"]);
        assert_fails(model(["b", "c"], "a")?.load(&snapshot), &["b and c are tied, but differ"]);
        let untied = Params::new(Precision::F32);
        for name in ["a", "b", "c"] {
            untied.param(name, || Tensor::full([2], 9, DType::F32))?;
        }
        untied.load(&snapshot)?;
        assert_values(&untied.get("b")?.master()?, &[1.0; 2]);
    }

    fn parameters_from_two_sets_with_one_name_load_apart(_) {
        let (joined, values) = (Params::new(Precision::F32), Tensor::arange(2, DType::F32)?);
        for name in ["first", "second"] {
            joined.tie(name, &Params::new(Precision::F32).param("weight", || Tensor::ones([], DType::F32))?)?;
        }
        joined.load(&weights(&[("first", &values.index(0, 1)?), ("second", &values.index(0, 0)?)])?)?;
        assert_values(&joined.get("first")?.master()?, &[1.0]);
        assert_values(&joined.get("second")?.master()?, &[0.0]);
    }

    fn loaded_weights_get_a_new_mask(_) {
        let (params, rising) = (Params::new(Precision::F32), Tensor::arange(16, DType::F32)?.add(1)?.reshape([4, 4])?);
        let layer = Linear::without_bias(params.clone(), 4, 4)?;
        layer.sparsify(&hotloop::sparse::Sparsity::new().renew_every(40))?;
        let kept = layer.weight().value()?.ne(0)?;
        layer.forward(&rising)?;
        let opposite = kept.select(0.0, &rising)?;
        params.load(&weights(&[("weight", &opposite)])?)?;
        assert_eq!(layer.weight().value()?.to_vec::<f32>()?, opposite.to_vec::<f32>()?);
    }

    fn a_gpt_loads_weights_in_hugging_faces_layout(_) {
        let mut config = GptConfig::MINI;
        (config.vocabulary, config.context, config.layers, config.width, config.heads) = (11, 4, 1, 8, 2);
        let params = Params::new(Precision::F32);
        let model = Gpt::new(params.clone(), config)?;
        let mut stored = vec![("transformer.h.0.attn.bias".to_owned(), Tensor::ones([1, 1, 4, 4], DType::F32)?)];
        for param in params.all() {
            let transposed = param.name().starts_with("h.") && param.shape().len() == 2;
            stored.push((format!("transformer.{}", param.name()), if transposed { param.master()?.t()? } else { param.master()? }));
        }
        let stored = read(&file(&stored)?)?;
        config.vocabulary = 256;
        let loaded = Gpt::new(Params::new(Precision::F32), config.with_vocabulary_of(&stored)?)?;
        loaded.load(&stored)?;
        let tokens = Tensor::from_slice(&[3i64, 10, 0], [1, 3])?;
        assert_eq!(loaded.forward(&tokens)?.to_bytes()?, model.forward(&tokens)?.to_bytes()?);
        assert_fails(model.forward(&Tensor::zeros([1, 5], DType::I64)?), &["5 tokens are more than the context of 4"]);
    }
}

#[test]
fn two_tensors_never_get_one_name() {
    on_cpu(|_| {
        let one = Tensor::ones([1], DType::F32)?;
        let both = weights(&[("a.w", &one), ("b.w", &one)])?;
        let short = both.map(|name, tensor| Ok(Some((name[2..].to_owned(), tensor.clone()))));
        assert_fails(short, &["a.w and b.w would both be called w"]);

        let info = r#"{"dtype":"U8","shape":[1],"data_offsets":[0,1]}"#;
        for (header, name) in [
            (format!(r#"{{"w":{},"w":{info}}}"#, info.replace("U8", "I8")), "w"),
            (format!(r#"{{"__metadata__":{{"v":"w","v":"u"}},"w":{info}}}"#), "v"),
        ] {
            let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[255]].concat();
            assert_fails(read(&bytes), &[&format!("it has {name:?} twice")]);
        }
        Ok(())
    });
}

#[test]
fn a_save_that_would_lose_tensors_leaves_the_older_file() {
    on_cpu(|_| {
        let (params, file) = (Params::new(Precision::F32), tempfile::NamedTempFile::new()?);
        Linear::new(params.at("encoder"), 2, 2)?;
        params.save(&file)?;
        assert_fails(params.at("encodr").save(&file), &["no name in the model begins with \"encodr.\""]);
        params.param("__metadata__", || Tensor::ones([1], DType::F32))?;
        assert_fails(params.save(&file), &["cannot save __metadata__"]);
        assert_eq!(Weights::read(&file)?.iter().count(), 2);
        Ok(())
    });
}

#[test]
fn f64_weights_are_narrowed_unless_they_would_overflow() {
    on_cpu(|_| {
        let header = br#"{"w":{"dtype":"F64","shape":[3],"data_offsets":[0,24]}}"#;
        let with = |values: [f64; 3]| {
            read(
                &[&(header.len() as u64).to_le_bytes()[..], header, &values.map(f64::to_le_bytes).concat()]
                    .concat(),
            )
        };
        let narrowed = with([0.1, f64::NEG_INFINITY, 3.0])?.get("w").unwrap().to_vec::<f32>()?;
        assert_eq!(narrowed, [0.1, f32::NEG_INFINITY, 3.0]);
        assert_fails(with([0.0, 1e300, 0.0]), &["w holds 1e300"]);
        Ok(())
    });
}

#[test]
fn a_gpt_drops_only_causal_masks_and_initialises_only_its_own() {
    on_cpu(|_| {
        let mut config = GptConfig::MINI;
        (config.vocabulary, config.context, config.layers, config.width, config.heads) = (11, 4, 1, 8, 2);
        let (params, halves) = (Params::new(Precision::F32), Tensor::full([1, 1, 4, 4], 0.5, DType::F32)?);
        let earlier = params.param("earlier.bias", || Ok(halves.clone()))?;
        let gpt = Gpt::new(params.clone(), config)?;
        assert_values(&earlier.master()?, &[0.5; 16]);

        let own = Vec::from_iter(params.snapshot()?.iter().map(|(name, own)| (name.to_owned(), own.clone())));
        for (name, problem) in [
            ("h.0.attn.bias", "h.0.attn.bias is not in the model"),
            ("pool.attn.bias", "pool.attn.bias is not in the model"),
            (
                "transformer.wpe.weight",
                "transformer.wpe.weight and wpe.weight would both be called wpe.weight",
            ),
        ] {
            let stored = [&own[..], &[(name.to_owned(), halves.clone())]].concat();
            assert_fails(gpt.load(&read(&file(&stored)?)?), &[problem]);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs GPT-2's published model.safetensors, named by HOTLOOP_GPT2"]
fn the_published_gpt2_gives_the_logits_and_loss_of_transformers() {
    on_cpu(|_| {
        let fixture = Fixture::parse(include_str!("../fixtures/gpt2.json"));
        let weights = Weights::read(std::env::var("HOTLOOP_GPT2")?)?;
        let gpt = Gpt::new(Params::new(Precision::F32), GptConfig::GPT2.with_vocabulary_of(&weights)?)?;
        gpt.load(&weights)?;
        let tokens = fixture.tensor("tokens", DType::I64)?;
        let logits = gpt.forward(&tokens.slice(1, ..tokens.len() - 1)?)?;
        for (name, found) in [
            ("logits.every_1009", logits.slice_by(2, .., 1009)?),
            ("loss", logits.cross_entropy(&tokens.slice(1, 1..)?)?),
        ] {
            let error = fixture.relative_error(name, &found)?;
            println!("{name}: relative error {error:.1e}");
            assert!(error < 1e-3, "{name}: {error}");
        }
        Ok(())
    });
}

#[test]
fn shards_are_read_by_their_index_or_their_folder() {
    on_cpu(|_| {
        let folder = tempfile::tempdir()?;
        let at = |name| folder.path().join(name);
        let shard = |name, own: &str, value| -> crate::support::Outcome {
            Ok(std::fs::write(at(name), file(&[(own.to_owned(), Tensor::full([2], value, DType::F16)?)])?)?)
        };
        assert_fails(Weights::read(folder.path()), &["neither model.safetensors nor"]);
        let index = json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}});
        std::fs::write(at("model.safetensors.index.json"), format!("\u{FEFF}{index}\r\n"))?;
        shard("1.safetensors", "a", 1)?;
        assert_fails(Weights::read(folder.path()), &["2.safetensors: No such file"]);
        for (own, reason) in [("a", "a is in both"), ("c", "b is missing, though the index places it here")] {
            shard("2.safetensors", own, 2)?;
            assert_fails(Weights::read(folder.path()), &[reason]);
        }
        shard("2.safetensors", "b", 2)?;
        for path in [at("model.safetensors.index.json"), folder.path().to_owned()] {
            let (weights, files) = (Weights::read(&path)?, WeightFiles::open(&path)?);
            assert_eq!(Vec::from_iter(files.names()), ["a", "b"]);
            assert_values(weights.get("a").unwrap(), &[1.0; 2]);
            assert_values(weights.get("b").unwrap(), &[2.0; 2]);
            assert_values(&files.read("b")?, &[2.0; 2]);
        }
        std::fs::write(at("config.json"), "{}")?;
        assert_fails(Weights::read(at("config.json")), &["not an index of weights"]);

        WeightFiles::write(at("own"), DType::F32, &[("a".into(), vec![2])], |_, shape| {
            Tensor::ones(shape, DType::F32)
        })?;
        let mut bytes = std::fs::read(at("own"))?;
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(at("own"), bytes)?;
        assert_fails(WeightFiles::open(at("own")), &["checksum is wrong"]);
        Ok(())
    });
}

#[test]
fn a_file_that_is_not_weights_is_named_for_what_it_is() {
    for (bytes, kind) in [
        (&b"version https://git-lfs.github.com/spec/v1\n"[..], "a Git LFS pointer; run `git lfs pull`"),
        (b"<!DOCTYPE html>\n<html></html>", "an HTML page"),
        (b"{\"error\": \"Invalid credentials\"}", "JSON"),
        (b"Entry not found", "text"),
        (b"GGUF\x03\0\0\0\x01\0\0\0", "a GGUF file"),
    ] {
        assert_fails(read(bytes), &[&format!("not a safetensors file: it is {kind}")]);
    }
}

#[test]
fn fp8_weights_keep_their_values() {
    for (dtype, expected) in [
        ("F8_E4M3", [1.5, -448.0, 1.0 / 512.0, 256.0, f32::NAN]),
        ("F8_E5M2", [1.0, f32::NAN, 1.0 / 65536.0, 32768.0, f32::NAN]),
    ] {
        let header = json!({"w": {"dtype": dtype, "shape": [5], "data_offsets": [0, 5]}}).to_string();
        let bytes =
            [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0x3C, 0xFE, 0x01, 0x78, 0x7F]]
                .concat();
        let found = read(&bytes).unwrap().get("w").unwrap().to_vec::<f32>().unwrap();
        assert_eq!(format!("{found:?}"), format!("{expected:?}"));
    }
}

#[test]
fn a_load_can_leave_out_a_new_head() {
    on_cpu(|_| {
        let params = Params::new(Precision::F32);
        let [body, head] =
            [Linear::without_bias(params.at("header"), 1, 2)?, Linear::new(params.at("head"), 2, 3)?];
        let (ones, before) = (Tensor::ones([2, 1], DType::F32)?, head.weight().master()?.to_vec::<f32>()?);
        let stored = weights(&[("header.weight", &ones), ("head.weight", &ones), ("head.scale", &ones)])?;
        assert_fails(params.load(&stored), &["head.weight has shape"]);
        assert_fails(params.load_except(&stored, &["haed"]), &["nothing at \"haed\""]);
        params.load_except(&stored, &["head"])?;
        assert_values(&body.weight().master()?, &[1.0; 2]);
        assert_eq!(head.weight().master()?.to_vec::<f32>()?, before);
        Ok(())
    });
}
