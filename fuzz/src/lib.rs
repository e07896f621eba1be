//! What the fuzzers share. Their bodies are those of the suite's property tests.

#[allow(dead_code)]
#[path = "../../hl/src/cuda/cache.rs"]
mod cache;
#[path = "../../tests/suite/readers/targets.rs"]
pub mod targets;

use std::fs;
use std::path::{Path, PathBuf};

use cache::Cache;
use hotloop::{Device, Worker};
use targets::Target;

/// Makes a fuzzer of a target, which is the suite's or the fuzzer's own, and of any further readers that get each of its inputs too.
#[macro_export]
macro_rules! fuzz {
    ($target:ident $(, $further:ident)*) => {
        #[allow(unused_imports)]
        use $crate::targets::*;

        libfuzzer_sys::fuzz_target!(init: $crate::start(&$target), |input: &[u8]| {
            let folder = tempfile::tempdir().unwrap();
            ($target.read)(folder.path(), input);
            $($crate::$further(folder.path(), input);)*
        });
    };
}

/// Makes this thread a worker for good, and adds the seeds to the corpus: the first folder among the arguments.
pub fn start(target: &Target) {
    std::mem::forget(Worker::on(Device::CPU).seed(1).bind().unwrap());
    if let Some(corpus) = std::env::args_os().find(|argument| Path::new(argument).is_dir()) {
        for (index, seed) in (target.seeds)(tempfile::tempdir().unwrap().path()).iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

/// The folder of the tests' tiny `model`, or of its `adapter`.
pub fn tiny_model(kind: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../lm/tests/fixtures").join(kind)
}

/// Stores `input` in the cache of kernels and choices, and then puts it in the place of that entry's whole file.
pub fn cache(folder: &Path, input: &[u8]) {
    let (cache, key) = (Cache::below(Some(folder.into())), ["key"]);
    cache.put(&key, input);
    assert_eq!(cache.get(&key).unwrap(), input);
    fs::write(cache.path(&key).unwrap(), input).unwrap();
    assert!(cache.get(&key).is_none_or(|contents| contents == input[32..]));
}
