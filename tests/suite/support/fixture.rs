//! PyTorch's results, as the scripts in `tests/fixtures` write them: names to shapes and values.

use hotloop::{DType, Params, Result, Tensor};
use serde_json::Value;

use super::reference::Array;

pub struct Fixture(Value);

impl Fixture {
    pub fn parse(json: &str) -> Fixture {
        Fixture(serde_json::from_str(json).unwrap())
    }

    #[track_caller]
    pub fn array(&self, name: &str) -> Array {
        assert!(self.0[name].is_object(), "the fixture has no {name:?}");
        let numbers = |field: &str| {
            self.0[name][field].as_array().unwrap().iter().map(|number| number.as_f64().unwrap())
        };
        Array::new(Vec::from_iter(numbers("shape").map(|size| size as usize)), numbers("values").collect())
    }

    #[track_caller]
    pub fn tensor(&self, name: &str, dtype: DType) -> Result<Tensor> {
        self.array(name).tensor(dtype)
    }

    /// Gives each parameter the values stored under `prefix` and its name.
    pub fn load(&self, params: &Params, prefix: &str) -> Result<()> {
        params.all().iter().try_for_each(|param| {
            param.assign(&self.tensor(&format!("{prefix}{}", param.name()), DType::F32)?)
        })
    }

    /// The norm of the difference from the stored values, over their norm.
    #[track_caller]
    pub fn relative_error(&self, name: &str, found: &Tensor) -> Result<f64> {
        let expected = self.array(name);
        assert_eq!(found.shape(), expected.shape(), "{name}");
        let norm = |array: &Array| Ok::<_, hotloop::Error>(array.square()?.sum()?.values[0].sqrt());
        Ok(norm(&Array::of(found)?.sub(&expected)?)? / norm(&expected)?)
    }
}
