// Draws the report from its data. Names only ever become text nodes, never markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const steps = Math.max(data.steps, 1);
const PHASES = ["forward", "backward", "optimizer", "collective"];
const SHAPES = new Set(["svg", "g", "rect", "line", "path", "circle", "text"]);

function add(parent, tag, attributes = {}, text) {
  const node = document.createElementNS(`http://www.w3.org/${SHAPES.has(tag) ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return parent.appendChild(node);
}

const figure = (value) => (value >= 100 ? value.toFixed(0) : String(Number(value.toPrecision(3))));
const percent = (part, whole) => `${(whole > 0 ? (100 * part) / whole : 0).toFixed(1)}%`;
const duration = (ms) => (ms >= 1 ? `${figure(ms)} ms` : `${figure(ms * 1e3)} µs`);
const colour = (kind) => `var(--${kind || "other"})`;
const shorten = (text, length) => (text.length > length ? `${text.slice(0, Math.max(length - 1, 0))}…` : text);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const lines = (...parts) => parts.filter(Boolean).join("\n");
const about = (own) => own && lines(`${own.operation} ${own.shapes}`, `${own.phase} ${own.layer}`.trim(), own.caller);

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${figure(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Round values that cut a range into about `count` parts.
function ticks(from, to, count) {
  const unit = 10 ** Math.floor(Math.log10((to - from) / count));
  const gap = unit * [1, 2, 5, 10].find((factor) => (to - from) / (unit * factor) <= count * 1.001);
  const first = Math.ceil(from / gap);
  return Array.from({ length: Math.floor(to / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function card(parent, name, title, remark = "") {
  const section = add(parent, "section", { class: name });
  add(add(section, "h3", {}, title), "small", {}, remark);
  return section;
}

function table(parent, numbers, titles, rows) {
  const node = add(add(parent, "div", { class: "scroll" }), "table");
  [titles, ...rows].forEach((cells, index) => {
    const row = add(node, "tr");
    cells.forEach((text, column) => {
      add(row, index ? "td" : "th", column < numbers ? { class: "number" } : { title: text }, text);
    });
  });
}

document.addEventListener("pointermove", (event) => {
  const tip = document.getElementById("tip");
  tip.hidden = !event.target.explain;
  if (tip.hidden) return;
  tip.textContent = event.target.explain();
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
});

function timeline(parent) {
  const remark = `scroll to zoom, drag to move${data.cut ? "; trace.json has the later part" : ""}`;
  const section = card(parent, "timeline", "Timeline", remark);
  const [LEFT, ROW] = [130, 17];
  let [height, whole] = [20, 1];
  for (const track of data.tracks) {
    // Each slice lies one row below those that enclose it.
    const open = [];
    track.rows = [];
    for (const slice of track.slices) {
      while (open.length && open.at(-1) < slice[0] + slice[1] / 2) open.pop();
      (track.rows[Math.min(open.length, 7)] ??= []).push(slice);
      open.push(slice[0] + slice[1]);
      whole = Math.max(whole, slice[0] + slice[1]);
    }
    track.top = height;
    height += track.rows.length * ROW + 6;
  }
  const svg = add(section, "svg", { height });
  const firstSteps = Math.min(whole, (1.1e3 * data.elapsed_ms) / steps);
  let [from, to] = [0, data.steps > 1 ? firstSteps : whole];
  const scale = () => (svg.clientWidth - LEFT) / (to - from);

  function draw() {
    svg.replaceChildren();
    const pixels = scale();
    const x = (time) => LEFT + (Math.min(Math.max(time, from), to) - from) * pixels;
    for (const time of ticks(from, to, 10)) {
      add(svg, "line", { class: "rule", x1: x(time), x2: x(time), y1: 4, y2: height });
      if (x(time) > svg.clientWidth - 50) continue;
      add(svg, "text", { x: x(time) + 3, y: 12 }, `${Number((time / 1e3).toPrecision(8))} ms`);
    }
    for (const track of data.tracks) {
      const group = add(svg, "g", { class: "track" });
      add(group, "text", { x: 0, y: track.top + 12 }, shorten(track.name, 21));
      track.rows.forEach((slices, depth) => {
        let drawn = -Infinity;
        for (const [start, length, kind, name, index] of slices) {
          // A slice within a pixel that is painted already would not show.
          if (start > to || start + length < from || x(start + length) < drawn) continue;
          const [operation, y] = [data.operations[index], track.top + depth * ROW];
          const width = Math.max(x(start + length) - x(start) - 0.4, 0.8);
          const fill = colour(kind === "work" || kind === "operation" ? operation?.phase : kind);
          add(group, "rect", { class: kind, x: x(start), y, width, height: ROW - 1, fill }).explain = () =>
            lines(`${name}: ${duration(length / 1e3)}`, about(operation));
          drawn = x(start) + width;
          if (width < 36) continue;
          const text = shorten(operation?.operation ?? name, Math.floor((width - 4) / 6.5));
          add(group, "text", { class: "inside", x: x(start) + 3, y: y + 12 }, text);
        }
      });
    }
  }

  function show(start, length) {
    length = Math.min(Math.max(length, 0.5), whole);
    from = Math.min(Math.max(start, 0), whole - length);
    to = from + length;
    draw();
  }
  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    const [at, factor] = [from + Math.max(event.offsetX - LEFT, 0) / scale(), 1.002 ** event.deltaY];
    show(at - (at - from) * factor, (to - from) * factor);
  });
  svg.addEventListener("pointermove", (event) => event.buttons && show(from - event.movementX / scale(), to - from));
  add(section.firstChild, "button", {}, "All").onclick = () => show(0, whole);
  add(section.firstChild, "button", {}, "One step").onclick = () => show(from, firstSteps);
  addEventListener("resize", draw);
  draw();
  const legend = add(section, "div", { class: "legend" });
  for (const kind of [...PHASES, "other", "replay", "wait", "range"]) {
    add(legend, "i", { style: `background: ${colour(kind)}` });
    legend.append(kind);
  }
}

function layers(parent, device) {
  const section = card(parent, "layers", "Time by layer");
  const button = add(section.firstChild, "button");
  const scroll = add(section, "div", { class: "scroll", style: "max-height: 290px" });
  function draw(grouped) {
    const times = new Map();
    for (const [layer, phase, time] of device.layers) {
      const name = (grouped ? layer.replace(/(?<=^|\.)\d+(?=\.|$)/g, "*") : layer) || `(${phase || "other"})`;
      if (!times.has(name)) times.set(name, { name, total: 0, phases: new Map() });
      const row = times.get(name);
      row.total += time;
      row.phases.set(phase, (row.phases.get(phase) ?? 0) + time);
    }
    const rows = [...times.values()].sort((a, b) => b.total - a.total);
    scroll.replaceChildren();
    const svg = add(scroll, "svg", { viewBox: `0 0 410 ${rows.length * 20}` });
    rows.forEach(({ name, total, phases }, index) => {
      let [x, y] = [135, index * 20];
      add(svg, "text", { x: x - 6, y: y + 13, "text-anchor": "end" }, shorten(name, 21));
      for (const phase of [...PHASES, ""].filter((phase) => phases.has(phase))) {
        const width = (215 * phases.get(phase)) / (rows[0].total || 1);
        add(svg, "rect", { x, y: y + 2, width, height: 15, fill: colour(phase) }).explain = () =>
          `${name} ${phase}: ${duration(phases.get(phase) / steps)}`;
        x += width;
      }
      add(svg, "text", { x: x + 5, y: y + 13 }, duration(total / steps));
    });
    button.textContent = grouped ? "Each layer" : "Group by number";
    button.onclick = () => draw(!grouped);
  }
  draw(true);
}

function roofline(parent, device) {
  const section = card(parent, "roofline", "Roofline", "a dot's area is its time");
  const rows = device.operations.filter((row) => row.bound && row.flops > 0 && row.bytes > 0 && row.time_ms > 0);
  if (!rows.length) return add(section, "p", {}, "No operation has a measured ceiling.");
  const [intensity, rate] = [(row) => row.flops / row.bytes, (row) => row.flops / row.time_ms / 1e9];
  const bandwidth = device.bytes_per_s / 1e12;
  const roofs = Object.entries(device.flops_per_s).map(([name, flops]) => [name, flops / 1e12]);
  // The axes fit the operations that matter, and the others are held at the edge.
  const longest = highest(rows.map((row) => row.time_ms));
  const large = rows.filter((row) => row.time_ms >= longest / 200);
  const axis = (values, start, end) => {
    const [low, high] = [Math.floor(Math.log10(lowest(values))), Math.log10(highest(values)) + 0.4];
    const at = (value) => start + ((end - start) * Math.min(Math.max(Math.log10(value) - low, 0), high - low)) / (high - low);
    const marks = Array.from({ length: Math.floor(high) - low + 1 }, (_, index) => 10 ** (low + index));
    return { at, marks, least: 10 ** low, most: 10 ** high };
  };
  const x = axis([...large.map(intensity), ...roofs.map((roof) => roof[1] / bandwidth)], 52, 404);
  const y = axis([...large.map(rate), x.least * bandwidth, ...roofs.map((roof) => roof[1])], 254, 6);
  const svg = add(section, "svg", { viewBox: "0 0 410 290" });
  for (const mark of x.marks) {
    add(svg, "line", { class: "rule", x1: x.at(mark), x2: x.at(mark), y1: 6, y2: 254 });
    add(svg, "text", { x: x.at(mark), y: 268, "text-anchor": "middle" }, figure(mark));
  }
  for (const mark of y.marks) {
    add(svg, "line", { class: "rule", x1: 52, x2: 404, y1: y.at(mark), y2: y.at(mark) });
    add(svg, "text", { x: 47, y: y.at(mark) + 4, "text-anchor": "end" }, figure(mark));
  }
  add(svg, "text", { x: 228, y: 285, "text-anchor": "middle" }, "FLOP for each byte");
  add(svg, "text", { transform: "translate(10 130) rotate(-90)", "text-anchor": "middle" }, "TFLOP/s");
  for (const [name, flops] of roofs.length ? roofs : [["", Math.min(y.most, x.most * bandwidth)]]) {
    const flat = name ? `H${x.at(x.most)}` : "";
    const d = `M${x.at(x.least)} ${y.at(x.least * bandwidth)}L${x.at(flops / bandwidth)} ${y.at(flops)}${flat}`;
    add(svg, "path", { class: "roof", d });
    if (name) add(svg, "text", { x: 404, y: y.at(flops) - 8, "text-anchor": "end" }, `${name}: ${figure(flops)}`);
  }
  for (const row of rows.sort((a, b) => b.time_ms - a.time_ms)) {
    const [cx, cy, r] = [x.at(intensity(row)), y.at(rate(row)), Math.max(10 * Math.sqrt(row.time_ms / longest), 2)];
    add(svg, "circle", { cx, cy, r, fill: colour(row.phase) }).explain = () =>
      lines(
        about({ ...row, operation: row.name }),
        `${duration(row.time_ms / steps)}, ${percent(row.floor_ms, row.time_ms)} of the ceiling`,
      );
  }
}

function memory(parent, { memory: { levels, recorded } }) {
  const peak = highest(levels.map((level) => level[1]));
  const section = card(parent, "memory", "Memory over the step", levels.length ? `peak ${size(peak)}` : "");
  if (!(peak > 0)) return add(section, "p", {}, "No memory was allocated.");
  const svg = add(section, "svg", { viewBox: "0 0 410 290" });
  const unit = 1024 ** Math.floor(Math.log2(peak) / 10);
  const [y, width] = [(bytes) => 268 - (255 * bytes) / peak, 346 / levels.length];
  for (const mark of ticks(0, peak / unit, 6)) {
    add(svg, "line", { class: "rule", x1: 58, x2: 404, y1: y(mark * unit), y2: y(mark * unit) });
    add(svg, "text", { x: 53, y: y(mark * unit) + 4, "text-anchor": "end" }, size(mark * unit));
  }
  const order = recorded ? "the step's operations, in order" : "allocations and frees, in order";
  add(svg, "text", { x: 231, y: 285, "text-anchor": "middle" }, order);
  levels.forEach(([index, bytes], at) => {
    const [operation, height] = [data.operations[index], 268 - y(bytes)];
    const shape = { x: 58 + at * width, y: y(bytes), width, height, "shape-rendering": "crispEdges" };
    add(svg, "rect", { ...shape, fill: colour(operation?.phase) }).explain = () => lines(size(bytes), about(operation));
  });
}

function tables(parent, device) {
  const each = (ms) => figure(ms / steps);
  const rate = (row) =>
    row.bound && row.bound !== "memory" ? `${figure(row.flops / row.time_ms / 1e9)} TFLOP/s`
    : row.bytes > 0 && row.time_ms > 0 ? `${figure(row.bytes / row.time_ms / 1e6)} GB/s`
    : "";
  table(
    card(parent, "operations", "Operations", "the most to be won first"),
    6,
    ["to win, ms", "ms", "share", "calls", "rate", "ceiling", "operation", "phase", "layer", "shapes"],
    device.operations.slice(0, 500).map((row) => [
      row.bound ? each(row.to_win_ms) : "", each(row.time_ms), percent(row.time_ms, data.elapsed_ms), each(row.calls),
      rate(row), row.bound ? percent(row.floor_ms, row.time_ms) : "", row.name, row.phase, row.layer, row.shapes,
    ]),
  );
  const grid = add(parent, "div", { class: "grid" });
  table(
    card(grid, "idle", "Idle time by cause"),
    4,
    ["idle, ms", "share", "waits", "waited, ms", "cause"],
    device.idle.map((row) => [
      each(row.idle_ms), percent(row.idle_ms, data.elapsed_ms),
      row.waits ? each(row.waits) : "", row.waits ? each(row.waited_ms) : "", row.description,
    ]),
  );
  table(
    card(grid, "peak", "Largest tensors at the peak"),
    1,
    ["size", "what", "made by", "layer"],
    device.memory.at_peak.map(([index, what, bytes]) => {
      const operation = data.operations[index];
      return [size(bytes), what, operation?.operation ?? "", operation?.layer ?? ""];
    }),
  );
}

function ranks(parent) {
  const each = (ms) => figure(ms / steps);
  const remark = data.straggler === null ? "" : `the others waited longest for rank ${data.straggler}`;
  table(
    card(parent, "ranks", "Communication", remark),
    6,
    ["rank", "collectives", "in them, ms", "not hidden, ms", "waiting, ms", "waited for, ms", "device"],
    data.ranks.map((own) => [
      own.rank, each(own.collectives), each(own.communication_ms), each(own.exposed_ms), each(own.waiting_ms),
      each(own.waited_for_ms), own.device,
    ]),
  );
}

const main = document.querySelector("main");
const length = duration(data.elapsed_ms / steps);
const extent = data.steps > 1 ? `${data.steps} steps of ${length}; times and counts are for one step` : length;
add(add(main, "h1", {}, "Hotloop profile"), "small", {}, extent);
for (const note of data.notes) add(main, "p", { class: "note" }, note);
timeline(add(main, "div", { class: "grid" }));
if (data.ranks.length) ranks(add(main, "div", { class: "grid" }));
for (const device of data.devices) {
  const busy = `busy ${percent(device.busy_ms, data.elapsed_ms)} of the time`;
  const named = `${percent(device.named_ms, device.busy_ms)} of that in named operations`;
  add(add(main, "h2", {}, `${device.device}, ${device.name}`), "small", {}, `${busy}, ${named}`);
  const plots = add(main, "div", { class: "grid" });
  for (const plot of [layers, roofline, memory]) plot(plots, device);
  tables(main, device);
}
document.body.dataset.drawn = "all";
