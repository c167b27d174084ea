// What the page shows of the chosen checkpoint. Names are the user's, so they enter only as text nodes.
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
const note = (text) => make("p", { class: "note" }, text);

function weightsPanel(data, of) {
  const rows = data.mechanisms.map((name, i) => {
    const weight = of("weight")[i];
    const bar = make("div", { class: "bar", style: `width:${4 * (weight ?? 0)}rem;background:${data.colours[i]}` });
    const cells = [bar, number(weight), interval(of("weight_low")[i], of("weight_high")[i])];
    return make("tr", {}, heading(name + (of("failed_control")?.[i] ? " ×" : ""), "row"), ...cells.map((cell) => make("td", {}, cell)));
  });
  const error = (name) => number(of(name), 3);
  return [
    tableOf([headings(["mechanism", "", "weight", "95% interval"]), ...rows]),
    hint(
      `This blend fits with an R² of ${number(of("r2"))}. The model's KL is ${error("id_kl")} ID and ` +
        `${error("ood_kl")} OOD, where the blend predicts ${error("predicted_ood_kl")}.`,
    ),
    ...of("warnings").map((text) => note(`${text[0].toUpperCase()}${text.slice(1)}.`)),
  ];
}

function attentionPanel(_, measured, index) {
  const { heads, length, tokens } = measured;
  const percents = bytesOf(measured.percents[index]);
  const weight = (head, query, key) => percents[(head * length + query) * length + key] / 100;
  const named = (position) => `position ${position}${tokens.length ? ` (token ${tokens[position]})` : ""}`;
  const prompt = Array.from({ length }, (_, position) => make("span", {}, tokens[position] ?? String(position)));
  const reading = make("p", { id: "reading", "aria-live": "polite" }, "Point at a map, or use the arrow keys in it, to read a weight.");
  const cursor = make("span", { class: "cursor" });

  function read(canvas, head, query, key) {
    const at = (position) => `${(100 * position) / length}%`;
    cursor.style.cssText = `left:${at(key)};top:${at(query)};width:${at(1)};height:${at(1)}`;
    canvas.after(cursor);
    reading.textContent = `Head ${heads[head]}, at ${named(query)}, puts ${number(weight(head, query, key))} of its attention on ${named(key)}.`;
    prompt.forEach((token, position) => {
      const shade = Math.sqrt(weight(head, query, position));
      token.style.cssText = `background:hsl(0 0% ${100 * (1 - shade)}%);color:${shade > 0.55 ? "#fff" : "#000"}`;
      token.className = position === query ? "query" : "";
    });
  }

  const maps = heads.map((name, head) => {
    const canvas = make("canvas", { width: length, height: length, tabindex: 0, role: "application", "aria-label": `Attention of head ${name}` });
    const image = new ImageData(length, length);
    for (let i = 0; i < length * length; i++) image.data[4 * i + 3] = 255 * Math.sqrt(weight(head, 0, i));
    canvas.getContext("2d").putImageData(image, 0, 0);
    let [query, key] = [length - 1, length - 1];
    const moveTo = (...place) => {
      [query, key] = place.map((position) => Math.max(0, Math.min(length - 1, Math.floor(position))));
      read(canvas, head, query, key);
    };
    for (const type of ["pointermove", "pointerdown"]) {
      canvas.addEventListener(type, (event) => moveTo((length * event.offsetY) / canvas.clientHeight, (length * event.offsetX) / canvas.clientWidth));
    }
    canvas.addEventListener("focus", () => moveTo(query, key));
    canvas.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.altKey ? "" : event.key];
      if (!move) return;
      event.preventDefault();
      moveTo(query + move[0], key + move[1]);
    });
    return make("div", {}, `head ${name}`, make("div", { class: "map" }, canvas));
  });
  return [
    make("div", { class: "maps" }, ...maps),
    make("div", { class: "readout" }, make("p", { class: "prompt" }, "Prompt: ", ...prompt), reading),
    hint("A row is a position of the prompt, and is dark where it looks. A line just under the diagonal is attention to the previous token."),
  ];
}

function priorPanel(_, measured, index) {
  const { component: names, noun } = measured;
  const [memorised, distance, threshold] = ["memorised", "distance", "threshold"].map((name) => measured[name][index]);
  const count = memorised.filter(Boolean).length;
  const shown = names.flatMap((name, i) => {
    if (names.length > 128 && !memorised[i]) return [];
    const title = `${name}: ${number(distance[i], 3)} from the nearest ${noun} read out of the model; memorised needs under ${number(threshold[i], 3)}`;
    return make("li", { class: memorised[i] ? "memorised" : "", title, "aria-label": `${name}: ${memorised[i] ? "" : "not "}memorised` }, String(name).replace(`${noun} `, ""));
  });
  const poor = `No pool of ${noun}s describes this model well (R² ${number(measured.r2[index])}).`;
  return [
    make("p", {}, `${count} of the ${names.length} training ${noun}s can be read out of the model${count ? ": the dark ones" : ""}.`),
    make("ul", { class: "pool" }, ...shown),
    ...(measured.explained[index] ? [] : [note(poor)]),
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
    const curves = [...measured.mechanism_kl[d], measured.kl[index][d]];
    const lines = curves.map((values, i) => ({ values, stroke: strokes[i] }));
    return chart(`${name.toUpperCase()} KL by tokens read (log scale)`, measured.context, lines);
  });
  const keys = [...measured.mechanism, "model"].map((name, i) => {
    const sample = make("svg", { viewBox: "0 0 24 8", "aria-hidden": "true" }, make("path", { d: "M0,4H22", ...strokes[i] }));
    return make("span", { class: "key" }, sample, name);
  });
  return [...charts, make("p", { class: "hint" }, ...keys)];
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
    `Changes under ${measured.ablation} ablation, in ${measured.space} space, with 95% intervals. ` +
    "A frame marks a part that carries the mechanism, and * a poor fit afterwards.";
  return [tableOf([headings(["part", ...measured.mechanism, "OOD KL"]), intact, ...rows]), hint(legend)];
}
