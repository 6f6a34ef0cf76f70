const { ranks, group, methods, answers, words } = data.result;

const curve = { ...ranks, [group.rank]: methods.group.success };
const line = { x: Object.keys(curve).map(Number), y: Object.values(curve), mode: "lines+markers", line: getLineStyle(0) };
renderPlot("ranks", [line], {
  xaxis: { title: { text: "rank" }, rangemode: "tozero" },
  yaxis: { title: { text: "success" }, range: [-0.03, 1.03] },
});

const names = words.map(escapeHtml);
const colorscale = [
  [0, "#fff"],
  [1, colors.series[0]],
];
renderPlot("answers", [{ type: "heatmap", z: answers, x: names, y: names, colorscale, showscale: false }], {
  xaxis: { title: { text: "taken for" }, type: "category" },
  yaxis: { title: { text: "target", standoff: 12 }, type: "category", autorange: "reversed" },
});
