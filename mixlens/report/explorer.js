// The phase diagram whose cells can be chosen. Names are the user's, so they enter only as text nodes.
// Numbers come rounded to the digits that are shown, so that none is rounded twice.
const SVG_TAGS = new Set(["svg", "path", "text"]);
const DASHES = ["", "6 3", "6 2 1 2", "1.5 2.5", "9 3"];
const number = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits).replace(/^-(?=[0.]+$)/, "").replace("-", "−"));
const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);
const interval = (low, high, digits) => (low === null ? "" : `[${number(low, digits)}, ${number(high, digits)}]`);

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
const headings = (names) => make("tr", {}, ...names.map((name) => heading(name, "col")));
const tableOf = (rows) => make("div", { class: "scroll", tabindex: 0 }, make("table", {}, ...rows));
const swatch = (colour, kind = "") => make("span", { class: `swatch ${kind}`, style: `background-color:${colour}` });

// The index of the step nearest by ratio.
function nearest(steps, step) {
  if (step === Infinity) return steps.length - 1;
  const distances = steps.map((other) => Math.abs(Math.log1p(other) - Math.log1p(step)));
  return distances.indexOf(Math.min(...distances));
}

// A panel shows its nearest measured checkpoint, and says so where that is another one.
function panel(id, measured, step, draw) {
  if (!measured) return byId(id).replaceChildren(hint(`Not measured for this run. It takes [analyses.${id}] in the study.`));
  const index = nearest(measured.step, step);
  const other = `Not measured at step ${step}. This is step ${measured.step[index]}.`;
  const notes = measured.step[index] === step ? [] : [make("p", { class: "note" }, other)];
  byId(id).replaceChildren(...notes, ...draw(measured, index));
}

function weightsPanel(data, of) {
  const failed = of("failed_control");
  const rows = data.mechanisms.map((name, i) => {
    const weight = of("weight")[i];
    const bar = make("div", { class: "bar", style: `width:${4 * (weight ?? 0)}rem;background:${data.colours[i]}` });
    const controls = failed ? ["weight_free", "weight_placebo"].map((control) => number(of(control)[i])) : [];
    const cells = [number(weight), interval(of("weight_low")[i], of("weight_high")[i]), ...controls, bar];
    return make("tr", {}, heading(name + (failed?.[i] ? " ×" : ""), "row"), ...cells.map((cell) => make("td", {}, cell)));
  });
  const error = (name) => number(of(name), 3);
  const warnings = of("warnings");
  return [
    tableOf([headings(["mechanism", "weight", "95% interval", ...(failed ? ["free", "placebo"] : [])]), ...rows]),
    hint(
      `The blend has an R² of ${number(of("r2"))}. The model's KL is ${error("id_kl")} on ID sequences and ` +
        `${error("ood_kl")} on OOD ones, where these weights predict ${error("predicted_ood_kl")}.`,
    ),
    ...warnings.map((text) => make("p", { class: "note" }, `Warning: ${text}.`)),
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
    ...[1, 3, 10, 30, 100, 300, 1000].filter((tick) => tick < last / 1.5).concat(last).map((tick) => text(x(tick), 132, "middle", String(tick))),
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
    return chart(`${name.toUpperCase()} KL by tokens read (log scale)`, measured.context, lines);
  });
  const keys = [...measured.mechanism, "model"].map((name, i) => {
    const sample = make("svg", { viewBox: "0 0 24 8", "aria-hidden": "true" }, make("path", { d: "M0,4H22", ...strokes[i] }));
    return make("span", { class: "key" }, sample, name);
  });
  return [...charts, make("p", { class: "hint" }, ...keys), hint("This needs no blend, so it is the same in every space.")];
}

function attributionPanel(data, measured, index) {
  const estimate = (name, place, write, digits) => {
    const [value, low, high] = ["", "_low", "_high"].map((end) => place.reduce((values, i) => values[i], measured[name + end][index]));
    // Grey, since every hue stands for a mechanism on this page.
    const style = name === "weight_change" ? `background:rgba(0,0,0,${0.3 * Math.max(0, -value)})` : "";
    const carries = name === "weight_change" && measured.carries?.[index][place[0]][place[1]];
    return make("td", { style, class: carries ? "carries" : "" }, write(value, digits), make("small", {}, interval(low, high, digits)));
  };
  const intact = make("tr", {}, heading("intact weight", "row"), ...measured.mechanism.map((_, m) => estimate("weight", [m], number)));
  const rows = measured.part.map((part, p) => {
    const name = `without ${part.startsWith("mlp") ? part : `head ${part}`}${measured.poor_fit[index][p] ? " *" : ""}`;
    const changes = measured.mechanism.map((_, m) => estimate("weight_change", [p, m], signed));
    return make("tr", {}, heading(name, "row"), ...changes, estimate("ood_kl_change", [p], signed, 3));
  });
  const legend =
    `The first row is the intact model, in ${measured.space} space on ${measured.n_sequences} sequences. ` +
    `The other rows are changes under ${measured.ablation} ablation, with 95% intervals: the darker, the larger the fall. ` +
    "A frame marks a part that carries the mechanism, and * a poor fit afterwards.";
  return [tableOf([headings(["part", ...measured.mechanism, "OOD KL"]), intact, ...rows]), hint(legend)];
}

function cellStyle(data, weights) {
  const channel = (at) =>
    weights.reduce((sum, weight, i) => sum + (weight ?? 0) * parseInt(data.colours[i].substr(at, 2), 16), 0);
  const [red, green, blue] = [1, 3, 5].map(channel);
  const ink = 0.3 * red + 0.59 * green + 0.11 * blue > 120 ? "#000" : "#fff";
  return `background-color:rgb(${red},${green},${blue});color:${ink}`;
}

function drawKey(data) {
  const entries = [
    ...data.spelled_out.map((name, i) => [swatch(data.colours[i]), name]),
    [swatch("#777", "poor"), "poor fit"],
    [swatch("#ddd", "poor"), "? unexplained: R² below 0.5"],
    ["× a weight fails a control"],
  ];
  byId("key").replaceChildren(...entries.map((entry) => make("span", { class: "key" }, ...entry)));
}

function explore(data) {
  const first = () => ({ point: [...data.runs.at(-1).point], space: data.spaces.length - 1, step: Infinity });
  const state = first();
  const menus = [];
  let rows = [];
  let chosen = null;

  function readAddress() {
    const given = new URLSearchParams(location.hash.slice(1));
    Object.assign(state, first());
    data.axes.forEach(({ name, values }, a) => {
      if (values.includes(given.get(name))) state.point[a] = given.get(name);
    });
    if (data.spaces.includes(given.get("space"))) state.space = data.spaces.indexOf(given.get("space"));
    if (/^\d+$/.test(given.get("step"))) state.step = Number(given.get("step"));
    draw();
    return given.has("step");
  }

  function writeAddress() {
    const entries = [...data.axes.map(({ name }, a) => [name, state.point[a]]), ["space", data.spaces[state.space]]];
    if (state.step !== Infinity) entries.push(["step", state.step]);
    history.replaceState(null, "", `#${new URLSearchParams(entries)}`);
  }

  // Scrolls only the grid, and so that the row labels don't cover the cell.
  function reveal() {
    if (!chosen) return;
    const [cell, frame, labels] = [chosen, byId("frame"), chosen.closest("tr").firstChild].map((node) => node.getBoundingClientRect());
    byId("frame").scrollLeft += Math.min(0, cell.left - labels.right - 2) + Math.max(0, cell.right - frame.right + 2);
  }

  function show(row, step) {
    const { run, buttons } = rows[row];
    const index = nearest(run.step, step);
    Object.assign(state, { point: [...run.point], step: run.step[index] });
    chosen = buttons[index];
    for (const button of rows.flatMap((each) => each.buttons)) {
      button.setAttribute("aria-pressed", button === chosen);
      button.tabIndex = button === chosen ? 0 : -1;
    }
    const place = data.axes.map((axis, a) => `${axis.name} = ${run.point[a]}`);
    byId("chosen").textContent = [...place, `step ${state.step}`].join(", ");
    byId("weights-title").textContent = `Weights, in ${data.spaces[state.space]} space`;
    byId("attribution-title").textContent = `Which parts carry which mechanism${run.attribution ? `, in ${run.attribution.space} space` : ""}`;
    byId("weights").replaceChildren(...weightsPanel(data, (name) => run[name]?.[state.space][index]));
    panel("context", run.context, state.step, (measured, at) => contextPanel(data, measured, at));
    panel("attribution", run.attribution, state.step, (measured, at) => attributionPanel(data, measured, at));
    reveal();
  }

  function choose(row, step) {
    show(row, step);
    chosen.focus();
    reveal();
    writeAddress();
  }

  function cell(run, row, index) {
    const [leader, fits, lost] = ["leader", "explained", "unexplained"].map((name) => run[name][state.space][index]);
    const failed = data.mechanisms.filter((_, i) => run.failed_control?.[state.space][index][i]);
    const marks = failed.map((name) => `, ${name} fails a control`).join("");
    const label = `${run.point.join(", ")}, step ${run.step[index]}: ${lost ? "unexplained" : leader}${fits ? "" : ", poor fit"}${marks}`;
    const style = lost ? "background-color:#ddd" : cellStyle(data, run.weight[state.space][index]);
    const words = make("span", {}, lost ? "?" : (data.short[data.mechanisms.indexOf(leader)] ?? "tie"));
    if (failed.length && !lost) words.append(make("small", {}, "×", make("span", {}, failed.length > 1 ? String(failed.length) : data.short[data.mechanisms.indexOf(failed[0])])));
    const button = make("button", { type: "button", class: fits ? "" : "poor", style, title: label, "aria-label": label }, words);
    button.addEventListener("click", () => choose(row, run.step[index]));
    return button;
  }

  const chosenRow = () => Math.max(0, rows.findIndex(({ run }) => run.point[data.vertical] === state.point[data.vertical]));

  function draw() {
    for (const update of menus) update();
    const shown = (run) => run.point.every((value, a) => a === data.vertical || value === state.point[a]);
    const runs = data.runs.filter(shown).reverse();
    rows = runs.map((run, row) => ({ run, buttons: run.step.map((_, index) => cell(run, row, index)) }));
    const steps = [...new Set(runs.flatMap((run) => run.step))].sort((a, b) => a - b);
    const names = runs.map((run) => run.point[data.vertical] ?? "");
    const across = data.vertical < 0 ? "" : ` and ${data.axes[data.vertical].name} (rows)`;
    byId("grid").style.cssText = `--steps:${steps.length};--labels:${Math.min(14, Math.max(4, ...names.map((name) => name.length))) * 0.45 + 0.4}rem`;
    byId("grid").replaceChildren(
      make("caption", { class: "hint" }, `The leading mechanism in ${data.spaces[state.space]} space, by training step (columns)${across}.`),
      headings(["step", ...steps.map((step) => make("div", {}, make("span", {}, String(step))))]),
      ...rows.map(({ run, buttons }, row) => {
        const cells = steps.map((step) => make("td", {}, buttons[run.step.indexOf(step)] ?? ""));
        return make("tr", {}, heading(names[row], "row"), ...cells);
      }),
    );
    if (rows.length) return show(chosenRow(), state.step);
    chosen = null;
    byId("chosen").textContent = "No run has these settings.";
    for (const id of ["weights", "context", "attribution"]) byId(id).replaceChildren();
  }

  // A browser may restore a menu by itself, so each drawing sets the menus from the state.
  function offer(name, values, get, set) {
    if (values.length < 2) return;
    const menu = make("select", { autocomplete: "off" }, ...values.map((value) => make("option", {}, value)));
    menus.push(() => (menu.selectedIndex = get()));
    menu.addEventListener("change", () => {
      set(menu.selectedIndex);
      draw();
      writeAddress();
    });
    byId("choices").append(make("label", {}, `${name} `, menu));
  }

  offer("space", data.spaces, () => state.space, (index) => (state.space = index));
  data.axes.forEach(({ name, values }, a) => {
    if (a !== data.vertical) offer(name, values, () => values.indexOf(state.point[a]), (i) => (state.point[a] = values[i]));
  });
  byId("grid").addEventListener("keydown", (event) => {
    const here = chosenRow();
    const steps = rows[here].run.step;
    const at = steps.indexOf(state.step);
    const [row, step] = {
      ArrowLeft: [here, steps[at - 1]],
      ArrowRight: [here, steps[at + 1]],
      ArrowUp: [here - 1, state.step],
      ArrowDown: [here + 1, state.step],
      Home: [here, steps[0]],
      End: [here, steps.at(-1)],
    }[event.altKey ? "" : event.key] ?? [];
    if (row === undefined) return;
    event.preventDefault();
    if (rows[row] && step !== undefined) choose(row, step);
  });
  addEventListener("hashchange", readAddress);
  addEventListener("pageshow", readAddress);
  addEventListener("resize", reveal);
  drawKey(data);
  if (readAddress()) byId("explorer").scrollIntoView();
}

const explorer = JSON.parse(byId("data").textContent);
if (explorer.runs.length) explore(explorer);
