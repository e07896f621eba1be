//! Host matmuls go to a device only when that pays, and come back right.

use hotloop_hl::{Device, Worker};
use hotloop_math::{DType, Offload, Tensor};

use crate::support::{Outcome, assert_fails, fresh_cpu};

/// Small whole numbers, whose products are exact.
fn numbers(len: usize, modulus: usize) -> Vec<f32> {
    (0..len).map(|index| (index % modulus) as f32 - 2.0).collect()
}

/// Checks an offloaded matmul and its gradient, and says whether the device's memory was used.
fn goes_to(device: Device, [m, k, n]: [usize; 3]) -> Outcome<bool> {
    let (a, b) = (numbers(m * k, 7), numbers(k * n, 5));
    let (left, right) = (Tensor::from_slice(&a, [m, k])?.tracked()?, Tensor::from_slice(&b, [k, n])?);
    device.reset_peak_memory()?;
    let before = device.memory()?.peak;
    let product = Offload::to(device).matmul(&left, &right)?;
    assert_eq!(product.device(), left.device());

    let entry = |at: usize| (0..k).map(|inner| a[at / n * k + inner] * b[inner * n + at % n]).sum::<f32>();
    assert_eq!(product.to_vec::<f32>()?, Vec::from_iter((0..m * n).map(entry)));
    let row_sums = Vec::from_iter(b.chunks(n).map(|row| row.iter().sum::<f32>()));
    assert_eq!(product.sum()?.backward()?.of(&left)?.to_vec::<f32>()?, row_sums.repeat(m));
    Ok(device.memory()?.peak > before)
}

on_each_device! {
    alone

    fn a_matmul_is_offloaded_when_all_three_sizes_reach_32(device) {
        let _host = Worker::on(fresh_cpu()).bind()?;
        assert!(goes_to(device, [32, 32, 32])? && goes_to(device, [33, 100, 65])?);
        for sizes in [[31, 64, 64], [64, 31, 64], [64, 64, 31]] {
            assert!(Offload::to(device).can_run(sizes, DType::F32)? && !goes_to(device, sizes)?);
        }
        assert!(!Offload::to(device).can_run([64; 3], DType::I64)?);
        assert!(!Offload::to(device).is_worthwhile([1 << 30; 3], DType::F32)?);
        assert_fails(Offload::to(Device::Cuda(999)).can_run([64; 3], DType::F32), &["cuda:999"]);
    }
}

#[test]
fn a_matmul_that_does_not_fit_stays_on_the_host() -> Outcome {
    let (_host, device) = (Worker::on(fresh_cpu()).bind()?, fresh_cpu());
    device.set_memory_limit(Some(3 * 4 * 32 * 32))?;
    assert!(!goes_to(device, [33, 32, 32])?);
    let batch = Tensor::ones([2, 32, 32], DType::F32)?;
    assert_eq!(Offload::to(device).matmul(&batch, &batch)?.to_vec::<f32>()?, [32.0; 2 * 32 * 32]);
    Ok(())
}
