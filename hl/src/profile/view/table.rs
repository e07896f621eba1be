//! A profile as text for a terminal.

use std::fmt::{self, Formatter};

use crate::profile::{DeviceSummary, OperationTime, Profile};

const ROWS: usize = 20;
const WIDEST_CELL: usize = 44;

/// `text` on one line and cut to a cell's width, so that a name cannot steer the terminal.
fn cell(text: &str) -> String {
    let mut plain = text.chars().map(|own| if own.is_control() { ' ' } else { own });
    let mut cell: String = plain.by_ref().take(WIDEST_CELL - 1).collect();
    cell.extend(plain.next().map(|last| if plain.next().is_some() { '…' } else { last }));
    cell
}

/// Three figures or more.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0, 0.1].iter().position(|&least| value >= least).unwrap_or(4);
    format!("{value:.decimals$}")
}

/// How many for each step.
fn count(total: u64, steps: f64) -> String {
    format!("{}", (total as f64 / steps * 100.0).round() / 100.0)
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.1}%", 100.0 * part / whole.max(f64::MIN_POSITIVE))
}

/// The first `numbers` columns are set to the right, and the rest to the left.
fn columns<const N: usize>(f: &mut Formatter<'_>, numbers: usize, rows: &[[String; N]]) -> fmt::Result {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if column < numbers { format!("{cell:>width$}") } else { format!("{cell:<width$}") }
        });
        write!(f, "\n{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

fn rate(row: &OperationTime) -> String {
    match row.bound_by {
        _ if row.time_ms == 0.0 || row.bytes == 0.0 => String::new(),
        Some(_) => format!("{} TFLOP/s", figure(row.flops / row.time_ms / 1e9)),
        None => format!("{} GB/s", figure(row.bytes / row.time_ms / 1e6)),
    }
}

fn device(f: &mut Formatter<'_>, profile: &Profile, own: &DeviceSummary) -> fmt::Result {
    let (steps, elapsed) = (profile.steps().max(1) as f64, profile.elapsed_ms());
    let each = |total: f64| figure(total / steps);
    let DeviceSummary { device, busy_ms, named_ms, operations, idle, ceilings } = own;
    write!(f, "\n\n{device}: busy for {} ms ({}), ", each(*busy_ms), percent(*busy_ms, elapsed))?;
    write!(f, "{} of that in named operations", percent(*named_ms, *busy_ms))?;
    if let Some(bandwidth) = ceilings.bandwidth {
        write!(f, "\nmeasured ceilings: {} GB/s", figure(bandwidth / 1e9))?;
        for (name, flops) in &ceilings.arithmetic {
            write!(f, ", {} TFLOP/s in {name}", figure(flops / 1e12))?;
        }
        let to_win: f64 = operations.iter().map(OperationTime::to_win_ms).sum();
        write!(f, "; at those it would be busy for {} ms", each(busy_ms - to_win))?;
    }

    let titles =
        ["to win", "ms", "share", "calls", "rate", "ceiling", "operation", "phase", "layer", "shapes"];
    let mut rows = vec![titles.map(String::from)];
    let (shown, rest) =
        operations.split_at(if f.alternate() { usize::MAX } else { ROWS }.min(operations.len()));
    let mut others = OperationTime { name: format!("{} more", rest.len()), ..OperationTime::default() };
    rest.iter().for_each(|row| {
        (others.time_ms, others.calls) = (others.time_ms + row.time_ms, others.calls + row.calls)
    });
    let to_win = shown.iter().map(|row| (row, row.floor_ms.map(|_| row.to_win_ms())));
    let others = (!rest.is_empty()).then(|| (&others, Some(rest.iter().map(OperationTime::to_win_ms).sum())));
    rows.extend(to_win.chain(others).map(|(row, to_win)| {
        [
            to_win.map_or(String::new(), each),
            each(row.time_ms),
            percent(row.time_ms, elapsed),
            count(row.calls, steps),
            rate(row),
            row.floor_ms.map_or(String::new(), |floor| percent(floor, row.time_ms)),
            cell(&row.name),
            row.phase.to_owned(),
            cell(&row.layer),
            cell(&row.shapes),
        ]
    }));
    writeln!(f)?;
    columns(f, 6, &rows)?;

    let mut rows = vec![["idle ms", "share", "waits", "waited ms", "cause"].map(String::from)];
    rows.extend(idle.iter().map(|row| {
        let [waits, waited] =
            if row.waits > 0 { [count(row.waits, steps), each(row.waited_ms)] } else { Default::default() };
        [each(row.idle_ms), percent(row.idle_ms, elapsed), waits, waited, row.cause.to_string()]
    }));
    writeln!(f)?;
    columns(f, 4, &rows)
}

fn ranks(f: &mut Formatter<'_>, profile: &Profile) -> fmt::Result {
    let (steps, all) = (profile.steps().max(1) as f64, profile.ranks());
    let each = |total: f64| figure(total / steps);
    let exposed = all.iter().map(|own| own.exposed_ms).sum::<f64>() / all.len() as f64;
    write!(f, "\n\n{} rank(s): {} ms of communication ", all.len(), each(exposed))?;
    write!(f, "({}) was not hidden, on average", percent(exposed, profile.elapsed_ms()))?;
    if let Some(slowest) = profile.straggler() {
        write!(f, "; the others waited longest for rank {}", slowest.rank)?;
    }
    let titles = ["rank", "collectives", "ms in them", "not hidden", "waiting", "waited for", "device"];
    let mut rows = vec![titles.map(String::from)];
    rows.extend(all.iter().map(|own| {
        let [during, exposed, waiting, waited_for] =
            [own.communication_ms, own.exposed_ms, own.waiting_ms, own.waited_for_ms].map(each);
        [
            own.rank.to_string(),
            count(own.collectives, steps),
            during,
            exposed,
            waiting,
            waited_for,
            own.device.to_string(),
        ]
    }));
    writeln!(f)?;
    columns(f, 6, &rows)
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let each = figure(self.elapsed_ms() / self.steps().max(1) as f64);
        match self.steps() {
            0 => write!(f, "Profile of {each} ms, with no step marked")?,
            1 => write!(f, "Profile of 1 step of {each} ms")?,
            steps => write!(f, "Profile of {steps} steps of {each} ms; times and counts are for one step")?,
        }
        self.notes().iter().try_for_each(|note| write!(f, "\nnote: {note}"))?;
        if self.devices().is_empty() {
            write!(f, "\nno device ran anything")?;
        }
        self.devices().iter().try_for_each(|own| device(f, self, own))?;
        if self.ranks().is_empty() { Ok(()) } else { ranks(f, self) }
    }
}
