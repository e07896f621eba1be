//! The files here were written by Pillow; see `tests/fixtures/images.py`.

use std::fs;
use std::path::PathBuf;

use super::*;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/images").join(name)
}

/// The files in a folder, which must number `count`.
fn files(folder: &str, count: usize) -> Vec<PathBuf> {
    let paths = Vec::from_iter(fixture(folder).read_dir().unwrap().map(|entry| entry.unwrap().path()));
    assert_eq!(paths.len(), count);
    paths
}

#[test]
fn every_format_colour_type_and_orientation_gives_the_same_picture() {
    let colours = [[200, 30, 30], [30, 200, 30], [30, 30, 200], [255; 3]];
    for (folder, count, expected) in
        [("colour", 18, colours), ("grey", 4, [0, 85, 170, 255].map(|grey| [grey; 3]))]
    {
        for path in files(folder, count) {
            let image = read(&path).unwrap();
            assert_eq!(image.dimensions(), (48, 32), "{}", path.display());
            let found = [(8, 6), (40, 6), (8, 26), (40, 26)].map(|place| image[place].0);
            let is_close =
                found.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| a.abs_diff(*b) <= 6);
            assert!(is_close, "{}: {found:?}", path.display());
        }
    }
}

#[test]
fn the_centre_is_resized_as_pillow_and_torchvision_do_it() {
    let (image, mut square) = (read(&fixture("waves.png")).unwrap(), vec![0; 24 * 24 * 3]);
    resize(&image, Some(0.95), 24, &mut square).unwrap();
    let expected = read(&fixture("waves-centre.png")).unwrap();
    let worst = square.iter().zip(expected.iter()).map(|(a, b)| a.abs_diff(*b)).max();
    assert!(worst <= Some(1), "{worst:?}");
}

#[test]
fn an_image_of_any_size_fills_its_square() {
    for (width, height) in [(1, 1), (1, 3000), (3001, 2), (25, 25), (24, 24), (97, 31)] {
        for crop in [None, Some(0.95), Some(1.0)] {
            let mut square = vec![0; 24 * 24 * 3];
            resize(&RgbImage::from_pixel(width, height, [77; 3].into()), crop, 24, &mut square).unwrap();
            assert!(square.iter().all(|&value| value == 77), "{width} x {height}, {crop:?}");
        }
    }
}

#[test]
fn a_cut_file_is_an_error_or_has_all_its_pixels() {
    for path in files("colour", 18) {
        let bytes = fs::read(&path).unwrap();
        let whole = decode(&bytes).unwrap();
        for len in 0..bytes.len() {
            // What is cut off may be the orientation alone.
            let has_all = |image: RgbImage| image == whole || path.ends_with("turned.webp");
            assert!(decode(&bytes[..len]).ok().is_none_or(has_all), "{} at {len}", path.display());
        }
    }
}

#[test]
fn a_jpeg_may_have_a_thumbnail_and_a_tail_but_not_a_huge_size() {
    let jpeg = fs::read(fixture("colour/orientation-1.jpg")).unwrap();
    let with_thumbnail =
        [&jpeg[..2], &[0xFF, 0xEF], &(jpeg.len() as u16 + 2).to_be_bytes(), &jpeg, &jpeg[2..]].concat();
    assert!(decode(&[&with_thumbnail[..], b"a video\xFF\xDA follows"].concat()).is_ok());
    let cut = decode(&with_thumbnail[..with_thumbnail.len() - 9]).unwrap_err();
    assert!(cut.to_string().contains("no end marker"), "{cut}");

    let (mut huge, frame) =
        (jpeg.clone(), jpeg.windows(2).position(|marker| marker == [0xFF, 0xC0]).unwrap());
    huge[frame + 5..frame + 9].fill(0xEE);
    assert!(decode(&huge).unwrap_err().to_string().contains("61166 x 61166 pixels"));
}
