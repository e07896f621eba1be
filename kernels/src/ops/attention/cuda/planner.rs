//! What the plans of all attention kernels share: their source, their `Problem` and their `Schedule`.

use hotloop_hl::{Result, ensure};

use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{Compiler, Source, c_type};
use crate::ops::attention::problem::{Attention, AttentionKernel, Extras, LONGEST, Sizes, steps};
use crate::{DType, View};

/// The queries whose row terms lie together.
pub(super) const TERMS_TILE: usize = 64;
/// What a section of heads may take of the L2 cache.
const SECTION_BYTES: f64 = (16 << 20) as f64;

/// A tensor of four axes.
#[derive(Clone)]
pub(super) struct Heads {
    pub place: Place,
    pub view: View,
}

/// The fields of a `Strided`.
pub(super) fn strided<'a>(heads: impl Into<Option<&'a Heads>>) -> Structure {
    let heads = heads.into();
    Structure::default()
        .address(heads.map(|own| own.place))
        .words(&heads.map_or([0; 4], |own| steps(&own.view))[..3])
}

/// The operands that only a backward pass has.
#[derive(Clone)]
pub(super) struct Gradients {
    pub d_out: Heads,
    pub dq: Heads,
    /// These have `parts` heads for each key head.
    pub dk: Heads,
    pub dv: Heads,
    pub parts: usize,
    pub terms: Place,
    pub bias: Option<Heads>,
}

/// The order of a kernel's work, as in `schedule.cuh`.
pub(super) struct Schedule {
    pub fields: Structure,
    pub work: usize,
}

pub(super) struct Planner<'a> {
    pub launches: Launches<'a>,
    pub op: &'a Attention,
    pub kernel: AttentionKernel,
    pub sizes: Sizes,
    pub qkv: [Heads; 3],
    pub out: Heads,
    pub processors: usize,
    /// The counter from which persistent blocks draw their work.
    pub tickets: Place,
    stats: Place,
    extras: Extras<Heads>,
    /// What `prepare` makes of the padding and of the documents' ids.
    spans: [Option<Place>; 2],
}

impl<'a> Planner<'a> {
    /// `inputs` are those of the forward pass, which the call has from position `first` on.
    pub fn new(
        op: &'a Attention,
        kernel: AttentionKernel,
        inputs: &[View],
        first: usize,
        (out, stats): (Heads, Place),
        compiler: &'a Compiler<'a>,
    ) -> Result<Self> {
        let (sizes, mut launches) = (Sizes::of(op, inputs)?, Launches::new(compiler));
        let rows = (sizes.batch * sizes.heads)
            .saturating_mul(sizes.queries.max(sizes.keys).next_multiple_of(TERMS_TILE));
        ensure!(
            rows < 1 << 31,
            "the batch, the heads and the length come to {rows} rows, and a GPU takes fewer than 2^31"
        );
        let input = |index: usize| Heads { place: Place::Input(first + index), view: inputs[index].clone() };
        let (qkv, extras) = ([0, 1, 2].map(input), op.extras.filled((3..inputs.len()).map(input)));
        let spans = [(op.extras.padding, 16), (op.extras.documents, 8 * sizes.keys)];
        let spans = spans.map(|(given, bytes)| given.map(|()| launches.scratch(sizes.batch * bytes)));
        let (tickets, processors) = (launches.scratch(4), compiler.target().multiprocessors as usize);
        Ok(Planner { launches, op, kernel, sizes, qkv, out, processors, tickets, stats, extras, spans })
    }

    /// The head size that the tensor cores' kernels are compiled for.
    pub fn head(&self) -> usize {
        self.sizes.size.next_power_of_two().max(64)
    }

    /// The choice for a head size of 64, 128 or 256.
    pub fn by_head(&self, choices: [usize; 3]) -> usize {
        choices[self.head().ilog2() as usize - 6]
    }

    pub fn padded_queries(&self) -> usize {
        self.sizes.queries.next_multiple_of(TERMS_TILE)
    }

    /// Sets aside the `RowTerms`.
    pub fn terms(&mut self) -> Place {
        self.launches.scratch(8 * self.sizes.batch * self.sizes.heads * self.padded_queries())
    }

    /// `problem.cuh`, with the features that it names. Only those that are used cost anything.
    pub fn source(&self, element: &str, defines: &[(&str, usize)]) -> Source {
        let Extras { padding, documents, offsets, mask, bias, generator } = &self.extras;
        let step = |input: &Option<Heads>| input.as_ref().map_or(0, |own| steps(&own.view)[3]);
        let switches = [
            ("F16", self.sizes.dtype == DType::F16),
            ("CAUSAL", self.op.causal),
            ("WINDOW", self.op.reach.is_some()),
            ("OFFSET", offsets.is_some()),
            ("DOCUMENTS", documents.is_some()),
            ("PADDING", padding.is_some()),
            ("MASK", mask.is_some()),
            ("BIAS", bias.is_some()),
            ("SOFT_CAP", self.op.soft_cap.is_some()),
            ("DROPOUT", generator.is_some()),
            ("ANY_SCALE", self.op.scale <= 0.0),
        ];
        let all = switches.into_iter().map(|(name, on)| (name, usize::from(on)));
        let all =
            all.chain([("MASK_STEP", step(mask)), ("BIAS_STEP", step(bias))]).chain(defines.iter().copied());
        let is_wide = bias.as_ref().is_some_and(|bias| bias.view.dtype() == DType::F32);
        all.fold(Source::new(), |source, (name, value)| source.define(name, value))
            .text(&format!(
                "typedef {element} Stored;\ntypedef {} Bias;",
                if is_wide { c_type(DType::F32) } else { element }
            ))
            .text(include_str!("problem.cuh"))
    }

    /// The source of a kernel on tensor cores: the tiles, and then `texts`.
    pub fn tiled_source(&self, defines: &[(&str, usize)], texts: &[&str]) -> Source {
        let source = self.source("u16", &[defines, &[("HEAD", self.head())]].concat());
        texts.iter().fold(source.text(crate::cuda::TILE_SOURCE), |source, text| source.text(text))
    }

    /// The source of a kernel that computes scores with the matmuls of `family`.
    pub fn scoring_source(&self, defines: &[(&str, usize)], family: &str, kernel: &str) -> Source {
        let shared = [
            include_str!("schedule.cuh"),
            include_str!("dropout.cuh"),
            include_str!("scores.cuh"),
            include_str!("softmax.cuh"),
        ];
        self.tiled_source(defines, &[&[hotloop_hl::random::SOURCE, family], &shared[..], &[kernel]].concat())
    }

    /// The fields of `Problem`.
    pub fn problem(&self, gradients: Option<&Gradients>) -> Structure {
        let (Sizes { batch, heads, key_heads, queries, keys, size, .. }, op, extras) =
            (self.sizes, self.op, &self.extras);
        let own = gradients.map_or([None; 4], |own| [&own.d_out, &own.dq, &own.dk, &own.dv].map(Some));
        let tensors = self
            .qkv
            .iter()
            .chain([&self.out])
            .map(Some)
            .chain(own)
            .chain([&extras.mask, &extras.bias].map(Option::as_ref));
        let [padding, offsets, generator] = [&extras.padding, &extras.offsets, &extras.generator]
            .map(|own| own.as_ref().map(|own| own.place));
        let pointers = [
            Some(self.stats),
            gradients.map(|own| own.terms),
            padding,
            self.spans[0],
            self.spans[1],
            offsets,
            generator,
        ];
        let offset_stride = usize::from(extras.offsets.as_ref().is_some_and(|own| own.view.len() > 1));
        let (parts, reach) = (gradients.map_or(1, |own| own.parts), op.reach.unwrap_or(0).min(2 * LONGEST));
        let floats =
            [op.keep_scale(), op.scale, op.soft_cap.unwrap_or(0.0)].map(|own| own.to_bits() as usize);
        let counts =
            [batch, heads, key_heads, queries, keys, size, self.sizes.group(), parts, self.padded_queries()];
        let fields = tensors.fold(Structure::default(), |fields, own| fields.then(&strided(own)));
        let rest = [offset_stride, reach, op.dropped.min(0xFFFF) as usize];
        pointers.into_iter().fold(fields, Structure::address).halves(&[&counts[..], &rest, &floats].concat())
    }

    /// Launches `prepare`, if there are spans to find or if the tickets are to be reset.
    pub fn prepare(&mut self, resets_tickets: bool) -> Result<()> {
        let has_spans = self.spans.iter().any(Option::is_some);
        if !has_spans && !resets_tickets {
            return Ok(());
        }
        let per_entry = self.spans[1].map_or(1, |_| self.sizes.keys.div_ceil(1024));
        let (blocks, threads) = if has_spans { (self.sizes.batch * per_entry, 1024) } else { (1, 32) };
        let source = self.source("u16", &[("THREADS", threads)]).text(include_str!("prepare.cu"));
        let ids = self.extras.documents.as_ref().map(|ids| ids.place);
        let argument = self.problem(None).address(ids).address(self.tickets);
        self.launches.push(&source, "prepare", Shape { blocks, threads, shared_bytes: 0 }, argument)
    }

    /// Launches `row_terms`. The Hopper kernel gives its tile of keys, and the counters of dQ's shares.
    pub fn row_terms(&mut self, gradients: &Gradients, shares: Option<(usize, Place)>) -> Result<()> {
        self.prepare(false)?;
        let source = self
            .tiled_source(&[("KEY_TILE", shares.map_or(0, |own| own.0))], &[include_str!("row_terms.cu")]);
        let blocks = self.sizes.batch * self.sizes.heads * self.padded_queries() / TERMS_TILE;
        let argument = self.problem(Some(gradients)).address(shares.map(|own| own.1)).address(self.tickets);
        self.launches.push(
            &source,
            "row_terms",
            Shape { blocks, threads: 4 * TERMS_TILE, shared_bytes: 0 },
            argument,
        )
    }

    /// Sections of about `section` heads. They are made equal, since a short last one would leave its longest tiles
    /// running alone.
    pub fn schedule(&self, heads: usize, tiles: usize, section: f64) -> Schedule {
        let sections = (heads as f64 / section.max(1.0)).round().max(1.0) as usize;
        let fields =
            Structure::default().address(self.tickets).halves(&[heads, tiles, heads.div_ceil(sections)]);
        Schedule { fields, work: heads * tiles }
    }

    /// For blocks that own so many queries, and share K and V through the L2 cache.
    pub fn by_queries(&self, queries: usize) -> Schedule {
        let sizes = self.sizes;
        let bytes_per_head = (4 * sizes.keys * sizes.size) as f64 / sizes.group() as f64;
        let section = (SECTION_BYTES / bytes_per_head).min(self.processors as f64 / 2.0);
        self.schedule(sizes.batch * sizes.heads, sizes.queries.div_ceil(queries), section)
    }
}
