const { rows, sampled, curves, texts, atoms, n } = data;
const columns = new Map(data.columns);
const [blue, orange] = colors.series;
const [MAX_SENTENCES, MAX_ATOMS] = [50, 15];

const indices = [...rows.keys()];
const atomIndices = new Map(atoms.atom.map((label, index) => [label, index]));
const atomsByFrequency = [...atoms.atom.keys()].sort((a, b) => atoms.firings[b] - atoms.firings[a]);
const getText = (row) => texts[row] ?? `row ${row}`;
const formatCount = (value) => value.toLocaleString("en");
const formatNumber = (value) => (Number.isInteger(value) ? value : formatValue(value, Math.abs(value) < 10 ? 3 : 1));
const computeMean = (values) => values.reduce((a, b) => a + b) / values.length;
const buildAxisTitle = (text) => ({ title: { text: escapeHtml(text) } });
const createLink = (text, onclick) => createElement("button", { className: "link", onclick }, text);
const createCell = (className, ...content) => createElement("td", { className }, ...content);

function fillTable(id, header, lines) {
  const head = header.map(([text, className]) => createElement("th", { scope: "col", className }, text));
  getElement(id).replaceChildren(
    createElement("thead", {}, createElement("tr", {}, ...head)),
    createElement("tbody", {}, ...lines),
  );
}

// The query "#12" matches a number. Any other query is a list of terms that must all appear.
function filterByQuery(id, candidates, getNumber, getSearchText) {
  const query = getElement(`${id}-query`).value.trim().toLowerCase();
  if (/^#\d+$/.test(query)) return candidates.filter((each) => getNumber(each) === +query.slice(1));
  const terms = query.split(/\s+/);
  return candidates.filter((each) => {
    const words = getSearchText(each).toLowerCase();
    return terms.every((term) => words.includes(term));
  });
}

function renderMatchCount(id, matchCount, limit) {
  getElement(`${id}-count`).textContent =
    `${formatCount(matchCount)} found${matchCount > limit ? `; the first ${limit} are listed` : ""}.`;
}

function plotHistogram(name) {
  const x = columns.get(name).filter((value, index) => sampled[index] && value !== null);
  const xbins = x.every(Number.isInteger) ? { size: 1 } : {};
  renderPlot(`histogram-${name}`, [{ type: "histogram", x, xbins, marker: { color: blue } }], {
    bargap: 0.08,
    yaxis: buildAxisTitle("sentences"),
  });
}

function plotScatter() {
  const [xName, yName] = [getElement("across").value, getElement("up").value];
  const [xs, ys] = [columns.get(xName), columns.get(yName)];
  const points = indices.filter((p) => sampled[p] && xs[p] !== null && ys[p] !== null).sort((a, b) => xs[a] - xs[b]);
  // Equal values share a decile, so a boolean column gets two means.
  const decileByValue = new Map(points.map((p, rank) => [xs[p], Math.floor((10 * rank) / points.length)]));
  const deciles = [...Map.groupBy(points, (p) => decileByValue.get(xs[p])).values()];
  const pointTrace = {
    x: points.map((p) => xs[p]),
    y: points.map((p) => ys[p]),
    customdata: points,
    text: points.map((p) => escapeHtml(getText(rows[p]).slice(0, 90))),
    hoverinfo: "text",
    mode: "markers",
    marker: { color: blue, size: 5, opacity: 0.4 },
  };
  const [x, y] = [xs, ys].map((values) => deciles.map((decile) => computeMean(decile.map((p) => values[p]))));
  const trend = { x, y, mode: "lines+markers", hoverinfo: "skip", line: { color: orange, width: 2.5 } };
  renderPlot("scatter", [pointTrace, trend], {
    xaxis: buildAxisTitle(xName),
    yaxis: buildAxisTitle(yName),
    hovermode: "closest",
  });
}

function renderSentenceList() {
  const [order, sign] = [getElement("order").value, +getElement("direction").value];
  const values = columns.get(order);
  const matches = filterByQuery(
    "sentence",
    indices,
    (p) => rows[p],
    (p) => getText(rows[p]),
  );
  matches.sort((a, b) => (values[a] === null) - (values[b] === null) || sign * (values[a] - values[b]));
  const names = [...new Set(["cosine", "m90", "density", data.length ?? order, order])];
  const createRow = (p) =>
    createElement(
      "tr",
      {},
      createCell(
        "figure",
        createLink(`#${rows[p]}`, () => openSentence(p, true)),
      ),
      createCell("quote", getText(rows[p])),
      ...names.map((name) => createCell("figure", formatNumber(columns.get(name)[p]))),
    );
  const header = [["Row", "figure"], ["Sentence", ""], ...names.map((name) => [name, "figure"])];
  fillTable("sentence-list", header, matches.slice(0, MAX_SENTENCES).map(createRow));
  renderMatchCount("sentence", matches.length, MAX_SENTENCES);
  if (matches.length) openSentence(matches[0], false);
}

function openSentence(index, scroll) {
  const { atoms: labels, gains, full } = curves[index];
  getElement("sentence").textContent = `#${rows[index]} ${texts[rows[index]] ?? ""}`;
  const y = [0, ...gains];
  const line = { color: orange, dash: "dash", width: 1.5 };
  const mark = { type: "line", xref: "paper", x0: 0, x1: 1, y0: 0.9 * full, y1: 0.9 * full, line };
  renderPlot("gain", [{ x: [...y.keys()], y, mode: "lines+markers", line: { color: blue } }], {
    xaxis: buildAxisTitle("atoms"),
    shapes: full > 0 ? [mark] : [],
  });
  const createAtomRow = (label, rank) => {
    const atom = atomIndices.get(label);
    return createElement(
      "tr",
      { className: rank < columns.get("m90")[index] ? "highlighted" : "" },
      createCell(
        "figure",
        createLink(`#${label}`, () => openAtom(label)),
      ),
      createCell("figure", formatValue(gains[rank], 3)),
      createCell("figure", formatCount(atoms.firings[atom])),
      createCell("", atoms.words?.[atom] ?? ""),
    );
  };
  fillTable(
    "parts",
    [
      ["Atom", "figure"],
      ["Gain so far", "figure"],
      ["Firings", "figure"],
      ["", ""],
    ],
    labels.map(createAtomRow),
  );
  if (scroll) getElement("sentence").scrollIntoView();
}

function openAtom(label) {
  getElement("atom-query").value = `#${label}`;
  renderAtomList();
  getElement("atom-query").scrollIntoView();
}

function describeManifold(atom) {
  const group = atoms.manifold?.[atom] ?? null;
  return group === null ? "" : `manifold ${group}: ${atoms.shape[atom].replaceAll("_", " ")}`;
}

function renderAtomList() {
  const getSearchText = (a) => [atoms.words?.[a], describeManifold(a), ...atoms.top_rows[a].map(getText)].join(" ");
  const matches = filterByQuery("atom", atomsByFrequency, (a) => atoms.atom[a], getSearchText);
  // Atoms whose label matches come before those whose top sentences match.
  const described = new Set(
    filterByQuery(
      "atom",
      matches,
      (a) => atoms.atom[a],
      (a) => atoms.words?.[a] ?? "",
    ),
  );
  matches.sort((a, b) => described.has(b) - described.has(a));
  const createQuoteRenderer = (atom) => (row, rank) =>
    createElement("p", {}, createElement("small", {}, atoms.top_activations[atom][rank]), getText(row));
  const createRow = (a) =>
    createElement(
      "tr",
      {},
      createCell("figure", `#${atoms.atom[a]}`),
      createCell("figure", formatCount(atoms.firings[a])),
      createCell(
        "",
        createElement("b", {}, atoms.words?.[a] ?? ""),
        createElement("br"),
        createElement("small", {}, describeManifold(a)),
      ),
      createCell(
        "quote",
        ...(atoms.firings[a] ? atoms.top_rows[a].map(createQuoteRenderer(a)) : [`unobserved in ${formatCount(n)} sentences`]),
      ),
    );
  const header = [
    ["Atom", "figure"],
    ["Firings", "figure"],
    ["Words", ""],
    ["Top sentences, by activation", ""],
  ];
  fillTable("atom-list", header, matches.slice(0, MAX_ATOMS).map(createRow));
  renderMatchCount("atom", matches.length, MAX_ATOMS);
}

function plotAtomUsage() {
  const y = atomsByFrequency.map((atom) => atoms.firings[atom]).filter(Boolean);
  renderPlot("usage", [{ x: y.map((_, rank) => rank + 1), y, mode: "lines", line: { color: blue } }], {
    xaxis: { type: "log", dtick: 1, ...buildAxisTitle("rank") },
    yaxis: { type: "log", dtick: 1, ...buildAxisTitle("sentences") },
  });
}

for (const [id, first] of [
  ["up", "cosine"],
  ["across", data.length ?? "density"],
  ["order", "cosine"],
]) {
  getElement(id).append(...[...columns.keys()].map((name) => new Option(name, name, false, name === first)));
}
for (const name of ["cosine", "m90", "effective_atoms", "jaccard"]) {
  if (getElement(`histogram-${name}`)) plotHistogram(name);
}
plotScatter();
plotAtomUsage();
renderSentenceList();
renderAtomList();
getElement("up").onchange = getElement("across").onchange = plotScatter;
getElement("order").onchange = getElement("direction").onchange = getElement("sentence-query").oninput = renderSentenceList;
for (const button of document.querySelectorAll("#worst button")) {
  button.onclick = () => openSentence(rows.indexOf(+button.dataset.row), true);
}
getElement("atom-query").oninput = renderAtomList;
getElement("scatter").on("plotly_click", ({ points }) => openSentence(points[0].customdata, true));
