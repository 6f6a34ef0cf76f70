const widths = data.widths.map((row) => row.width);

function plotCurves(id, series) {
  const traces = Object.entries(series).map(([name, estimates], index) => ({
    name,
    x: widths,
    y: estimates.map((each) => each?.value),
    error_y: {
      array: estimates.map((each) => (each?.high ?? NaN) - each?.value),
      arrayminus: estimates.map((each) => each?.value - (each?.low ?? NaN)),
      thickness: 1,
    },
    mode: "lines+markers",
    line: getLineStyle(index),
  }));
  const xaxis = { type: "log", tickvals: widths, tickformat: ",d", title: { text: "width" } };
  renderPlot(id, traces, { showlegend: traces.length > 1, xaxis });
}

for (const [id, key] of [
  ["cosine", "mean(cosine)"],
  ["m90", "mean(m90)"],
  ["length", "cosine_length"],
]) {
  plotCurves(id, { [key]: getColumn(data.widths, key) });
}
plotCurves("probe", {
  reconstruction: getColumn(data.probes.widths, "reconstruction"),
  residual: getColumn(data.probes.widths, "residual"),
  "residual norm": getColumn(data.probes.widths, "residual_norm"),
  embedding: widths.map(() => data.probes.embedding),
});
