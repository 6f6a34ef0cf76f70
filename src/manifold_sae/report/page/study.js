// When the palette's colors repeat, the marker symbol distinguishes the architectures.
const MARKERS = [
  ["circle", "●"],
  ["diamond", "◆"],
  ["square", "■"],
];

function getArchStyle(arch) {
  const index = data.archs.indexOf(arch);
  const [symbol, glyph] = MARKERS[Math.floor(index / colors.series.length) % MARKERS.length];
  return { line: getLineStyle(index), symbol, glyph };
}

function plotScore(id, section, score) {
  const rows = section.rows.filter((row) => row.estimates[score].value !== null);
  const levels = [...new Set(getColumn(section.rows, "x"))];
  const isNumeric = levels.length > 1 && levels.every((level) => typeof level === "number");
  // If there is only one level, the x axis shows the architectures.
  const getX = (row) => (isNumeric ? row.x : escapeHtml(String(levels.length > 1 ? row.x : row.arch)));
  const traces = [...new Set(getColumn(rows, "arch"))].map((arch) => {
    const archRows = rows.filter((row) => row.arch === arch);
    if (isNumeric) archRows.sort((a, b) => a.x - b.x);
    const estimates = archRows.map((row) => row.estimates[score]);
    const { line, symbol } = getArchStyle(arch);
    return {
      name: escapeHtml(arch),
      x: archRows.map(getX),
      y: getColumn(estimates, "value"),
      error_y: { array: estimates.map((each) => (each.high ?? NaN) - each.value), thickness: 1, width: 3 },
      mode: isNumeric ? "lines+markers" : "markers",
      line: { ...line, width: 1.5 },
      marker: { color: line.color, symbol, size: 7 },
      offsetgroup: isNumeric || levels.length === 1 ? undefined : arch,
    };
  });
  const logarithmic = section.axes === "log-log";
  const isWideRange = isNumeric && Math.min(...levels) > 0 && Math.max(...levels) >= 4 * Math.min(...levels);
  const xaxis = isNumeric
    ? {
        type: isWideRange ? "log" : "linear",
        tickvals: levels,
        ticktext: levels.map(String),
        title: { text: escapeHtml(section.x) },
      }
    : { type: "category", categoryorder: "array", categoryarray: [...new Set(section.rows.map(getX))] };
  // A wide interval would stretch a logarithmic axis without limit, so the means set its range.
  const logs = rows.map((row) => Math.log10(row.estimates[score].value)).filter(Number.isFinite);
  const yaxis =
    logarithmic && logs.length
      ? { type: "log", range: [Math.min(...logs) - 0.15, Math.max(...logs) + 0.15], dtick: "D2", minorloglabels: "complete" }
      : { rangemode: "tozero" };
  renderPlot(id, traces, { xaxis, yaxis, scattermode: isNumeric ? "overlay" : "group", scattergap: 0.6 });
}

for (const [index, section] of data.sections.entries()) {
  for (const arch of data.archs.filter((name) => section.rows.some((row) => row.arch === name))) {
    const { line, glyph } = getArchStyle(arch);
    getElement(`legend-${index}`).append(
      createElement("li", {}, createElement("span", { style: `color: ${line.color}` }, `${glyph} `), arch),
    );
  }
  for (const [scoreIndex, score] of section.scores.entries()) {
    const id = `plot-${index}-${scoreIndex}`;
    drawWhenVisible(getElement(id), () => plotScore(id, section, score));
  }
}
