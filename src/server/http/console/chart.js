// The last minutes of throughput and lag, and their charts.
// A sample is `{ at, rows, bytes, lag }`, with rates per second.

const HISTORY_MS = 300_000;
const SHORTEST_SPAN_MS = 60_000;
/** Samples further apart than this were interrupted by a hidden tab or an outage, and are not joined. */
const GAP_MS = 20_000;

let histories = new Map();
let totalHistory = [];
let lastCounters = { at: 0, pipelines: new Map() };

const historyOf = (pipeline) => histories.get(pipeline.name) ?? [];
const rateOf = (pipeline) => historyOf(pipeline).at(-1)?.rows;
const sum = (items, valueOf) => items.reduce((total, item) => total + (valueOf(item) ?? 0), 0);

function recordSamples({ pipelines, seenAt: at }) {
  const elapsed = at - lastCounters.at;
  // The extra poll after an action comes too soon for a fair rate.
  if (elapsed < 1000) return;
  const rate = (pipeline, counter) => {
    const before = lastCounters.pipelines.get(pipeline.name);
    if (!before || elapsed > GAP_MS) return null;
    const [from, to] = [before[counter] ?? 0, pipeline[counter] ?? 0];
    // A counter that fell has started again from zero.
    return ((to < from ? to : to - from) * 1000) / elapsed;
  };
  const extend = (history, sample) => [...history.filter((old) => at - old.at <= HISTORY_MS), { at, ...sample }];
  const sampleOf = (pipeline) => ({
    rows: rate(pipeline, "rows_read"),
    bytes: rate(pipeline, "bytes_read"),
    lag: pipeline.lag,
  });
  histories = new Map(pipelines.map((pipeline) => [pipeline.name, extend(historyOf(pipeline), sampleOf(pipeline))]));
  totalHistory = extend(totalHistory, { rows: elapsed > GAP_MS ? null : sum(pipelines, rateOf) });
  lastCounters = { at, pipelines: new Map(pipelines.map((pipeline) => [pipeline.name, pipeline])) };
}

/** A round number for the top of an axis. */
function axisTop(samples, field, isBytes) {
  const highest = Math.max(2, ...samples.map((sample) => sample[field] ?? 0));
  if (isBytes) return 2 ** Math.ceil(Math.log2(highest));
  const decade = 10 ** Math.floor(Math.log10(highest));
  return decade * [1, 2, 3, 4, 6, 8, 10].find((step) => step * decade >= highest);
}

const percentAcross = (at, span) => 100 - (100 * (lastCounters.at - at)) / span;

function plot(samples, field, span, top) {
  const stretches = [];
  let previous;
  for (const sample of samples.filter((sample) => sample[field] != null && lastCounters.at - sample.at <= span)) {
    if (!previous || sample.at - previous.at > GAP_MS) stretches.push([]);
    stretches.at(-1).push([percentAcross(sample.at, span).toFixed(2), (100 - (100 * sample[field]) / top).toFixed(1)]);
    previous = sample;
  }
  const line = (points) => `M${points.join("L")}h0`;
  const area = (points) => `${line(points)}V100H${points[0][0]}Z`;
  return h(
    "svg.plot",
    { class: field, viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
    h("path.area", { d: stretches.map(area).join("") }),
    h("path.line", { d: stretches.map(line).join("") }),
  );
}

function sparkline(samples, field) {
  const recent = samples.filter((sample) => lastCounters.at - sample.at <= SHORTEST_SPAN_MS);
  return h("span.sparkline", plot(recent, field, SHORTEST_SPAN_MS, axisTop(recent, field)));
}

/** The chart under the pointer, and how far across it the pointer is. */
let pointed = null;

/** A chart with axes, headed by its latest value or by the one under the pointer. */
function chart({ title, samples, field, unit = "", isBytes = false }) {
  const format = isBytes ? formatBytes : formatShort;
  // The axis grows with the history, so that a new page is not mostly blank.
  const age = lastCounters.at - (samples[0]?.at ?? lastCounters.at);
  const span = Math.min(HISTORY_MS, Math.max(1, Math.floor(age / SHORTEST_SPAN_MS)) * SHORTEST_SPAN_MS);
  const shown = samples.filter((sample) => lastCounters.at - sample.at <= span);
  const top = axisTop(shown, field, isBytes);
  const distance = (sample) => Math.abs(percentAcross(sample.at, span) - pointed.percent);
  const picked = pointed?.title === title && shown.toSorted((a, b) => distance(a) - distance(b))[0];
  const value = (picked || shown.at(-1))?.[field];
  const point = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    pointed = event.type === "pointermove" ? { title, percent: (100 * (event.clientX - left)) / width } : null;
    render();
  };
  return h(
    "figure.card.chart",
    { key: title, "aria-label": title },
    h(
      "figcaption",
      h("span.label", title, picked && ` at ${new Date(picked.at).toLocaleTimeString()}`),
      h("span.reading", format(value), value != null && h("small", unit)),
    ),
    h(
      "div.y-axis",
      [top, top / 2, 0].map((tick) => h("span", format(tick))),
    ),
    h(
      "div.canvas",
      { onpointermove: point, onpointerleave: point },
      plot(shown, field, span, top),
      picked && h("span.cursor", { css: { left: `${percentAcross(picked.at, span)}%` } }),
    ),
    h("div.x-axis", h("span", `${formatDuration(span)} ago`), h("span", "now")),
  );
}
