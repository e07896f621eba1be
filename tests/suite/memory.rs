//! Memory accounting, the cap, and fills.

use hotloop_hl::library::Library;
use hotloop_hl::{Buffer, Device, ErrorKind, Generator, Stream, Worker};

use crate::support::buffers::{MIB, contents, filled, holds_only};
use crate::support::{Outcome, assert_fails, delay, fresh_cpu};

fn draw(stream: &Stream, generator: Generator, counts: &[usize]) -> Outcome<Vec<f32>> {
    Worker::set_generator(generator);
    let buffer = Buffer::zeroed(stream, 4 * counts.iter().sum::<usize>())?;
    let mut start = 0;
    for count in counts {
        stream.fill_uniform(&buffer, start..start + 4 * count)?;
        start += 4 * count;
    }
    Ok(contents(stream, &buffer)?.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect())
}

on_each_device! {
    fn a_fill_of_any_width_stays_inside_its_range(device) {
        let stream = Stream::new(device)?;
        for (width, count, start) in [(1, 5, 1), (2, 7, 2), (2, 7, 1), (4, 1, 4), (4, 70_001, 8), (8, 70_001, 8), (3, 9, 2), (16, 4, 0)] {
            let value = Vec::from_iter(1..=width as u8);
            let buffer = filled(&stream, start + width * count + 5, 99)?;
            stream.fill_with(&buffer, start..start + width * count, &value)?;
            let expected = [vec![99; start], value.repeat(count), vec![99; 5]].concat();
            assert!(contents(&stream, &buffer)? == expected, "{count} values of {width} bytes from {start}");
        }
        let buffer = Buffer::zeroed(&stream, 8)?;
        assert_fails(stream.fill_with(&buffer, 0..6, &[1, 2, 3, 4]), &["6 bytes", "4-byte"]);
        assert_fails(stream.fill_with(&buffer, 0..8, &[]), &["1 to 16 bytes"]);
        assert_fails(stream.fill_with(&buffer, 4..12, &[1, 2]), &["do not fit"]);
        assert_fails(stream.fill_uniform(&buffer, 1..5), &["aligned f32"]);
    }

    fn random_numbers_do_not_depend_on_the_device_or_the_size_of_the_draws(device) {
        let (stream, host) = (Stream::new(device)?, Stream::new(fresh_cpu())?);
        for offset in [0, 3, (1 << 50) - 5, u64::MAX - 6] {
            let generator = Generator { seed: 0x1234_5678_9ABC, offset };
            let whole = draw(&host, generator, &[300_000])?;
            assert!(whole.iter().all(|&number| 0.0 < number && number <= 1.0));
            assert!(draw(&stream, generator, &[1, 2, 0, 1021, 298_976])? == whole);
        }
    }

    fn borrowed_memory_is_neither_counted_nor_freed(device) {
        let stream = Stream::new(device)?;
        let owner = filled(&stream, 6, 1)?;
        // SAFETY: the owner outlives the work, and is used only on this stream.
        let part = unsafe { Buffer::from_raw(&stream, owner.address() + 2, 3) };
        stream.fill_bytes(&part, 0..3, 2)?;
        assert_fails(stream.copy(&owner, 0..3, &part, 0), &["overlap"]);
        drop(part);
        assert_eq!(contents(&stream, &owner)?, [1, 1, 2, 2, 2, 1]);
    }
}

/// Lifts the cap at the end, also after a failure, since other tests share the GPU.
struct Capped(Device);

impl Drop for Capped {
    fn drop(&mut self) {
        self.0.set_memory_limit(None).unwrap();
    }
}

on_each_device! {
    alone

    fn the_cap_refuses_with_sizes_and_the_worker_goes_on(device) {
        let (stream, _capped) = (Worker::stream()?, Capped(device));
        let limit = device.memory()?.live + 3 * MIB;
        device.set_memory_limit(Some(limit))?;
        device.reset_peak_memory()?;
        let first = filled(&stream, 2 * MIB, 1)?;
        assert!(device.can_allocate(MIB)? && !device.can_allocate(MIB + 1)?);
        let error = Buffer::zeroed(&stream, 2 * MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_fails::<()>(Err(error), &["asked for 2.0 MiB", "held by live tensors", "under a limit of"]);
        assert_eq!(device.memory()?.peak, limit - MIB);
        drop(first);
        assert!(holds_only(&stream, &filled(&stream, 3 * MIB, 2)?, 2)?);
        let memory = device.memory()?;
        assert_eq!((memory.live, memory.peak, memory.limit), (limit - 3 * MIB, limit, Some(limit)));
    }

    fn freed_memory_stays_reserved_until_it_is_given_back(device) {
        let stream = Worker::stream()?;
        device.release_cached_memory()?;
        let before = device.memory()?;
        let buffer = filled(&stream, 96 * MIB, 1)?;
        delay(&stream, 300)?;
        drop(buffer);
        assert_eq!(device.memory()?.live, before.live);
        assert!(device.memory()?.reserved >= 96 * MIB);
        device.release_cached_memory()?;
        assert!(device.memory()?.reserved <= before.reserved + 32 * MIB);
        assert!(!device.can_allocate(1 << 50)?);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn memory_that_is_still_being_freed_is_reclaimed_for_a_new_allocation_on_cuda_alone() {
    crate::support::on_gpu(true, |device| {
        let (first, second) = (Stream::new(device)?, Stream::new(device)?);
        device.release_cached_memory()?;
        let most = device.memory()?.free.unwrap() / 5 * 3;
        let buffer = Buffer::zeroed(&first, most)?;
        assert_fails(Buffer::zeroed(&second, most), &["out of memory", "GiB free"]);
        assert!(device.memory()?.free > Some(most / 2), "the failed attempt kept its memory");
        delay(&first, 100)?;
        drop(buffer);
        assert_eq!(Buffer::zeroed(&second, most + 64 * MIB)?.len(), most + 64 * MIB);
        Ok(device.release_cached_memory()?)
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn freed_memory_beside_live_buffers_goes_back_or_counts_against_a_process_limit_on_cuda_alone() {
    crate::support::on_gpu(true, |device| {
        let stream = Stream::new(device)?;
        for kept in [MIB, 40 * MIB] {
            device.release_cached_memory()?;
            let before = device.memory()?.reserved;
            drop(Buffer::zeroed(&stream, 1024 * MIB)?);
            let _kept = Buffer::zeroed(&stream, kept)?;
            device.set_process_memory_limit(before + 4096 * MIB)?;
            let (room, memory) = (device.memory_room(), device.memory());
            device.set_memory_limit(None)?;
            let (room, reserved) = (room?, memory?.reserved - before);
            // The driver and the libraries get 1 GiB.
            assert!(reserved + room <= 3072 * MIB, "{reserved} and {room} beside {kept}");
            assert!(kept > MIB || reserved <= 32 * MIB, "{reserved} beside {kept}");
        }
        // Small and large blocks have a pool each, and one limit.
        device.release_cached_memory()?;
        let before = device.memory()?.reserved;
        device.set_memory_limit(Some(before + 1024 * MIB))?;
        let reserved = [16, 896].map(|each| -> hotloop::Result<usize> {
            drop(
                (0..896 / each)
                    .map(|_| Buffer::zeroed(&stream, each * MIB))
                    .collect::<Result<Vec<_>, _>>()?,
            );
            stream.synchronize()?;
            Ok(device.memory()?.reserved - before)
        });
        device.set_memory_limit(None)?;
        for reserved in reserved {
            assert!(reserved? <= 1024 * MIB);
        }
        Ok(device.release_cached_memory()?)
    });
}

#[test]
#[ignore = "needs cuRAND"]
fn uniform_fills_are_those_of_curand() -> Outcome {
    type Handle = *mut std::ffi::c_void;
    const PHILOX: i32 = 161;
    let (curand, seed) = (Library::Curand.load()?, 0xFEDC_BA98_7654_3210);
    let (mut handle, mut expected) = (std::ptr::null_mut(), vec![0f32; 1 << 19]);
    // SAFETY: these are the functions' signatures, and the output has the length given.
    let statuses = unsafe {
        let create: unsafe extern "C" fn(*mut Handle, i32) -> i32 =
            curand.symbol("curandCreateGeneratorHost").unwrap();
        let set_seed: unsafe extern "C" fn(Handle, u64) -> i32 =
            curand.symbol("curandSetPseudoRandomGeneratorSeed").unwrap();
        let generate: unsafe extern "C" fn(Handle, *mut f32, usize) -> i32 =
            curand.symbol("curandGenerateUniform").unwrap();
        [
            create(&mut handle, PHILOX),
            set_seed(handle, seed),
            generate(handle, expected.as_mut_ptr(), expected.len()),
        ]
    };
    assert_eq!(statuses, [0; 3]);
    assert!(draw(&Stream::new(fresh_cpu())?, Generator::new(seed), &[expected.len()])? == expected);
    Ok(())
}
