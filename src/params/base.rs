//! The weights of a base model: never trained, and so stored once, with no f32 master.

use std::collections::HashSet;

use hotloop_hl::Result;
use hotloop_math::collective::checksum;
use hotloop_math::{DType, State, Tensor, checkpoint, fp8};

use super::form::Form;
use super::shards::Shards;
use super::{Entry, Params, nf4};
use crate::parallel::Sharding;

/// How the matrices of a [base](Params::as_base) are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BaseStorage {
    /// In the activations' type.
    #[default]
    Precision,
    /// In bf16, whatever layers compute in.
    Bf16,
    /// As fp8 (E4M3), with one scale for each matrix. In that precision, large matmuls read it as it is.
    Fp8,
    /// As QLoRA's 4-bit NormalFloat (NF4), with an f32 scale for each block of 64: 4.5 bits a weight.
    Nf4,
}

/// The matrix that layers compute with, which each pass unpacks from what is stored.
pub(super) struct Unpacked {
    shape: Vec<usize>,
    dtype: DType,
    storage: BaseStorage,
    /// Of NF4's blocks, or fp8's one. With none, the stored matrix only has another type.
    scales: Option<(State, Option<Shards>)>,
}

impl BaseStorage {
    /// Stores the `matrix` for layers that compute in `dtype`.
    #[track_caller]
    pub(super) fn store(
        self,
        matrix: &Tensor,
        dtype: DType,
        sharding: Sharding,
    ) -> Result<(State, Option<Unpacked>)> {
        let (stored, scales) = match self {
            BaseStorage::Precision => (matrix.cast(dtype)?, None),
            BaseStorage::Bf16 => (matrix.cast(DType::Bf16)?, None),
            BaseStorage::Fp8 => fp8::quantize(matrix).map(|[codes, scale]| (codes, Some(scale)))?,
            BaseStorage::Nf4 => nf4::quantize(matrix).map(|(codes, scales)| (codes, Some(scales)))?,
        };
        let scales = scales.as_ref().map(State::new).transpose()?;
        let scales = scales.map(|whole| Shards::split(whole, sharding, DType::F32)).transpose()?;
        let form = (stored.dtype() != dtype).then(|| Unpacked {
            shape: matrix.shape().to_vec(),
            dtype,
            storage: self,
            scales,
        });
        Ok((State::new(&stored)?, form))
    }
}

impl Form for Unpacked {
    fn name(&self) -> &'static str {
        "unpacked"
    }

    fn derive(&self, stored: &Tensor) -> Result<Tensor> {
        let scales = match &self.scales {
            Some((own, Some(shards))) => shards.sharded.gather_weights(own, DType::F32, true)?,
            Some((whole, None)) => whole.get()?,
            None => return stored.cast(self.dtype),
        };
        match self.storage {
            BaseStorage::Fp8 => fp8::dequantize(stored, &scales)?.cast(self.dtype),
            _ => nf4::dequantize(stored, &scales, &self.shape, self.dtype),
        }
    }

    /// The backward pass unpacks the matrix again, or a step would hold all of them at once.
    fn linear(&self, input: &Tensor, stored: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        checkpoint(|| input.linear(&self.derive(stored)?, bias))
    }
}

impl Params {
    /// The same set. Parameters that are added through the result belong to a base model: they are frozen for good,
    /// and their matrices are stored once, with no f32 master.
    ///
    /// [`all`](Self::all) and [`named`](Self::named) do not list them, so optimizers, snapshots, `save` and `load`
    /// leave them out. A checkpoint holds their hash, and resumes only over the same base.
    ///
    /// ```
    /// use hotloop::{BaseStorage, Linear, Lora, Params, Precision};
    ///
    /// let params = Params::new(Precision::Bf16);
    /// let base = Linear::new(params.as_base(BaseStorage::Nf4).at("up"), 64, 256)?;
    /// let _layer = Lora::new(params.at("up"), base, 8)?;
    /// assert_eq!(format!("{params:?}"), "[up.lora_A.weight [8, 64], up.lora_B.weight [256, 8]]");
    /// # Ok::<(), hotloop::Error>(())
    /// ```
    #[must_use]
    pub fn as_base(&self, storage: BaseStorage) -> Params {
        Params { base: Some(storage), ..self.clone() }
    }

    /// Words that change when the base below this path does; none if there is no base. The values count as rounded
    /// to bf16, so that the precision does not matter.
    pub(crate) fn base_fingerprint(&self) -> Result<Option<String>> {
        let mut seen = HashSet::new();
        let base = self.below(|entry| match entry {
            Entry::Param(param) if param.is_base() => Some(param.clone()),
            _ => None,
        });
        let (mut hash, mut count) = (0, 0);
        for (name, param) in base.into_iter().filter(|(_, param)| seen.insert(param.id())) {
            let rounded = State::new(&param.value()?.cast(DType::Bf16)?.contiguous()?)?;
            let sum = checksum(&rounded)?.item::<i64>()?;
            hash = crc32c::crc32c_append(hash, format!("{} {sum}\n", self.own_name(&name)).as_bytes());
            count += param.shape().iter().product::<usize>();
        }
        Ok((!seen.is_empty()).then(|| format!("{count} weights with the hash {hash:08x}")))
    }
}
