//! Layer norm and RMS norm on the CPU.

use hotloop_hl::Result;

use super::{RowNorm, SMALLEST_VARIANCE};
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, simd, slice, slice_mut, sum};
use crate::{CpuPlan, View};

/// The mean of `row`, its residue, and the factor.
#[inline(always)]
fn statistics(op: RowNorm, row: &[f32]) -> [f32; 3] {
    // Centre first: E[x^2] - E[x]^2 cancels to noise once the mean is large.
    let mean = if op.centred { sum(row, |x| x) / row.len() as f32 } else { 0.0 };
    let variance = sum(row, |x| (x - mean) * (x - mean)) / row.len() as f32;
    let is_in_range = (SMALLEST_VARIANCE..f32::INFINITY).contains(&(variance + op.epsilon));
    if is_in_range && mean * mean / RowNorm::LARGEST_MEAN <= variance {
        return [mean, 0.0, 1.0 / (variance + op.epsilon).sqrt()];
    }
    let (wide, width) = (row.iter().copied().map(f64::from), row.len() as f64);
    let mean = if op.centred { wide.clone().sum::<f64>() / width } else { 0.0 };
    let variance = wide.map(|x| (x - mean) * (x - mean)).sum::<f64>() / width + f64::from(op.epsilon);
    [mean, mean - f64::from(mean as f32), 1.0 / variance.sqrt()].map(|statistic| statistic as f32)
}

pub(super) fn forward(op: RowNorm, input: &View) -> Result<CpuPlan> {
    let (dtype, [rows, width]) = (input.dtype(), input.dims()?);
    Ok(CpuPlan::new(0, move |frame| {
        frame.for_ranges(rows, TASK / width.max(1), |range| {
            let (mut spare, mut out) = (vec![0.0; width], vec![0.0; width]);
            // SAFETY: the rows are inside the views, and each task has its own rows of the outputs.
            simd!(unsafe {
                let [weight, bias] = [1, 2].map(|input| slice::<f32>(frame.inputs[input], width));
                for index in range {
                    let row = Floats::new(dtype, frame.inputs[0]).read(index * width, &mut spare);
                    let [mean, residue, scale] = statistics(op, row);
                    for (((out, x), weight), bias) in out.iter_mut().zip(row).zip(weight).zip(bias) {
                        *out = (x - mean - residue) * scale * weight + bias;
                    }
                    Floats::new(dtype, frame.outputs[0]).write(index * width, &out);
                    for (output, statistic) in frame.outputs[1..].iter().zip([mean, residue, scale]) {
                        slice_mut(output + 4 * index, 1)[0] = statistic;
                    }
                }
            });
        });
        Ok(())
    }))
}

pub(super) fn backward(centred: bool, input: &View) -> Result<CpuPlan> {
    let (dtype, [rows, width]) = (input.dtype(), input.dims()?);
    Ok(CpuPlan::new(0, move |frame| {
        frame.for_ranges(rows, TASK / width, |range| {
            let [mut spare, mut other_spare, mut slopes, mut products] = [(); 4].map(|()| vec![0.0; width]);
            // SAFETY: the rows are inside the views, and each task has its own rows of the output.
            simd!(unsafe {
                let weight = slice::<f32>(frame.inputs[1], width);
                for index in range {
                    let [mean, residue, scale] =
                        [2, 3, 4].map(|input| slice::<f32>(frame.inputs[input], rows)[index]);
                    let row = Floats::new(dtype, frame.inputs[0]).read(index * width, &mut spare);
                    let gradient = Floats::new(dtype, frame.inputs[5]).read(index * width, &mut other_spare);
                    for column in 0..width {
                        slopes[column] = gradient[column] * weight[column];
                        products[column] = slopes[column] * ((row[column] - mean - residue) * scale);
                    }
                    let mean_slope = if centred { sum(&slopes, |x| x) / width as f32 } else { 0.0 };
                    let mean_product = sum(&products, |x| x) / width as f32;
                    for (slope, x) in slopes.iter_mut().zip(row) {
                        *slope = (*slope - mean_slope - (x - mean - residue) * scale * mean_product) * scale;
                    }
                    Floats::new(dtype, frame.outputs[0]).write(index * width, &slopes);
                }
            });
        });
        Ok(())
    }))
}
