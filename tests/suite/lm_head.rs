//! The pass that runs an LM head on some rows at a time, and skips those whose label is ignored.

use hotloop::{CrossEntropy, DType, Execution, Result, Step, Tensor, Worker};

use crate::support::check::{assert_near, with_all_passes};
use crate::support::on_cpu;

const IGNORED: i64 = -100;

/// A last layer with a bias, whose logits are too large to be made at once.
#[derive(Clone, Copy, Debug)]
struct Head {
    dtype: DType,
    rows: usize,
    width: usize,
    /// The rows whose logits would just fit.
    fitting: usize,
    /// What the number of classes is a multiple of.
    unit: usize,
    is_frozen: bool,
    /// What the logits pass through.
    cap: fn(&Tensor) -> Result<Tensor>,
}

const SMALL: Head = Head {
    dtype: DType::Bf16,
    rows: 1100,
    width: 16,
    fitting: 500,
    unit: 8,
    is_frozen: false,
    cap: |x| Ok(x.clone()),
};

impl Head {
    fn operands(self, on_gpu: bool, ignored_share: f64) -> Result<[Tensor; 4]> {
        let _seeded = Worker::on(Worker::device()).seed(3).bind()?;
        let classes = (if on_gpu { 64 << 20 } else { 4 << 20 } / self.fitting / self.dtype.size()) / 8 * 8
            - 8
            + self.unit;
        let draw = |shape: &[usize]| Tensor::normal(shape, 0.0, 0.5)?.cast(self.dtype);
        let labels = Tensor::uniform([self.rows], 0.0, 6.99)?.cast(DType::I64)?;
        let labels = Tensor::uniform([self.rows], 0.0, 1.0)?.le(ignored_share)?.select(IGNORED, &labels)?;
        let x = draw(&[self.rows, self.width])?.mul(8.0 / self.width as f64)?;
        Ok([x, draw(&[classes, self.width])?, draw(&[classes])?, labels])
    }

    /// It gives the gradients, each row's loss, and their weighted sum.
    fn step(self) -> Step<'static, 4, Vec<Tensor>> {
        Step::new(move |[x, weight, bias, labels]| {
            let mut tracked = vec![x.tracked()?, bias.tracked()?, weight.tracked()?];
            tracked.truncate(if self.is_frozen { 2 } else { 3 });
            let logits =
                (self.cap)(&tracked[0].linear(tracked.get(2).unwrap_or(weight), Some(&tracked[1]))?)?;
            let losses = CrossEntropy::new().ignore(IGNORED).smoothing(0.1).each(&logits, labels)?;
            let loss = losses.mul(Tensor::arange(self.rows, DType::F32)?.mul(1e-3)?.add(1.0)?)?.sum()?;
            let gradients = loss.backward()?;
            tracked.iter().map(|own| gradients.of(own).cloned()).chain([Ok(losses), Ok(loss)]).collect()
        })
    }

    /// Compares one recording with eager code for these shares of ignored labels, and returns its listing.
    fn check(self, on_gpu: bool, shares: &[f64]) -> Result<String> {
        let (mut step, tolerance) = (self.step(), if self.dtype == DType::F32 { 1e-5 } else { 1e-2 });
        for &share in shares {
            let operands = self.operands(on_gpu, share)?;
            let eager = self.step().execution(Execution::Eager).run(operands.each_ref())?;
            assert_near(&step.run(operands)?, &eager, tolerance)?;
        }
        step.listing(self.operands(on_gpu, 0.0)?)
    }
}

fn chunks(listing: &str) -> usize {
    // Each gives the logits' gradient and the losses. The labels' check and the mean have the same name, and give no matrix.
    let results =
        listing.lines().filter_map(|line| line.split_once(" = cross_entropy(")?.0.split_once("], v"));
    results.filter(|(first, second)| first.contains(',') || second.contains(',')).count()
}

on_each_device! {
    fn a_large_head_runs_in_chunks_with_the_same_results(device) {
        let in_f32 = Head { dtype: DType::F32, ..SMALL };
        // The last is so wide that it would be cut in two if it trained.
        for head in [in_f32, Head { unit: 3, ..SMALL }, Head { rows: 4200, width: 704, fitting: 2000, is_frozen: true, ..in_f32 }] {
            assert_eq!(chunks(&head.check(device.is_cuda(), &[0.15])?), 3);
        }
    }

    fn any_share_of_the_rows_may_be_ignored(device) {
        let listing = SMALL.check(device.is_cuda(), &[0.0, 0.3, 0.9, 1.0, 0.5])?;
        assert_eq!(chunks(&listing), 3);
        assert!(device.is_cuda() || listing.contains("top_k"), "{listing}");
    }

    fn a_head_with_fewer_rows_than_inputs_is_cut_too(device) {
        let listing = Head { rows: 300, width: 320, fitting: 250, ..SMALL }.check(device.is_cuda(), &[0.1, 0.7])?;
        assert!(device.is_cuda() || chunks(&listing) == 2, "{listing}");
    }

    fn a_soft_cap_and_a_cast_go_into_the_chunks(device) {
        let head = Head { cap: |x| x.div(3.0)?.tanh()?.mul(3.0)?.cast(DType::F32), ..SMALL };
        let listing = head.check(device.is_cuda(), &[0.4])?;
        assert_eq!(chunks(&listing), 3);
        assert!(device.is_cuda() || listing.contains("top_k"), "{listing}");
    }
}

#[test]
fn rows_are_not_skipped_if_an_ignored_one_still_has_a_gradient() {
    on_cpu(|_| {
        let decayed = |x: &Tensor| {
            Ok(x.mul(2.0)?.with_gradient(&[x], |back, _| back.gradient.add(back.inputs[0].mul(1e-3)?)))
        };
        let listing = Head { cap: decayed, ..SMALL }.check(false, &[0.5])?;
        assert!(chunks(&listing) == 3 && !listing.contains("top_k"), "{listing}");
        Ok(())
    });
}

#[test]
fn a_slope_that_is_infinite_at_a_skipped_rows_logits_does_no_harm() {
    on_cpu(|_| {
        // A row of zeros has the bias as its logits, and the root's slope at 0 is infinite.
        let head = Head { dtype: DType::F32, cap: |x| x.square()?.sqrt(), ..SMALL };
        let [x, weight, bias, labels] = head.operands(false, 0.5)?;
        let operands = [x.abs()?.add(0.01)?, weight.abs()?, bias.full_like(0)?, labels];
        let eager = head.step().execution(Execution::Eager).run(operands.each_ref())?;
        assert!(head.step().listing(operands.each_ref())?.contains("top_k"));
        Ok(assert_near(&head.step().run(operands)?, &eager, 1e-4)?)
    });
}

#[test]
fn two_heads_on_one_input_and_a_tied_table_are_cut_too() {
    on_cpu(|_| {
        for dtype in [DType::F32, DType::Bf16] {
            let [x, weight, _, labels] = Head { dtype, ..SMALL }.operands(false, 0.0)?;
            let step = Step::new(|[x, table, labels]| {
                let [table, other] = [table.tracked()?, table.neg()?.tracked()?];
                let hidden = table.gather_rows(labels)?.add(x)?;
                let loss = hidden.linear(&table, None)?.cross_entropy(labels)?;
                let gradients = loss.add(hidden.linear(&other, None)?.cross_entropy(labels)?)?.backward()?;
                Ok(vec![gradients.of(&table)?.clone(), gradients.of(&other)?.clone()])
            });
            let (mut step, operands) = (with_all_passes(step).force_gemm(2, None), [&x, &weight, &labels]);
            let (listing, replayed) = (step.listing(operands)?, step.run(operands)?);
            assert_eq!(chunks(&listing), 6, "{listing}");
            assert_near(&replayed, &step.execution(Execution::Eager).run(operands)?, 1e-2)?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc() {
    on_cpu(|_| Ok(SMALL.step().compile_for(SMALL.operands(true, 0.5)?, 90)?));
}
