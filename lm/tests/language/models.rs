//! Models and adapters against `transformers` and `peft`, in both directions.

use std::fs;
use std::path::Path;

use hotloop::{AdamW, BaseStorage, DType, Device, Params, Precision, Result, Step, Tensor, Weights, Worker};
use hotloop_lm::{Folder, LoraConfig, Model, ModelBuilder, Sampler, Sampling, merge};
use tempfile::tempdir;

use crate::support::{Outcome, assert_close, built, fixture, python, tiny, with_warnings};

fn loss_of(model: &Model, tokens: &Tensor) -> Result<Tensor> {
    model.loss(&tokens.slice(1, ..tokens.size(1)? - 1)?, &tokens.slice(1, 1..)?, None)
}

/// Compares the logits, the loss, each gradient and greedy text with the file `expected`.
fn assert_agrees(model: ModelBuilder, expected: &Path) -> Outcome {
    let (place, stored, _evaluating) = (expected.display(), Weights::read(expected)?, hotloop::eval_mode());
    let ((model, params), warnings) = with_warnings(|| built(model))?;
    assert!(!warnings.contains("no use"), "{warnings}");
    let expected = |name: &str| stored.get(name).unwrap_or_else(|| panic!("{place} has no {name}"));
    let tokens = expected("tokens").to_device(Worker::device())?;
    assert_close(&model.logits(&tokens, None)?, expected("logits"), 1e-4, &format!("{place}: logits"));

    let mut step = Step::new(|[tokens]| {
        let (loss, all) = (loss_of(&model, tokens)?, params.all());
        let gradients = loss.backward()?;
        Ok(Vec::from_iter(all.iter().map(|param| param.gradient(&gradients).unwrap().clone()).chain([loss])))
    });
    let found = step.run([&tokens])?;
    let names =
        params.all().into_iter().map(|param| format!("gradient/{}", param.name())).chain(["loss".into()]);
    for (name, found) in names.zip(&found) {
        assert_close(found, expected(&name), 1e-4, &format!("{place}: {name}"));
    }
    assert_eq!(
        stored.iter().filter(|(name, _)| name.starts_with("gradient/")).count(),
        found.len() - 1,
        "{place}"
    );

    let rows = |tensor: &Tensor| -> Result<Vec<Vec<u32>>> {
        let row = |row: &[i64]| Vec::from_iter(row.iter().map(|&token| token as u32));
        Ok(tensor.to_vec()?.chunks(tensor.size(1)?).map(row).collect())
    };
    let texts =
        Sampler::new(&model, Sampling::default().max_tokens(12))?.generate(&rows(&tokens.slice(1, ..7)?)?)?;
    assert_eq!(Vec::from_iter(texts.into_iter().map(|own| own.tokens)), rows(expected("greedy"))?, "{place}");
    Ok(())
}

fn assert_case_agrees(case: &Path) -> Outcome {
    let (model, adapter) = (Folder::find(case.join("model"))?, Folder::find(case.join("adapter"))?);
    assert_agrees(Model::open(&model), &case.join("model.expected"))?;
    assert_agrees(Model::open(&model).adapter(&adapter), &case.join("adapter.expected"))
}

fn fixtures_agree(device: Device) -> Outcome {
    let _worker = Worker::on(device).poison(true).bind()?;
    assert_case_agrees(&fixture(""))?;
    let adapted = Model::open(&tiny()).adapter(&Folder::find(fixture("adapter"))?);
    assert_agrees(adapted.clone().recompute(true), &fixture("adapter.expected"))?;
    // The stored weights are bf16, so that loses nothing.
    assert_agrees(adapted.clone().base(BaseStorage::Bf16), &fixture("adapter.expected"))?;
    assert_agrees(adapted.base(BaseStorage::Nf4), &fixture("nf4.expected"))
}

#[test]
fn a_llama_agrees_with_transformers_its_adapter_with_peft_and_nf4_with_bitsandbytes() -> Outcome {
    fixtures_agree(Device::CPU)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_agrees_with_transformers_peft_and_bitsandbytes() -> Outcome {
    fixtures_agree(Device::Cuda(0))
}

#[test]
fn bf16_stays_near_f32() -> Outcome {
    let (expected, params) = (Weights::read(fixture("adapter.expected"))?, Params::new(Precision::Bf16));
    let model = Model::open(&tiny()).adapter(&Folder::find(fixture("adapter"))?).build(&params)?;
    let tokens = expected.get("tokens").unwrap();
    assert_eq!(model.logits(tokens, None)?.dtype(), DType::Bf16);
    assert_close(&loss_of(&model, tokens)?, expected.get("loss").unwrap(), 0.03, "the loss");
    Ok(())
}

/// Trains a little, and saves into `out`. Returns the logits then.
fn train_and_save(model: ModelBuilder, tokens: &Tensor, out: &Path) -> Result<Tensor> {
    let (model, params) = built(model)?;
    let (adamw, before) = (AdamW::new(&params).lr(1e-2), model.logits(tokens, None)?.detach());
    (0..2).try_for_each(|_| adamw.update(loss_of(&model, tokens)?.backward()?))?;
    model.save(out)?;
    let _evaluating = hotloop::eval_mode();
    let after = model.logits(tokens, None)?.detach();
    assert!(after.sub(before)?.abs()?.max()?.item::<f32>()? > 0.01);
    Ok(after)
}

/// Writes each kind of folder into `out`, and the logits of each into `ours.safetensors`.
fn write_all_kinds(case: &Path, out: &Path) -> Outcome<Weights> {
    let (base, adapter) = (Folder::find(case.join("model"))?, Folder::find(case.join("adapter"))?);
    let (expected, ours) = (Weights::read(case.join("adapter.expected"))?, Params::new(Precision::F32));
    let (tokens, open) = (expected.get("tokens").unwrap(), || Model::open(&base));
    let new = open().lora(LoraConfig::new(2).alpha(2.5).dropout(0.1));
    for (name, model) in [("tuned", open()), ("new", new), ("continued", open().adapter(&adapter))] {
        let logits = train_and_save(model, tokens, &out.join(name))?;
        ours.buffer(name, || Ok(logits))?;
    }
    merge(&base, &adapter, out.join("merged"), DType::F32)?;
    ours.buffer("merged", || Ok(expected.get("logits").unwrap().clone()))?;
    ours.save(out.join("ours.safetensors"))?;
    Ok(ours.snapshot()?)
}

#[test]
fn saved_and_merged_folders_load_again_with_the_same_logits() -> Outcome {
    let (out, expected) = (tempdir()?, Weights::read(fixture("model.expected"))?);
    for (name, logits) in write_all_kinds(&fixture(""), out.path())?.iter() {
        let (folder, _evaluating) = (Folder::find(out.path().join(name))?, hotloop::eval_mode());
        let is_whole = matches!(name, "tuned" | "merged");
        let model = if is_whole { Model::open(&folder) } else { Model::open(&tiny()).adapter(&folder) };
        assert_close(&built(model)?.0.logits(expected.get("tokens").unwrap(), None)?, logits, 1e-4, name);
        assert_eq!(folder.path().join("tokenizer.json").exists(), is_whole);
    }
    Ok(())
}

#[test]
fn the_sample_of_a_saved_adapter_opens() -> Outcome {
    // It is the fixture of `peft`, as Hotloop saved it again.
    assert_agrees(
        Model::open(&tiny()).adapter(&Folder::find(fixture("adapter-1"))?),
        &fixture("adapter.expected"),
    )
}

#[test]
#[ignore = "needs a Python with torch, transformers and peft, named by HOTLOOP_PYTHON"]
fn python_agrees_on_each_architecture_and_loads_what_we_save() -> Outcome {
    let folder = tempdir()?;
    python("architectures", folder.path())?;
    let cases = folder.path().read_dir()?.map(|entry| Ok(entry?.path())).collect::<Outcome<Vec<_>>>()?;
    assert_eq!(cases.len(), 12);
    for case in cases {
        assert!(case.join("model/model.safetensors.index.json").exists());
        assert_case_agrees(&case)?;
        write_all_kinds(&case, &case)?;
        fs::copy(case.join("published.json"), case.join("model/config.json"))?;
        assert_case_agrees(&case)?;
    }
    python("loads", folder.path())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_an_update_over_nf4_and_a_draw() -> Outcome {
    let params = Params::new(Precision::Bf16);
    let model = Model::open(&tiny()).lora(LoraConfig::new(8)).base(BaseStorage::Nf4).build(&params)?;
    let (adamw, sampling) = (AdamW::new(&params), Sampling::default().temperature(0.7).top_k(5).top_p(0.9));
    let mut step = Step::new(|[tokens, positions]| {
        adamw.update(model.loss(tokens, tokens, Some(positions))?.backward()?)?;
        sampling.choose(&model.logits(tokens, Some(positions))?.index(1, 0)?)
    });
    let ids = Tensor::arange(64, DType::I32)?.unsqueeze(0)?;
    Ok(step.compile_for([&ids, &ids], 90)?)
}
