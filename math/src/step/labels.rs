//! What a replay keeps so that it can name its operations and its memory to a profiler that starts later.

use std::sync::Arc;

use hotloop_hl::trace::{Label, MemoryPlan, Operation};
use hotloop_hl::{Buffer, Result};
use hotloop_kernels::program::Program;

use super::arena::Block;
use super::list::{List, Origin};
use super::placement::levels;
use crate::profile::{describe, shape_of};
use crate::region::Phase;
use crate::site;

pub(super) struct Labels {
    /// The session that the program is labelled for; 0 for none.
    pub epoch: u32,
    sites: Vec<(Phase, site::Label)>,
    blocks: Vec<(Block, Content)>,
}

enum Content {
    Fed,
    /// A node's result: its updates and then its outputs are counted.
    Result {
        node: usize,
        position: usize,
    },
    Workspace {
        node: usize,
    },
}

impl Labels {
    /// `blocks` has one for each value of `list`, and then one for each node's workspace.
    pub fn new(list: &List, blocks: &[Block]) -> Labels {
        let fed = list.values.iter().zip(blocks).filter(|(value, _)| !matches!(value.origin, Origin::Node));
        let of_nodes = list.nodes.iter().enumerate().flat_map(|(node, own)| {
            let result = move |(position, &value): (usize, &usize)| {
                (&blocks[value], Content::Result { node, position })
            };
            let workspace = (&blocks[list.values.len() + node], Content::Workspace { node });
            own.results.iter().enumerate().map(result).chain([workspace])
        });
        let all = fed.map(|(_, block)| (block, Content::Fed)).chain(of_nodes);
        let blocks =
            all.filter(|(block, _)| block.len > 0).map(|(block, content)| (*block, content)).collect();
        let sites = list.nodes.iter().map(|node| (node.region.phase, node.label.clone())).collect();
        Labels { epoch: 0, sites, blocks }
    }

    /// Labels `program` for session `epoch`, or with 0 for none.
    pub fn apply(&mut self, epoch: u32, program: &mut Program, arena: &Buffer) -> Result<()> {
        self.epoch = epoch;
        if epoch == 0 {
            program.set_labels(Arc::default());
            return Ok(());
        }
        let calls: Vec<_> = program.calls().collect();
        let operations =
            calls.iter().zip(&self.sites).map(|(call, (phase, label))| describe(call, *phase, label));
        let transfers = Operation { name: "step inputs and results".to_owned(), ..Operation::default() };
        let labels: Arc<[Label]> = operations.chain([transfers]).map(Operation::label).collect();

        let levels = levels(self.blocks.iter().map(|own| &own.0), calls.len());
        let in_use: Vec<_> = labels[..calls.len()].iter().copied().zip(levels).collect();
        let peak = (0..in_use.len()).max_by_key(|&node| in_use[node].1).unwrap_or(0);
        let at_peak = self.blocks.iter().filter(|(block, _)| (block.first..=block.last).contains(&peak));
        let at_peak = at_peak.map(|(block, content)| match *content {
            Content::Fed => (Label::NONE, "an input".to_owned(), block.len),
            Content::Workspace { node } => (labels[node], "workspace".to_owned(), block.len),
            Content::Result { node, position } => {
                let call = calls[node];
                let view = call.inputs()[call.first_updated()..].iter().chain(call.outputs()).nth(position);
                (labels[node], view.map(shape_of).unwrap_or_default(), block.len)
            }
        });
        let (device, at_peak) = (arena.device(), at_peak.collect());
        MemoryPlan { device, outside: device.memory()?.live.saturating_sub(arena.len()), in_use, at_peak }
            .submit();
        program.set_labels(labels);
        Ok(())
    }
}
