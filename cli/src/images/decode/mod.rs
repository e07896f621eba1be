//! From an image file to a square of RGB pixels.

use std::io::Cursor;
use std::panic::catch_unwind;
use std::path::Path;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use hotloop::{Error, ErrorKind, Result};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

/// The most bytes of a file, and of its decoded pixels. Each thread holds both.
const MOST_BYTES: u64 = 512 << 20;

type Cause = Box<dyn std::error::Error>;

/// The format of a file that begins with `head`, or why it is not read.
pub fn format_of(head: &[u8]) -> Result<ImageFormat, String> {
    match image::guess_format(head) {
        Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP)) => Ok(format),
        Ok(other) => Err(format!(
            "this is in {} format; save it as PNG, JPEG or WebP",
            format!("{other:?}").to_uppercase()
        )),
        Err(_) if head.is_empty() => Err("the file is empty".into()),
        Err(_) => Err("this is not a PNG, JPEG or WebP image".into()),
    }
}

/// The image as a viewer shows it: upright, and on white where it is transparent.
pub fn read(path: &Path) -> Result<RgbImage> {
    let failed = |cause| Error::io(path, &cause);
    let decoded = match std::fs::metadata(path).map_err(failed)?.len() {
        ..=MOST_BYTES => {
            let bytes = std::fs::read(path).map_err(failed)?;
            catch_unwind(|| decode(&bytes)).unwrap_or_else(|_| Err("the image is damaged".into()))
        }
        _ => Err(format!("the file passes the limit of {} MiB", MOST_BYTES >> 20).into()),
    };
    decoded.map_err(|cause| {
        Error::new(ErrorKind::Data, format!("{}: {}", path.display(), cause.to_string().trim_end()))
    })
}

fn decode(bytes: &[u8]) -> Result<RgbImage, Cause> {
    let (format, damaged) = (format_of(bytes)?, |cause| format!("the image is damaged or cut: {cause}"));
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if decoder.total_bytes() > MOST_BYTES || width == 0 || height == 0 {
        return Err(format!(
            "{width} x {height} pixels are not within the limit of {} MiB",
            MOST_BYTES >> 20
        )
        .into());
    } else if format == ImageFormat::Jpeg && !has_end(bytes) {
        return Err("the image is cut: the JPEG file has no end marker".into());
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    if !image.color().has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image[(x, y)].0.map(u32::from);
        colour.map(|own| (255 - ((255 - own) * alpha + 127) / 255) as u8).into()
    }))
}

/// Whether a JPEG's end marker follows its first scan. The decoder fills a cut file with grey, and says nothing.
fn has_end(jpeg: &[u8]) -> bool {
    let mut rest = &jpeg[2..];
    loop {
        // Whole segments are skipped, since a thumbnail in one has an end marker of its own.
        let skipped = match *rest {
            [0xFF, 0xDA, ..] => return rest.windows(2).rev().any(|marker| marker == [0xFF, 0xD9]),
            [0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            [] => return false,
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}

/// Resizes `image` into a `square` of this `side`, with antialiasing: all of it, or its centre. That has the share
/// `crop` of the shorter side, and lies where timm's resize and centre crop put it.
pub fn resize(
    image: &RgbImage,
    crop: Option<f64>,
    side: u32,
    square: &mut [u8],
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom));
    let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image)?;
    let (mut square, mut resizer) = (TypedImage::from_buffer(side, side, square)?, Resizer::new());
    let Some(crop) = crop else { return Ok(resizer.resize_typed(&source, &mut square, &options)?) };

    let (size, shorter) = (f64::from(side), f64::from(image.width().min(image.height())));
    let [(left, width), (top, height)] = [image.width(), image.height()].map(f64::from).map(|len| {
        let resized = ((size / crop).floor() * len / shorter).floor();
        let start = ((resized - size) / 2.0).round_ties_even() * len / resized;
        (start, (size * len / resized).min(len - start))
    });
    // Across first, as Pillow does. The other order rounds otherwise, which moves a ResNet's logits by a tenth.
    let reach = 2.0 * (height / size).max(1.0) + 1.0;
    let (first, end) =
        ((top - reach).floor().max(0.0), (top + height + reach).ceil().min(image.height().into()));
    let mut band = TypedImage::new(side, (end - first) as u32);
    resizer.resize_typed(&source, &mut band, &options.crop(left, first, width, end - first))?;
    let height = height.min(end - first - (top - first));
    Ok(resizer.resize_typed(&band, &mut square, &options.crop(0.0, top - first, size, height))?)
}

#[cfg(test)]
mod tests;
