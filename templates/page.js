"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const plots = all(".plot");
const CHOSEN = "#c468a6";
const COPIED_MILLISECONDS = 2000;

// The style sheet colours text and grids, so a change of theme needs no redrawing.
function draw(plot) {
  if (plot.data) return;
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  const shared = {
    margin: { l: 50, r: 10, t: 26, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { bgcolor: "#2a3038", bordercolor: "#2a3038" },
    modebar: { orientation: "v", bgcolor: "rgba(0,0,0,0)", color: "#858b94", activecolor: "#2f86d6" },
    // On a phone, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]], toImageButtonOptions: { format: "svg" } };
  Plotly.newPlot(plot, data, { ...shared, ...layout }, config);
  plot.on("plotly_click", ({ points }) => {
    if (points[0].customdata !== undefined) choose(plot.closest(".point"), points[0].customdata);
  });
}

// Marks one sample in the table and in the linked plots of its point; a second choice clears it.
function choose(point, sample) {
  const chosen = point.dataset.chosen === String(sample) ? null : sample;
  point.dataset.chosen = chosen;
  for (const row of all("[data-sample]", point)) {
    const isChosen = Number(row.dataset.sample) === chosen;
    row.classList.toggle("chosen", isChosen);
    row.querySelector("button").setAttribute("aria-pressed", isChosen);
  }
  const isNotFinite = point.querySelector(".chosen.non-finite");
  for (const plot of all(".linked .plot", point)) {
    const isMarked = mark(plot, chosen);
    const why = isNotFinite ? "its state has NaN or Inf" : "the report holds no such values for it";
    const note = plot.parentNode.querySelector(".unmarked");
    note.textContent = isMarked || chosen === null ? "" : `Sample ${chosen} is not in this plot: ${why}.`;
  }
}

// Draws a sample over the rest of a plot, in place of the last one. Returns whether it is there.
function mark(plot, sample) {
  draw(plot);
  const traces = plot.data.filter((trace) => trace.meta !== "chosen");
  const own = { x: [], y: [], meta: "chosen", name: `sample ${sample}`, hoverinfo: "skip" };
  for (const trace of traces) {
    trace.customdata?.forEach((owner, k) => {
      if (owner !== sample) return;
      own.x.push(trace.x[k]);
      own.y.push(trace.y[k]);
      own.mode = trace.mode;
    });
  }
  const known = own.y.filter((y) => y !== null).length;
  if (known === 1) own.mode = "markers";
  own.line = { color: CHOSEN, width: 4 };
  own.marker = { color: CHOSEN, size: 13, symbol: "circle-open", line: { width: 3 } };
  Plotly.react(plot, known ? [...traces, own] : traces, plot.layout);
  return known > 0;
}

// Scrolls as little as it takes to show the first linked plot, but keeps the row in view.
function reveal(row) {
  row.closest(".point").querySelector(".linked .plot")?.scrollIntoView({ block: "nearest" });
  row.scrollIntoView({ block: "nearest" });
}

// A missing number sorts as the worst.
function sort(heading) {
  const body = heading.closest("table").tBodies[0];
  const falling = heading.getAttribute("aria-sort") !== "descending";
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", falling ? "descending" : "ascending");
  const key = (row) => {
    const value = Number(row.cells[heading.cellIndex].dataset.key);
    return Number.isNaN(value) ? Number.MAX_VALUE : value;
  };
  body.append(...[...body.rows].sort((a, b) => (falling ? key(b) - key(a) : key(a) - key(b))));
}

function copy(button) {
  getSelection().selectAllChildren(button.parentNode.querySelector("code, pre"));
  // Unlike navigator.clipboard, this also works on a page served over plain HTTP.
  button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  clearTimeout(button.reset);
  button.reset = setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
}

// Browsers end a line at the hyphen of "1.89e-3", and no style turns that off for numbers alone.
function keepNumbersWhole() {
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (texts.nextNode()) nodes.push(texts.currentNode);
  for (const node of nodes) {
    const pieces = node.data.split(/(\b\d[\d.]{0,20}e-\d+\b)/);
    if (pieces.length === 1 || node.parentElement.closest("script, .paste, .number")) continue;
    const whole = (text) => Object.assign(document.createElement("span"), { className: "whole", textContent: text });
    node.replaceWith(...pieces.map((piece, k) => (k % 2 ? whole(piece) : piece)));
  }
}

keepNumbersWhole();
for (const heading of all(".samples thead th")) heading.onclick = () => sort(heading);
for (const button of all(".paste button")) button.onclick = () => copy(button);
// Enter and the space bar arrive as clicks on the row's button, so no key needs a handler.
for (const row of all("[data-sample]")) {
  row.onclick = () => {
    choose(row.closest(".point"), Number(row.dataset.sample));
    if (row.classList.contains("chosen")) reveal(row);
  };
}

// The browser lays out the paper only after this event, so the plots are told its size.
addEventListener("beforeprint", () => {
  for (const details of all("details:not(.screen)")) details.open = true;
  for (const plot of plots) {
    draw(plot);
    Plotly.relayout(plot, { width: plot.closest(".wide") ? 680 : 330, height: 250, "font.size": 9 });
  }
});
addEventListener("afterprint", () => {
  for (const plot of plots) Plotly.relayout(plot, { width: null, height: null, autosize: true, "font.size": 11 });
});

// One plot at a time, so that the verdict can be read while the rest is drawn.
(async () => {
  for (const plot of plots) {
    await new Promise((resolve) => setTimeout(resolve));
    draw(plot);
  }
  document.body.dataset.drawn = plots.length;
})();
