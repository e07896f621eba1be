//! Walking a window over images on the CPU.

use std::ops::Range;

use super::Sweep;
use crate::CpuFrame;
use crate::cpu::slice_mut;

/// Some rows of one image of the input's gradient, which one task sums by itself.
pub(crate) struct Band<'a> {
    /// The window's places, counted over the whole batch, that can reach these rows.
    pub places: Range<usize>,
    /// The rows' pixels, counted over the whole batch.
    pixels: Range<usize>,
    values: &'a mut [f32],
    channels: usize,
}

impl Band<'_> {
    /// The channels of `pixel`, if it is in this band.
    #[inline(always)]
    pub fn pixel(&mut self, pixel: Option<usize>) -> Option<&mut [f32]> {
        let own = pixel.filter(|pixel| self.pixels.contains(pixel))? - self.pixels.start;
        Some(&mut self.values[own * self.channels..][..self.channels])
    }
}

impl Sweep {
    /// Calls `visit` with each of `places`, each tap, and the pixel that it reads; none in the padding.
    #[inline(always)]
    pub(crate) fn walk(&self, places: Range<usize>, mut visit: impl FnMut(usize, usize, Option<usize>)) {
        let ([down, across], [tall, wide]) = (self.output, self.window.size);
        let (mut image, mut y, mut x) =
            (places.start / (down * across), places.start / across % down, places.start % across);
        for place in places {
            for row in 0..tall {
                let line = self.source(0, y, row).map(|y| (image * self.input[0] + y) * self.input[1]);
                for column in 0..wide {
                    let pixel = line.zip(self.source(1, x, column)).map(|(line, x)| line + x);
                    visit(place, row * wide + column, pixel);
                }
            }
            x += 1;
            if x == across {
                (x, y, image) = if y + 1 == down { (0, 0, image + 1) } else { (0, y + 1, image) };
            }
        }
    }

    /// Cuts the frame's first output, which has the input's shape, into bands of zeros for `task` to add to.
    ///
    /// # Safety
    /// That output is f32 and not empty.
    pub(crate) unsafe fn for_bands(&self, frame: &CpuFrame, task: impl Fn(Band) + Send + Sync) {
        // Places at the edge of a band are worked on twice, so images are cut only if there are few.
        const ENOUGH_TASKS: usize = 32;
        let [height, width] = self.input;
        let rows = height.div_ceil(ENOUGH_TASKS.div_ceil(self.batch)).max(8);
        let bands = height.div_ceil(rows);
        frame.for_each(self.batch * bands, |index| {
            let (image, top) = (index / bands, index % bands * rows);
            let rows = top..height.min(top + rows);
            let lines = self.places_over(0, &rows);
            let place = |line| (image * self.output[0] + line) * self.output[1];
            let pixels = (image * height + rows.start) * width..(image * height + rows.end) * width;
            let address = frame.outputs[0] + 4 * pixels.start * self.channels;
            // SAFETY: the bands lie side by side in the output.
            let values = unsafe { slice_mut(address, pixels.len() * self.channels) };
            values.fill(0.0);
            task(Band {
                places: place(lines.start)..place(lines.end),
                pixels,
                values,
                channels: self.channels,
            });
        });
    }
}
