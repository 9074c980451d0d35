// The list of dynamic tables, and the page of one.

const PARTITION_ROWS = 500;

const dynamicFilter = new Filter();

const targetOf = (dynamic) => `DYNAMIC TABLE ${quoteName(dynamic.catalog, dynamic.database, dynamic.table)}`;
const refreshOf = (dynamic) => `REFRESH ${targetOf(dynamic)}`;
const takesArguments = (dynamic) => dynamic.parameters.length + dynamic.partitioned_by.length > 0;
const dynamicSuspendButton = (dynamic) =>
  suspendButton(targetOf(dynamic), dynamic.name, dynamic.status === "suspended");

/** `settings` and `partition` are lists of `[name, value]`. */
function refresh(dynamic, settings = [], partition = []) {
  const values = [];
  const bind = (value) => `$${values.push(value)}`;
  const sets = settings.map(([key, value]) => `SET ${quoteString(key)} = ${bind(value)}; `).join("");
  const columns = partition.map(([column, value]) => `${quoteName(column)} = ${bind(value)}`).join(", ");
  const describe = (runs) => {
    const [inserted, deleted] = [sum(runs, (run) => run.rows_inserted), sum(runs, (run) => run.rows_deleted)];
    return `Refreshed ${dynamic.name}: ${plural(inserted, "row")} inserted, ${formatCount(deleted)} deleted.`;
  };
  act(refreshOf(dynamic), `${sets}${refreshOf(dynamic)}${columns && ` PARTITION (${columns})`}`, values, describe);
}

function refreshButton(dynamic) {
  if (takesArguments(dynamic)) return h("a.button", { href: routeTo("dynamic-tables", dynamic.name) }, "Refresh…");
  return actionButton(refreshOf(dynamic), "Refresh", { onclick: () => refresh(dynamic) });
}

function refreshForm(dynamic) {
  const onsubmit = (event) => {
    event.preventDefault();
    const form = new FormData(event.target);
    const entered = (kind, names) => form.getAll(kind).map((value, index) => [names[index], value]);
    const partition = entered("partition", dynamic.partitioned_by);
    // PARTITION may stop early, but it cannot pass over a column.
    const given = partition.slice(0, partition.findLastIndex(([, value]) => value !== "") + 1);
    refresh(dynamic, entered("parameter", dynamic.parameters), given);
  };
  const field = (kind, name, props) =>
    h(
      "label",
      { key: `${kind} ${name}` },
      h("span.label", `${kind} `, code(name)),
      h("input", { name: kind.toLowerCase(), ...props }),
    );
  return h(
    "form.card.refresh",
    { onsubmit, "aria-label": "Refresh" },
    dynamic.parameters.map((key) => field("Parameter", key, { required: true })),
    dynamic.partitioned_by.map((column) => field("Partition", column, { placeholder: "all" })),
    actionButton(refreshOf(dynamic), "Refresh", { class: "primary" }),
  );
}

function dynamicTablesTable() {
  if (daemon.dynamicTables.length === 0) {
    return empty(
      "No dynamic tables yet",
      code("CREATE DYNAMIC TABLE .. AS SELECT"),
      " keeps a query's result fresh. Try it in the ",
      link("SQL editor", "sql"),
      ".",
    );
  }
  const shown = daemon.dynamicTables.filter(({ name, status, sources }) =>
    dynamicFilter.matches(name, status, ...sources),
  );
  if (shown.length === 0) return dynamicFilter.nothingFound();
  return table(
    [
      ["Table", (dynamic) => nameCell("dynamic-tables", dynamic, dynamic.sources.join(", ")), "name"],
      ["Status", (dynamic) => badge(dynamic.status)],
      ["Mode", (dynamic) => h("span", { title: dynamic.reason }, dynamic.refresh_mode)],
      ["Freshness", (dynamic) => dynamic.freshness],
      ["Staleness", (dynamic) => formatDuration(dynamic.staleness_ms), "number"],
      ["Last refresh", (dynamic) => ago(dynamic.last_refresh), "when"],
      ["Actions", (dynamic) => [refreshButton(dynamic), dynamicSuspendButton(dynamic)], "actions"],
    ],
    shown,
    (dynamic) => dynamic.name,
  );
}

function dynamicTablesPage() {
  return [
    h("div.heading", h("h1", "Dynamic tables"), h("div.tools", dynamicFilter.box("Filter dynamic tables"))),
    h("section.card", dynamicTablesTable()),
  ];
}

function historyPanel({ name, partitioned_by }) {
  const sql = `SELECT * FROM system.refresh_history WHERE name = $1 ORDER BY id DESC LIMIT ${HISTORY_ROWS}`;
  return liveQuery(sql, [name], (runs) =>
    runs.length === 0
      ? empty("No refreshes yet")
      : [
          table(
            [
              ["Started", (run) => ago(run.started_at), "when"],
              ["Status", (run) => badge(run.status)],
              ...(partitioned_by.length > 0 ? [["Partition", (run) => code(run.partition)]] : []),
              ["Trigger", (run) => run.trigger],
              [
                "Mode",
                (run) => [run.mode, h("small", { class: run.error && "bad" }, run.error ?? run.reason)],
                "prose",
              ],
              ["Inserted", (run) => formatCount(run.rows_inserted), "number"],
              ["Deleted", (run) => formatCount(run.rows_deleted), "number"],
              ["Read", (run) => formatCount(run.rows_read), "number"],
              ["Took", (run) => formatDuration(run.duration_ms), "number"],
            ],
            runs,
            (run) => run.id,
          ),
          newestOnly(runs),
        ],
  );
}

function partitionsPanel({ name }) {
  const sql = `SELECT * FROM system.dynamic_partitions WHERE name = $1 ORDER BY \`partition\` DESC LIMIT ${PARTITION_ROWS}`;
  const pairs = (json) =>
    Object.entries(JSON.parse(json) ?? {}).map(([key, value]) => h("div", code(`${key} = ${value}`)));
  return liveQuery(sql, [name], (rows) =>
    rows.length === 0
      ? empty("No partitions yet", "The first refresh adds one.")
      : [
          table(
            [
              ["Partition", (row) => (row.partition ? code(row.partition) : "The whole table")],
              ["Status", (row) => badge(row.status)],
              ["Mode", (row) => row.mode],
              ["Parameters", (row) => pairs(row.parameters)],
              ["Source versions", (row) => pairs(row.source_versions)],
              ["State", (row) => formatBytes(row.state_bytes), "number"],
              ["Last refresh", (row) => ago(row.last_refresh), "when"],
            ],
            rows,
            (row) => row.partition,
          ),
          rows.length === PARTITION_ROWS && h("p.footnote", `These are the last ${PARTITION_ROWS}.`),
        ],
  );
}

function definitionPanel(dynamic) {
  return liveQuery(`SHOW CREATE TABLE ${quoteName(dynamic.catalog, dynamic.database, dynamic.table)}`, [], ([row]) =>
    h("pre.definition", Object.values(row).at(-1)),
  );
}

function dynamicTablePage(name, tab) {
  const dynamic = daemon.dynamicTables.find((dynamic) => dynamic.name === name);
  if (!dynamic) return empty(`There is no dynamic table “${name}”`, link("See all dynamic tables", "dynamic-tables"));
  return [
    detailHeader(
      ["Dynamic tables", "dynamic-tables"],
      name,
      dynamic.status,
      queryButton(dynamic.catalog, dynamic.database, dynamic.table),
      !takesArguments(dynamic) && refreshButton(dynamic),
      dynamicSuspendButton(dynamic),
    ),
    errorText(dynamic.error),
    h(
      "section.card",
      facts({
        Mode: [dynamic.refresh_mode, h("small", dynamic.reason)],
        Freshness: dynamic.freshness ?? NONE,
        Staleness: formatDuration(dynamic.staleness_ms),
        "Last refresh": ago(dynamic.last_refresh),
        "Computing resource": dynamic.computing_resource ?? NONE,
      }),
    ),
    takesArguments(dynamic) && refreshForm(dynamic),
    tabs(
      ["dynamic-tables", name],
      {
        history: ["Refresh history", () => historyPanel(dynamic)],
        partitions: ["Partitions", () => partitionsPanel(dynamic)],
        definition: ["Definition", () => definitionPanel(dynamic)],
        lineage: ["Lineage", () => lineageOf(name)],
      },
      tab,
    ),
  ];
}
