//! The LSTM in each of its forms, and reductions over sequences of different lengths.

use hotloop::{DType, Device, Result, Step, Tensor, no_grad};
use hotloop_math::recurrent::{Weights, lstm, lstm_in_basic_operations};

use crate::support::assert_fails;
use crate::support::check::{assert_close, assert_values};
use crate::support::reference::Array;

#[derive(Clone, Copy)]
enum Form {
    Fused,
    Basic,
}

type Function = fn(&Tensor, &[Weights], Option<[&Tensor; 2]>, Option<&Tensor>) -> Result<[Tensor; 3]>;

impl Form {
    fn function(self) -> Function {
        match self {
            Form::Fused => lstm,
            Form::Basic => lstm_in_basic_operations,
        }
    }
}

/// Keeps the gates away from saturation, where a gradient would say little.
const SCALE: f64 = 0.125;

/// An LSTM as a function of three arrays, with its output and last states joined into one vector.
///
/// `state` is `[2, layers, batch, hidden]`. `weights` is `[layers, 4 hidden, columns]`, and a row holds the two
/// biases, the recurrent weights and then the input's.
trait Recurrent: Sized {
    fn lstm(&self, form: Form, weights: &Self, state: &Self, lengths: Option<&Self>) -> Result<Self>;

    /// Lengths for these sequences: whole, empty, and in between.
    fn lengths(&self) -> Result<Self>;
}

fn lengths_for(shape: &[usize]) -> Array {
    Array::from_fn(&shape[..1], |at| {
        [shape[1], 0].get(at[0]).map_or((at[0] - at[0] / 2) % (shape[1] + 1), |&len| len) as f64
    })
}

impl Recurrent for Tensor {
    fn lstm(&self, form: Form, weights: &Tensor, state: &Tensor, lengths: Option<&Tensor>) -> Result<Tensor> {
        let ([_, layers, _, hidden], weights) = (state.dims()?, weights.mul(SCALE)?);
        let layer = |index: usize| {
            let (own, width) = (weights.index(0, index)?, if index == 0 { self.size(2)? } else { hidden });
            let w_ih = own.slice(1, 2 + hidden..2 + hidden + width)?;
            Ok([w_ih, own.slice(1, 2..2 + hidden)?, own.index(1, 0)?, own.index(1, 1)?])
        };
        let layers = (0..layers).map(layer).collect::<Result<Vec<_>>>()?;
        let [output, h, c] =
            form.function()(self, &layers, Some([&state.index(0, 0)?, &state.index(0, 1)?]), lengths)?;
        Tensor::concat(&[output.flatten(0)?, h.flatten(0)?, c.flatten(0)?], 0)
    }

    fn lengths(&self) -> Result<Tensor> {
        lengths_for(self.shape()).tensor(DType::I32)
    }
}

impl Recurrent for Array {
    fn lstm(&self, _: Form, weights: &Array, state: &Array, lengths: Option<&Array>) -> Result<Array> {
        let (&[batch, steps, width], &[_, layers, _, hidden]) = (self.shape(), state.shape()) else {
            panic!("the shapes have the wrong ranks")
        };
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let (mut output, mut state) = (vec![0.0; batch * steps * hidden], state.values.clone());
        let (hiddens, cells) = state.split_at_mut(layers * batch * hidden);
        for sequence in 0..batch {
            for step in 0..lengths.map_or(steps, |lengths| lengths.values[sequence] as usize) {
                let position = sequence * steps + step;
                let mut x = self.values[position * width..][..width].to_vec();
                for layer in 0..layers {
                    let at = (layer * batch + sequence) * hidden;
                    let row = [&[1.0, 1.0], &hiddens[at..at + hidden], &x[..]].concat();
                    for unit in 0..hidden {
                        let [i, f, g, o] = [0, 1, 2, 3].map(|gate| {
                            let own =
                                &weights.values[((layer * 4 + gate) * hidden + unit) * weights.shape()[2]..];
                            SCALE * row.iter().zip(own).map(|(x, weight)| x * weight).sum::<f64>()
                        });
                        cells[at + unit] = sigmoid(f) * cells[at + unit] + sigmoid(i) * g.tanh();
                        hiddens[at + unit] = sigmoid(o) * cells[at + unit].tanh();
                    }
                    x = hiddens[at..at + hidden].to_vec();
                }
                output[position * hidden..][..hidden].copy_from_slice(&x);
            }
        }
        output.extend(state);
        Ok(Array::new([output.len()], output))
    }

    fn lengths(&self) -> Result<Array> {
        Ok(lengths_for(self.shape()))
    }
}

impl Array {
    fn over_lengths(&self, lengths: &Array, reduce: fn(&[f64]) -> f64) -> Result<Array> {
        Ok(Array::from_fn(&[&self.shape()[..1], &self.shape()[2..]].concat(), |index| {
            let at = |step| self.at(&[&[index[0], step], &index[1..]].concat());
            let values = Vec::from_iter((0..lengths.values[index[0]] as usize).map(at));
            if values.is_empty() { 0.0 } else { reduce(&values) }
        }))
    }

    fn sequence_max(&self, lengths: &Array) -> Result<Array> {
        self.over_lengths(lengths, |values| values.iter().copied().fold(f64::NEG_INFINITY, f64::max))
    }

    fn sequence_mean(&self, lengths: &Array) -> Result<Array> {
        self.over_lengths(lengths, |values| values.iter().sum::<f64>() / values.len() as f64)
    }
}

// On a GPU with clusters, 16-bit types with a multiple of 8 units take Hotloop's kernels. cuDNN takes the rest, with
// another algorithm above 128 units.
check_op!(
    lstm_fused,
    [
        ([3, 4, 5], [3, 28, 16], [2, 3, 3, 7]),
        ([1, 1, 1], [1, 4, 4], [2, 1, 1, 1]),
        ([23, 5, 16], [2, 160, 82], [2, 2, 23, 40]),
        ([2, 3, 8], [1, 544, 146], [2, 1, 2, 136]),
        ([2, 3, 8], [1, 528, 142], [2, 1, 2, 132]),
        ([0, 2, 3], [1, 8, 7], [2, 1, 0, 2]),
        ([2, 0, 3], [1, 8, 7], [2, 1, 2, 2]),
    ],
    |x, weights, state| x.lstm(Form::Fused, weights, state, None)
);
check_op!(
    lstm_with_lengths,
    [
        ([5, 4, 3], [2, 28, 16], [2, 2, 5, 7]),
        ([8, 6, 8], [1, 64, 26], [2, 1, 8, 16]),
        ([4, 3, 8], [1, 544, 146], [2, 1, 4, 136]),
        ([2, 0, 3], [1, 8, 7], [2, 1, 2, 2])
    ],
    |x, weights, state| x.lstm(Form::Fused, weights, state, Some(&x.lengths()?))
);
check_op!(lstm_basic, [([3, 3, 5], [2, 12, 10], [2, 2, 3, 3])], |x, weights, state| x.lstm(
    Form::Basic,
    weights,
    state,
    None
));
check_op!(lstm_basic_with_lengths, [([4, 3, 2], [2, 12, 8], [2, 2, 4, 3])], |x, weights, state| x.lstm(
    Form::Basic,
    weights,
    state,
    Some(&x.lengths()?)
));
check_op!(sequence_max, [[5, 4, 3], [300, 2], [3, 0, 2], [0, 2, 2]], |x| x.sequence_max(&x.lengths()?));
check_op!(sequence_mean, [[5, 4, 3, 2], [300, 2], [3, 0, 2], [0, 2, 2]], |x| x.sequence_mean(&x.lengths()?));

/// Steps, batch, width and type: the smallest cluster, a padded one, full ones, and matrices that outgrow the registers.
const CLUSTERS: [(usize, usize, usize, DType); 6] = [
    (1, 3, 8, DType::Bf16),
    (2, 8, 168, DType::F16),
    (37, 21, 256, DType::Bf16),
    (5, 300, 256, DType::F16),
    (6, 9, 328, DType::F16),
    (9, 17, 512, DType::Bf16),
];

/// A CPU has one kernel for all widths.
fn clusters(device: Device) -> &'static [(usize, usize, usize, DType)] {
    if device.is_cuda() { &CLUSTERS } else { &CLUSTERS[..2] }
}

/// One layer's input, four weights and two states; then what its three results are multiplied by in a loss.
fn one_layer(steps: usize, batch: usize, hidden: usize, dtype: DType) -> Result<[Tensor; 10]> {
    let (gates, state, sequences) = (4 * hidden, [1, batch, hidden], [batch, steps, hidden]);
    let shapes: [&[usize]; 10] = [
        &[batch, steps, 8],
        &[gates, 8],
        &[gates, hidden],
        &[gates],
        &[gates],
        &state,
        &state,
        &sequences,
        &state,
        &state,
    ];
    let deviation = |index| if index == 2 { (hidden as f64).powf(-0.5) } else { 0.5 };
    let draw = |index: usize| Tensor::normal(shapes[index], 0.0, deviation(index))?.cast(dtype);
    Ok((0..10).map(draw).collect::<Result<Vec<_>>>()?.try_into().unwrap())
}

/// The layer's three results, and the gradients of its seven operands.
fn both_passes(form: Form, tensors: [&Tensor; 10]) -> Result<Vec<Tensor>> {
    let operands = tensors[..7].iter().map(|tensor| tensor.tracked()).collect::<Result<Vec<_>>>()?;
    let mut results = forward(form, &operands)?.to_vec();
    let term = |index: usize| results[index].mul(tensors[7 + index])?.sum();
    let gradients = term(0)?.add(term(1)?)?.add(term(2)?)?.backward()?;
    for operand in &operands {
        results.push(gradients.of(operand)?.clone());
    }
    Ok(results)
}

fn forward(form: Form, operands: &[Tensor]) -> Result<[Tensor; 3]> {
    let weights = std::array::from_fn(|index| operands[1 + index].clone());
    form.function()(&operands[0], &[weights], Some([&operands[5], &operands[6]]), None)
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_each_shape_of_cluster() {
    crate::support::on_cpu(|_| {
        for (.., hidden, dtype) in CLUSTERS {
            let tensors = one_layer(1, 1, hidden, dtype)?;
            Step::new(|tensors| both_passes(Form::Fused, tensors)).compile_for(tensors.each_ref(), 90)?;
        }
        Ok(())
    });
}

on_each_device! {
    fn every_element_of_a_16_bit_lstm_agrees_with_basic_operations(device) {
        for &(steps, batch, hidden, dtype) in clusters(device) {
            let narrow = one_layer(steps, batch, hidden, dtype)?;
            let wide = narrow.each_ref().map(|tensor| tensor.cast(DType::F32).unwrap());
            let found = both_passes(Form::Fused, narrow.each_ref())?;
            for (index, (found, expected)) in found.iter().zip(both_passes(Form::Basic, wide.each_ref())?).enumerate() {
                let context = format!("result {index} of {steps} x {batch} x {hidden} in {dtype}");
                let tolerance = if dtype == DType::Bf16 { 3e-2 } else { 5e-3 };
                assert_close(&Array::of(found)?.values, &Array::of(&expected)?.values, tolerance, &context);
            }
        }
    }

    fn a_16_bit_lstm_repeats_bit_for_bit_with_and_without_gradients(device) {
        let bytes = |tensors: &[Tensor]| tensors.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>>>();
        for &(steps, batch, hidden, dtype) in clusters(device) {
            let tensors = one_layer(steps.min(6), batch.min(9), hidden, dtype)?;
            let first = bytes(&both_passes(Form::Fused, tensors.each_ref())?)?;
            assert!(first == bytes(&both_passes(Form::Fused, tensors.each_ref())?)?, "{hidden} units");
            let _untracked = no_grad();
            assert!(first[..3] == bytes(&forward(Form::Fused, &tensors)?)?, "{hidden} units");
        }
    }

    fn padding_reaches_no_reduction_or_gradient(_) {
        let x = Tensor::from_slice(&[-3.0, -1.0, f32::NAN, f32::INFINITY, f32::NAN, 7.0], [2, 3])?.tracked()?;
        let lengths = Tensor::from_slice(&[2u8, 0], [2])?;
        let (max, mean) = (x.sequence_max(&lengths)?, x.sequence_mean(&lengths)?);
        assert_values(&max, &[-1.0, 0.0]);
        assert_values(&mean, &[-2.0, 0.0]);
        assert_values(max.add(&mean)?.sum()?.backward()?.of(&x)?, &[0.5, 1.5, 0.0, 0.0, 0.0, 0.0]);
    }

    fn a_bad_length_is_named(_) {
        let (x, lengths) = (Tensor::ones([3, 4], DType::F32)?, |values: &[i64]| Tensor::from_slice(values, [values.len()]));
        assert_fails(x.sequence_max(&lengths(&[4, 5, 9])?), &["sequence_max: length 5 of sequence 1 is outside 0..=4"]);
        assert_fails(x.sequence_mean(&lengths(&[0, 1, -1])?), &["sequence_mean: length -1 of sequence 2"]);
        assert_fails(x.sequence_mean(&lengths(&[1, 1])?), &["[3, 4] do not fit lengths of shape [2]"]);
        assert_fails(x.sequence_max(&Tensor::ones([3], DType::F32)?), &["lengths are integers, not f32"]);
    }
}
