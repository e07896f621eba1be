//! Times our own GEMM on an H100 against cuBLASLt with separate kernels, and the memory-bound kernels of transformers
//! and image models against a copy. All are replayed steps in bf16.
//!
//!     cargo run --release --example gemm-cost [bare] [fused] [small] [memory] [convolutions] [group-norm]

use std::sync::OnceLock;
use std::time::Instant;

use hotloop::{ConvOptions, CrossEntropy, DType, Device, Pass, Result, Rotary, Step, Tensor, Worker};

/// A linear layer's rows, outputs and inputs.
type Layer = [usize; 3];
type Body = fn(&[Tensor]) -> Result<Vec<Tensor>>;

const LARGE: [Layer; 8] = [
    [16384, 2304, 768],
    [16384, 768, 768],
    [16384, 3072, 768],
    [16384, 768, 3072],
    [4096, 50304, 768],
    [8192, 16384, 2048],
    [8192, 2048, 8192],
    [4096, 4096, 4096],
];
const SMALL: [Layer; 6] = [
    [4096, 768, 768],
    [4096, 3072, 768],
    [12608, 768, 768],
    [12608, 3072, 768],
    [16384, 384, 384],
    [16384, 1536, 384],
];
const MULTIPROCESSORS: usize = 132;
/// A step goes round enough sets of operands to overflow the L2 cache.
const BYTES: usize = 200 << 20;
const BURSTS: usize = 5;

/// Which kernels a step gets.
#[derive(Clone, Copy)]
enum Kernels {
    Ours,
    Library,
    Default,
}

/// What all sets of operands share, as a model's layers do.
struct Tables {
    positions: Tensor,
    frequencies: Tensor,
    weight: Tensor,
    labels: Tensor,
}

static TABLES: OnceLock<Tables> = OnceLock::new();

fn tables() -> &'static Tables {
    TABLES.get().expect("`main` makes them")
}

/// One element, so that a step computes all of `tensor` but copies none of it out.
fn corner(tensor: &Tensor) -> Result<Tensor> {
    (0..tensor.rank()).try_fold(tensor.clone(), |rest, _| rest.index(0, 0))
}

/// For each of `contenders`, the median time of `body` on random operands of these shapes. They take turns.
fn microseconds<const N: usize>(
    shapes: &[Vec<usize>],
    body: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync,
    contenders: [Kernels; N],
) -> Result<[f64; N]> {
    let bytes: usize = shapes.iter().map(|shape| 2 * shape.iter().product::<usize>()).sum();
    let set = || shapes.iter().map(|shape| Tensor::normal(&shape[..], 0.0, 1.0)?.cast(DType::Bf16)).collect();
    let sets = (0..BYTES.div_ceil(bytes).max(2)).map(|_| set()).collect::<Result<Vec<Vec<_>>>>()?;
    let all = |[]: [&Tensor; 0]| -> Result<Vec<Tensor>> {
        sets.iter().map(|set| body(set)).collect::<Result<Vec<_>>>()?.iter().flatten().map(corner).collect()
    };
    let mut steps = contenders.map(|kernels| {
        let step = Step::new(all).pass(Pass::Streams, false).check_every(0);
        match kernels {
            Kernels::Ours => step.force_gemm(MULTIPROCESSORS, None),
            Kernels::Library => step.pass(Pass::Gemm, false),
            Kernels::Default => step,
        }
    });
    let mut times = [const { Vec::new() }; N];
    for _ in 0..BURSTS {
        for (step, times) in steps.iter_mut().zip(&mut times) {
            let mut run = |count: usize| {
                let start = Instant::now();
                (0..count).try_for_each(|_| step.run([] as [Tensor; 0]).map(drop))?;
                Worker::synchronize().map(|()| start.elapsed())
            };
            let count = (4e-3 / run(1)?.as_secs_f64().min(run(1)?.as_secs_f64())).ceil() as usize;
            let burst = run(count)?;
            times.push(burst.as_secs_f64() * 1e6 / (count * sets.len()) as f64);
            // These kernels reach the card's power limit. Without a rest, each burst would slow the next.
            std::thread::sleep(2 * burst);
        }
    }
    Ok(times.map(|mut own| {
        own.sort_by(f64::total_cmp);
        own[BURSTS / 2]
    }))
}

/// Prints one line, and returns the speed-up.
fn compare(name: &str, layer: Layer, shapes: &[Vec<usize>], body: Body) -> Result<f64> {
    let [ours, library, default] =
        microseconds(shapes, body, [Kernels::Ours, Kernels::Library, Kernels::Default])?;
    let (layer, ratio) = (format!("{layer:?}"), library / ours);
    println!(
        "{name:<28} {layer:<22} ours {ours:7.1} µs, cuBLASLt {library:7.1}, by default {default:7.1}: {ratio:.3}x"
    );
    Ok(ratio)
}

fn bare(layers: &[Layer]) -> Result<()> {
    let mut ratios = Vec::new();
    for &layer @ [rows, outputs, inputs] in layers {
        let (x, weight, y) = (vec![rows, inputs], vec![outputs, inputs], vec![rows, outputs]);
        ratios.push(compare("forward", layer, &[x.clone(), weight.clone()], |t| {
            Ok(vec![t[0].linear(&t[1], None)?])
        })?);
        ratios.push(compare("input's gradient", layer, &[y.clone(), weight], |t| {
            Ok(vec![t[0].matmul(&t[1])?])
        })?);
        ratios.push(compare("weight's gradient", layer, &[y, x], |t| Ok(vec![t[0].t()?.matmul(&t[1])?]))?);
    }
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    println!("geometric mean {mean:.3}x, least {:.3}x", ratios.into_iter().fold(f64::MAX, f64::min));
    Ok(())
}

/// The gradients of `inputs`, if `function` of them has the gradient `slope`.
fn backward(
    inputs: &[&Tensor],
    slope: Tensor,
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let inputs = inputs.iter().map(|input| input.tracked()).collect::<Result<Vec<_>>>()?;
    let output = function(&inputs)?;
    let gradients = corner(&output)?.with_gradient(&[&output], move |_, _| Ok(slope.clone())).backward()?;
    inputs.iter().map(|input| gradients.of(input).cloned()).collect()
}

/// The gradient of an activation's input and of the bias before it, from that of the layer after it.
fn activation_gradient(t: &[Tensor], activation: fn(&Tensor) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    backward(&[&t[2], &t[3]], t[0].clone(), |x| {
        let biased = t[2].clone().with_gradient(&[&x[0], &x[1]], |back, _| Ok(back.gradient.clone()));
        activation(&biased)?.matmul(&t[1])
    })
}

/// Both results of a layer and an activation that a backward pass would need, and the layer after them.
fn activated(t: &[Tensor], activation: fn(&Tensor) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let before = t[0].linear(&t[1], Some(&t[2]))?;
    let after = activation(&before)?;
    Ok(vec![after.slice(0, ..8)?.linear(&t[1].t()?.slice(0, ..8)?, None)?, before])
}

/// `[rows, heads * size]`, as sequences of 2048, turned.
fn rotated(x: &Tensor, size: usize) -> Result<Tensor> {
    let [rows, width] = x.dims()?;
    let Tables { positions, frequencies, .. } = tables();
    let rotary = Rotary::with_frequencies(&frequencies.slice(0, ..size / 2)?);
    rotary.forward(&x.reshape([rows / 2048, 2048, width / size, size])?, positions)
}

fn fused() -> Result<()> {
    // Each letter is an operand: like the layer's input, weight, bias or output, the weight of a quarter of its outputs
    // and their gradient, or LoRA's thin activation and its second matrix.
    let case = |name: &str, layer @ [rows, outputs, inputs]: Layer, letters: &str, body: Body| {
        let shape = |letter| match letter {
            'x' => vec![rows, inputs],
            'w' => vec![outputs, inputs],
            'b' => vec![outputs],
            'y' => vec![rows, outputs],
            'k' => vec![outputs / 4, inputs],
            'g' => vec![rows, outputs / 4],
            't' => vec![rows, 16],
            _ => vec![outputs, 16],
        };
        compare(name, layer, &Vec::from_iter(letters.chars().map(shape)), body).map(drop)
    };
    let residual: Body = |t| Ok(vec![t[0].linear(&t[1], Some(&t[2]))?.add(&t[3])?]);
    let (expand, gate, square) = ([16384, 3072, 768], [8192, 8192, 2048], [8192, 2048, 2048]);
    case("bias", [16384, 2304, 768], "xwb", |t| Ok(vec![t[0].linear(&t[1], Some(&t[2]))?]))?;
    case("bias and residual", [16384, 768, 768], "xwby", residual)?;
    case("bias and residual", [16384, 768, 3072], "xwby", residual)?;
    case("dropout and residual", [16384, 768, 3072], "xwby", |t| {
        Ok(vec![t[0].linear(&t[1], Some(&t[2]))?.dropout(0.1)?.add(&t[3])?])
    })?;
    case("tanh GELU", expand, "xwb", |t| activated(t, Tensor::gelu_tanh))?;
    case("its gradient, the bias's", expand, "xwyb", |t| activation_gradient(t, Tensor::gelu_tanh))?;
    case("erf GELU", expand, "xwb", |t| activated(t, Tensor::gelu))?;
    case("its gradient, the bias's", expand, "xwyb", |t| activation_gradient(t, Tensor::gelu))?;
    case("row sums of a product", [16384, 768, 768], "xwy", |t| {
        let product = t[0].linear(&t[1], None)?;
        Ok(vec![product.mul(&t[2])?.sum_over(1)?, product])
    })?;
    case("SwiGLU", gate, "xww", |t| {
        let (gate, up) = (t[0].linear(&t[1], None)?, t[0].linear(&t[2], None)?);
        Ok(vec![gate.silu()?.mul(&up)?, gate, up])
    })?;
    case("its gradient", gate, "xwyy", |t| {
        backward(&[&t[2], &t[3]], t[0].clone(), |x| x[0].silu()?.mul(&x[1])?.matmul(&t[1]))
    })?;
    case("gate and up, input", gate, "yyww", |t| Ok(vec![t[0].matmul(&t[2])?.add(t[1].matmul(&t[3])?)?]))?;
    case("gate and up, weights", gate, "yyx", |t| {
        t[..2].iter().map(|slope| slope.t()?.matmul(&t[2])).collect()
    })?;
    case("Q, K and V with RoPE", square, "xwkk", |t| {
        let [q, k, v] = [1, 2, 3].map(|weight| t[0].linear(&t[weight], None));
        Ok(vec![rotated(&q?, 64)?, rotated(&k?, 64)?, v?])
    })?;
    case("Q, K and V, input", square, "yggwkk", |t| {
        Ok(vec![t[0].matmul(&t[3])?.add(t[1].matmul(&t[4])?)?.add(t[2].matmul(&t[5])?)?])
    })?;
    case("Q, K and V, weights", square, "yggx", |t| {
        t[..3].iter().map(|slope| slope.t()?.matmul(&t[3])).collect()
    })?;
    case("LoRA", square, "xwtl", |t| Ok(vec![t[0].linear(&t[1], None)?.add(t[2].linear(&t[3], None)?)?]))
}

fn memory() -> Result<()> {
    let rate = |shapes: &[Vec<usize>], passes: usize, body: Body| {
        let [time] = microseconds(shapes, body, [Kernels::Default])?;
        Ok::<_, hotloop::Error>((2 * passes * shapes[0].iter().product::<usize>()) as f64 / time / 1e3)
    };
    let copy = rate(&[vec![1 << 27]], 2, |t| Ok(vec![t[0].neg()?]))?;
    println!("a copy moves {copy:.0} GB/s");
    let case = |name: &str, shapes: &[Vec<usize>], passes: usize, body: Body| {
        rate(shapes, passes, body)
            .map(|rate| println!("{name:<40} {:<18} {:.0}%", format!("{:?}", shapes[0]), 100.0 * rate / copy))
    };
    fn normed(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        x.unflatten(-1, [x.size(-1)? / 128, 128])?.rms_norm(Some(weight), 1e-6)?.flatten(1)
    }
    let (one, two) = ([vec![16384, 4096]], [vec![16384, 4096], vec![16384, 4096]]);
    case("RoPE on heads of 64", &one, 2, |t| Ok(vec![rotated(&t[0], 64)?]))?;
    case("RoPE on heads of 128", &one, 2, |t| Ok(vec![rotated(&t[0], 128)?]))?;
    case("a norm on each head", &one, 2, |t| Ok(vec![normed(&t[0], &tables().weight)?]))?;
    case("that, and RoPE", &one, 2, |t| Ok(vec![rotated(&normed(&t[0], &tables().weight)?, 128)?]))?;
    // The forward pass is left with finding the norm's factors, which reads its input once more.
    case("their gradient", &two, 4, |t| {
        backward(&[&t[0], &tables().weight], t[1].clone(), |x| {
            rotated(&normed(&x[0], &x[1])?, 128)?.reshape(t[0].shape())
        })
    })?;
    for classes in [50_304, 128_256, 262_144] {
        case("cross-entropy with its gradient", &[vec![4096, classes]], 2, |t| {
            let logits = t[0].tracked()?;
            let loss = CrossEntropy::new().mean(&logits, &tables().labels)?;
            Ok(vec![loss.backward()?.of(&logits)?.clone(), loss])
        })?;
    }
    Ok(())
}

/// The time of `body` with the default kernels.
fn time(shapes: &[Vec<usize>], body: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Sync) -> Result<f64> {
    microseconds(shapes, body, [Kernels::Default]).map(|[time]| time)
}

/// Images that are stored with their channels last.
fn images(stored: &Tensor) -> Result<Tensor> {
    stored.permute([0, 3, 1, 2])
}

fn convolutions() -> Result<()> {
    // The batch, the side, the channels, the kernel, the stride, and the filters, or 0 for a depthwise convolution.
    const CASES: &[[usize; 6]] = &[
        [64, 56, 96, 7, 1, 0],
        [64, 28, 192, 7, 1, 0],
        [64, 14, 384, 7, 1, 0],
        [64, 7, 768, 7, 1, 0],
        [8, 56, 96, 7, 1, 0],
        [64, 112, 32, 3, 1, 0],
        [64, 56, 144, 3, 1, 0],
        [64, 14, 384, 3, 1, 0],
        [64, 112, 96, 3, 2, 0],
        [64, 28, 240, 5, 1, 0],
        [64, 7, 1152, 5, 1, 0],
        [64, 56, 144, 5, 2, 0],
        [64, 224, 3, 7, 2, 64],
        [64, 224, 3, 3, 2, 32],
        [256, 32, 3, 3, 1, 64],
        [256, 28, 1, 3, 1, 32],
        [256, 32, 64, 3, 1, 64],
        [64, 56, 64, 3, 1, 64],
        [256, 16, 128, 3, 1, 128],
        [64, 28, 128, 3, 1, 128],
        [32, 64, 128, 3, 1, 128],
        [256, 8, 256, 3, 1, 256],
        [64, 14, 256, 3, 1, 256],
        [32, 32, 512, 3, 1, 512],
    ];
    for &[batch, side, channels, kernel, stride, filters] in CASES {
        let (groups, filters) = if filters == 0 { (channels, channels) } else { (1, filters) };
        let (options, out) =
            (ConvOptions::new().stride(stride).padding(kernel / 2).groups(groups), side.div_ceil(stride));
        let shapes = [
            [batch, side, side, channels],
            [filters, kernel, kernel, channels / groups],
            [batch, out, out, filters],
        ]
        .map(Vec::from);
        let convolve = |x: &Tensor, weight: &Tensor| images(x)?.conv2d(&images(weight)?, None, options);
        // The result of the forward pass is not read, so only the gradient runs.
        let gradient = |of: usize| {
            time(&shapes, |t| {
                backward(&[&t[of]], images(&t[2])?, |x| {
                    if of == 0 { convolve(&x[0], &t[1]) } else { convolve(&t[0], &x[0]) }
                })
            })
        };
        let forward = time(&shapes, |t| Ok(vec![convolve(&t[0], &t[1])?]))?;
        let input =
            if channels > 3 { format!(", input's gradient {:6.1}", gradient(0)?) } else { String::new() };
        let name = format!("{:?}, {kernel} x {kernel} / {stride} to {filters}", shapes[0]);
        println!("{name:<40} forward {forward:6.1} µs, weight's gradient {:6.1}{input}", gradient(1)?);
    }
    Ok(())
}

/// Beside elementwise kernels that move the same bytes: a copy for the norm, and a sum of two images for its gradient.
fn group_norm() -> Result<()> {
    for [batch, side, channels] in [
        [32, 64, 128],
        [32, 64, 320],
        [32, 32, 256],
        [32, 32, 640],
        [32, 16, 1280],
        [32, 8, 1280],
        [8, 64, 960],
    ] {
        let shapes = [(); 2].map(|()| vec![batch, side, side, channels]);
        let weight = Tensor::uniform([channels], 0.5, 1.5)?;
        let normed = |x: &[Tensor]| images(&x[0])?.group_norm(32, Some(&x[1]), Some(&x[2]), 1e-5);
        let both_ways = |t: &[Tensor]| backward(&[&t[0], &weight, &weight], images(&t[1])?, normed);
        let copy = time(&shapes[..1], |t| Ok(vec![t[0].neg()?]))?;
        let sum = time(&shapes, |t| Ok(vec![t[0].add(&t[1])?]))?;
        let forward =
            time(&shapes[..1], |t| Ok(vec![normed(&[t[0].clone(), weight.clone(), weight.clone()])?]))?;
        // The gradient needs the forward pass's statistics.
        let gradient = time(&shapes, both_ways)? - forward;
        // As in a U-Net's block: after a convolution's bias, and before an activation.
        let in_block = time(&shapes, |t| {
            let inputs = [&t[0], &weight, &weight, &weight];
            let block = |x: &[Tensor]| {
                normed(&[x[0].add(x[3].cast(DType::Bf16)?)?, x[1].clone(), x[2].clone()])?.silu()
            };
            Ok([backward(&inputs, images(&t[1])?, block)?, vec![block(&inputs.map(Tensor::clone))?]].concat())
        })?;
        let name = format!("{:?}", shapes[0]);
        // The gradient moves three images, where a copy moves two.
        let [of_copy, of_longer_copy, of_sum] =
            [copy / forward, 1.5 * copy / gradient, sum / gradient].map(|share| 100.0 * share);
        println!(
            "{name:<20} forward {forward:6.1} µs, {of_copy:3.0}% of a copy's rate; gradient {gradient:6.1} µs, {of_longer_copy:3.0}%, or {of_sum:3.0}% of a sum's; both with a bias and SiLU {in_block:6.1} µs"
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let _worker = Worker::on(Device::Cuda(0)).seed(0).sync(false).bind()?;
    let (labels, [frequencies, weight]) =
        (Tensor::arange(4096, DType::I64)?, [64, 128].map(|len| Tensor::uniform([len], 0.0, 1.0)));
    let positions = Tensor::arange(2048, DType::F32)?.reshape([1, 2048, 1])?;
    let _ = TABLES.set(Tables { positions, frequencies: frequencies?, weight: weight?, labels });
    let chosen = Vec::from_iter(std::env::args().skip(1));
    let run = |group: &str, time: fn() -> Result<()>| {
        if chosen.is_empty() || chosen.iter().any(|own| own == group) { time() } else { Ok(()) }
    };
    run("bare", || bare(&LARGE))?;
    run("fused", fused)?;
    run("small", || bare(&SMALL))?;
    run("memory", memory)?;
    run("convolutions", convolutions)?;
    run("group-norm", group_norm)
}
