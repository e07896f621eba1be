//! Handles: numbers that stand for objects. No number is used twice, so a handle that is stale or of another kind
//! finds nothing.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hotloop_hl::{Error, Result, error};
use parking_lot::{Mutex, MutexGuard, RwLock};

pub type Object = Box<dyn Any + Send + Sync>;

static OBJECTS: RwLock<BTreeMap<usize, Object>> = RwLock::new(BTreeMap::new());

thread_local! {
    /// The handles to release when the step's function that is running returns.
    static TEMPORARY: RefCell<Option<Vec<usize>>> = const { RefCell::new(None) };
}

/// The objects of type `T` that C code holds as `*mut H`. The type is what tells one kind from another.
pub struct Handles<H, T> {
    kind: &'static str,
    types: PhantomData<fn() -> (H, T)>,
}

impl<H, T: Any + Clone + Send + Sync> Handles<H, T> {
    pub const fn new(kind: &'static str) -> Self {
        Self { kind, types: PhantomData }
    }

    pub fn insert(&self, object: T) -> *mut H {
        // Above every real address, so that a pointer passed by mistake finds nothing either.
        static NEXT: AtomicUsize = AtomicUsize::new(1 << (usize::BITS - 2));
        let number = NEXT.fetch_add(16, Relaxed);
        OBJECTS.write().insert(number, Box::new(object));
        std::ptr::without_provenance_mut(number)
    }

    /// As [`insert`](Self::insert). Inside [`with_temporaries`], the handle lasts until that returns.
    pub fn insert_temporary(&self, object: T) -> *mut H {
        let handle = self.insert(object);
        let _ = TEMPORARY.try_with(|list| list.borrow_mut().as_mut().map(|list| list.push(handle.addr())));
        handle
    }

    pub fn get(&self, handle: *mut H) -> Result<T> {
        let found = OBJECTS.read().get(&handle.addr()).and_then(|object| object.downcast_ref().cloned());
        found.ok_or_else(|| self.unknown(handle))
    }

    pub fn destroy(&self, handle: *mut H) -> Result<()> {
        take(handle.addr(), |object| object.is::<T>()).map(drop).ok_or_else(|| self.unknown(handle))
    }

    #[cold]
    fn unknown(&self, handle: *mut H) -> Error {
        if handle.is_null() {
            return error!(Invalid, "the {} is null", self.kind);
        }
        error!(Invalid, "{handle:p} is no {}: it was destroyed, or is something else", self.kind)
    }
}

/// Takes an object out, if `accept` agrees. It is dropped outside the lock, since that may run the program's own code.
pub fn take(handle: usize, accept: impl FnOnce(&Object) -> bool) -> Option<Object> {
    match OBJECTS.write().entry(handle) {
        Entry::Occupied(entry) if accept(entry.get()) => Some(entry.remove()),
        _ => None,
    }
}

/// Runs `body`, and then releases the temporary handles that it has made.
pub fn with_temporaries<R>(body: impl FnOnce() -> R) -> R {
    let outer = TEMPORARY.try_with(|list| list.replace(Some(Vec::new()))).ok().flatten();
    scopeguard::defer! {
        let own = TEMPORARY.try_with(|list| list.replace(outer)).ok().flatten();
        own.into_iter().flatten().for_each(|handle| drop(take(handle, |_| true)));
    }
    body()
}

/// Locks an object that serves one call at a time. Waiting could be for the thread's own outer call.
pub fn exclusive<'a, T>(object: &'a Mutex<T>, kind: &str) -> Result<MutexGuard<'a, T>> {
    object.try_lock().ok_or_else(|| error!(Invalid, "the {kind} is in use by another call"))
}
