//! Whether a copy of a library suits this machine's driver and cards.

use std::ffi::c_int;
use std::path::Path;

use super::{Library, Loaded, Version, search};
use crate::cuda;

/// CUDA 13 and cuDNN 9.11 dropped the cards before this one.
const TURING: u32 = 75;
const CUDNN_WITHOUT_VOLTA: Version = Version::new(9, 11, 0);

/// What a library has to run on.
pub(super) struct Machine {
    /// The newest major version of CUDA that the driver runs; with no driver, any.
    pub driver: u32,
    /// The different architectures of the cards that Hotloop can use, oldest first.
    pub cards: Vec<u32>,
    /// Whether a copy that serves only some of them will do.
    pub takes_some: bool,
}

impl Machine {
    pub fn this() -> Machine {
        let driver =
            Library::Driver.load().and_then(Loaded::version).map_or(u32::MAX, |version| version.major);
        let mut cards = Vec::from_iter(cuda::usable_cards().iter().map(|card| card.1));
        cards.sort_unstable();
        cards.dedup();
        Machine { driver, cards, takes_some: false }
    }

    /// What `pip install` should be given.
    pub fn package(&self, library: Library) -> String {
        let has_volta = self.cards.first().is_some_and(|&oldest| oldest < TURING);
        let package = library.entry().packages[usize::from(self.driver >= 13 && !has_volta)];
        match library {
            Library::Cudnn if has_volta => format!("'{package}<{CUDNN_WITHOUT_VOLTA}'"),
            _ => package.to_owned(),
        }
    }

    /// What speaks against the file at `path`, whose name says that it is for CUDA `major` or later.
    pub fn objection_to_file(&self, path: &Path, major: u32) -> Option<String> {
        let major = if is_from_cuda_13_wheel(path) { 13 } else { major };
        if major > self.driver {
            return Some(format!("needs a newer driver than this one for CUDA {}", self.driver));
        }
        let card = self.unserved(|card| major < 13 || card >= TURING)?;
        Some(format!("is for CUDA {major}, which does not support {card}"))
    }

    /// What only the open library can tell.
    pub fn objection_to(&self, loaded: &Loaded) -> Option<String> {
        let version = loaded.version.ok()?;
        let card = match loaded.library {
            Library::Cudnn => self.unserved(|card| version < CUDNN_WITHOUT_VOLTA || card >= TURING),
            Library::Nvrtc => {
                let known = nvrtc_architectures(loaded)?;
                self.unserved(|card| known.contains(&card))
            }
            _ => None,
        }?;
        Some(format!("is version {version}, which does not support {card}"))
    }

    /// The card for whose sake a copy is turned down, in words.
    fn unserved(&self, serves: impl Fn(u32) -> bool) -> Option<String> {
        let card = self.cards.iter().find(|&&card| !serves(card))?;
        let will_do = self.takes_some && self.cards.iter().any(|&other| serves(other));
        (!will_do).then(|| format!("compute capability {}.{}", card / 10, card % 10))
    }
}

/// cuDNN, NCCL and others give their files for CUDA 12 and 13 one name, and some of them one folder too. The wheel
/// that was installed last is then the one whose record has the file's size.
fn is_from_cuda_13_wheel(path: &Path) -> bool {
    let Some(packages) = path.ancestors().nth(4) else { return false };
    let (Ok(relative), Ok(file)) = (path.strip_prefix(packages), path.metadata()) else { return false };
    let (start, end) = (format!("{},", relative.display()), format!(",{}", file.len()));
    let lists_it =
        |record: String| record.lines().any(|line| line.starts_with(&start) && line.ends_with(&end));
    let records = || search::matching(packages, "nvidia_*_cu13-*.dist-info/RECORD").into_iter();
    relative.starts_with("nvidia/cu13") || records().flat_map(std::fs::read_to_string).any(lists_it)
}

fn nvrtc_architectures(nvrtc: &Loaded) -> Option<Vec<u32>> {
    type Getter = unsafe extern "C" fn(*mut u32) -> c_int;
    let mut count = 0;
    // SAFETY: both functions have that signature, and the second writes as many numbers as the first says.
    unsafe {
        (nvrtc.symbol::<Getter>("nvrtcGetNumSupportedArchs")?(&mut count) == 0).then_some(())?;
        let mut all = vec![0; count as usize];
        (nvrtc.symbol::<Getter>("nvrtcGetSupportedArchs")?(all.as_mut_ptr()) == 0).then_some(all)
    }
}
