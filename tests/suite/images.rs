//! Images on the device: crops, flips and normalising, and the ResNets beside timm's.

use hotloop::data::ImageTransform;
use hotloop::models::ResNet;
use hotloop::{Generator, Params, Precision, Result, Step, Tensor, Worker};

use crate::support::assert_fails;

const SIDE: usize = 40;
const SIZE: usize = 12;

/// Images whose red is 5 times the column, whose green is 5 times the row, and whose blue is the image's number.
fn ramps(batch: usize) -> Result<Tensor> {
    let pixel = |place: usize| {
        [place % SIDE * 5, place / SIDE % SIDE * 5, place / (SIDE * SIDE)].map(|own| own as u8)
    };
    Tensor::from_slice(&Vec::from_iter((0..batch * SIDE * SIDE).flat_map(pixel)), [batch, SIDE, SIDE, 3])
}

/// Where a crop begins and how far it reaches along one axis, as shares, from the values of a ramp along it.
fn span(values: Vec<f32>) -> (f32, f32) {
    let centres = Vec::from_iter(values.iter().map(|value| (value / 5.0 + 0.5) / SIDE as f32));
    let step = (centres[SIZE - 1] - centres[0]) / (SIZE - 1) as f32;
    assert!(centres.windows(2).all(|pair| (pair[1] - pair[0] - step).abs() < 1e-4), "{centres:?}");
    (centres[0] - step / 2.0, step * SIZE as f32)
}

/// Values that depend only on a tensor's name and shape, as `made_up` in `tests/fixtures/resnet.py`.
fn made_up(name: &str, shape: &[usize]) -> Result<Tensor> {
    let (len, start) = (shape.iter().product::<usize>(), name.bytes().map(usize::from).sum::<usize>());
    let (scale, shift) = match shape.len() {
        1 => (0.1, f64::from(name.ends_with("weight") || name.ends_with("running_var"))),
        _ => ((3.0 / (len / shape[0]) as f64).sqrt(), 0.0),
    };
    let values = (start..start + len)
        .map(|place| (((place * place % 1009) as f64 / 504.0 - 1.0) * scale + shift) as f32);
    Tensor::from_slice(&Vec::from_iter(values), shape)
}

on_each_device! {
    fn pixels_are_normalised_by_channel(_) {
        let found = ImageTransform::imagenet(1).normalise(&Tensor::from_slice(&[0u8, 51, 255, 255, 0, 0], [1, 1, 2, 3])?)?;
        let expected = [-0.485 / 0.229, 0.515 / 0.229, -0.256 / 0.224, -0.456 / 0.224, 0.594 / 0.225, -0.406 / 0.225];
        assert_eq!(found.shape(), [1, 3, 1, 2]);
        assert!(found.to_vec::<f32>()?.iter().zip(expected).all(|(own, expected)| (own - expected).abs() < 1e-5), "{found}");
        assert_fails(ImageTransform::imagenet(1).normalise(&found), &["is not [batch, height, width, 3]"]);
    }

    fn crops_lie_within_their_images_keep_their_proportions_and_are_flipped_half_of_the_time(_) {
        let (mut transform, batch) = (ImageTransform::imagenet(SIZE), 200);
        (transform.mean, transform.deviation) = ([0.0; 3], [1.0 / 255.0; 3]);
        let aspects = [1.0f32, 1.5, 0.75, 3.0].repeat(batch / 4);
        let crops = transform.augment(&ramps(batch)?, &Tensor::from_slice(&aspects, [batch])?)?.to_vec::<f32>()?;
        let (mut flipped, mut areas, mut tops) = (0, Vec::new(), Vec::new());
        for (index, (crop, aspect)) in crops.chunks(3 * SIZE * SIZE).zip(aspects).enumerate() {
            let (left, across) = span(crop[..SIZE].into());
            let (top, down) = span(crop[SIZE * SIZE..].iter().step_by(SIZE).take(SIZE).copied().collect());
            assert!(crop[2 * SIZE * SIZE..].iter().all(|blue| (blue - index as f32).abs() < 0.01));
            assert!([left, left + across, top, top + down].iter().all(|edge| (-0.001..1.001).contains(edge)));
            assert!((0.749..1.335).contains(&(across.abs() * aspect / down)), "{across} x {down} of {aspect}");
            flipped += usize::from(across < 0.0);
            areas.extend((aspect == 1.0).then_some(across.abs() * down));
            tops.push(top);
        }
        areas.sort_by(f32::total_cmp);
        assert!((75..125).contains(&flipped) && tops.iter().any(|&top| top > 0.25), "{flipped}");
        assert!((0.349..0.45).contains(&areas[0]) && areas[areas.len() - 1] > 0.85, "{areas:?}");
    }

    fn crops_repeat_from_the_seed_and_are_new_at_each_replay(_) {
        let (transform, inputs) = (ImageTransform::imagenet(SIZE), [ramps(3)?, Tensor::from_slice(&[1f32; 3], [3])?]);
        let mut step = Step::new(|[pixels, aspects]| transform.augment(pixels, aspects));
        let mut two = |seed| -> Result<_> {
            Worker::set_generator(Generator::new(seed));
            Ok([step.run(inputs.clone())?.to_vec::<f32>()?, step.run(inputs.clone())?.to_vec()?])
        };
        let found = two(7)?;
        assert!(found[0] != found[1] && found == two(7)? && found != two(8)?);
        Worker::set_generator(Generator::new(7));
        let eager = transform.augment(&inputs[0], &inputs[1])?.to_vec::<f32>()?;
        assert!(eager.iter().zip(&found[0]).all(|(eager, replayed)| (eager - replayed).abs() < 1e-4));
        // A rank's share of a batch may be empty.
        assert_eq!(step.run([inputs[0].slice(0, ..0)?, inputs[1].slice(0, ..0)?])?.shape(), [0, 3, SIZE, SIZE]);
    }

    fn the_resnets_give_the_logits_of_timm(_) {
        let expected: serde_json::Value = serde_json::from_str(include_str!("../fixtures/resnet.json"))?;
        let (_evaluating, _untracked) = (hotloop::eval_mode(), hotloop::no_grad());
        for (name, make) in [("resnet18", ResNet::resnet18 as fn(_, _) -> _), ("resnet50", ResNet::resnet50)] {
            let params = Params::new(Precision::F32);
            let model = make(params.clone(), 5)?;
            params.load(&params.snapshot()?.map(|name, own| Ok(Some((name.into(), made_up(name, own.shape())?))))?)?;
            let found = model.forward(&made_up("images", &[2, 3, 37, 50])?.mul(50)?)?.to_vec::<f32>()?;
            let expected: Vec<f32> = serde_json::from_value(expected[name].clone())?;
            let largest = expected.iter().fold(0f32, |largest, own| largest.max(own.abs()));
            let is_close = found.iter().zip(&expected).all(|(own, expected)| (own - expected).abs() < 1e-4 * largest);
            assert!(is_close && found.len() == 10, "{name}: {found:?} for {expected:?}");
        }
    }
}
