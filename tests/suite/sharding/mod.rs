//! Sharded training, beside the same job with no sharding.

mod checkpoints;
mod memory;
mod training;

use hotloop::optim::{Group, Rule, Slot};
use hotloop::parallel::{Sharding, rank, ranks};
use hotloop::{
    AdamW, BaseStorage, Conv2d, ConvOptions, DType, Embedding, Execution, LayerNorm, Linear, Lora, Params,
    Precision, Result, StatePrecision, Step, Switch, Tensor, checkpoint,
};

use crate::support::check::with_all_passes;

const SHARDED: [Sharding; 2] = [Sharding::State, Sharding::All];
/// Their product is just large enough to be sharded, and divides among no number of ranks.
const TOKENS: usize = 257;
const WIDTH: usize = 259;

/// Divides each row's step by its norm, so it needs whole matrices; or each element's by its own, which shards serve.
struct Normalised {
    is_elementwise: bool,
}

impl Rule for Normalised {
    fn name(&self) -> &str {
        "normalised"
    }

    fn is_elementwise(&self) -> bool {
        self.is_elementwise
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        let gradient = slot.gradient()?;
        let squares = slot.state("squares")?.add(gradient.square()?)?;
        slot.set_state("squares", &squares)?;
        let squares = if self.is_elementwise { squares } else { squares.mean_keepdim(-1)? };
        slot.weights()?.sub(gradient.div(squares.sqrt()?.add(1e-8)?)?.mul(slot.lr())?)
    }
}

#[derive(Clone, Copy, Debug)]
struct Recipe {
    sharding: Sharding,
    precision: Precision,
    state: StatePrecision,
    execution: Execution,
    depth: usize,
    /// With a base, LoRA trains, of a rank that is sharded and of one that is not.
    base: Option<BaseStorage>,
    /// Of each update.
    parts: u64,
    has_own_rules: bool,
    /// Whether the loss has a second group of terms.
    has_penalty: bool,
    has_checkpoints: bool,
    /// Its weights lie in memory in another order than their shape's.
    has_convolution: bool,
    has_all_passes: bool,
}

const RECIPE: Recipe = Recipe {
    sharding: Sharding::None,
    precision: Precision::F32,
    state: StatePrecision::F32,
    execution: Execution::Replay,
    depth: 3,
    base: None,
    parts: 1,
    has_own_rules: false,
    has_penalty: false,
    has_checkpoints: false,
    has_convolution: false,
    has_all_passes: false,
};

type Layer = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// A stack of layers between an embedding and its tied head.
struct Model {
    recipe: Recipe,
    params: Params,
    table: Embedding,
    layers: Vec<Layer>,
    adamw: AdamW,
}

impl Model {
    fn new(recipe: Recipe) -> Result<Model> {
        let params = Params::new(recipe.precision).with_state(recipe.state).with_sharding(recipe.sharding);
        let under = |storage: Option<BaseStorage>| storage.map_or(params.clone(), |own| params.as_base(own));
        let table =
            Embedding::new(under(recipe.base.and(Some(BaseStorage::Precision))).at("table"), TOKENS, WIDTH)?;
        let mut layers = Vec::<Layer>::new();
        for index in 0..recipe.depth {
            let own = |params: Params| params.at(index);
            let (norm, linear) = (
                LayerNorm::new(own(params.at("norm")), WIDTH)?,
                Linear::new(own(under(recipe.base)), WIDTH, WIDTH)?,
            );
            let linear: Layer = match recipe.base {
                None => Box::new(move |x| linear.forward(x)),
                Some(_) => {
                    let lora = Lora::new(own(params.clone()), linear, [256, 4][index % 2])?;
                    Box::new(move |x| lora.forward(x))
                }
            };
            layers.push(Box::new(move |x| x.add(linear(&norm.forward(x)?)?.tanh()?)));
        }
        if recipe.has_convolution {
            let conv = Conv2d::new(params.at("conv"), WIDTH, 29, 3, ConvOptions::new().padding(1))?;
            layers.push(Box::new(move |x| {
                let image = x.reshape([x.size(0)?, WIDTH, 1, 1])?.broadcast_to([x.size(0)?, WIDTH, 2, 2])?;
                x.add(conv.forward(&image)?.mean_over([1, 2, 3])?.unsqueeze(1)?)
            }));
        }
        let head = Linear::tied(params.at("head"), table.weight())?;
        layers.push(Box::new(move |x| head.forward(&x.mul(0.05)?)));

        let mut adamw = AdamW::new(&params).lr(1e-3).clip_norm(0.5);
        for (name, is_elementwise) in
            [("0.weight", false), ("1.weight", true)].into_iter().filter(|_| recipe.has_own_rules)
        {
            adamw = adamw
                .group(Group::new(move |param| param.name() == name).rule(Normalised { is_elementwise }));
        }
        Ok(Model { recipe, params, table, layers, adamw })
    }

    fn loss(&self, tokens: &Tensor) -> Result<Tensor> {
        let (mut hidden, mut penalty) = (self.table.forward(tokens)?, None);
        for pair in self.layers.chunks(2) {
            penalty = Some(hidden.clone()).filter(|_| self.recipe.has_penalty);
            let block = || pair.iter().try_fold(hidden.clone(), |x, layer| layer(&x));
            hidden = if self.recipe.has_checkpoints { checkpoint(block) } else { block() }?;
        }
        let loss = hidden.cross_entropy(tokens)?;
        let Some(penalised) = penalty else { return Ok(loss) };
        // It has a count of its own.
        let is_counted = tokens.lt(100)?.cast(DType::F32)?;
        let sum = penalised.cast(DType::F32)?.square()?.mul(is_counted.unsqueeze(1)?)?.sum()?;
        loss.add(sum.div(is_counted.sum()?.maximum(1.0)?)?.mul(1e-3)?)
    }

    fn recorded<'a>(&'a self, updates: &Switch) -> Step<'a, 1> {
        let updates = updates.clone();
        let step = Step::new(move |[tokens]| {
            let loss = self.loss(tokens)?;
            if updates.is_on() {
                self.adamw.update(loss.backward()?)
            } else {
                self.adamw.accumulate(loss.backward()?)
            }?;
            Ok(loss)
        });
        if self.recipe.has_all_passes { with_all_passes(step) } else { step }.execution(self.recipe.execution)
    }

    /// Runs the part of this number, counted from 1, on this rank's share.
    fn trainer(&self) -> impl FnMut(u64) -> Result<()> {
        let updates = Switch::new(true);
        let mut step = self.recorded(&updates);
        move |part| {
            updates.set(part.is_multiple_of(self.recipe.parts));
            step.run([share(part)?]).map(drop)
        }
    }

    fn weights(&self) -> Result<Vec<Tensor>> {
        Ok(self.params.snapshot()?.iter().map(|(_, own)| own.clone()).collect())
    }
}

/// The last of several ranks alone meets new shapes: it has one token in each second part, and none in each third. The others
/// share the rest unevenly.
fn share(part: u64) -> Result<Tensor> {
    let all = Tensor::arange(24, DType::I64)?.mul(7)?.add(part as i64 * 5 % 90)?;
    let start = |rank: usize| match rank {
        0 => 0,
        _ if rank + 1 == ranks() => 24 - [2, 1, 0][(part as usize - 1) % 3],
        _ => (3 * rank + 1).min(24),
    };
    all.slice(0, start(rank())..if rank() + 1 == ranks() { 24 } else { start(rank() + 1) })
}

/// The largest difference between two sets of weights.
fn distance(found: &[Tensor], expected: &[Tensor]) -> Result<f32> {
    assert_eq!(found.len(), expected.len());
    let each = found.iter().zip(expected).map(|(own, other)| {
        own.cast(DType::F32)?.to_device(other.device())?.sub(other)?.abs()?.max()?.item::<f32>()
    });
    each.into_iter()
        .try_fold(0.0, |most: f32, own| own.map(|own| if own > most || own.is_nan() { own } else { most }))
}
