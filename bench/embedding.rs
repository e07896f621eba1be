//! Looking rows up in bf16 tables and finding the tables' gradients, as replayed steps. Prints one JSON line for each case.
//!
//! `cargo run --release --example embedding-cost`

use std::time::Instant;

use hotloop::{DType, Device, Embedding, Params, Precision, Result, Step, Tensor, Worker};
use serde_json::json;

const ROUNDS: usize = 7;
const CALLS: u32 = 20;

struct Case {
    name: &'static str,
    /// Of each table.
    rows: Vec<usize>,
    width: usize,
    /// For each table.
    indices: usize,
    /// An index is the rows times a uniform number to this power, so a high one repeats the first rows often.
    skew: f64,
}

/// The median microseconds of a step.
fn microseconds(Case { rows, width, indices, skew, .. }: &Case) -> Result<f64> {
    let params = Params::new(Precision::Bf16);
    let tables = rows.iter().enumerate().map(|(index, &rows)| Embedding::new(params.at(index), rows, *width));
    let tables = tables.collect::<Result<Vec<_>>>()?;
    let ends = Tensor::from_slice(&Vec::from_iter(rows.iter().map(|&rows| rows as f32 - 0.5)), [rows.len()])?;
    let ids = Tensor::uniform([*indices, rows.len()], 0.0, 1.0)?.pow(*skew)?.mul(ends)?.cast(DType::I64)?;
    let slope = Tensor::normal([*indices, rows.len() * width], 0.0, 1.0)?.cast(DType::Bf16)?;
    // One element, so that a step computes all of a tensor but copies little of it out.
    let corner = |tensor: &Tensor| tensor.index(0, 0)?.index(0, 0);
    let mut step = Step::new(|[ids]| {
        let found = tables.iter().enumerate().map(|(column, table)| table.forward(&ids.index(1, column)?));
        let (mut found, slope) = (found.collect::<Result<Vec<_>>>()?, slope.clone());
        let joined = if found.len() == 1 { found.remove(0) } else { Tensor::concat(&found, 1)? };
        let gradients =
            corner(&joined)?.with_gradient(&[&joined], move |_, _| Ok(slope.clone())).backward()?;
        let all = tables.iter().filter_map(|table| table.weight().gradient(&gradients));
        all.chain([&joined]).map(corner).collect::<Result<Vec<_>>>()
    });
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        step.run([&ids])?;
        Worker::synchronize()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| step.run([&ids]).map(drop))?;
        Worker::synchronize()?;
        rounds.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS));
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

fn main() -> Result<()> {
    let _worker = Worker::on(Device::best()).sync(false).bind()?;
    let many = Vec::from_iter((0..26).map(|table| 10usize.pow(1 + table % 5)));
    for case in [
        Case { name: "many tables", rows: many.clone(), width: 64, indices: 4096, skew: 3.0 },
        Case { name: "many tables, a large batch", rows: many, width: 16, indices: 32_768, skew: 3.0 },
        Case { name: "a vocabulary", rows: vec![50_304], width: 768, indices: 16_384, skew: 6.0 },
        Case { name: "few indices", rows: vec![30_000], width: 128, indices: 6400, skew: 1.0 },
        Case { name: "many indices", rows: vec![100_000], width: 64, indices: 1 << 20, skew: 1.0 },
        Case { name: "many indices of two rows", rows: vec![2], width: 64, indices: 1 << 20, skew: 1.0 },
    ] {
        let (us, tables) = (microseconds(&case)?.round(), case.rows.len());
        let Case { name, width, indices, .. } = case;
        println!("{}", json!({"case": name, "tables": tables, "width": width, "indices": indices, "us": us}));
    }
    Ok(())
}
