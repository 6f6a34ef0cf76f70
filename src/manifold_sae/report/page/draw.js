// Plotting functions shared by all reports. A cloud is a list of [x, y, z], null for a missed firing.

const data = JSON.parse(document.getElementById("data").textContent);
const { colors } = data;
const getElement = (id) => document.getElementById(id);
const formatValue = (value, digits) => value?.toFixed?.(digits) ?? value ?? "–";
const getColumn = (rows, index) => rows.map((row) => row[index]);
// Plotly interprets some HTML tags in labels.
const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const formatContext = ([before, token, after]) =>
  `${escapeHtml(before.slice(-40))}<b>${escapeHtml(token)}</b>${escapeHtml(after)}`;
const getRamp = (shape) => (shape.cyclic ? colors.cyclic : colors.open);
const getRampColor = (ramp, coordinate) => ramp[Math.round(coordinate * (ramp.length - 1))];

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function renderStatistics(list, statistics) {
  const createItem = ([label, value]) => createElement("div", {}, createElement("dt", {}, label), createElement("dd", {}, value));
  list.replaceChildren(...statistics.map(createItem));
}

// A page may have thousands of canvases, so each is drawn when it first approaches the viewport.
const pendingDraws = new WeakMap();
const observer = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      observer.unobserve(target);
      pendingDraws.get(target)();
    }
  },
  { rootMargin: "600px" },
);

function drawWhenVisible(node, draw) {
  pendingDraws.set(node, draw);
  observer.observe(node);
}

function paintCloud(canvas, cloud, shape, backdrop) {
  const side = (canvas.width = canvas.height = 256);
  const context = canvas.getContext("2d");
  const [[left, right], [bottom, top]] = shape.limits;
  const radius = shape.points && shape.points < 20 ? 5 : 3.2;
  const drawPoint = ([x, y], fill, size) => {
    context.fillStyle = fill;
    context.beginPath();
    context.arc((side * (x - left)) / (right - left), (side * (top - y)) / (top - bottom), size, 0, 7);
    context.fill();
  };
  for (const point of backdrop ?? []) drawPoint(point, colors.backdrop, radius + 0.5);
  const farthestFirst = [...cloud.keys()].filter((row) => cloud[row][0] !== null).sort((a, b) => cloud[a][2] - cloud[b][2]);
  for (const row of farthestFirst) drawPoint(cloud[row], getRampColor(getRamp(shape), shape.colour[row]), radius);
}

function createTile(cloud, shape, backdrop, title, caption, onclick) {
  const canvas = createElement("canvas", { width: 1, height: 1 });
  drawWhenVisible(canvas, () => paintCloud(canvas, cloud, shape, backdrop));
  return createElement("button", { className: "tile", title, onclick }, canvas, ...caption);
}

function renderPlot(id, traces, { xaxis, yaxis, ...layout } = {}) {
  const axis = { gridcolor: "#eef0f3", zerolinecolor: "#c9ced6", automargin: true };
  const defaults = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5b6575" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  Plotly.react(id, traces, { ...defaults, ...layout }, { responsive: true, displayModeBar: false });
}

function plotPlaceholder(id, text) {
  const note = { text, showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 };
  renderPlot(id, [], { xaxis: { visible: false }, yaxis: { visible: false }, annotations: [note] });
}

// When the palette's colors repeat, the dash style distinguishes the lines.
function getLineStyle(index) {
  const cycleIndex = Math.floor(index / colors.series.length) % 3;
  return { color: colors.series[index % colors.series.length], dash: ["solid", "dash", "dot"][cycleIndex] };
}

function plotCloud(cloud, shape, backdrop) {
  const buildTrace = (points, marker, text) => ({
    type: "scatter3d",
    mode: "markers",
    hoverinfo: text ? "text" : "skip",
    text,
    x: getColumn(points, 0),
    y: getColumn(points, 1),
    z: getColumn(points, 2),
    marker,
  });
  const color = shape.colour.map((coordinate) => getRampColor(getRamp(shape), coordinate));
  const [xaxis, yaxis, zaxis] = shape.limits.map((range) => ({ range, visible: false }));
  const camera = { eye: { x: 0.3, y: -0.5, z: 1.3 }, up: { x: 0, y: 1, z: 0 } };
  renderPlot(
    "viewer",
    [
      buildTrace(backdrop ?? [], { size: 2.5, color: "#c3c9d2" }),
      buildTrace(cloud, { size: 3.5, color }, shape.contexts?.map(formatContext)),
    ],
    {
      scene: { xaxis, yaxis, zaxis, camera, aspectmode: "cube", dragmode: "orbit" },
      margin: { l: 0, r: 0, t: 0, b: 0 },
      uirevision: "keep the camera",
    },
  );
}

function plotTuning({ tuning, tuned }) {
  if (!tuning?.length) return plotPlaceholder("tuning", "No latents to show.");
  const traces = tuning.map((y, index) => ({
    x: y.map((_, bin) => (bin + 0.5) / y.length),
    y,
    name: `latent ${tuned[index]}`,
    mode: "lines+markers",
    connectgaps: true,
    marker: { size: 4 },
    line: { width: 1.8, ...getLineStyle(index) },
  }));
  renderPlot("tuning", traces, { xaxis: { title: { text: "coordinate" }, range: [0, 1] } });
}

function plotPersistence(view, truth) {
  const reason = view.scores?.not_applicable.topology ?? view.not_applicable?.betti;
  if (!view.h1) return plotPlaceholder("persistence", reason ? `None:<br>${escapeHtml(reason)}.` : "None.");
  const buildTrace = (intervals, name, symbol, color, size) => ({
    x: getColumn(intervals ?? [], 0),
    y: getColumn(intervals ?? [], 1),
    name,
    mode: "markers",
    marker: { symbol, color, size },
  });
  const [blue, orange] = colors.series;
  const traces = [
    buildTrace(view.h1, "loops (H1)", "circle", blue, 7),
    buildTrace(view.h2, "voids (H2)", "diamond", orange, 7),
    buildTrace(truth?.h1, "true loops", "circle-open", blue, 13),
    buildTrace(truth?.h2, "true voids", "diamond-open", orange, 13),
  ];
  const limit = 1.1 * Math.max(0, ...traces.flatMap((trace) => trace.y)) || 1;
  renderPlot("persistence", traces, {
    showlegend: true,
    xaxis: { title: { text: "birth" }, range: [0, limit] },
    yaxis: { title: { text: "death" }, range: [0, limit] },
    shapes: [{ type: "line", x0: 0, y0: 0, x1: limit, y1: limit, line: { color: "#b9c0cb", width: 1 } }],
  });
}

// `latentSets` holds each feature's name and latents; `selectedIndex` is the feature to highlight.
function plotMaps(map, latentSets, selectedIndex) {
  const featureNames = new Map(latentSets.flatMap(({ name, latents }) => latents.map((latent) => [latent, name])));
  const highlighted = new Set(latentSets[selectedIndex]?.latents);
  const getLayerIndex = (latent) => (highlighted.has(latent) ? 2 : featureNames.has(latent) ? 1 : 0);
  const formatLabel = (latent) => `latent ${latent} ${escapeHtml(featureNames.get(latent) ?? "")}`;
  const layers = [
    { name: "other latents", marker: { size: 4, color: "#b4bbc6" } },
    { name: "other manifolds", marker: { size: 5, color: colors.series[0] } },
    { name: "this one", marker: { size: 9, color: colors.series[1], symbol: "diamond" } },
  ];
  for (const method of ["pca", "tsne"]) {
    if (!map) {
      plotPlaceholder(`map-${method}`, "Too few latents to map.");
      continue;
    }
    const traces = layers.map((layer, index) => {
      const rows = [...map.latents.keys()].filter((row) => getLayerIndex(map.latents[row]) === index);
      const points = rows.map((row) => map[method][row]);
      const text = rows.map((row) => formatLabel(map.latents[row]));
      return { ...layer, x: getColumn(points, 0), y: getColumn(points, 1), text, mode: "markers", hoverinfo: "text" };
    });
    renderPlot(`map-${method}`, traces, {
      showlegend: latentSets.length > 0,
      xaxis: { visible: false },
      yaxis: { visible: false },
    });
  }
}
