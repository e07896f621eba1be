//! What the tests share.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotloop::{DType, Params, Precision, Result, Tensor};
use hotloop_lm::{Folder, Model, ModelBuilder};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

#[path = "../../../tests/suite/support/child.rs"]
#[allow(dead_code)]
pub mod child;
#[path = "../../../tests/suite/support/growth.rs"]
#[cfg(target_env = "gnu")]
pub mod growth;
#[path = "../../../tests/suite/support/warnings.rs"]
mod warnings;
pub use warnings::with_warnings;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn fixture(name: &str) -> PathBuf {
    std::path::absolute(Path::new("tests/fixtures").join(name)).unwrap()
}

/// The tiny Llama 3 that `transformers` saved.
pub fn tiny() -> Folder {
    Folder::find(fixture("model")).unwrap()
}

pub fn built(model: ModelBuilder) -> Result<(Model, Params)> {
    let params = Params::new(Precision::F32);
    Ok((model.build(&params)?, params))
}

/// A copy of a fixture's folder, in which the JSON `file` has these further `keys`.
pub fn edited(folder: &str, file: &str, keys: Value) -> Outcome<(TempDir, Folder)> {
    let copy = tempdir()?;
    for entry in fixture(folder).read_dir()? {
        let entry = entry?;
        fs::copy(entry.path(), copy.path().join(entry.file_name()))?;
    }
    let mut json: serde_json::Map<String, Value> =
        serde_json::from_slice(&fs::read(copy.path().join(file))?)?;
    json.extend(keys.as_object().cloned().unwrap_or_default());
    fs::write(copy.path().join(file), Value::from(json).to_string())?;
    let found = Folder::find(copy.path())?;
    Ok((copy, found))
}

/// Runs a command of `reference.py` on `folder`.
pub fn python(command: &str, folder: &Path) -> Outcome {
    let python = std::env::var("HOTLOOP_PYTHON").map_err(|_| "HOTLOOP_PYTHON is not set")?;
    let output = Command::new(python).arg(fixture("../reference.py")).arg(command).arg(folder).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Each element may be off by `tolerance` times the largest expected one, and by no more than `tolerance` itself.
#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f32, what: &str) {
    assert_eq!(found.shape(), expected.shape(), "{what}");
    let [found, expected] =
        [found, expected].map(|own| own.cast(DType::F32).unwrap().to_vec::<f32>().unwrap());
    // Some gradients are 0 but for rounding.
    let limit = tolerance * expected.iter().fold(0.01f32, |most, own| most.max(own.abs())).min(1.0);
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        assert!((found - expected).abs() <= limit, "{what}: element {index} is {found}, not {expected}");
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{parts:?} are not all in: {error}");
}
