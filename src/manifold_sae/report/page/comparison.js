const { manifolds, saes, groupings } = data;

function updateInspector() {
  const sae = saes[getElement("sae").selectedIndex];
  if (!manifolds.length) return plotMaps(sae.map, []);
  const index = getElement("manifold").selectedIndex;
  const shape = manifolds[index];
  const grouping = getElement("grouping").value;
  const isTruth = grouping === "truth";
  const view = isTruth ? shape : sae.manifolds[index][grouping];
  const scores = data.scores.filter(({ key }) => view.scores?.[key] != null);
  renderStatistics(
    getElement("chosen"),
    scores.map(({ key, label, digits }) => [label, formatValue(view.scores[key], digits)]),
  );
  plotCloud(view.cloud, shape, isTruth ? null : shape.cloud);
  plotTuning(view);
  plotPersistence(view, isTruth ? null : shape);
  const latentSets = manifolds.map(({ name }, i) => ({ name, latents: sae.manifolds[i][grouping]?.latents ?? [] }));
  plotMaps(sae.map, latentSets, index);
}

function createGalleryRow(shape, index) {
  const createClickHandler = (grouping, saeIndex) => () => {
    getElement("manifold").selectedIndex = index;
    getElement("sae").selectedIndex = saeIndex ?? getElement("sae").selectedIndex;
    getElement("grouping").value = grouping;
    getElement("inspect").scrollIntoView();
    updateInspector();
  };
  const createFigure = (name, tiles) => createElement("figure", {}, createElement("figcaption", {}, name), ...tiles);
  const truth = createTile(shape.cloud, shape, null, `${shape.name}: truth`, ["\u00a0"], createClickHandler("truth"));
  const others = saes.flatMap((sae, saeIndex) => {
    if (sae.control && !sae.oracle) return [];
    const tiles = (sae.oracle ? ["own"] : groupings).map((grouping) => {
      const { cloud, scores } = sae.manifolds[index][grouping];
      const caption = [`${grouping} `, createElement("b", {}, formatValue(scores.recovery, 2))];
      const title = `${shape.name}: ${sae.name}, ${grouping}; latents: ${scores.latents}`;
      return createTile(cloud, shape, shape.cloud, title, caption, createClickHandler(grouping, saeIndex));
    });
    return [createFigure(sae.name, tiles)];
  });
  const description = `${shape.kind.replaceAll("_", " ")} · span ${shape.span} · on in ${(100 * shape.rate).toFixed(shape.rate < 0.01 ? 2 : 1)}% of rows`;
  return createElement(
    "div",
    { className: "shape" },
    createElement("h3", {}, shape.name, " ", createElement("small", {}, description)),
    createElement("div", { className: "tiles" }, createFigure("truth", [truth]), ...others),
  );
}

function filterGallery() {
  const choice = getElement("kind").value;
  const kinds = manifolds.map(({ kind }) => kind);
  kinds.forEach((kind, index) => {
    const isVisible = { all: true, first: kinds.indexOf(kind) === index }[choice] ?? choice === `kind ${kind}`;
    getElement("gallery").children[index].hidden = !isVisible;
  });
}

function fillHeatTable() {
  const { key, meaning, better, digits } = data.scores[getElement("score").selectedIndex];
  const createCell = ({ scores }, grouping) => {
    const node = createElement("td", { title: scores.not_applicable[key] ?? "" }, formatValue(scores[key], Math.min(digits, 2)));
    node.classList.toggle("first-column", grouping === groupings[0]);
    if (better === "higher") node.style.setProperty("--fraction", Math.max(0, scores[key] ?? 0));
    return node;
  };
  const createRow = ({ name }, index) => {
    const cells = saes.flatMap((sae) => groupings.map((grouping) => createCell(sae.manifolds[index][grouping], grouping)));
    return createElement("tr", {}, createElement("th", { scope: "row" }, name), ...cells);
  };
  getElement("meaning").textContent = meaning;
  getElement("heat").replaceChildren(...manifolds.map(createRow));
}

function plotTraining() {
  const logged = saes.filter((sae) => sae.log.samples.length);
  logged.forEach(({ name }, index) => {
    const { color, dash } = getLineStyle(index);
    const swatch = createElement("i");
    swatch.style.borderTop = `3px ${{ solid: "solid", dash: "dashed", dot: "dotted" }[dash]} ${color}`;
    getElement("legend").append(createElement("li", {}, swatch, name));
  });
  for (const key of Object.keys(data.curves)) {
    const traces = logged.map(({ name, log }, index) => ({
      x: log.samples,
      y: log[key],
      name: escapeHtml(name),
      mode: log.samples.length > 1 ? "lines" : "markers",
      line: { width: 1.6, ...getLineStyle(index) },
    }));
    const yaxis = key === "fvu" ? { type: "log", dtick: "D2", minorloglabels: "complete" } : { rangemode: "tozero" };
    renderPlot(`curve-${key}`, traces, { xaxis: { title: { text: "samples" } }, yaxis });
  }
}

if (manifolds.length) {
  getElement("gallery").append(...manifolds.map(createGalleryRow));
  getElement("grouping").value = groupings.includes("discovered") ? "discovered" : "best";
  getElement("score").onchange = fillHeatTable;
  fillHeatTable();
}
if (getElement("kind")) {
  getElement("kind").onchange = filterGallery;
  filterGallery();
}
if (getElement("inspect")) {
  getElement("inspect").onchange = updateInspector;
  drawWhenVisible(getElement("inspect"), updateInspector);
}
if (getElement("training")) drawWhenVisible(getElement("training"), plotTraining);
