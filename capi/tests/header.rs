//! The committed header is the one that cbindgen makes, so that building needs no cbindgen.

use std::path::Path;

#[test]
fn the_header_matches_the_source() -> Result<(), Box<dyn std::error::Error>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml"))?;
    let mut made = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/lib.rs"))
        .generate()?
        .write(&mut made);

    let header = folder.join("include/hotloop.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &made)?;
    }
    assert!(std::fs::read(header)? == made, "hotloop.h is out of date: run this test with UPDATE_HEADER=1");
    Ok(())
}
