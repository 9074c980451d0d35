// The frame around the pages: routes, the overview, signing in and polling.

const POLL_MS = 2000;

const overviewFilter = new Filter();

function tile(title, reading, ...details) {
  return h(
    "section.card.tile",
    { key: title },
    h("span.label", title),
    h("span.reading", reading),
    h("div.details", details),
  );
}

function stateTile(title, states) {
  const groups = [...Map.groupBy(states.toSorted(), (state) => state)];
  const share = ([state, all]) => h("span", { key: state, class: toneOf(state), css: { flexGrow: all.length } });
  const count = ([state, all]) => h("span", h("span.dot", { class: toneOf(state) }), `${all.length} ${state}`);
  return tile(title, formatCount(states.length), h("div.meter", groups.map(share)), groups.map(count));
}

function overviewPage() {
  const { pipelines, dynamicTables } = daemon;
  const graph = lineage((name) => overviewFilter.matches(name));
  const isBlank = pipelines.length + dynamicTables.length === 0;
  return [
    h("h1.unseen", "Overview"),
    h(
      "div.tiles",
      stateTile(
        "Pipelines",
        pipelines.map((pipeline) => pipeline.state),
      ),
      stateTile(
        "Dynamic tables",
        dynamicTables.map((dynamic) => dynamic.status),
      ),
      tile(
        "Rows in",
        formatShort(sum(pipelines, (pipeline) => pipeline.rows_in)),
        `${formatCount(sum(pipelines, (pipeline) => pipeline.rows_rejected))} rejected`,
      ),
      chart({ title: "Throughput", samples: totalHistory, field: "rows", unit: " rows/s" }),
    ),
    !isBlank && card("Lineage", overviewFilter.box("Filter by name"), graph ?? overviewFilter.nothingFound()),
    h("section.card", pipelinesTable(overviewFilter)),
  ];
}

/** By the first part of a route. The second names an item, and the third its tab. */
const SECTIONS = new Map([
  ["", { title: "Overview", page: overviewPage }],
  ["pipelines", { title: "Pipelines", page: pipelinesPage, itemPage: pipelinePage }],
  ["dynamic-tables", { title: "Dynamic tables", page: dynamicTablesPage, itemPage: dynamicTablePage }],
  ["sql", { title: "SQL", page: editorPage }],
]);

function currentRoute() {
  try {
    const [id, item, tab] = location.hash.slice(2).split("/").map(decodeURIComponent);
    if (SECTIONS.has(id)) return { id, item: SECTIONS.get(id).itemPage && item, tab };
  } catch {
    // A mistyped address leads to the overview.
  }
  return { id: "" };
}

const brand = h("span.brand", icon("logo"), "Freshet");

function signInPage() {
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN_KEY, new FormData(event.target).get("password"));
    daemon.trouble = null;
    render();
    poll();
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", brand),
    h(
      "label",
      h("span.label", "Password"),
      h("input", {
        type: "password",
        name: "password",
        autocomplete: "current-password",
        required: true,
        autofocus: true,
      }),
    ),
    sessionStorage.getItem(TOKEN_KEY) && daemon.trouble && h("p.bad", { role: "alert" }, daemon.trouble),
    h("button.primary", "Sign in"),
    h("small", "This is the daemon's ", code("FRESHET_PASSWORD"), "."),
  );
}

function signOut() {
  sessionStorage.removeItem(TOKEN_KEY);
  location.reload();
}

function topBar(route) {
  const entry = ([id, { title }]) => h("a", { href: routeTo(id), "aria-current": id === route.id && "page" }, title);
  const [tone, connection] = daemon.trouble
    ? ["bad", "Offline"]
    : daemon.seenAt
      ? ["good", "Live"]
      : ["idle", "Connecting"];
  return h(
    "header.top",
    brand,
    h("nav.tabs", { "aria-label": "Sections" }, [...SECTIONS].map(entry)),
    h("span.connection", h("span.dot", { class: tone }), connection),
    sessionStorage.getItem(TOKEN_KEY) && h("button", { onclick: signOut }, "Sign out"),
  );
}

function banners() {
  const since = daemon.seenAt && ` What you see is from ${new Date(daemon.seenAt).toLocaleTimeString()}.`;
  const brokenFile = ({ path, error }) =>
    h(
      "div.banner.warn",
      { key: path, role: "alert" },
      h("strong", "A file could not be applied: "),
      code(path),
      message(error),
    );
  return [
    daemon.trouble && h("div.banner.bad", { role: "alert" }, h("strong", daemon.trouble), since, " Trying again."),
    daemon.files.filter((file) => file.error).map(brokenFile),
  ];
}

function consolePage() {
  const route = currentRoute();
  const { title, page, itemPage } = SECTIONS.get(route.id);
  document.title = `${route.item || title} · Freshet`;
  return [
    topBar(route),
    h(
      "main.stack",
      { key: routeTo(route.id, route.item), tabindex: -1, class: daemon.trouble && "stale" },
      banners(),
      daemon.seenAt && (route.item ? itemPage(route.item, route.tab) : page()),
    ),
    h(
      "div.notices",
      { role: "status" },
      notice &&
        h(
          "div.notice",
          { class: notice.tone },
          message(notice.text),
          h("button", { onclick: () => showNotice(null) }, "Dismiss"),
        ),
    ),
  ];
}

function render() {
  patch(document.getElementById("console"), [daemon.needsPassword ? signInPage() : consolePage()]);
}

let lastPoll = Promise.resolve();

/** Reads the daemon's status, after any poll that is under way. */
function poll() {
  const read = async () => {
    await readStatus();
    if (!daemon.trouble) recordSamples(daemon);
    render();
  };
  return (lastPoll = lastPoll.then(read).catch(reportError));
}

addEventListener("hashchange", () => {
  const before = document.querySelector("main");
  pointed = null;
  render();
  const main = document.querySelector("main");
  if (!main || main === before) return;
  scrollTo(0, 0);
  (main.querySelector("textarea") ?? main).focus({ preventScroll: true });
});

render();
while (true) {
  const pause = new Promise((resolve) => setTimeout(resolve, POLL_MS));
  if (!document.hidden && !daemon.needsPassword) await poll();
  await pause;
}
