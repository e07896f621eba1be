//! A GRU whose last state is classified: as a layer, and as a loop over the time steps.

use hotloop::{Gru, Linear, Params, Result, Tensor};

use crate::model::Forward;

/// The sequences, their steps, and the inputs of each step.
pub const BATCH: [usize; 3] = [128, 64, 64];
pub const CLASSES: usize = 10;
const HIDDEN: usize = 256;

pub fn layer(params: &Params) -> Result<Forward> {
    let gru = Gru::new(params.at("gru"), BATCH[2], HIDDEN, 1)?;
    let head = Linear::new(params.at("head"), HIDDEN, CLASSES)?;
    Ok(Box::new(move |x| head.forward(&gru.forward(x)?.1.index(0, 0)?)))
}

pub fn as_loop(params: &Params) -> Result<Forward> {
    let input = Linear::new(params.at("input"), BATCH[2], 3 * HIDDEN)?;
    let recurrent = Linear::new(params.at("recurrent"), HIDDEN, 3 * HIDDEN)?;
    let head = Linear::new(params.at("head"), HIDDEN, CLASSES)?;
    Ok(Box::new(move |x| {
        let projected = input.forward(x)?;
        let mut state = Tensor::zeros([x.size(0)?, HIDDEN], projected.dtype())?;
        for step in 0..x.size(1)? {
            let [xr, xz, xn] = projected.index(1, step)?.chunk(-1)?;
            let [hr, hz, hn] = recurrent.forward(&state)?.chunk(-1)?;
            let (reset, update) = (xr.add(hr)?.sigmoid()?, xz.add(hz)?.sigmoid()?);
            let new = xn.add(reset.mul(hn)?)?.tanh()?;
            state = new.add(update.mul(state.sub(&new)?)?)?;
        }
        head.forward(&state)
    }))
}
