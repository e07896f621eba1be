//! Weights that are stored as fp8 codes, with their scales beside them.

use hotloop::{DType, Result, Tensor};
use serde_json::Value;

use crate::json::Settings;

pub const KEY: &str = "quantization_config";

/// What the name of a matrix's scales has after the matrix's own. Each of them multiplies the codes.
pub const SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];

/// How the scales of a model with fp8 weights are laid out.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Scales {
    /// The rows and columns that share one, unless those are a row or the whole matrix.
    block: Option<[usize; 2]>,
}

impl Fp8Scales {
    /// None for weights that are not quantized, and an error for any other quantization.
    pub fn read(settings: &Settings) -> Result<Option<Fp8Scales>> {
        if !settings.is_set(KEY) {
            return Ok(None);
        }
        let own = &settings.values[KEY];
        let groups = own["config_groups"].as_object().into_iter().flat_map(|all| all.values());
        let weights = Vec::from_iter(groups.map(|group| &group["weights"]));
        let is_fp8 = |group: &&Value| group["type"] == "float" && group["num_bits"] == 8;
        let block = match own["quant_method"].as_str() {
            Some("fp8" | "fbgemm_fp8") => &own["weight_block_size"],
            Some("compressed-tensors")
                if !weights.is_empty()
                    && weights.iter().all(|group| is_fp8(group) && group == &weights[0]) =>
            {
                &weights[0]["block_structure"]
            }
            _ => return Err(settings.unsupported(KEY, "; it reads fp8 weights, and no other quantization")),
        };
        let block = serde_json::from_value::<Option<[usize; 2]>>(block.clone()).ok();
        let block = block.filter(|own| own.is_none_or(|sides| !sides.contains(&0)));
        Ok(Some(Fp8Scales {
            block: block.ok_or_else(|| settings.wrong(KEY, "a block has two sides above 0"))?,
        }))
    }

    /// Whether the tensor is a scale: of a matrix, or of activations, which Hotloop finds for itself.
    pub fn is_scale(name: &str) -> bool {
        let of_activations = [".input_scale", ".input_scale_ub", ".k_scale", ".v_scale"];
        let of_matrix =
            |suffix: &&str| name.strip_suffix(suffix).is_some_and(|rest| rest.ends_with(".weight"));
        SUFFIXES.iter().any(of_matrix) || of_activations.iter().any(|end| name.ends_with(end))
    }

    /// The f32 weights; none if the `scales` do not fit the `codes`' values.
    pub fn apply(self, codes: &Tensor, scales: &Tensor) -> Result<Option<Tensor>> {
        let (&[rows, columns], mut scales) = (codes.shape(), scales.cast(DType::F32)?) else {
            return Ok(None);
        };
        match (scales.shape(), self.block) {
            (&[down, across], Some([height, width]))
                if [down, across] == [rows.div_ceil(height), columns.div_ceil(width)] =>
            {
                let [height, width] = [height.min(rows), width.min(columns)];
                let each =
                    scales.reshape([down, 1, across, 1])?.broadcast_to([down, height, across, width])?;
                scales =
                    each.reshape([down * height, across * width])?.slice(0, ..rows)?.slice(1, ..columns)?;
            }
            ([] | [1] | [1, 1], _) => {}
            (&[down, 1], None) if down == rows => {}
            _ => return Ok(None),
        }
        codes.cast(DType::F32)?.mul(scales).map(Some)
    }
}
