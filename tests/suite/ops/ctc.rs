//! The CTC loss, against a sum over every path.

use hotloop::{DType, Result, Tensor};

use crate::support::assert_fails;
use crate::support::check::{assert_values, both_ways, with_slope};
use crate::support::reference::Array;

impl From<i32> for Array {
    fn from(value: i32) -> Array {
        f64::from(value).into()
    }
}

impl Array {
    fn ctc_loss(&self, labels: &Array, [steps, counts]: [&Array; 2], blank: usize) -> Result<Array> {
        Ok(Array::from_fn(&self.shape()[..1], |sample| {
            let wanted = (0..counts.at(sample) as usize).map(|place| labels.at(&[sample[0], place]) as usize);
            let paths = Array::from_fn(&vec![self.shape()[2]; steps.at(sample) as usize], |path| {
                let given = path.chunk_by(usize::eq).map(|run| run[0]).filter(|&class| class != blank);
                let terms = path.iter().enumerate().map(|(step, &class)| self.at(&[sample[0], step, class]));
                if given.eq(wanted.clone()) { terms.sum::<f64>().exp() } else { 0.0 }
            });
            -paths.values.iter().sum::<f64>().ln()
        }))
    }
}

// From 5 to 7 steps, and up to 3 labels of two classes, which often repeat.
check_op!(ctc_loss, [[9, 7, 3]], |x| {
    let steps = x.integers(&[9], 3)?.add(5)?;
    x.ctc_loss(&x.integers(&[9, 3], 2)?, [&steps, &x.integers(&[9], 4)?], 2)
});

fn integers<const N: usize>(values: [i64; N]) -> Result<Tensor> {
    Tensor::from_slice(&values, [N])
}

on_each_device! {
    fn too_few_steps_give_an_infinite_loss_and_no_gradient(_) {
        let (even, labels) = (Tensor::full([3, 2, 2], 0.5f64.ln(), DType::F32)?, Tensor::ones([3, 2], DType::I64)?);
        let lengths = [&integers([2, 0, 1])?, &integers([2, 0, 1])?];
        for [losses, gradient] in both_ways([&even], |[even]| with_slope(even, |own| own.ctc_loss(&labels, lengths, 0)))? {
            assert_values(&losses, &[f64::INFINITY, 0.0, 2f64.ln()]);
            assert_values(&gradient, &[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0, 0.0, 0.0]);
        }
    }

    fn more_states_than_a_block_has_threads(_) {
        // With labels that alternate and one step to spare, that step is a blank or repeats a label.
        let labels = Tensor::from_slice(&Vec::from_iter((0..700).map(|place| 1 + place % 2i64)), [1, 700])?;
        let (x, lengths) = (Tensor::zeros([1, 701, 3], DType::F32)?, [&integers([701])?, &integers([700])?]);
        let [loss, gradient] = with_slope(&x, |own| own.ctc_loss(&labels, lengths, 0))?;
        assert!((loss.item::<f32>()? + 1401f32.ln()).abs() < 1e-3);
        assert!(gradient.sum_over(2)?.add(1)?.abs()?.max()?.item::<f32>()? < 1e-3);
    }

    fn bad_labels_and_lengths_are_named(_) {
        let loss = |labels: [i64; 2], [steps, count]: [i64; 2]| {
            let lengths = [&integers([steps])?, &integers([count])?];
            Tensor::zeros([1, 4, 3], DType::F32)?.ctc_loss(&integers(labels)?.unsqueeze(0)?, lengths, 0)?.item::<f32>()
        };
        assert_fails(loss([1, 3], [4, 2]), &["ctc_loss: label 3 at position 1 is outside 0..3"]);
        assert_fails(loss([1, 0], [4, 2]), &["the label at position 1 is the blank"]);
        assert_fails(loss([1, 2], [5, 2]), &["length 5 of sequence 0 is outside 0..=4"]);
        assert_fails(loss([1, 2], [4, 3]), &["length 3 of sequence 0 is outside 0..=2"]);
        assert_eq!(loss([1, -100], [4, 1])?, loss([1, 0], [4, 1])?);
    }
}
