//! Attention's options, alone and in seeded random combinations, against f64: on the CPU and with each GPU kernel.

use hotloop::{Attention, AttentionKernel, DType, Device, Result, Step, Tensor, Worker, eval_mode};

use crate::support::check::{ARCHITECTURES, assert_close, assert_same_bits};
use crate::support::reference::{Array, Numbers};
use crate::support::{Outcome, assert_fails, on_cpu, on_gpu};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The batch, heads, key heads, queries, keys and size.
    sizes: [usize; 6],
    dtype: DType,
    causal: bool,
    window: Option<usize>,
    /// That of the first batch entry. Each later one has 7 less.
    offset: Option<i64>,
    /// The mean length.
    documents: Option<usize>,
    padding: bool,
    /// The axes that a mask or a bias has in full, out of "bhqk". With "t" it is stored transposed, and with "w" in f32.
    mask: Option<&'static str>,
    bias: Option<&'static str>,
    cap: Option<f64>,
    dropout: f64,
    scale: Option<f64>,
}

const PLAIN: Case = Case {
    sizes: [2, 4, 2, 203, 203, 64],
    dtype: DType::Bf16,
    causal: false,
    window: None,
    offset: None,
    documents: None,
    padding: false,
    mask: None,
    bias: None,
    cap: None,
    dropout: 0.0,
    scale: None,
};
const CAUSAL: Case = Case { causal: true, ..PLAIN };
const EVERYTHING: Case = Case {
    sizes: [2, 2, 1, 150, 290, 40],
    window: Some(140),
    offset: Some(131),
    documents: Some(200),
    padding: true,
    mask: Some("bqk"),
    bias: Some("hqk"),
    cap: Some(3.0),
    dropout: 0.25,
    ..CAUSAL
};

/// The values of a case's inputs.
struct Problem {
    case: Case,
    /// The queries, keys and values, and the result's gradient.
    heads: [Array; 4],
    offsets: Array,
    ids: Array,
    real: Array,
    mask: Array,
    bias: Array,
}

impl Case {
    fn random(seed: u64) -> Case {
        let mut numbers = Numbers(seed);
        let mut below = |end: usize| numbers.below(end);
        let (key_heads, keys) = (1 + below(2), 1 + below(400));
        let (queries, size) =
            ([keys, keys, 1 + below(300), 1 + below(8)][below(4)], [8, 20, 64, 72, 128, 256][below(6)]);
        let axes = ["bhqk", "hqk", "bqk", "qk", "bk", "hk", "k", "bq", "", "bhqkt", "hqkw", "bkw"];
        Case {
            sizes: [1 + below(3), key_heads * (1 + below(3)), key_heads, queries, keys, size],
            dtype: [DType::Bf16, DType::F16][below(2)],
            causal: below(2) == 0,
            window: Some(1 + below(200)).filter(|_| below(3) == 0),
            offset: Some(below(keys + 40) as i64 - 30).filter(|_| below(3) == 0),
            documents: Some(2 + below(150)).filter(|_| below(3) == 0),
            padding: below(3) == 0,
            mask: Some(axes[below(10)]).filter(|_| below(3) == 0),
            bias: Some(axes[below(12)]).filter(|_| below(3) == 0),
            cap: Some(2.5).filter(|_| below(4) == 0),
            dropout: [0.0, 0.0, 0.0, 0.125, 0.5][below(5)],
            scale: Some([1.0, -1.0][below(2)] / size as f64).filter(|_| below(4) == 0),
        }
    }

    fn scores(self) -> [usize; 4] {
        [0, 1, 3, 4].map(|axis| self.sizes[axis])
    }

    fn problem(self) -> Problem {
        let ([batch, heads, key_heads, queries, keys, size], mut numbers) = (self.sizes, Numbers(7));
        let (own, other) = ([batch, heads, queries, size], [batch, key_heads, keys, size]);
        let shape = |axes: Option<&str>| {
            Vec::from_iter(
                "bhqk"
                    .chars()
                    .zip(self.scores())
                    .map(|(axis, all)| if axes.unwrap_or("").contains(axis) { all } else { 1 }),
            )
        };
        // Ids come round again, since only neighbours are compared.
        let mut id = 0;
        let ids = Array::from_fn(&[batch, keys], |_| {
            id = (id + usize::from(numbers.below(self.documents.unwrap_or(1)) == 0)) % 3;
            id as f64
        });
        // The first entry has holes, the second is padded on the left, and the third on the right.
        let real = Array::from_fn(&[batch, keys], |at| {
            f64::from([numbers.below(4) > 0, 3 * at[1] >= keys, 2 * at[1] < keys][at[0] % 3])
        });
        Problem {
            case: self,
            heads: [own, other, other, own].map(|shape| numbers.array(&shape)),
            offsets: Array::from_fn(&[batch], |at| {
                self.offset.map_or(0, |first| first - 7 * at[0] as i64) as f64
            }),
            ids,
            real,
            mask: Array::from_fn(&shape(self.mask), |_| {
                f64::from(self.mask.is_none() || numbers.below(5) > 0)
            }),
            bias: numbers
                .array(&shape(self.bias))
                .each(|bias| if self.bias.is_some() { bias } else { 0.0 })
                .unwrap(),
        }
    }
}

/// What dropout multiplies each weight by, from the worker's generator as it stands: with equal scores and values
/// that are the identity, the result holds the weights.
fn dropout_factors([batch, heads, queries, keys]: [usize; 4], probability: f64) -> Result<Array> {
    let identity =
        Tensor::arange(keys, DType::I64)?.one_hot(keys, DType::F32)?.broadcast_to([batch, 1, keys, keys])?;
    let zeros = Tensor::zeros([batch, heads, queries, keys], DType::F32)?;
    Array::of(&Attention::new().dropout(probability).forward(&zeros, &identity, &identity)?)?.mul(keys as f64)
}

impl Problem {
    /// The keys that a query sees.
    fn visible(&self, [item, head, query]: [usize; 3]) -> Vec<usize> {
        let (case, keys) = (self.case, self.case.sizes[4]);
        let (position, ids) =
            (query as i64 + self.offsets.values[item] as i64, &self.ids.values[item * keys..][..keys]);
        let sees = |&key: &usize| {
            let own = usize::try_from(position).ok().filter(|&own| own < keys);
            let shares_document =
                || own.is_some_and(|own| ids[own.min(key)..=own.max(key)].iter().all(|&id| id == ids[key]));
            (!case.causal || key as i64 <= position)
                && case.window.is_none_or(|len| position.abs_diff(key as i64) < len as u64)
                && (!case.padding || self.real.at(&[item, key]) == 1.0)
                && self.mask.at(&[item, head, query, key]) == 1.0
                && (case.documents.is_none() || shares_document())
        };
        (0..keys).filter(sees).collect()
    }

    /// The result, and the gradients of the queries, keys, values and bias.
    fn expected(&self, kept: &Array) -> [Array; 5] {
        let (case, [q, k, v, d_out], [batch, heads, key_heads, queries, keys, size]) =
            (self.case, &self.heads, self.case.sizes);
        let [mut out, mut dq, mut dk, mut dv, mut d_bias] =
            [q, q, k, v, &self.bias].map(|like| like.mul(0.0).unwrap());
        let scale = case.scale.unwrap_or((size as f64).powf(-0.5));
        let dot = |a: &Array, from: usize, b: &Array, to: usize| {
            (0..size).map(|at| a.values[from + at] * b.values[to + at]).sum::<f64>()
        };
        for row in 0..batch * heads * queries {
            let (item, head, query, own) =
                (row / queries / heads, row / queries % heads, row % queries, row * size);
            let terms = Vec::from_iter(self.visible([item, head, query]).into_iter().map(|key| {
                let (index, other) = (
                    [item, head, query, key],
                    ((item * key_heads + head * key_heads / heads) * keys + key) * size,
                );
                let score = dot(q, own, k, other) * scale;
                let (score, slope) = case
                    .cap
                    .map_or((score, 1.0), |cap| (cap * (score / cap).tanh(), (score / cap).cosh().powi(-2)));
                (
                    index,
                    other,
                    (score + self.bias.at(&index)).exp(),
                    slope * scale,
                    dot(d_out, own, v, other) * kept.at(&index),
                )
            }));
            let total: f64 = terms.iter().map(|term| term.2).sum();
            let mean: f64 = terms.iter().map(|term| term.2 / total * term.4).sum();
            for (index, other, weight, slope, of_weight) in terms {
                let (of_score, weight) =
                    (weight / total * (of_weight - mean), weight / total * kept.at(&index));
                let place =
                    index.iter().zip(self.bias.shape()).fold(0, |place, (at, len)| place * len + at % len);
                d_bias.values[place] += of_score;
                for at in 0..size {
                    out.values[own + at] += weight * v.values[other + at];
                    dv.values[other + at] += weight * d_out.values[own + at];
                    dq.values[own + at] += of_score * slope * k.values[other + at];
                    dk.values[other + at] += of_score * slope * q.values[own + at];
                }
            }
        }
        [out, dq, dk, dv, d_bias]
    }

    /// The result and the gradients, as in [`expected`](Self::expected).
    fn run(&self, dtype: DType, kernel: AttentionKernel) -> Result<Vec<Tensor>> {
        let case = self.case;
        let stored = |array: &Array, axes: &str, dtype| match axes.contains('t') {
            true => array.permute([0, 1, 3, 2])?.tensor(dtype)?.t(),
            false => array.tensor(if axes.contains('w') { DType::F32 } else { dtype }),
        };
        let mut inputs =
            self.heads[..3].iter().map(|own| own.tensor(dtype)?.tracked()).collect::<Result<Vec<_>>>()?;
        let mut attention = Attention::new().kernel(kernel).causal(case.causal).dropout(case.dropout);
        attention = case.window.into_iter().fold(attention, Attention::window);
        attention = case.cap.into_iter().fold(attention, Attention::soft_cap);
        attention = case.scale.into_iter().fold(attention, Attention::scale);
        if case.offset.is_some() {
            attention = attention.offset(&self.offsets.tensor(DType::I32)?);
        }
        if case.documents.is_some() {
            attention = attention.documents(&self.ids.tensor(DType::I64)?);
        }
        if case.padding {
            attention = attention.padding(&self.real.tensor(DType::Bool)?);
        }
        if let Some(axes) = case.mask {
            attention = attention.mask(&stored(&self.mask, axes, DType::Bool)?);
        }
        if let Some(axes) = case.bias {
            inputs.push(stored(&self.bias, axes, dtype)?.tracked()?);
            attention = attention.bias(&inputs[3]);
        }
        let output = attention.forward(&inputs[0], &inputs[1], &inputs[2])?;
        let gradients = output.mul(self.heads[3].tensor(dtype)?)?.sum()?.backward()?;
        [Ok(output)].into_iter().chain(inputs.iter().map(|input| gradients.of(input).cloned())).collect()
    }
}

/// Each kernel of the worker's device must be close to f64, and give the same bits eagerly and in a step.
fn check(case: Case) -> Outcome {
    let (problem, generator, device) = (case.problem(), Worker::generator(), Worker::device());
    let kept = {
        let _cpu = Worker::on(Device::CPU).bind()?;
        Worker::set_generator(generator);
        if case.dropout > 0.0 { dropout_factors(case.scores(), case.dropout)? } else { Array::from(1.0) }
    };
    let expected = problem.expected(&kept);
    let kernels = [
        (DType::F32, AttentionKernel::Simt),
        (case.dtype, AttentionKernel::Hopper),
        (case.dtype, AttentionKernel::Ampere),
    ];
    for (dtype, kernel) in kernels.into_iter().take(if device.is_cuda() { 3 } else { 2 }) {
        Worker::set_generator(generator);
        let results = problem.run(dtype, kernel)?;
        let tolerance = if dtype == DType::F32 {
            3e-6
        } else if dtype == DType::F16 {
            1e-3
        } else {
            7e-3
        };
        for ((found, expected), name) in
            results.iter().zip(&expected).zip(["the result", "dq", "dk", "dv", "the bias's gradient"])
        {
            let context = format!("{name} in {dtype} with {kernel:?}, of {case:?}");
            assert_eq!(found.shape(), expected.shape(), "{context}");
            // A bias that moves all of a query's scores alike has a gradient of exactly 0. f64 gives noise there.
            let norm = |array: &Array| array.values.iter().map(|value| value * value).sum::<f64>().sqrt();
            let (found, floor) = (Array::of(found)?, 0.02 * (expected.len() as f64).sqrt());
            let error = norm(&found.sub(expected)?) / (norm(expected) + floor);
            assert!(error <= tolerance, "{context}: the relative error is {error}");
        }
        Worker::set_generator(generator);
        let replayed = Step::new(|[]| problem.run(dtype, kernel)).run([&results[0]; 0])?;
        assert_same_bits(&replayed, &results, &format!("{dtype} with {kernel:?}, of {case:?}"));
    }
    Ok(())
}

macro_rules! cases {
    ($($name:ident: $cases:expr;)+) => {
        on_each_device! {$(
            fn $name(_) {
                $cases.into_iter().try_for_each(check)?;
            }
        )+}
    };
}

cases! {
    a_window: [Case { window: Some(70), ..CAUSAL }, Case { window: Some(1), ..CAUSAL }, Case { window: Some(usize::MAX), ..CAUSAL }];
    an_offset: [100, -20, 1000].map(|offset| Case { sizes: [2, 4, 2, 90, 300, 64], offset: Some(offset), ..CAUSAL });
    documents: [3, 150, 5000].map(|len| Case { sizes: [2, 2, 1, 1100, 1100, 16], documents: Some(len), ..CAUSAL });
    a_mask: ["bhqk", "bk"].map(|axes| Case { mask: Some(axes), ..PLAIN });
    a_mask_of_queries: [Case { mask: Some("bq"), ..PLAIN }];
    a_bias: ["bhqk", "hqk", "hk"].map(|axes| Case { bias: Some(axes), ..CAUSAL });
    a_soft_cap: [Case { sizes: [1, 2, 1, 300, 300, 256], cap: Some(2.0), ..CAUSAL }];
    dropout: [0.125, 1.0].map(|dropout| Case { dropout, dtype: DType::F16, ..CAUSAL });
    decoding: [(1, 2000), (5, 700)].map(|(queries, offset)| Case { sizes: [2, 8, 2, queries, 2100, 128], offset: Some(offset), ..CAUSAL });
    everything: [EVERYTHING];
    everything_in_wide_heads: [Case { sizes: [1, 2, 1, 150, 290, 128], dtype: DType::F16, ..EVERYTHING }];
    everything_in_decoding: [Case { sizes: [2, 2, 1, 3, 290, 40], dropout: 0.0, ..EVERYTHING }];
    random_0: (0..2).map(Case::random);
    random_1: (2..4).map(Case::random);
    random_2: (4..6).map(Case::random);
    random_3: (6..8).map(Case::random);
    random_4: (8..10).map(Case::random);
    random_5: (10..12).map(Case::random);
    random_6: (12..14).map(Case::random);
    random_7: (14..16).map(Case::random);
}

/// A GPU compiles for seconds for each combination, so the CPU gets more.
#[test]
fn more_random_cases() {
    on_cpu(|_| (16..64).map(Case::random).try_for_each(check));
}

#[test]
#[ignore = "needs NVRTC"]
fn everything_compiles_with_nvrtc() {
    on_cpu(|_| {
        let [training, decoding] =
            [EVERYTHING, Case { sizes: [2, 2, 1, 3, 290, 40], dropout: 0.0, ..EVERYTHING }]
                .map(Case::problem);
        let compile = |problem: &Problem, dtype, architecture| {
            Step::new(|[]| problem.run(dtype, AttentionKernel::Hopper))
                .compile_for([] as [Tensor; 0], architecture)
        };
        ARCHITECTURES
            .into_iter()
            .try_for_each(|architecture| compile(&training, DType::Bf16, architecture))?;
        compile(&training, DType::F16, 75)?;
        Ok(compile(&decoding, DType::F16, 80)?)
    });
}

on_each_device! {
    fn dropout_keeps_its_share_anew_in_each_run_and_only_in_training(_) {
        let mut step = Step::new(|[heads]| Attention::new().dropout(0.3).forward(&heads.full_like(0)?, heads, heads));
        let identity = Tensor::arange(64, DType::I64)?.one_hot(64, DType::F32)?.broadcast_to([2, 8, 64, 64])?;
        let kept = [step.run([&identity])?, step.run([&identity])?].map(|weights| weights.mul(64.0 * 0.7).unwrap());
        let mean = |values: Tensor| values.mean()?.item::<f32>();
        assert!((mean(kept[0].clone())? - 0.7).abs() < 0.01);
        assert!(mean(kept[0].mul(kept[0].sub(1)?)?.abs()?)? < 1e-4, "a factor is 0 or 1 / 0.7");
        // Other runs, entries, heads, queries and keys are independent, next door and a square away.
        let mut pairs = vec![kept.clone()];
        for (axis, gap) in [(0, 1), (1, 1), (2, 1), (2, 8), (2, 16), (3, 1), (3, 8), (3, 16)] {
            pairs.push([kept[0].slice(axis, gap..)?, kept[0].slice(axis, ..kept[0].size(axis)? - gap)?]);
        }
        for [first, second] in pairs {
            assert!((mean(first.mul(second)?)? - 0.49).abs() < 0.015);
        }
        let _evaluating = eval_mode();
        assert_close(&Array::of(&step.run([&identity])?)?.values, &vec![1.0 / 64.0; identity.len()], 1e-6, "weights");
    }

    fn one_recording_serves_each_position_of_a_cache_and_each_packing(_) {
        let mut numbers = Numbers(3);
        let [q, k, v] = [4, 2, 2].map(|heads| numbers.array(&[1, heads, 300, 64]).tensor(DType::Bf16).unwrap());
        let (causal, close) = (Attention::new().causal(true), |found: Tensor, expected: Tensor| {
            assert_close(&Array::of(&found).unwrap().values, &Array::of(&expected).unwrap().values, 2e-2, "result")
        });
        let alone = |start: usize, end: usize| causal.forward(&q.slice(2, start..end)?, &k.slice(2, start..end)?, &v.slice(2, start..end)?);
        let mut decode = Step::new(|[q, position]| causal.clone().offset(position).forward(q, &k, &v));
        let mut packed = Step::new(|[ids]| causal.clone().documents(ids).forward(&q, &k, &v));
        for position in [1, 127, 128, 299] {
            let token = decode.run([q.slice(2, position..=position)?, Tensor::full([], position as i64, DType::I64)?])?;
            close(token, alone(0, 300)?.slice(2, position..=position)?);
            let ids = Tensor::arange(300, DType::I64)?.ge(position as i64)?.cast(DType::I64)?.unsqueeze(0)?;
            close(packed.run([ids])?, Tensor::concat(&[alone(0, position)?, alone(position, 300)?], 2)?);
        }
        assert_eq!([decode.recordings(), packed.recordings()], [1, 1]);
    }

    fn a_huge_negative_bias_hides_a_key_and_gives_no_nan(_) {
        let (inf, least) = (f32::NEG_INFINITY, f32::MIN);
        let bias = Tensor::from_slice(&[0.0, -1e9, 0.0, inf, least, 0.0, inf, least, -1e9, -1e9], [5, 2])?;
        for dtype in [DType::F32, DType::Bf16] {
            let q = Tensor::zeros([1, 1, 5, 8], dtype)?.tracked()?;
            let v = Tensor::from_slice(&[2.0f32, 4.0], [1, 1, 2, 1])?.broadcast_to([1, 1, 2, 8])?.cast(dtype)?;
            let output = Attention::new().bias(&bias).forward(&q, &v, &v)?;
            assert_eq!(output.index(3, 0)?.to_vec::<f32>()?, [2.0, 2.0, 4.0, 0.0, 3.0]);
            let slopes = output.sum()?.backward()?.of(&q)?.index(3, 0)?.to_vec::<f32>()?;
            assert!(slopes[..4] == [0.0; 4] && slopes[4].is_finite(), "{slopes:?}");
        }
    }

    fn bad_options_are_named(_) {
        let (q, plain) = (Tensor::zeros([2, 4, 5, 8], DType::F32)?, Attention::new);
        let [ints, floats, bools] = [DType::I64, DType::F32, DType::Bool].map(|dtype| Tensor::zeros([3, 5], dtype).unwrap());
        for (attention, message) in [
            (plain().window(0), "the window is 0"),
            (plain().soft_cap(0.0), "the soft cap is 0.0"),
            (plain().soft_cap(f64::INFINITY), "the soft cap is inf"),
            (plain().dropout(f64::NAN), "probability is NaN"),
            (plain().documents(&ints), "ids must be integers of shape [2, 5], not i64[3, 5]"),
            (plain().documents(&floats.slice(0, ..2)?), "not f32[2, 5]"),
            (plain().offset(&ints.index(1, 0)?), "an integer of shape [] or [2], not i64[3]"),
            (plain().mask(&bools), "bools that broadcast to [2, 4, 5, 5]"),
            (plain().mask(&floats.index(0, 0)?), "must be bools"),
            (plain().bias(&bools.index(0, 0)?), "must be floats"),
        ] {
            assert_fails(attention.forward(&q, &q, &q), &["attention: ", message, file!()]);
        }
    }
}

/// The last queries see all keys, and only they see the last keys. The f32 kernel has that part.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_length_of_131072_runs_on_cuda() {
    const LEN: usize = 1 << 17;
    const TAIL: usize = 64;
    on_gpu(false, |_| {
        let [q, k, v, d_out] =
            [2, 1, 1, 2].map(|heads| Tensor::normal([1, heads, LEN, 128], 0.0, 1.0)?.cast(DType::Bf16));
        let (q, k, v, d_out) = (q?, k?, v?, d_out?);
        let tails = |first: usize, dtype, attention: Attention| -> Result<Vec<Tensor>> {
            let inputs = [
                q.slice(2, first..)?.cast(dtype)?.tracked()?,
                k.cast(dtype)?.tracked()?,
                v.cast(dtype)?.tracked()?,
            ];
            let output = attention.causal(true).forward(&inputs[0], &inputs[1], &inputs[2])?;
            let gradients = output.mul(d_out.slice(2, first..)?)?.sum()?.backward()?;
            let all =
                [&output, gradients.of(&inputs[0])?, gradients.of(&inputs[1])?, gradients.of(&inputs[2])?];
            all.iter().map(|own| own.slice(2, own.size(2)? - TAIL..)?.cast(DType::F32)).collect()
        };
        let expected = tails(
            LEN - TAIL,
            DType::F32,
            Attention::new().offset(&Tensor::full([], (LEN - TAIL) as i64, DType::I64)?),
        )?;
        for kernel in [AttentionKernel::Hopper, AttentionKernel::Ampere] {
            for (found, expected) in
                tails(0, DType::Bf16, Attention::new().kernel(kernel))?.iter().zip(&expected)
            {
                let error = found
                    .sub(expected)?
                    .square()?
                    .sum()?
                    .div(expected.square()?.sum()?)?
                    .sqrt()?
                    .item::<f32>()?;
                assert!(error < 7e-3, "{kernel:?}: the relative error is {error}");
            }
        }
        Ok(())
    });
}
