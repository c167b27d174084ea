// The phase diagram whose cells can be chosen. The page's address holds the choice.
const PANELS = { attention: attentionPanel, prior: priorPanel, attribution: attributionPanel, context: contextPanel };

// The index of the step nearest by ratio.
function nearest(steps, step) {
  if (step === Infinity) return steps.length - 1;
  const distances = steps.map((other) => Math.abs(Math.log1p(other) - Math.log1p(step)));
  return distances.indexOf(Math.min(...distances));
}

function blend(colours, weights) {
  const channel = (at) => weights.reduce((sum, weight, i) => sum + (weight ?? 0) * parseInt(colours[i].substr(at, 2), 16), 0);
  return `rgb(${[1, 3, 5].map(channel)})`;
}

function explore(data) {
  const state = {};
  const menus = [];
  let rows = [];
  let chosen = null;

  const place = (step) => [...data.axes.map(({ name }, a) => `${name} = ${state.point[a]}`), `step ${step}`].join(", ");
  const besideChosen = (point) => data.runs.filter((run) => run.point.every((value, a) => a === data.vertical || value === point[a]));
  const chosenRow = () => rows.findIndex(({ run }) => run.point[data.vertical] === state.point[data.vertical]);

  // Without an address, the end of the middle run is shown.
  function readAddress() {
    const given = new URLSearchParams(location.hash.slice(1));
    const first = besideChosen(data.runs[0].point);
    const point = [...first[(first.length - 1) >> 1].point];
    Object.assign(state, { point, space: Math.max(0, data.spaces.indexOf("probability")), step: Infinity, unknown: [] });
    for (const [name, value] of given) {
      const a = data.axes.findIndex((axis) => axis.name === name);
      if (a >= 0 && data.axes[a].values.includes(value)) point[a] = value;
      else if (name === "space" && data.spaces.includes(value)) state.space = data.spaces.indexOf(value);
      else if (name === "step" && /^\d+$/.test(value)) state.step = Number(value);
      else if (value) state.unknown.push(`${name} = ${value}`);
    }
    draw();
    return [...given.values()].some(Boolean);
  }

  function writeAddress() {
    const entries = [...data.axes.map(({ name }, a) => [name, state.point[a]]), ["space", data.spaces[state.space]]];
    if (state.step !== Infinity) entries.push(["step", state.step]);
    const address = `#${new URLSearchParams(entries)}`;
    if (address !== location.hash) history.pushState(null, "", address);
  }

  // Scrolls only the grid, and so that the row labels don't cover the cell.
  function reveal() {
    if (!chosen) return;
    const [cell, frame, labels] = [chosen, byId("frame"), chosen.closest("tr").firstChild].map((node) => node.getBoundingClientRect());
    byId("frame").scrollLeft += Math.min(0, cell.left - labels.right - 2) + Math.max(0, cell.right - frame.right + 2);
  }

  // A panel shows its nearest measured checkpoint, and names it.
  function showPanel(id, measured) {
    byId(id).parentNode.hidden = !data.runs.some((run) => run[id]);
    if (!measured) return byId(id).replaceChildren(hint("Not measured for this run."));
    const index = nearest(measured.step, state.step);
    const step = measured.step[index];
    const named = step === state.step ? hint(place(step)) : note(`${place(step)} (not measured at step ${state.step})`);
    byId(id).replaceChildren(named, ...PANELS[id](data, measured, index));
  }

  function show() {
    const row = state.unknown.length ? undefined : rows[chosenRow()];
    const index = row && nearest(row.run.step, state.step);
    chosen = row?.buttons[index];
    for (const button of rows.flatMap((each) => each.buttons)) {
      button.setAttribute("aria-pressed", button === chosen);
      button.tabIndex = button === (chosen ?? rows[0].buttons[0]) ? 0 : -1;
    }
    byId("panels").hidden = !row;
    if (!row) {
      const missing = state.unknown.length ? state.unknown : data.axes.map(({ name }, a) => `${name} = ${state.point[a]}`);
      byId("chosen").textContent = `This report has no run with ${missing.join(", ")}. Choose a cell.`;
      return byId("weights").replaceChildren();
    }
    const moved = [Infinity, row.run.step[index]].includes(state.step) ? [] : [note(`This run has no checkpoint at step ${state.step}.`)];
    state.step = row.run.step[index];
    byId("chosen").textContent = place(state.step);
    byId("weights").replaceChildren(...moved, ...weightsPanel(data, (name) => row.run[name]?.[state.space][index]));
    for (const id in PANELS) showPanel(id, row.run[id]);
    reveal();
  }

  function choose(run, step) {
    Object.assign(state, { point: [...run.point], step: run.step[nearest(run.step, step)], unknown: [] });
    show();
    chosen.focus();
    reveal();
    writeAddress();
  }

  const leaderOf = (run, index) => (run.unexplained[state.space][index] ? "unexplained" : run.leader[state.space][index]);

  // A cross always belongs to the cell's leader, and is left out where the fit is poor anyway.
  function cell(run, index) {
    const of = (name) => run[name]?.[state.space][index];
    const leader = leaderOf(run, index);
    const fails = of("explained") && of("failed_control")?.[data.mechanisms.indexOf(leader)];
    const label = `${[...run.point, `step ${run.step[index]}`].join(", ")}: ${leader}${of("explained") ? "" : ", poor fit"}${fails ? ", fails a control" : ""}`;
    const style = `background-color:${of("unexplained") ? "#fff" : blend(data.colours, of("weight"))}`;
    const button = make("button", { type: "button", class: of("explained") ? "" : "poor", style, title: label, "aria-label": label });
    if (fails) button.append(make("span", { class: "cross" }, "×"));
    button.addEventListener("click", () => choose(run, run.step[index]));
    return button;
  }

  // The leader is named once, across each stretch of training that it leads.
  function tableRow({ run, buttons }, steps) {
    const leaders = steps.map((step) => (run.step.includes(step) ? leaderOf(run, run.step.indexOf(step)) : ""));
    const cells = steps.map((step, column) => {
      const node = make("td", {}, buttons[run.step.indexOf(step)] ?? "");
      if (!leaders[column] || leaders[column] === leaders[column - 1]) return node;
      const end = [...leaders, null].findIndex((leader, other) => other > column && leader !== leaders[column]);
      const name = make("span", {}, leaders[column]);
      node.append(make("div", { class: "stretch", style: `width:${100 * (end - column)}%`, "aria-hidden": "true" }, name));
      return node;
    });
    return make("tr", {}, heading(run.point[data.vertical] ?? "", "row"), ...cells);
  }

  function draw() {
    for (const update of menus) update();
    rows = besideChosen(state.point).map((run) => ({ run, buttons: run.step.map((_, index) => cell(run, index)) })).reverse();
    const steps = [...new Set(rows.flatMap(({ run }) => run.step))].sort((a, b) => a - b);
    const corner = data.axes[data.vertical]?.name ?? "";
    const longest = Math.max(4, corner.length, ...rows.map(({ run }) => (run.point[data.vertical] ?? "").length));
    byId("grid").style.cssText = `--steps:${steps.length};--labels:${Math.min(14, longest) * 0.42 + 0.4}rem`;
    byId("grid").replaceChildren(
      headings([corner, ...steps.map((step) => make("div", {}, make("span", {}, String(step))))]),
      ...rows.map((row) => tableRow(row, steps)),
    );
    byId("poor-key").hidden = !byId("grid").querySelector(".poor");
    byId("cross-key").hidden = !byId("grid").querySelector(".cross");
    show();
  }

  // A browser may restore a menu by itself, so each drawing sets the menus from the state.
  function offer(name, values, get, set) {
    if (values.length < 2) return;
    const menu = make("select", { autocomplete: "off" }, ...values.map((value) => make("option", {}, value)));
    menus.push(() => (menu.selectedIndex = get()));
    menu.addEventListener("change", () => {
      set(menu.selectedIndex);
      state.unknown = [];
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
    if (!chosen) return;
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
    if (rows[row] && step !== undefined) choose(rows[row].run, step);
  });
  addEventListener("hashchange", readAddress);
  addEventListener("pageshow", readAddress);
  addEventListener("resize", reveal);
  if (readAddress()) {
    byId("explorer").scrollIntoView();
    byId("weights").parentNode.scrollIntoView({ block: "nearest" });
  }
}

explore(JSON.parse(byId("data").textContent));
