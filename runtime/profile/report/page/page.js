"use strict";
// Shows the report that report_files.cpp puts into the page; report.h describes its fields.
// Names come from users and their files, so they enter the page as text nodes only.
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const most = (field) => report.ranks.reduce((a, b) => (b[field] > a[field] ? b : a));
const grows = most("growth_per_step").growth_per_step > 0;
const view = {
  rank: most(grows ? "growth_per_step" : "peak"),
  measure: grows ? "growth" : "peak",
};

const MEASURES = {
  peak: ["Peak", "What was allocated in the scope, touched and still alive at the highest point."],
  growth: ["Growth", "What each step allocated and did not free, once the warm-up was over."],
  warm_up: ["Warm-up", "What was allocated once and stayed."],
  untouched: ["Never touched", "Allocated but never resident, so not part of the peak."],
  device: ["GPU peak", "Shardwright's own tensors and buffers on GPUs, at their highest point."],
};

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const button = (onclick, attributes, text) =>
  Object.assign(html("button", attributes, text), { onclick });
const headings = (...names) => html("tr", {}, names.map((name) => html("th", {}, name)));

function size(bytes) {
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  const power = Math.floor(Math.log2(bytes) / 10);
  const scaled = bytes / 1024 ** power;
  return `${scaled.toFixed(scaled < 10 ? 2 : 1)} ${" KMGTPE"[power]}iB`;
}

const bar = (bytes, longest) =>
  html("td", { class: "bar", style: `--share: ${(100 * bytes) / (longest || 1)}%` }, size(bytes));

function showVerdict() {
  const [peak, growth, rest] = report.verdict;
  const finding = (mood, text, line, advice) =>
    html("div", { class: `finding ${mood}` }, html("p", {}, text),
      line?.code && html("p", {}, html("code", {}, line.code), " ", advice));
  const isJudged = !growth.includes("not judged");
  const findings = [
    finding("", peak, most("peak").lines.peak[0]),
    finding(grows ? "bad" : isJudged ? "good" : "", growth, most("growth_per_step").lines.growth[0],
      "Something keeps what this line makes, step after step."),
  ];
  if (grows) findings.reverse();
  byId("verdict").append(...findings, html("p", { class: "note" }, rest));
}

// Each of `curves` is [name, colour, values].
function chart(xs, curves, xText) {
  const width = view.rank.step_ends.length > 0 ? 560 : 1140;
  const [height, left, bottom, top] = [190, 66, 20, 8];
  curves = curves.filter(([, , values], i) => i === 0 || values.some((value) => value > 0));
  const highest = Math.max(1024, ...curves.map(([, , values]) => Math.max(...values)));
  const tick = 2 ** Math.ceil(Math.log2(highest / 5));
  const ticks = Array.from({ length: Math.ceil(highest / tick) + 1 }, (_, i) => i * tick);
  const x = (value) => left + ((width - left - 4) * value) / (xs.at(-1) || 1);
  const y = (value) => top + (height - top - bottom) * (1 - value / ticks.at(-1));
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" },
    ticks.flatMap((value) => [
      svg("line", { x1: left, x2: width, y1: y(value), y2: y(value), stroke: "#eceff3" }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, size(value)),
    ]),
    ["start", "middle", "end"].map((anchor, i) =>
      svg("text", { x: x((xs.at(-1) * i) / 2), y: height - 4, "text-anchor": anchor },
        xText((xs.at(-1) * i) / 2))),
    curves.map(([name, colour, values]) =>
      svg("polyline", {
        points: values.map((value, i) => `${x(xs[i])},${y(value)}`).join(" "),
        fill: "none", stroke: colour, "stroke-width": 1.8, "stroke-linejoin": "round",
      }, svg("title", {}, `${name}: at most ${size(Math.max(...values))}`))).reverse());
  const legend = curves.map(([name, colour]) =>
    html("span", {}, html("i", { style: `background: ${colour}` }), name));
  return html("figure", {}, picture, html("figcaption", {}, legend));
}

function showCharts() {
  const { timeline } = view.rank.detail;
  const ends = [{ step: 0 }, ...view.rank.step_ends];
  const column = (field) => ends.map((end) => end[field] ?? 0);
  byId("charts").replaceChildren(chart(timeline.seconds, [
    ["touched", "#2563b0", timeline.touched],
    ["allocated", "#9db9dc", timeline.allocated],
    ["resident", "#c2361f", timeline.resident],
    ["file-mapped", "#8a939f", timeline.file_mapped],
    ["child processes", "#2c8050", timeline.children],
    ["GPUs", "#8b46b5", timeline.device],
  ], (seconds) => `${Number(seconds.toPrecision(3))} s`));
  if (ends.length === 1) return;
  byId("charts").append(chart(column("step"), [
    ["allocated and not freed, after each step", "#2563b0", column("allocated")],
    ["PyTorch CUDA allocated", "#8b46b5", column("torch_cuda_allocated")],
    ["PyTorch CUDA reserved", "#cda9e3", column("torch_cuda_reserved")],
  ], (step) => `step ${Math.round(step)}`));
}

function showRanks() {
  const columns = Object.entries({
    peak: "Peak", growth_per_step: "Growth a step", peak_allocated: "Allocated",
    peak_resident: "Resident", peak_file_mapped: "File-mapped", peak_children: "Child processes",
    peak_device: "GPUs", resident_before: "Resident before",
  }).map(([field, name]) => ({ field, name, longest: most(field)[field] }));
  byId("ranks").append(headings("Rank", ...columns.map(({ name }) => name), "Steps", "Ending"));
  for (const rank of report.ranks) {
    const row = html("tr", { "data-rank": rank.rank }, html("td", {}, `${rank.rank}`),
      columns.map(({ field, longest }) => bar(rank[field], longest)),
      html("td", {}, `${rank.steps}`), html("td", {}, rank.ending));
    byId("ranks").append(row);
    if (!rank.detail) continue;
    row.classList.add("choosable");
    row.onclick = () => show({ rank });
    byId("rank").append(html("option", {}, `${rank.rank}`));
  }
  byId("rank-choice").hidden = report.ranks.length === 1;
}

function showLines() {
  const lines = view.rank.lines[view.measure];
  byId("meaning").textContent = MEASURES[view.measure][1];
  const shown = lines.filter((line) => line.bytes >= lines[0].bytes / 1000);
  byId("lines").replaceChildren(headings("Size", "Where", "Line", "Through"),
    ...shown.map((line) => html("tr", {},
      bar(line.bytes, lines[0].bytes),
      html("td", { title: line.file }, line.place, line.phase && ` while ${line.phase}`),
      html("td", {}, line.code && html("code", {}, line.code)),
      html("td", {}, line.through, line.file && line.memory && ` [${line.memory}]`))));
}

// The graph comes laid out (flame_graph.h), as boxes of [row, left, bytes, frame number]. This only
// scales it, so that the box in `focus` fills the width.
function showFlame(focus) {
  const ROW = 20;
  const { frames, graphs } = view.rank.detail;
  const boxes = graphs[view.measure][Number(byId("reversed").checked)];
  const [focusRow, start, span] = focus ?? boxes[0];
  const shown = boxes.filter(([, left, bytes]) =>
    left < start + span && left + bytes > start && bytes >= span / 1000);
  byId("flame").style.height = `${Math.max(0, ...shown.map(([row]) => row + 1)) * ROW}px`;
  byId("flame").replaceChildren(...shown.map((box) => {
    const [row, left, bytes, frame] = box;
    const [name, kind] = frames[frame];
    const [x, width] = [left - start, bytes].map((n) => Math.min(Math.max(n / span, 0), 1) * 100);
    return button(() => showFlame(box), {
      class: row < focusRow ? `${kind} above` : kind,
      title: `${name}: ${size(bytes)}`,
      style: `top: ${row * ROW}px; left: ${x}%; width: ${width}%`,
    }, width > 1.5 && `${name}  ${size(bytes)}`);
  }));
}

function showLabels() {
  byId("labels").replaceChildren(...["phase", "tensor"].flatMap((label) => {
    const items = view.rank[`peak_by_${label}`];
    if (items.length === 0) return [];
    const rows = items.map(({ name, bytes }) =>
      html("tr", {}, bar(bytes, items[0].bytes), html("td", {}, name)));
    return html("div", {}, html("h2", {}, `Shardwright's part of the peak, by ${label}`),
      html("div", { class: "scrolls" }, html("table", {}, rows)));
  }));
}

function show(change) {
  Object.assign(view, change);
  const offered = Object.keys(MEASURES).filter(
    (measure) => measure === "peak" || view.rank.lines[measure].length > 0);
  if (!offered.includes(view.measure)) view.measure = "peak";
  byId("measures").replaceChildren(...offered.map((measure) =>
    button(() => show({ measure }), { "aria-pressed": measure === view.measure },
      MEASURES[measure][0])));
  byId("rank").value = view.rank.rank;
  for (const row of byId("ranks").rows)
    row.classList.toggle("chosen", row.dataset.rank === `${view.rank.rank}`);
  showCharts();
  showLines();
  showFlame();
  showLabels();
}

byId("rank").onchange = ({ target }) =>
  show({ rank: report.ranks.find(({ rank }) => rank === Number(target.value)) });
byId("reversed").onchange = () => show({});
showVerdict();
showRanks();
show({});
