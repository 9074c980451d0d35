// The graph from sources through tables to dynamic tables.

const NODE_HEIGHT = 50;
const NODE_GAP = 12;
/** The share of a column that its nodes take. Edges cross the rest. */
const NODE_SHARE = 0.74;
const COLUMN_WIDTH = { least: 230, most: 340 };

/** All nodes. An edge is in the `inputs` of one node and the `outputs` of another. */
function buildGraph() {
  const nodes = new Map();
  const node = (name, defaults) => {
    if (!nodes.has(name)) nodes.set(name, { name, inputs: [], outputs: [], ...defaults });
    return nodes.get(name);
  };
  const connect = (from, to, details) => {
    const edge = { from, to, ...details };
    from.outputs.push(edge);
    to.inputs.push(edge);
  };
  for (const { name, status, freshness, refresh_mode } of daemon.dynamicTables) {
    const note = [status === "scheduled" ? freshness : status, refresh_mode].filter(Boolean).join(" · ");
    node(name, { kind: "dynamic", state: status, note, href: routeTo("dynamic-tables", name) });
  }
  // Of the pipelines that feed one table, the one in most trouble speaks for it.
  const severity = (pipeline) => Object.keys(TONES).indexOf(toneOf(pipeline.state));
  for (const [sink, feeders] of Map.groupBy(daemon.pipelines, (pipeline) => pipeline.sink)) {
    const [{ name, state }] = feeders.toSorted((a, b) => severity(a) - severity(b));
    const activity = state === "running" ? `${formatShort(sum(feeders, rateOf))} rows/s` : state;
    const note = feeders.length > 1 ? `${activity} · ${feeders.length} pipelines` : activity;
    node(sink, { kind: "table", state, note, href: routeTo("pipelines", name) });
  }
  for (const { name, sources } of daemon.dynamicTables) {
    for (const source of new Set(sources)) connect(node(source, { kind: "table", note: "table" }), node(name));
  }
  for (const pipeline of daemon.pipelines) {
    for (const name of pipeline.source.split(", ")) {
      const source = node(name, { kind: "source", note: "source", href: routeTo("pipelines", pipeline.name) });
      connect(source, node(pipeline.sink), { tone: toneOf(pipeline.state), isFlowing: rateOf(pipeline) > 0 });
    }
  }
  return [...nodes.values()].sort((a, b) => a.name.localeCompare(b.name));
}

const parentsOf = (node) => node.inputs.map((edge) => edge.from);
const childrenOf = (node) => node.outputs.map((edge) => edge.to);

function reachable(starts, neighboursOf) {
  const found = new Set(starts);
  for (const node of found) neighboursOf(node).forEach((neighbour) => found.add(neighbour));
  return found;
}

function columnOf(node) {
  if (node.column === undefined) {
    // Set before the parents are asked, which ends the recursion if pipelines feed each other.
    node.column = node.kind === "source" ? 0 : 1;
    node.column = Math.max(node.column, ...parentsOf(node).map((parent) => columnOf(parent) + 1));
  }
  return node.column;
}

/** Gives each node a `y` from `top` on, as level with its parents as there is room for. Returns the bottom. */
function placeGroup(nodes, top) {
  const slots = nodes.map((node) => Object.assign(node, { height: NODE_HEIGHT, leaders: [] }));
  // An edge gets a slot in each column that it crosses, so that it passes between the nodes there.
  for (const edge of nodes.flatMap((node) => node.inputs)) {
    edge.stops = [edge.from];
    for (let column = edge.from.column + 1; column < edge.to.column; column++) {
      edge.stops.push({ column, height: 0, leaders: [edge.stops.at(-1)] });
      slots.push(edge.stops.at(-1));
    }
    if (edge.from.column < edge.to.column) edge.to.leaders.push(edge.stops.at(-1));
  }
  const columns = [...Map.groupBy(slots, (slot) => slot.column)].sort(([a], [b]) => a - b);
  for (const [, column] of columns) {
    const mean = (items, valueOf) => sum(items, valueOf) / (items.length || 1);
    const level = (slot) => mean(slot.leaders, (leader) => leader.y);
    let bottom = -Infinity;
    for (const slot of column.sort((a, b) => level(a) - level(b))) {
      slot.y = Math.max(level(slot), bottom + slot.height / 2);
      bottom = slot.y + slot.height / 2 + NODE_GAP;
    }
    const overshoot = mean(column, (slot) => slot.y - level(slot));
    for (const slot of column) slot.y -= overshoot;
  }
  const shift = top - Math.min(...slots.map((slot) => slot.y - slot.height / 2));
  for (const slot of slots) slot.y += shift;
  return Math.max(...slots.map((slot) => slot.y + slot.height / 2));
}

function edgeView({ from, to, stops, tone, isFlowing }) {
  const bend = (stop, index) => {
    const [previous, middle] = [stops[index], stop.column - (1 - NODE_SHARE) / 2];
    return `H${previous.column + NODE_SHARE}C${middle},${previous.y} ${middle},${stop.y} ${stop.column},${stop.y}`;
  };
  const d = `M${from.column + NODE_SHARE},${from.y}${[...stops.slice(1), to].map(bend).join("")}`;
  return h("path.edge", { d, class: `${tone ?? ""} ${isFlowing ? "flowing" : ""}` });
}

/** The nodes whose names `isWanted`, with all that they read and all that reads them. */
function lineage(isWanted, current) {
  const all = buildGraph();
  const wanted = all.filter((node) => isWanted(node.name));
  const shown = new Set([...reachable(wanted, parentsOf), ...reachable(wanted, childrenOf)]);
  if (shown.size === 0) return null;
  for (const node of shown) {
    node.inputs = node.inputs.filter((edge) => shown.has(edge.from));
    node.outputs = node.outputs.filter((edge) => shown.has(edge.to));
  }
  const first = Math.min(...[...shown].map(columnOf));
  for (const node of shown) node.column -= first;
  const nodes = [];
  let height = -NODE_GAP;
  for (const start of all.filter((node) => shown.has(node))) {
    if (start.y !== undefined) continue;
    const group = [...reachable([start], (node) => [...parentsOf(node), ...childrenOf(node)])];
    height = placeGroup(group, height + NODE_GAP);
    nodes.push(...group.sort((a, b) => a.column - b.column || a.y - b.y));
  }

  // Across, the unit is a column, so that the graph stretches with the window.
  const width = Math.max(...nodes.map((node) => node.column)) + NODE_SHARE;
  const percent = (columns) => `${(100 * columns) / width}%`;
  const nodeView = ({ name, kind, state, note, href, column, y }) => {
    const css = {
      left: percent(column),
      width: percent(NODE_SHARE),
      top: `${y - NODE_HEIGHT / 2}px`,
      height: `${NODE_HEIGHT}px`,
    };
    return h(
      "a.node",
      { key: name, class: kind, href, css, title: name, "aria-current": name === current },
      icon(kind),
      h("span.text", h("strong", name), h("small", note)),
      state && h("span.dot", { class: toneOf(state), role: "img", "aria-label": state }),
    );
  };
  const css = {
    height: `${height}px`,
    minWidth: `${width * COLUMN_WIDTH.least}px`,
    maxWidth: `${width * COLUMN_WIDTH.most}px`,
  };
  return h(
    "div.lineage",
    h(
      "div.graph",
      { css },
      h(
        "svg",
        { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": true },
        nodes.flatMap((node) => node.inputs).map(edgeView),
      ),
      nodes.map(nodeView),
    ),
  );
}

const lineageOf = (table) => lineage((name) => name === table, table);
