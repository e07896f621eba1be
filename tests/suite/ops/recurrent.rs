//! LSTMs and GRUs in each of their forms, and reductions over sequences of different lengths.

use hotloop::{DType, Device, Result, Step, Tensor, no_grad};
use hotloop_math::recurrent::{Cell, Recurrent};

use crate::support::assert_fails;
use crate::support::check::{assert_close, assert_values};
use crate::support::reference::Array;

const LSTM: Recurrent = Recurrent { cell: Cell::Lstm, directions: 1, is_fused: true };
const GRU: Recurrent = Recurrent { cell: Cell::Gru, ..LSTM };

fn both_ways(kind: Recurrent) -> Recurrent {
    Recurrent { directions: 2, ..kind }
}

fn basic(kind: Recurrent) -> Recurrent {
    Recurrent { is_fused: false, ..kind }
}

/// Keeps the gates away from saturation, where a gradient would say little.
const SCALE: f64 = 0.125;

/// A stack as a function of three arrays, with its output and last states joined into one vector.
///
/// `state` is `[parts, layers directions, batch, hidden]`, with the cell as an LSTM's second part. `weights` is
/// `[layers directions, gates hidden, columns]`, and a row holds the two biases, the recurrent weights and then the input's.
trait Sequences: Sized {
    fn through(&self, kind: Recurrent, weights: &Self, state: &Self, has_lengths: bool) -> Result<Self>;

    /// Lengths for these sequences: whole, empty, and in between.
    fn lengths(&self) -> Result<Self>;
}

fn lengths_for(shape: &[usize]) -> Array {
    Array::from_fn(&shape[..1], |at| {
        [shape[1], 0].get(at[0]).map_or((at[0] - at[0] / 2) % (shape[1] + 1), |&len| len) as f64
    })
}

impl Sequences for Tensor {
    fn through(
        &self,
        kind: Recurrent,
        weights: &Tensor,
        state: &Tensor,
        has_lengths: bool,
    ) -> Result<Tensor> {
        let ([parts, sets, _, hidden], weights) = (state.dims()?, weights.mul(SCALE)?);
        let set = |index: usize| {
            let width = if index < kind.directions { self.size(2)? } else { kind.directions * hidden };
            let own = weights.index(0, index)?;
            let w_ih = own.slice(1, 2 + hidden..2 + hidden + width)?;
            Ok([w_ih, own.slice(1, 2..2 + hidden)?, own.index(1, 0)?, own.index(1, 1)?])
        };
        let sets = (0..sets).map(set).collect::<Result<Vec<_>>>()?;
        let (state, lengths) = ([&state.index(0, 0)?, &state.index(0, parts - 1)?], self.lengths()?);
        let results = kind.forward(self, &sets, Some(state), has_lengths.then_some(&lengths))?;
        Tensor::concat(&results[..=parts].iter().map(|part| part.flatten(0)).collect::<Result<Vec<_>>>()?, 0)
    }

    fn lengths(&self) -> Result<Tensor> {
        lengths_for(self.shape()).tensor(DType::I32)
    }
}

/// One step of one sequence. `rows` are the weights of its layer and direction.
fn step(kind: Cell, rows: &[&[f64]], x: &[f64], h: &mut [f64], c: &mut [f64]) {
    let (hidden, before) = (h.len(), h.to_vec());
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    for unit in 0..hidden {
        let row = |gate: usize| rows[gate * hidden + unit];
        let input = |gate: usize| SCALE * (row(gate)[0] + dot(&row(gate)[2 + hidden..], x));
        let recurrent = |gate: usize| SCALE * (row(gate)[1] + dot(&row(gate)[2..], &before));
        let gate = |gate: usize| sigmoid(input(gate) + recurrent(gate));
        h[unit] = if kind == Cell::Lstm {
            c[unit] = gate(1) * c[unit] + gate(0) * (input(2) + recurrent(2)).tanh();
            gate(3) * c[unit].tanh()
        } else {
            (1.0 - gate(1)) * (input(2) + gate(0) * recurrent(2)).tanh() + gate(1) * before[unit]
        };
    }
}

impl Sequences for Array {
    fn through(&self, kind: Recurrent, weights: &Array, state: &Array, has_lengths: bool) -> Result<Array> {
        let (&[batch, steps, width], &[_, sets, _, hidden]) = (self.shape(), state.shape()) else {
            panic!("the shapes have the wrong ranks")
        };
        let (mut output, mut state) = (Vec::new(), state.values.clone());
        let (hiddens, cells) = state.split_at_mut(sets * batch * hidden);
        let rows = Vec::from_iter(weights.values.chunks(weights.shape()[2]));
        for sequence in 0..batch {
            let len = if has_lengths { self.lengths()?.values[sequence] as usize } else { steps };
            let inputs = self.values[sequence * steps * width..].chunks(width).take(len);
            let mut values = Vec::from_iter(inputs.map(<[f64]>::to_vec));
            for first in (0..sets).step_by(kind.directions) {
                let mut next = vec![Vec::new(); len];
                for set in first..first + kind.directions {
                    let (at, rows) = ((set * batch + sequence) * hidden, &rows[set * weights.shape()[1]..]);
                    for time in (0..len).map(|turn| if set == first { turn } else { len - 1 - turn }) {
                        let (h, c) = (&mut hiddens[at..at + hidden], cells.get_mut(at..).unwrap_or_default());
                        step(kind.cell, rows, &values[time], h, c);
                        next[time].extend_from_slice(h);
                    }
                }
                values = next;
            }
            values.resize(steps, vec![0.0; kind.directions * hidden]);
            output.extend(values.concat());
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
    |x, weights, state| x.through(LSTM, weights, state, false)
);
check_op!(
    lstm_with_lengths,
    [
        ([5, 4, 3], [2, 28, 16], [2, 2, 5, 7]),
        ([8, 6, 8], [1, 64, 26], [2, 1, 8, 16]),
        ([4, 3, 8], [1, 544, 146], [2, 1, 4, 136]),
        ([2, 0, 3], [1, 8, 7], [2, 1, 2, 2])
    ],
    |x, weights, state| x.through(LSTM, weights, state, true)
);
check_op!(
    gru_fused,
    [
        ([3, 4, 5], [3, 21, 16], [1, 3, 3, 7]),
        ([1, 1, 1], [1, 3, 4], [1, 1, 1, 1]),
        ([23, 5, 16], [2, 120, 82], [1, 2, 23, 40]),
        ([2, 3, 8], [1, 396, 142], [1, 1, 2, 132]),
        ([0, 2, 3], [1, 6, 7], [1, 1, 0, 2]),
        ([2, 0, 3], [1, 6, 7], [1, 1, 2, 2]),
    ],
    |x, weights, state| x.through(GRU, weights, state, false)
);
check_op!(
    lstm_both_ways,
    [([3, 4, 5], [4, 12, 11], [2, 4, 3, 3]), ([9, 5, 8], [2, 64, 26], [2, 2, 9, 16])],
    |x, weights, state| x.through(both_ways(LSTM), weights, state, false)
);
check_op!(
    lstm_both_ways_with_lengths,
    [([5, 4, 5], [4, 12, 11], [2, 4, 5, 3]), ([11, 6, 8], [4, 32, 26], [2, 4, 11, 8])],
    |x, weights, state| x.through(both_ways(LSTM), weights, state, true)
);
check_op!(
    gru_both_ways_with_lengths,
    [
        ([5, 4, 5], [4, 9, 11], [1, 4, 5, 3]),
        ([11, 6, 8], [4, 24, 26], [1, 4, 11, 8]),
        ([2, 0, 3], [2, 6, 7], [1, 2, 2, 2])
    ],
    |x, weights, state| x.through(both_ways(GRU), weights, state, true)
);
check_op!(lstm_basic, [([3, 3, 5], [2, 12, 10], [2, 2, 3, 3])], |x, weights, state| x.through(
    basic(LSTM),
    weights,
    state,
    false
));
check_op!(
    lstm_basic_both_ways_with_lengths,
    [([4, 3, 2], [4, 12, 11], [2, 4, 4, 3])],
    |x, weights, state| x.through(basic(both_ways(LSTM)), weights, state, true)
);
check_op!(gru_basic_both_ways_with_lengths, [([4, 3, 2], [4, 9, 11], [1, 4, 4, 3])], |x, weights, state| x
    .through(basic(both_ways(GRU)), weights, state, true));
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

/// One layer, and whether it has lengths.
#[derive(Clone, Copy, Debug)]
struct Layer(Recurrent, bool);

/// Each cell at each size, and then both ways with lengths at some, in the finer type. A CPU has one kernel for all widths.
fn cases(device: Device) -> impl Iterator<Item = (Layer, (usize, usize, usize, DType))> {
    let sizes = if device.is_cuda() { &CLUSTERS[..] } else { &CLUSTERS[..2] };
    [LSTM, GRU].into_iter().flat_map(move |kind| {
        let ragged = sizes.iter().skip(1).step_by(2).map(move |&(steps, batch, hidden, _)| {
            (Layer(both_ways(kind), true), (steps, batch, hidden, DType::F16))
        });
        sizes.iter().map(move |&sizes| (Layer(kind, false), sizes)).chain(ragged)
    })
}

impl Layer {
    /// Its input, four weights with each direction's in turn, and two states; then what its three results are multiplied by in
    /// a loss.
    fn tensors(self, steps: usize, batch: usize, hidden: usize, dtype: DType) -> Result<[Tensor; 10]> {
        let (gates, ways) = (self.0.cell.gates() * hidden, self.0.directions);
        let (state, sequences) = ([ways, batch, hidden], [batch, steps, ways * hidden]);
        let shapes: [&[usize]; 10] = [
            &[batch, steps, 8],
            &[ways, gates, 8],
            &[ways, gates, hidden],
            &[ways, gates],
            &[ways, gates],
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

    /// Its three results, and the gradients of the operands that it uses.
    fn both_passes(self, tensors: [&Tensor; 10]) -> Result<Vec<Tensor>> {
        let operands = tensors[..7].iter().map(|tensor| tensor.tracked()).collect::<Result<Vec<_>>>()?;
        let mut results = self.forward(&operands)?.to_vec();
        let term = |index: usize| results[index].mul(tensors[7 + index])?.sum();
        let gradients = term(0)?.add(term(1)?)?.add(term(2)?)?.backward()?;
        results.extend(operands.iter().filter_map(|operand| gradients.of(operand).ok().cloned()));
        assert_eq!(results.len(), 6 + self.0.cell.gates());
        Ok(results)
    }

    fn forward(self, operands: &[Tensor]) -> Result<[Tensor; 3]> {
        let (Layer(kind, has_lengths), x) = (self, &operands[0]);
        let set = |way| std::array::from_fn(|index| operands[1 + index].index(0, way).unwrap());
        let (weights, lengths) = (Vec::from_iter((0..kind.directions).map(set)), x.lengths()?);
        kind.forward(x, &weights, Some([&operands[5], &operands[6]]), has_lengths.then_some(&lengths))
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_each_shape_of_cluster() {
    crate::support::on_cpu(|_| {
        for (layer, (.., hidden, dtype)) in cases(Device::Cuda(0)) {
            let tensors = layer.tensors(1, 1, hidden, dtype)?;
            Step::new(|tensors| layer.both_passes(tensors)).compile_for(tensors.each_ref(), 90)?;
        }
        Ok(())
    });
}

on_each_device! {
    fn every_element_of_a_16_bit_layer_agrees_with_basic_operations(device) {
        for (layer, (steps, batch, hidden, dtype)) in cases(device) {
            let narrow = layer.tensors(steps, batch, hidden, dtype)?;
            let wide = narrow.each_ref().map(|tensor| tensor.cast(DType::F32).unwrap());
            let expected = Layer(basic(layer.0), layer.1).both_passes(wide.each_ref())?;
            for (index, (found, expected)) in layer.both_passes(narrow.each_ref())?.iter().zip(expected).enumerate() {
                let context = format!("result {index} of {steps} x {batch} x {hidden} in {dtype}, {layer:?}");
                let tolerance = if dtype == DType::Bf16 { 3e-2 } else { 5e-3 };
                assert_close(&Array::of(found)?.values, &Array::of(&expected)?.values, tolerance, &context);
            }
        }
    }

    fn a_16_bit_layer_repeats_bit_for_bit_with_and_without_gradients(device) {
        let bytes = |tensors: &[Tensor]| tensors.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>>>();
        for (layer, (steps, batch, hidden, dtype)) in cases(device) {
            let tensors = layer.tensors(steps.min(6), batch.min(9), hidden, dtype)?;
            let first = bytes(&layer.both_passes(tensors.each_ref())?)?;
            assert!(first == bytes(&layer.both_passes(tensors.each_ref())?)?, "{hidden} units, {layer:?}");
            let _untracked = no_grad();
            assert!(first[..3] == bytes(&layer.forward(&tensors)?)?, "{hidden} units, {layer:?}");
        }
    }

    fn a_gate_near_one_keeps_the_gradient_of_a_long_memory(_) {
        // With no weights, each step multiplies the cell by the forget gate, or a GRU's state by its update gate.
        let (steps, bias) = (2000, 7.25f64);
        let gate = 1.0 / (1.0 + (-bias).exp());
        for (kind, state, result) in [(LSTM, 6, 2), (GRU, 5, 1)] {
            let layer = Layer(kind, false);
            let mut operands = layer.tensors(steps, 1, 8, DType::Bf16)?.map(|tensor| tensor.mul(0.0).unwrap());
            operands[3] = operands[3].add(bias)?;
            operands[state] = operands[state].tracked()?;
            let gradients = layer.forward(&operands)?[result].sum()?.backward()?;
            let found = Array::of(gradients.of(&operands[state])?)?.values;
            assert_close(&found, &[gate.powi(steps as i32); 8], 5e-3, &format!("{kind:?}"));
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
