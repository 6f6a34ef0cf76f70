// The labeled 2-D picture of a feature or concept, as SVG, and its contexts.

const PICTURE_WIDTH = 360;
const PICTURE_HEIGHT = 290;
const PICTURE_PADDING = 30;
const LABEL_SIZE = 11;
const LABEL_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif";
const LABEL_DISTANCES = [9, 18, 30];
const LABEL_DIRECTIONS = [[1, 0], [-1, 0], [0, -1], [0, 1], [1, -1], [-1, -1], [1, 1], [-1, 1]];
const MEAN_RADIUS = 4.5;
const textMeasurer = createElement("canvas").getContext("2d");

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, typeof value === "number" ? +value.toFixed(2) : value);
  }
  node.append(...children);
  return node;
}

const intersects = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
const isInPicture = ({ x, y, width, height }) => x >= 0 && y >= 0 && x + width <= PICTURE_WIDTH && y + height <= PICTURE_HEIGHT;

// Returns the nearest box around [x, y] that intersects no obstacle, or undefined. Ties point away from the center.
function findLabelBox([x, y], width, height, obstacles) {
  const getOutwardness = ([dx, dy]) => (dx * (x - PICTURE_WIDTH / 2) + dy * (y - PICTURE_HEIGHT / 2)) / Math.hypot(dx, dy);
  const directions = LABEL_DIRECTIONS.toSorted((a, b) => getOutwardness(b) - getOutwardness(a));
  const candidates = LABEL_DISTANCES.flatMap((distance) =>
    directions.map(([dx, dy]) => {
      const offset = distance / Math.hypot(dx, dy);
      const anchor = [x + dx * offset, y + dy * offset];
      return { x: anchor[0] + ((dx - 1) * width) / 2, y: anchor[1] + ((dy - 1) * height) / 2, width, height, anchor };
    }),
  );
  return candidates.find((box) => isInPicture(box) && !obstacles.some((obstacle) => intersects(box, obstacle)));
}

// Places labels greedily, the `highlighted` token indices first. A label without a free box is omitted.
function createLabels({ names, labeled }, positions, highlighted) {
  const side = 2 * MEAN_RADIUS - 1;
  const obstacles = positions.map(([x, y]) => ({ x: x - side / 2, y: y - side / 2, width: side, height: side }));
  return [...new Set([...highlighted, ...labeled])].flatMap((index) => {
    const style = highlighted.includes(index) ? { "font-weight": "bold", fill: colors.series[1] } : {};
    textMeasurer.font = `${style["font-weight"] ?? ""} ${LABEL_SIZE}px ${LABEL_FONT}`;
    const width = textMeasurer.measureText(names[index]).width + 6;
    const box = findLabelBox(positions[index], width, LABEL_SIZE + 3, obstacles);
    if (!box) return [];
    obstacles.push(box);
    const text = createSvgElement("text", { x: box.x + width / 2, y: box.y + LABEL_SIZE, ...style }, names[index]);
    const leader = createSvgElement("polyline", { points: `${positions[index]} ${box.anchor}`, stroke: "#3d4655", "stroke-width": 0.8 });
    // Without a border, a punctuation token looks like a data point.
    const stroke = /[\p{L}\p{N}]/u.test(names[index]) ? "none" : "#8b94a3";
    const { x, y, height } = box;
    const background = createSvgElement("rect", { x, y, width, height, rx: 3, fill: "#fff", "fill-opacity": 0.8, stroke, "stroke-width": 0.6 });
    return [leader, background, text];
  });
}

function createPictureSvg(picture, plane, highlighted) {
  const { cloud, means, contexts } = picture;
  const [[left, right], [bottom, top]] = plane.map((axis) => picture.bounds[axis]);
  const padding = means.length ? PICTURE_PADDING : PICTURE_PADDING / 1.5;
  const unitsPerPixel = Math.max((right - left) / (PICTURE_WIDTH - 3 * padding), (top - bottom) / (PICTURE_HEIGHT - 2 * padding)) || 1;
  const projectPoint = (point) => [
    Math.round(10 * (PICTURE_WIDTH / 2 + (point[plane[0]] - (left + right) / 2) / unitsPerPixel)) / 10,
    Math.round(10 * (PICTURE_HEIGHT / 2 - (point[plane[1]] - (bottom + top) / 2) / unitsPerPixel)) / 10,
  ];
  const createDot = ([cx, cy], r, coordinate, title) =>
    createSvgElement("circle", { cx, cy, r, fill: getRampColor(getRamp(picture), coordinate) }, ...(title ? [createSvgElement("title", {}, title)] : []));
  const farthestFirst = [...cloud.keys()].sort((a, b) => cloud[a][2] - cloud[b][2]);
  const points = farthestFirst.map((row) => createDot(projectPoint(cloud[row]), means.length ? 2.2 : 3, picture.colour[row], contexts?.[row].join("")));
  const positions = means.map(projectPoint);
  const path = createSvgElement(picture.cyclic ? "polygon" : "polyline", { points: positions.join(" "), fill: "none", stroke: "#8b94a3" });
  const dots = positions.map((position, index) => createDot(position, MEAN_RADIUS, picture.token_colour[index], picture.names[index]));
  const labelStyle = { fill: "#1b2330", "font-family": LABEL_FONT, "font-size": LABEL_SIZE, "text-anchor": "middle", "text-rendering": "geometricPrecision" };
  return createSvgElement(
    "svg",
    { viewBox: `0 0 ${PICTURE_WIDTH} ${PICTURE_HEIGHT}`, role: "img", "aria-label": "Scatter plot" },
    createSvgElement("g", { class: "points", "fill-opacity": means.length ? 0.3 : 0.9 }, ...points),
    picture.is_ordered ? path : "",
    createSvgElement("g", labelStyle, ...createLabels(picture, positions, highlighted)),
    createSvgElement("g", { stroke: "#fff" }, ...dots),
  );
}

// The tooltips are removed, since they quote the user's text.
function downloadSvg(svg, name) {
  const copy = svg.cloneNode(true);
  for (const title of copy.querySelectorAll("title")) title.remove();
  const href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(copy))}`;
  createElement("a", { href, download: `${name.replaceAll(/\W+/g, "-")}.svg` }).click();
}

// Draws `picture` and its controls in `container`. Returns a function that redraws it with highlighted token indices.
function mountPicture(container, picture, name) {
  const axes = [...picture.bounds.keys()].filter((axis) => picture.bounds[axis][1] > picture.bounds[axis][0]);
  const planes = axes.length > 2 ? axes.flatMap((x) => axes.filter((y) => y > x).map((y) => [x, y])) : [[0, 1]];
  const select = createElement("select", {}, ...planes.map(([x, y]) => new Option(`${x + 1}, ${y + 1}`)));
  const frame = createElement("div", { className: "frame" });
  let highlightedTokens = [];
  const drawPicture = (highlighted = highlightedTokens) => {
    highlightedTokens = highlighted;
    frame.replaceChildren(createPictureSvg(picture, planes[select.selectedIndex], highlighted));
  };
  select.onchange = () => drawPicture();
  const tools = createElement(
    "div",
    { className: "tools" },
    planes.length > 1 ? createElement("label", {}, "Axes ", select) : "",
    createElement("button", { className: "save", title: "Save this picture as SVG", onclick: () => downloadSvg(frame.firstChild, name) }, "SVG"),
  );
  container.replaceChildren(frame, tools);
  return drawPicture;
}

// Lists up to `count` contexts at evenly spaced ranks of the distinct coordinates, so that no token of a family repeats.
function renderContexts(list, picture, count) {
  const rows = [...Map.groupBy(picture.colour.keys(), (row) => picture.colour[row]).values()].map(([row]) => row);
  rows.sort((a, b) => picture.colour[a] - picture.colour[b]);
  const length = Math.min(count, rows.length);
  const createItem = (_, index) => {
    const row = rows[Math.floor(((index + 0.5) * rows.length) / length)];
    const [before, token, after] = picture.contexts[row].map((text) => text.replaceAll(/\s/g, " "));
    const parts = [createElement("span", {}, createElement("span", {}, before)), createElement("mark", {}, token), createElement("span", {}, after)];
    const item = createElement("li", { title: before + token + after }, ...parts);
    item.style.borderColor = getRampColor(getRamp(picture), picture.colour[row]);
    return item;
  };
  list.replaceChildren(...Array.from({ length }, createItem));
}
