//! The three forms of a profile: the table, the trace and the report.

mod report;
mod table;
mod trace;

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use super::{DeviceSummary, IdleTime, OperationTime, Profile, RankSummary};
use crate::trace::Operation;
use crate::{Error, Result};

/// Goes up when a field of the summary goes or changes its meaning.
const SUMMARY_VERSION: u32 = 1;

impl Profile {
    /// Writes `trace.json`, for Perfetto, and `report.html` to `folder`, which is made if need be. Each file appears
    /// whole or not at all.
    pub fn write(&self, folder: impl AsRef<Path>) -> Result<()> {
        write_whole(&folder.as_ref().join("trace.json"), |out| trace::write(self, out))?;
        write_whole(&folder.as_ref().join("report.html"), |out| report::write(self, out))
    }
}

pub(super) fn write_whole(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let draft =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        let mut out = BufWriter::new(draft);
        write(&mut out)?;
        out.into_inner()?.persist(path)?;
        Ok(())
    };
    attempt().map_err(|cause: io::Error| Error::io(path, &cause).during("profile"))
}

/// What the trace and the report say of an operation.
fn details(operation: &Operation) -> Value {
    let Operation { name, shapes, phase, layer, caller, flops, bytes, .. } = operation;
    let caller = caller.map(|caller| format!("{}:{}", caller.file(), caller.line()));
    json!({
        "operation": name, "shapes": shapes, "phase": phase, "layer": layer,
        "caller": caller, "flops": flops, "bytes": bytes,
    })
}

/// The table's figures, as sums over the whole profile.
fn summary(profile: &Profile) -> Value {
    let operation = |row: &OperationTime| {
        json!({
            "name": row.name, "shapes": row.shapes, "phase": row.phase, "layer": row.layer,
            "calls": row.calls, "time_ms": row.time_ms, "flops": row.flops, "bytes": row.bytes,
            "floor_ms": row.floor_ms, "to_win_ms": row.to_win_ms(),
            "bound": row.floor_ms.map(|_| row.bound_by.unwrap_or("memory")),
        })
    };
    let idle = |IdleTime { cause, idle_ms, waits, waited_ms }: &IdleTime| {
        json!({
            "cause": cause.key(), "description": cause.to_string(),
            "idle_ms": idle_ms, "waits": waits, "waited_ms": waited_ms,
        })
    };
    let device = |own: &DeviceSummary| {
        json!({
            "device": own.device.to_string(),
            "name": own.device.info().map(|info| info.name).unwrap_or_default(),
            "busy_ms": own.busy_ms, "named_ms": own.named_ms,
            "bytes_per_s": own.ceilings.bandwidth, "flops_per_s": own.ceilings.arithmetic,
            "operations": Value::from_iter(own.operations.iter().map(operation)),
            "idle": Value::from_iter(own.idle.iter().map(idle)),
        })
    };
    let rank = |own: &RankSummary| {
        json!({
            "rank": own.rank, "device": own.device.to_string(), "collectives": own.collectives,
            "communication_ms": own.communication_ms, "exposed_ms": own.exposed_ms,
            "waiting_ms": own.waiting_ms, "waited_for_ms": own.waited_for_ms,
        })
    };
    json!({
        "version": SUMMARY_VERSION, "steps": profile.steps(), "elapsed_ms": profile.elapsed_ms(),
        "dropped": profile.dropped(), "notes": profile.notes(),
        "devices": Value::from_iter(profile.devices().iter().map(device)),
        "ranks": Value::from_iter(profile.ranks().iter().map(rank)),
        "straggler": profile.straggler().map(|own| own.rank),
    })
}
