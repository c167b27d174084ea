"use strict";
// Downloads, and links within the page.
const byId = (id) => document.getElementById(id);
const onClick = (selector, act) => document.querySelectorAll(selector).forEach((node) => node.addEventListener("click", (event) => act(node, event)));
const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

function save(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// The cells are stored column by column, one on a line. A NUL stands where a row has none.
onClick("[data-gzip]", async ({ dataset }) => {
  const stream = new Blob([bytesOf(dataset.gzip)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const cells = (await new Response(stream).text()).split("\n");
  const width = Number(dataset.width);
  const height = cells.length / width;
  const row = (_, r) => Array.from({ length: width }, (_, c) => cells[c * height + r]).filter((cell) => cell !== "\0");
  save(dataset.file, Array.from({ length: height }, row).join("\n"));
});

onClick("[data-figure]", (button) => {
  const address = button.closest("figure").querySelector("img").getAttribute("src");
  const data = address.slice(address.indexOf(",") + 1);
  save(button.dataset.figure, address.startsWith("data:image/svg") ? decodeURIComponent(data) : bytesOf(data));
});

onClick("[data-enlarge]", (button) => button.setAttribute("aria-pressed", button.closest("figure").classList.toggle("enlarged")));

// The address holds the chosen cell, which a link to a section must not replace.
// The same address once more lets Back return to the link.
onClick("nav a", (link, event) => {
  event.preventDefault();
  history.pushState(null, "", location.href);
  const section = byId(link.hash.slice(1));
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
});
