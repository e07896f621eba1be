//! Damaged files: no reader panics, or asks for memory that the file's real content does not call for.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use hotloop::data::Reader;
use hotloop::{Device, Worker};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::Folder;
use super::targets::{self, Target, gzipped, idx, zipped};
use crate::support::assert_fails;

/// Far above what the files here need, and above the names of the most classes that there can be.
const MODEST: usize = 2 << 20;
const CASES: u32 = 1000;

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

/// The system's allocator, which also notes each thread's largest request.
struct Watched;

// SAFETY: every call goes to the system's allocator unchanged, and the note needs no memory.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(size));
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

/// The result of `action`, and the most bytes that it asked for at once on this thread.
pub fn largest_allocation<T>(action: impl FnOnce() -> T) -> (T, usize) {
    LARGEST.set(0);
    (action(), LARGEST.get())
}

fn npy(shape: &str, values: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '<f4', 'fortran_order': True, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), values].concat()
}

#[test]
fn a_header_that_claims_too_much_is_refused_before_anything_is_allocated() {
    let files = Folder::new();
    let member = npy("(100000000, 2)", &[0; 12]);
    let archive = zipped(&[[b"x_train.npy", &member], [b"y_train.npy", &member]]);
    for (bytes, problem) in [
        (idx(8, &[1000, 1000, 1000], &[1, 2, 3]), "ends after 3 of its values"),
        (gzipped(&idx(14, &[u32::MAX; 3], &[0; 24])), "ends after 3 of its values"),
        (npy("(18446744073709551615, 2)", &[0; 12]), "ends after 3 of its values"),
        (archive, "x_train.npy: the header claims shape [100000000, 2]"),
        (b"\x93NUMPY\x02\0\xFF\xFF\xFF\x7F{".to_vec(), "header, which claims 2147483647 bytes"),
        (npy("(4000000000, 0)", &[]), "expected numbers for at least one sample"),
    ] {
        let path = files.write("a", bytes);
        let (result, largest) = largest_allocation(|| Reader::new().label("1").load(path));
        assert_fails(result, &[problem]);
        assert!((1..1 << 17).contains(&largest), "{problem}: {largest}");
    }
}

/// Reads copies of each seed with a few bytes changed, put in or taken out, and maybe with the end cut off.
fn survives_damage(target: Target) {
    let _worker = Worker::on(Device::CPU).seed(1).bind().unwrap();
    let (seeds, read) =
        ((target.seeds)(Folder::new().0.path()), |input: &[u8]| (target.read)(Folder::new().0.path(), input));
    assert_eq!(seeds.iter().position(|seed| !read(seed)), None, "a seed is refused");
    let byte = prop_oneof![any::<u8>(), select(&b"\0\xFF\x7F\"\n\r\t,;.-e 019()'"[..])];
    // Headers are at the start, and a zip archive's at the end.
    let edits = prop::collection::vec((any::<Index>(), 0..3, byte, 0..6), 1..4);
    let cases =
        (select(seeds), edits, prop::option::weighted(0.2, any::<Index>()), prop::bool::weighted(0.1));
    let accepted = Cell::new(0);
    let config =
        Config { cases: CASES, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&cases, |(mut bytes, edits, cut, pack)| {
        for (place, region, byte, edit) in edits {
            let near = place.index(bytes.len().min(128));
            let place = [place.index(bytes.len()), near, bytes.len() - 1 - near][region as usize];
            match edit {
                0 => bytes.insert(place, byte),
                1 => _ = bytes.remove(place),
                _ => bytes[place] = byte,
            }
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        let input = if pack { gzipped(&bytes) } else { bytes };
        let (is_accepted, largest) = largest_allocation(|| read(&input));
        prop_assert!(largest < MODEST, "asked for {} bytes", largest);
        accepted.set(accepted.get() + u32::from(is_accepted));
        Ok(())
    });
    outcome.unwrap();
    assert!((1..CASES).contains(&accepted.get()), "the damage was never harmless, or always");
}

#[test]
fn damaged_idx_files_do_no_harm() {
    survives_damage(targets::IDX);
}

#[test]
fn damaged_npy_files_do_no_harm() {
    survives_damage(targets::NPY);
}

#[test]
fn damaged_npz_files_do_no_harm() {
    survives_damage(targets::NPZ);
}

#[test]
fn damaged_tables_do_no_harm() {
    survives_damage(targets::TABLE);
}

#[test]
fn damaged_preparations_do_no_harm() {
    survives_damage(targets::PREPARATION);
}

#[test]
fn damaged_texts_and_token_files_do_no_harm() {
    survives_damage(targets::TOKENS);
}

#[test]
fn damaged_weights_do_no_harm() {
    survives_damage(targets::WEIGHTS);
}

#[test]
fn damaged_checkpoints_and_logs_do_no_harm() {
    survives_damage(targets::RUN);
}

#[test]
fn damaged_sharded_checkpoints_do_no_harm() {
    survives_damage(targets::SHARDS);
}
