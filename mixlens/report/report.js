"use strict";
// Names are the user's, so text only ever enters the page as text nodes.
const SVG_TAGS = new Set(["svg", "path", "text"]);
const DASHES = ["", "6 3", "6 2 1 2", "1.5 2.5", "9 3"];
const byId = (id) => document.getElementById(id);
const number = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits).replace(/^-(?=[0.]+$)/, ""));

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const hint = (text) => make("p", { class: "hint" }, text);
const heading = (text, scope) => make("th", { scope }, text);

async function download(button) {
  const bytes = Uint8Array.from(atob(button.dataset.gzip), (letter) => letter.charCodeAt(0));
  const text = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const href = URL.createObjectURL(await new Response(text).blob());
  make("a", { href, download: button.dataset.file }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// The index of the step nearest by ratio.
function nearest(steps, step) {
  const distances = steps.map((other) => Math.abs(Math.log1p(other) - Math.log1p(step)));
  return distances.indexOf(Math.min(...distances));
}

// A panel shows its nearest measured checkpoint, and says so where that is another one.
function panel(id, measured, step, draw) {
  if (!measured) return byId(id).replaceChildren(hint(`Not measured: add [analyses.${id}] to the study.`));
  const index = nearest(measured.step, step);
  const other = `Not measured at step ${step}. This is step ${measured.step[index]}.`;
  const notes = measured.step[index] === step ? [] : [make("p", { class: "note" }, other)];
  byId(id).replaceChildren(...notes, ...draw(measured, index));
}

function weightsPanel(data, of) {
  const failed = of("failed_control");
  const rows = data.mechanisms.map((name, i) => {
    const weight = of("weight")[i];
    const style = `width:${6 * (weight ?? 0)}rem;background:${data.colours[i]}`;
    const interval = `[${number(of("weight_low")[i])}, ${number(of("weight_high")[i])}]`;
    const controls = failed ? ["weight_free", "weight_placebo"].map((control) => number(of(control)[i])) : [];
    const cells = [number(weight), interval, ...controls, make("div", { class: "bar", style })];
    return make("tr", {}, heading(name + (failed?.[i] ? " ×" : ""), "row"), ...cells.map((cell) => make("td", {}, cell)));
  });
  if (failed) rows.unshift(make("tr", {}, ...["mechanism", "weight", "95%", "free", "placebo"].map((name) => heading(name, "col"))));
  const kl = (name) => number(of(name), 3);
  return [
    make("div", { class: "scroll" }, make("table", {}, ...rows)),
    hint(`R² ${number(of("r2"))}. ID KL ${kl("id_kl")}. OOD KL ${kl("ood_kl")}, predicted ${kl("predicted_ood_kl")}.`),
    make("p", { class: "note" }, of("warnings")),
  ];
}

function chart(title, xs, lines) {
  const top = Math.max(0.01, ...lines.flatMap((line) => line.values.filter((value) => value !== null)));
  const last = xs.at(-1);
  const x = (value) => 38 + (292 * Math.log(value)) / Math.log(Math.max(2, last));
  const y = (value) => 118 - (100 * value) / top;
  const text = (left, base, anchor, words) => make("text", { x: left, y: base, "text-anchor": anchor }, words);
  const paths = lines.map(({ values, stroke }) => {
    const points = values.flatMap((value, i) => (value === null ? [] : `${x(xs[i])},${y(value)}`));
    return make("path", { d: points.length ? `M${points.join("L")}` : "", fill: "none", ...stroke });
  });
  return make(
    "svg",
    { class: "chart", viewBox: "0 0 345 138", role: "img", "aria-label": title },
    make("path", { d: "M38,16V118H332", fill: "none", stroke: "#888" }),
    text(38, 11, "start", title),
    ...[0, top / 2, top].map((value) => text(34, y(value) + 4, "end", number(value))),
    ...[1, 10, 100, 1000].filter((tick) => tick < last / 1.5).concat(last).map((tick) => text(x(tick), 132, "middle", String(tick))),
    ...paths,
  );
}

function contextPanel(data, measured, index) {
  const strokes = measured.mechanism.map((name, i) => ({
    stroke: data.colours[data.mechanisms.indexOf(name)] ?? "#888",
    "stroke-dasharray": DASHES[i % DASHES.length],
    "stroke-width": 1.3,
  }));
  strokes.push({ stroke: "#111", "stroke-width": 2.4 });
  const charts = measured.data.map((name, d) => {
    const curves = [...measured.fixed[d], measured.kl[index][d]];
    const lines = curves.map((values, i) => ({ values, stroke: strokes[i] }));
    return chart(`${name.toUpperCase()} KL (nats) by tokens read`, measured.context, lines);
  });
  const keys = [...measured.mechanism, "model"].map((name, i) => {
    const sample = make("svg", { viewBox: "0 0 24 8", "aria-hidden": "true" }, make("path", { d: "M0,4H22", ...strokes[i] }));
    return make("span", { class: "key" }, sample, name);
  });
  return [...charts, make("p", { class: "hint" }, ...keys)];
}

function attributionPanel(measured, index) {
  const names = ["without", ...measured.mechanism, "OOD KL"];
  const rows = measured.part.map((part, p) => {
    const cells = measured.weight_change[index][p].map((change) => {
      const style = `background:rgba(${change < 0 ? "33,102,172" : "200,55,45"},${0.6 * Math.abs(change ?? 0)})`;
      return make("td", { style }, number(change));
    });
    const name = part + (measured.poor_fit[index][p] ? "*" : "");
    return make("tr", {}, heading(name, "row"), ...cells, make("td", {}, number(measured.ood_kl_change[index][p])));
  });
  const table = make("table", {}, make("tr", {}, ...names.map((name) => heading(name, "col"))), ...rows);
  const legend = `Change under ${measured.ablation} ablation, in ${measured.space} space. A part carries the weight that falls. * Poor fit afterwards.`;
  return [make("div", { class: "scroll", tabindex: 0 }, table), hint(legend)];
}

function cellStyle(data, weights) {
  const channel = (at) =>
    weights.reduce((sum, weight, i) => sum + (weight ?? 0) * parseInt(data.colours[i].substr(at, 2), 16), 0);
  const [red, green, blue] = [1, 3, 5].map(channel);
  const ink = 0.3 * red + 0.59 * green + 0.11 * blue > 120 ? "#000" : "#fff";
  return `background-color:rgb(${red},${green},${blue});color:${ink}`;
}

function explore(data) {
  const state = { point: [...data.runs[0].point], space: data.spaces.length - 1, row: 0, step: Infinity };
  let rows = [];

  function choose(row, step, focus) {
    const run = rows[row].run;
    const index = step === Infinity ? run.step.length - 1 : nearest(run.step, step);
    Object.assign(state, { row, step: run.step[index] });
    for (const button of rows.flatMap((each) => each.buttons)) {
      const chosen = button === rows[row].buttons[index];
      button.setAttribute("aria-pressed", chosen);
      button.tabIndex = chosen ? 0 : -1;
      if (chosen && focus) button.focus();
    }
    const place = data.axes.map((axis, a) => `${axis.name} = ${run.point[a]}`);
    byId("chosen").textContent = [...place, `step ${state.step}`].join(", ");
    byId("weights").replaceChildren(...weightsPanel(data, (name) => run[name]?.[state.space][index]));
    panel("context", run.context, state.step, (measured, at) => contextPanel(data, measured, at));
    panel("attribution", run.attribution, state.step, attributionPanel);
  }

  function cell(run, row, index) {
    const [leader, fits, r2] = ["leader", "explained", "r2"].map((name) => run[name][state.space][index]);
    const lost = !fits && r2 < 0.5;
    const failed = data.mechanisms.filter((_, i) => run.failed_control?.[state.space][index][i]);
    const marks = failed.map((name) => `, ${name} fails a control`).join("");
    const label = `${run.point.join(", ")}, step ${run.step[index]}: ${lost ? "unexplained" : leader}${fits ? "" : ", poor fit"}${marks}`;
    const style = lost ? "background-color:#ddd" : cellStyle(data, run.weight[state.space][index]);
    const attributes = { type: "button", class: fits ? "" : "poor", style, title: label, "aria-label": label };
    const button = make("button", attributes, lost ? "?" : leader.includes(" or ") ? "tie" : leader.replace(/^(.{4})..+$/u, "$1."));
    if (failed.length && !lost) button.dataset.fails = `×${failed.length > 1 ? failed.length : failed[0].slice(0, 4)}`;
    button.addEventListener("click", () => choose(row, run.step[index], true));
    return button;
  }

  function draw() {
    const shown = (run) => run.point.every((value, a) => a === data.vertical || value === state.point[a]);
    const runs = data.runs.filter(shown).reverse();
    rows = runs.map((run, row) => ({ run, buttons: run.step.map((_, index) => cell(run, row, index)) }));
    const steps = [...new Set(runs.flatMap((run) => run.step))].sort((a, b) => a - b);
    const corner = data.vertical < 0 ? "step" : `${data.axes[data.vertical].name} \\ step`;
    byId("grid").replaceChildren(
      make("tr", {}, ...[corner, ...steps].map((name) => heading(String(name), "col"))),
      ...rows.map(({ run, buttons }) => {
        const cells = steps.map((step) => make("td", {}, buttons[run.step.indexOf(step)] ?? ""));
        return make("tr", {}, heading(run.point[data.vertical] ?? "", "row"), ...cells);
      }),
    );
    if (rows.length) return choose(Math.min(state.row, rows.length - 1), state.step, false);
    byId("chosen").textContent = "No run has these settings.";
    for (const id of ["weights", "context", "attribution"]) byId(id).replaceChildren();
  }

  function offer(name, values, selected, set) {
    if (values.length < 2) return;
    const menu = make("select", {}, ...values.map((value) => make("option", {}, value)));
    menu.selectedIndex = selected;
    menu.addEventListener("change", () => {
      set(menu.selectedIndex);
      draw();
    });
    byId("choices").append(make("label", {}, `${name} `, menu));
  }

  offer("space", data.spaces, state.space, (index) => (state.space = index));
  data.axes.forEach(({ name, values }, a) => {
    if (a !== data.vertical) offer(name, values, values.indexOf(state.point[a]), (i) => (state.point[a] = values[i]));
  });
  byId("grid").addEventListener("keydown", (event) => {
    const steps = rows[state.row].run.step;
    const at = steps.indexOf(state.step);
    const [row, step] = {
      ArrowLeft: [state.row, steps[at - 1]],
      ArrowRight: [state.row, steps[at + 1]],
      ArrowUp: [state.row - 1, state.step],
      ArrowDown: [state.row + 1, state.step],
      Home: [state.row, steps[0]],
      End: [state.row, steps.at(-1)],
    }[event.key] ?? [];
    if (row === undefined) return;
    event.preventDefault();
    if (rows[row] && step !== undefined) choose(row, step, true);
  });
  draw();
}

for (const button of document.querySelectorAll("[data-gzip]")) button.addEventListener("click", () => download(button));
const explorer = JSON.parse(byId("data").textContent);
if (explorer?.runs.length) explore(explorer);
