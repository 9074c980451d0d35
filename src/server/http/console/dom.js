// Views, how they reach the document, and the widgets that all pages share.
// A string only ever becomes a text node or an attribute's value, so no data is read as markup.

const SVG_TAGS = new Set(["svg", "path"]);

class View {
  constructor(selector, props, children) {
    [this.tag, ...this.classes] = selector.split(".");
    this.identity = `${selector} ${props.key ?? ""}`;
    this.props = props;
    this.children = children;
  }
}

/** Describes an element, as in `h("a.button", { href }, "Open")`. A `key` tells it from its siblings. */
function h(selector, ...children) {
  const props = children[0]?.constructor === Object ? children.shift() : {};
  return new View(selector, props, children);
}

/** Changes only what differs, so that focus, selection and scrolling outlast each poll. */
function patch(parent, children) {
  const views = children.flat(Infinity).filter((view) => view != null && view !== false && view !== "");
  const spare = Map.groupBy(parent.childNodes, (node) => node.view?.identity);
  const nodes = views.map((view) => spare.get(view.identity)?.shift() ?? createNode(view));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    updateNode(node, views[index]);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  });
}

function createNode(view) {
  if (!(view instanceof View)) return new Text();
  if (!SVG_TAGS.has(view.tag)) return document.createElement(view.tag);
  return document.createElementNS("http://www.w3.org/2000/svg", view.tag);
}

function updateNode(node, view) {
  if (!(view instanceof View)) {
    if (node.data !== String(view)) node.data = view;
  } else if (node.view !== view) {
    const { key, class: extraClass, css, value, ...props } = view.props;
    props.class = [...view.classes, extraClass].join(" ").trim() || null;
    for (const name of Object.keys({ ...node.applied, ...props })) {
      if (props[name] === node.applied?.[name]) continue;
      if (name.startsWith("on")) node[name] = props[name];
      else if (props[name] == null || props[name] === false) node.removeAttribute(name);
      else node.setAttribute(name, props[name]);
    }
    Object.assign(node.style, css);
    if (value !== undefined && node.value !== value) node.value = value;
    Object.assign(node, { view, applied: props });
    patch(node, view.children);
  }
}

const NONE = "–";
const wholeNumbers = new Intl.NumberFormat("en");
const shortNumbers = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const formatCount = (count) => (count == null ? NONE : wholeNumbers.format(count));
const formatShort = (count) => (count == null ? NONE : shortNumbers.format(count));
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatBytes(bytes) {
  if (bytes == null) return NONE;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function formatDuration(ms) {
  if (ms == null) return NONE;
  const [size, unit] = [
    [864e5, "d"],
    [36e5, "h"],
    [6e4, "min"],
    [1e3, "s"],
  ].find(([size]) => ms >= size) ?? [1, "ms"];
  return `${Number((ms / size).toFixed(ms < 10 * size ? 1 : 0))} ${unit}`;
}

function ago(instant) {
  if (!instant) return "never";
  const seconds = Math.floor((Date.now() - Date.parse(instant)) / 1000);
  const text = seconds < 1 ? "just now" : `${formatDuration(seconds * 1000)} ago`;
  return h("time", { datetime: instant, title: instant }, text);
}

const TONES = {
  bad: ["failed", "failing"],
  warn: ["retrying", "waiting", "held"],
  idle: [],
  good: ["running", "scheduled", "succeeded", "active"],
};
const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "idle";
const badge = (state) => h("span.badge", { class: toneOf(state) }, state);

const ICONS = {
  logo: "M5 9.5q3.5-4 7 0t7 0M5 15q3.5-4 7 0t7 0",
  source: "M4 6c0-4 16-4 16 0s-16 4-16 0v12c0 4 16 4 16 0V6M4 12c0 4 16 4 16 0",
  table: "M5 4h14a2 2 0 0 1 2 2v12a2 2 0 0 1-2 2H5a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2M3 10h18M10 10v10",
  dynamic: "M20 11A8 8 0 0 0 5.5 7.5M5 3v5h5M4 13a8 8 0 0 0 14.5 3.5M19 21v-5h-5",
};
const icon = (name) =>
  h("svg.icon", { class: name, viewBox: "0 0 24 24", "aria-hidden": true }, h("path", { d: ICONS[name] }));

const routeTo = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
const link = (text, ...route) => h("a", { href: routeTo(...route) }, text);
const code = (text) => (text == null ? NONE : h("code", text));
/** Lines wrap, unless a caret has to stay under what it points at. */
const message = (text, kind = "") =>
  h("pre.message", { class: /^[ |]*\^/m.test(text) ? `${kind} excerpt` : kind }, text);
const errorText = (text) => text && message(text, "error");
const empty = (title, ...advice) => h("div.empty", h("strong", title), advice.length > 0 && h("p", advice));
const card = (title, tools, ...body) => h("section.card", { key: title }, h("header", h("h2", title), tools), body);
const facts = (entries) =>
  h(
    "dl.facts",
    Object.entries(entries).map(([term, value]) => h("div", h("dt", term), h("dd", value))),
  );

/** Each column is `[heading, cellOf, class]`. */
function table(columns, rows, keyOf = () => "") {
  const head = columns.map(([heading, , kind]) => h("th", { class: kind, scope: "col" }, heading));
  const cells = (row) => columns.map(([, cellOf, kind]) => h("td", { class: kind }, cellOf(row) ?? NONE));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** A card that shows one of `panels`, which maps a route's last part to `[title, view]`. */
function tabs(route, panels, wanted) {
  const open = Object.hasOwn(panels, wanted) ? wanted : Object.keys(panels)[0];
  const tab = ([id, [title]]) => h("a", { href: routeTo(...route, id), "aria-current": id === open }, title);
  return h(
    "section.card.tabbed",
    h("nav.tabs", Object.entries(panels).map(tab)),
    h("div", { key: open }, panels[open][1]()),
  );
}

function detailHeader([listTitle, listRoute], name, state, ...buttons) {
  return h(
    "div.heading",
    h("span.crumb", link(listTitle, listRoute)),
    h("h1", name),
    badge(state),
    h("div.tools", buttons),
  );
}

class Filter {
  text = "";

  matches(...fields) {
    return fields.some((field) => field?.toLowerCase().includes(this.text.trim().toLowerCase()));
  }

  box(label) {
    const oninput = (event) => {
      this.text = event.target.value;
      render();
    };
    return h("input.filter", { type: "search", placeholder: label, "aria-label": label, value: this.text, oninput });
  }

  nothingFound() {
    return empty(`Nothing matches “${this.text}”`);
  }
}
