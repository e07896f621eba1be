#![no_main]

#[path = "../../cli/src/images/decode/mod.rs"]
mod decode;

use std::fs;
use std::path::Path;

use hotloop_fuzz::targets::Target;

const IMAGE: Target = Target {
    seeds: |_| {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../cli/tests/fixtures/images/colour");
        folder.read_dir().unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect()
    },
    read: |folder, input| {
        fs::write(folder.join("a"), input).unwrap();
        // A larger one is within the command's limit, but not within the fuzzer's.
        let size = image::ImageReader::new(std::io::Cursor::new(input))
            .with_guessed_format()
            .unwrap()
            .into_dimensions();
        if size.is_ok_and(|(width, height)| u64::from(width) * u64::from(height) > 1 << 22) {
            return false;
        }
        decode::read(&folder.join("a"))
            .map(|image| decode::resize(&image, Some(0.95), 8, &mut [0; 192]).unwrap())
            .is_ok()
    },
};

hotloop_fuzz::fuzz!(IMAGE);
