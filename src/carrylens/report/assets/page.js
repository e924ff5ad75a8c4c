const HEADING = 28;
const main = document.querySelector("main");
const views = new Map();

async function stored(figure, kind) {
  const bytes = Uint8Array.from(atob(figure.querySelector(`script.${kind}`).textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Only the plots' widths change, so that text keeps its size.
function scaled(spec, factor) {
  if (Array.isArray(spec)) return spec.map((part) => scaled(part, factor));
  if (spec === null || typeof spec !== "object") return spec;
  const scale = ([key, part]) => {
    if (key === "width" && typeof part === "number") return [key, Math.round(part * factor)];
    return [key, key === "data" || key === "mark" ? part : scaled(part, factor)];
  };
  return Object.fromEntries(Object.entries(spec).map(scale));
}

async function draw(chart) {
  const figure = chart.closest("figure");
  const { wide, narrow, datasets } = await stored(figure, "layouts");
  const room = Math.max(figure.closest("details") ? main.clientWidth : figure.clientWidth, wide.usermeta?.least_width ?? 0);
  let spec = room < 700 ? narrow : wide;
  for (let tries = 0; tries < 4; tries++) {
    views.get(figure)?.finalize();
    const { view } = await vegaEmbed(chart, { ...spec, datasets }, { renderer: "svg", actions: false });
    views.set(figure, view);
    const width = Number(chart.querySelector("svg").getAttribute("width"));
    if (width <= room) break;
    spec = scaled(spec, 0.99 * (room / width) ** 1.3);
  }
  views.get(figure).addEventListener("click", (_event, item) => item?.tooltip && tapped(figure, item));
  chart.classList.add("drawn");
  markScrolling();
}

// A finger cannot hover, so what a tooltip says is also written under the chart.
function tapped(figure, { tooltip, datum }) {
  const output = figure.querySelector("output");
  output.textContent = Object.entries(tooltip).map((pair) => pair.join(": ")).join("; ");
  const detail = document.getElementById(`${figure.id}-detail`);
  const choice = `${datum.part} at depth ${datum.depth}`;
  if (!detail) return;
  if ([...detail.querySelectorAll("option")].some((option) => option.value === choice)) {
    views.get(detail).signal("chosen", choice).runAsync();
    unfold(detail);
    detail.scrollIntoView({ block: "nearest" });
  } else {
    output.textContent += ". Attention was recorded for the leading heads only.";
  }
}

function markScrolling() {
  for (const box of document.querySelectorAll(".scroll")) {
    const scrolls = box.scrollWidth > box.clientWidth + 1;
    box.nextElementSibling.hidden = !scrolls;
    box.tabIndex = scrolls ? 0 : -1;
  }
}

// One chart at a time, and the open ones first, so that the first screen does not wait for the rest.
let drawing = Promise.resolve();
let drawnAt = 0;
function drawAll() {
  // A page that is hidden, or is being captured, has next to no width for a moment.
  if (main.clientWidth === drawnAt || main.clientWidth < 100) return;
  const width = (drawnAt = main.clientWidth);
  const charts = [...document.querySelectorAll(".chart")];
  const isFolded = (chart) => Number(!!chart.closest("details:not([open])"));
  for (const chart of charts.sort((one, other) => isFolded(one) - isFolded(other))) {
    chart.classList.remove("drawn");
    const pause = () => new Promise((resume) => setTimeout(resume));
    drawing = drawing.then(() => width === drawnAt && draw(chart).catch(console.error)).then(pause);
  }
}

// A saved chart leaves the page behind, so it is headed by its model, its title and what was chosen in it.
async function headed(figure, kind) {
  const chosen = [...figure.querySelectorAll(".vega-bind")].map((bind) => {
    const input = bind.querySelector("input:checked, select, input[type=range]");
    return `${bind.querySelector(".vega-bind-name").textContent.trim()} ${input.value}`;
  });
  const heading = [figure.dataset.title, ...chosen].join("; ");
  const chart = new DOMParser().parseFromString(await views.get(figure).toSVG(), "image/svg+xml").documentElement;
  const svg = document.createElementNS(chart.namespaceURI, "svg");
  const width = Math.max(Number(chart.getAttribute("width")), 7 * heading.length + 16);
  const height = Number(chart.getAttribute("height")) + HEADING;
  const part = (name, attributes) => {
    const made = svg.appendChild(document.createElementNS(chart.namespaceURI, name));
    Object.entries(attributes).forEach(([key, value]) => made.setAttribute(key, value));
    return made;
  };
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
  part("rect", { width, height, fill: "white" });
  part("text", { x: 8, y: 18, "font-size": 13, "font-family": "Helvetica, Arial, sans-serif" }).textContent = heading;
  part("g", { transform: `translate(0 ${HEADING})` }).append(chart);
  const url = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
  if (kind === "svg") return url;
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const canvas = Object.assign(document.createElement("canvas"), { width: 2 * width, height: 2 * height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

async function save(figure, kind) {
  if (kind !== "csv" && !views.has(figure)) await drawing;
  const link = document.createElement("a");
  link.download = `${figure.dataset.name}.${kind}`;
  link.href =
    kind === "csv"
      ? URL.createObjectURL(new Blob([await stored(figure, "csv")], { type: "text/csv" }))
      : await headed(figure, kind);
  link.click();
}

function unfold(target) {
  const fold = target?.closest("details");
  if (fold) fold.open = true;
}

// A target is unfolded before the browser goes there, so that going back still finds the reader's place.
main.addEventListener("click", ({ target }) => {
  if (target.dataset?.save) save(target.closest("figure"), target.dataset.save);
  if (!target.hash) return;
  const before = target.getBoundingClientRect().top;
  unfold(document.getElementById(target.hash.slice(1)));
  scrollBy(0, target.getBoundingClientRect().top - before);
});
main.addEventListener("toggle", markScrolling, true);
addEventListener("resize", drawAll);
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((each) => (each.open = true)));
unfold(document.getElementById(location.hash.slice(1)));
markScrolling();
drawAll();
