//! A bounded cache for what a library is slow to make: plans, algorithms and the outcomes of trials.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use hotloop_hl::{Device, ErrorKind, Result, error};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// The tick of its last use, and the value, which is locked while it is made.
type Entry<V> = (u64, Arc<Mutex<Option<V>>>);

struct State<K, V> {
    tick: u64,
    evictions: usize,
    entries: FxHashMap<K, Entry<V>>,
}

/// Values that were used recently. One that is evicted lives on in its clones.
pub(crate) struct Cache<K, V> {
    /// What the values are, in the plural.
    what: &'static str,
    most: usize,
    state: Mutex<State<K, V>>,
}

impl<K: Clone + Eq + Hash, V: Clone> Cache<K, V> {
    pub const fn new(what: &'static str, most: usize) -> Self {
        let entries = FxHashMap::with_hasher(FxBuildHasher);
        Cache { what, most, state: Mutex::new(State { tick: 0, evictions: 0, entries }) }
    }

    /// The value for `key`. Of several threads that ask for it, one makes it. An error is not cached, since its
    /// cause may pass, so a lasting refusal belongs in the value: see [`or_refusal`].
    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<V> {
        let mut state = self.state.lock();
        let State { tick, evictions, entries } = &mut *state;
        *tick += 1;
        let (used, slot) = entries.entry(key).or_default();
        *used = *tick;
        let (slot, mut evicted) = (slot.clone(), None);
        if entries.len() > self.most {
            // The older of two at random. Evicting the very oldest would miss every time, once there is one key too many
            // in rotation.
            let pair = entries.iter().skip(FxBuildHasher.hash_one(*tick) as usize % self.most).take(2);
            let older = pair.min_by_key(|(_, (used, _))| used).map(|(key, _)| key.clone());
            (evicted, *evictions) = (older.and_then(|key| entries.remove(&key)), *evictions + 1);
        }
        let is_thrashing = evicted.is_some() && *evictions == self.most;
        // A value's destructor may take a library's lock.
        drop((state, evicted));
        if is_thrashing {
            let (what, most) = (self.what, self.most);
            log::warn!(
                "{what} are being made over and over, as only {most} are kept; pad the inputs to fewer shapes"
            );
        }
        let mut value = slot.lock();
        match &*value {
            Some(known) => Ok(known.clone()),
            None => Ok(value.insert(make()?).clone()),
        }
    }
}

/// Splits the failures of a library on `device`. A lack of memory may pass, and is the outer error. A refusal lasts, and
/// is the inner one.
pub(crate) fn or_refusal<T>(device: Device, result: Result<T>) -> Result<Result<T>> {
    /// A library that cannot load its kernels reports only an internal error. With fewer bytes free, that is why.
    const NEARLY_FULL: usize = 256 << 20;
    let Err(failure) = &result else { return Ok(result) };
    match failure.kind() {
        ErrorKind::OutOfMemory => Err(failure.clone()),
        ErrorKind::Device if device.memory()?.free.is_some_and(|free| free < NEARLY_FULL) => {
            Err(error!(OutOfMemory, "{device} is out of memory: {}", failure.message()))
        }
        _ => Ok(result),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_not_kept() {
        let cache = Cache::new("numbers", 2);
        assert!(cache.get('a', || Err(error!(OutOfMemory, "not now"))).is_err());
        assert_eq!([1, 2].map(|new| cache.get('a', || Ok(new)).unwrap()), [1, 1]);
    }

    #[test]
    fn a_few_keys_too_many_in_rotation_cost_only_a_few_misses() {
        let (cache, mut misses) = (Cache::new("numbers", 100), 0);
        for key in (0..20).flat_map(|_| 0..105) {
            let make = || {
                misses += 1;
                Ok(key)
            };
            assert_eq!(cache.get(key, make).unwrap(), key);
        }
        assert!(misses < 20 * 105 / 4, "{misses}");
        assert_eq!(cache.state.lock().entries.len(), 100);
    }
}
