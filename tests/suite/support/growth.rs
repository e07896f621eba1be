//! Whether memory stays flat, as the system, the C allocator and the driver see it.

use std::time::{Duration, Instant};
use std::{fs, thread};

use hotloop::Device;

use super::Outcome;

pub const KIB: i64 = 1024;

/// What a leak would raise. The first four are bytes.
const MEASURES: [&str; 6] = ["resident", "heap", "live", "device", "threads", "files"];
type Usage = [i64; 6];

/// The bytes that `malloc` has handed out, to Rust and to NVIDIA's libraries. Unlike the resident size, they show a
/// leak of a few bytes at a time.
fn heap() -> i64 {
    #[repr(C)]
    struct Counts([u32; 10]);
    unsafe extern "C" {
        safe fn mallinfo() -> Counts;
    }
    let Counts([_, _, _, _, mapped, _, _, in_arenas, _, _]) = mallinfo();
    i64::from(mapped) + i64::from(in_arenas)
}

fn usage(device: Device) -> Outcome<Usage> {
    device.synchronize()?;
    let status = fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
    let count = |folder| fs::read_dir(folder).map(|entries| entries.count() as i64);
    let memory = device.memory()?;
    // For a GPU, all that the driver does not call free.
    let taken = if device.is_cuda() {
        device.info()?.total_memory - memory.free.ok_or("the driver does not tell")?
    } else {
        memory.reserved
    };
    Ok([
        KIB * resident.ok_or("the system does not tell the resident size")?.parse::<i64>()?,
        heap(),
        memory.live as i64,
        taken as i64,
        count("/proc/self/task")?,
        count("/proc/self/fd")?,
    ])
}

/// Calls `once` to warm up and then `count` times, and asserts that nothing grows by more than `slack`.
pub fn assert_flat(
    name: &str,
    device: Device,
    [warm_up, count]: [usize; 2],
    slack: Usage,
    mut once: impl FnMut(usize) -> Outcome,
) -> Outcome {
    (0..warm_up).try_for_each(&mut once)?;
    let (start, began) = (usage(device)?, Instant::now());
    println!("{name} on {device}: {MEASURES:?}\n{:>9} {start:?}", 0);
    for fifth in 0..5 {
        (fifth * count / 5..(fifth + 1) * count / 5).try_for_each(&mut once)?;
        println!("{:>9} {:?} after {:.1?}", (fifth + 1) * count / 5, usage(device)?, began.elapsed());
    }
    // The threads of a dropped stream or pool take a moment to end.
    let stopped = Instant::now();
    loop {
        let end = usage(device)?;
        let Some(grown) = (0..MEASURES.len()).find(|&at| end[at] - start[at] > slack[at]) else {
            return Ok(());
        };
        assert!(
            stopped.elapsed().as_secs() < 3,
            "{name}: {} grew from {} to {}",
            MEASURES[grown],
            start[grown],
            end[grown]
        );
        thread::sleep(Duration::from_millis(20));
    }
}
