//! Philox4x32-10 in cuRAND's layout, so that the CPU, the GPU and cuRAND agree bit for bit.
//!
//! The seed is the key. Numbers 4q to 4q + 3 come from the counter (q / 65536, 0, q % 65536, 0), where
//! the quotient runs on into the second word. The functions are inlined, so that they get the caller's SIMD.

mod generator;

pub use generator::Generator;

/// CUDA source of the function `philox` and the structure `Philox`.
pub const SOURCE: &str = include_str!("philox.cu");

const LANES: usize = 16;

/// The four words of each of `N` consecutive blocks, from block `first`.
#[inline(always)]
pub fn blocks<const N: usize>(seed: u64, first: u64) -> [[u32; N]; 4] {
    let mut words = [[0; N]; 4];
    let [a, b, c, d] = &mut words;
    for lane in 0..N {
        let block = (first + lane as u64) & (u64::MAX >> 2);
        (a[lane], b[lane], c[lane]) = ((block >> 16) as u32, (block >> 48) as u32, block as u32 & 0xFFFF);
    }
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _round in 0..10 {
        for lane in 0..N {
            let (low, high) = (0xD251_1F53 * u64::from(a[lane]), 0xCD9E_8D57 * u64::from(c[lane]));
            (a[lane], b[lane]) = ((high >> 32) as u32 ^ b[lane] ^ key[0], high as u32);
            (c[lane], d[lane]) = ((low >> 32) as u32 ^ d[lane] ^ key[1], low as u32);
        }
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    words
}

/// In (0, 1].
#[inline(always)]
fn to_uniform(bits: u32) -> f32 {
    const SCALE: f32 = 1.0 / (1u64 << 32) as f32;
    bits as f32 * SCALE + SCALE / 2.0
}

/// Writes the number at each position of each seed's sequence.
#[inline(always)]
pub fn uniform_at(seeds: &[i64], positions: &[i64], out: &mut [f32]) {
    let (Some(&seed), Some(&first)) = (seeds.first(), positions.first()) else { return };
    let mut is_run = true;
    for (index, (&own_seed, &position)) in seeds.iter().zip(positions).enumerate() {
        is_run &= (own_seed == seed) & (position == first.wrapping_add(index as i64));
    }
    if !is_run {
        for ((out, &seed), &position) in out.iter_mut().zip(seeds).zip(positions) {
            *out = to_uniform(blocks::<1>(seed as u64, position as u64 / 4)[position as usize % 4][0]);
        }
        return;
    }
    uniform_from(Generator { seed: seed as u64, offset: first as u64 }, out);
}

/// Writes the numbers from a position on.
#[inline(always)]
pub(crate) fn uniform_from(Generator { seed, offset }: Generator, mut out: &mut [f32]) {
    let (mut block, mut skip) = (offset / 4, offset as usize % 4);
    while !out.is_empty() {
        let words = blocks::<LANES>(seed, block);
        let mut numbers = [0.0; 4 * LANES];
        for (index, number) in numbers.iter_mut().enumerate() {
            *number = to_uniform(words[index % 4][index / 4]);
        }
        let (now, later) = out.split_at_mut(out.len().min(numbers.len() - skip));
        now.copy_from_slice(&numbers[skip..skip + now.len()]);
        (block, skip, out) = (block + LANES as u64, 0, later);
    }
}
