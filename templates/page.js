"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const plots = all(".plot");
const CHOSEN = "#c468a6";

// The style sheet colours text and grids, so a change of theme needs no redrawing.
function draw(plot) {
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

// Marks one sample in the table and in every plot of its point; a second choice clears it.
function choose(point, sample) {
  const chosen = point.dataset.chosen === String(sample) ? null : sample;
  point.dataset.chosen = chosen;
  for (const row of all("[data-sample]", point)) {
    row.classList.toggle("chosen", Number(row.dataset.sample) === chosen);
  }
  for (const plot of all(".js-plotly-plot", point)) {
    if (plot.data.at(-1).meta === "chosen") Plotly.deleteTraces(plot, -1);
    const mark = { x: [], y: [], meta: "chosen", name: `sample ${chosen}`, hoverinfo: "skip" };
    for (const trace of plot.data) {
      trace.customdata?.forEach((owner, k) => {
        if (owner !== chosen) return;
        mark.x.push(trace.x[k]);
        mark.y.push(trace.y[k]);
        mark.mode = trace.mode;
      });
    }
    mark.line = { color: CHOSEN, width: 4 };
    mark.marker = { color: CHOSEN, size: 13, symbol: "circle-open", line: { width: 3 } };
    if (mark.x.length) Plotly.addTraces(plot, mark);
  }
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

for (const heading of all(".samples th")) heading.onclick = () => sort(heading);
for (const row of all("[data-sample]")) {
  row.onclick = () => choose(row.closest(".point"), Number(row.dataset.sample));
  row.onkeydown = (event) => event.key === "Enter" && row.click();
}
for (const button of all(".paste button")) {
  button.onclick = () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    // Unlike navigator.clipboard, this also works on a page served over plain HTTP.
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
}

// The browser lays out the paper only after this event, so the plots are told its size.
addEventListener("beforeprint", () => {
  for (const details of all("details:not(.screen)")) details.open = true;
  for (const plot of plots) {
    if (!plot.data) draw(plot);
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
    if (!plot.data) draw(plot);
  }
  document.body.dataset.drawn = plots.length;
})();
