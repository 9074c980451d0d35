// The list of pipelines, and the page of one.

const SPLITS_PER_SHARD = 50;
const HISTORY_ROWS = 100;
const PAYLOAD_CHARACTERS = 2000;

const pipelineFilter = new Filter();

const formatLag = ({ lag, lag_unit }) =>
  lag == null ? NONE : lag_unit === "bytes" ? formatBytes(lag) : plural(lag, "record");
const newestOnly = (rows) => rows.length === HISTORY_ROWS && h("p.footnote", `These are the newest ${HISTORY_ROWS}.`);

/** A row's link, over a line on what it reads or on what is wrong with it. */
function nameCell(section, { name, error }, reads) {
  return [link(name, section, name), h("small", { class: error && "bad", title: error ?? reads }, error ?? reads)];
}

function pipelineButtons({ name, state }) {
  // Suspending a pipeline that has ended would do nothing, so it is offered a new start.
  return suspendButton(`PIPELINE ${quoteName(name)}`, name, ["suspended", "stopped", "failed"].includes(state));
}

function pipelinesTable(filter) {
  if (daemon.pipelines.length === 0) {
    return empty(
      "No pipelines yet",
      "Put a file with ",
      code("CREATE TABLE .. AS TABLE"),
      " in the daemon's folder of pipelines, or run that statement in the ",
      link("SQL editor", "sql"),
      ".",
    );
  }
  const shown = daemon.pipelines.filter(({ name, source, sink, state }) => filter.matches(name, source, sink, state));
  if (shown.length === 0) return filter.nothingFound();
  const rejected = ({ name, rows_rejected: count }) =>
    count > 0 ? h("a.warn", { href: routeTo("pipelines", name, "rejected") }, formatCount(count)) : formatCount(count);
  return table(
    [
      ["Pipeline", (pipeline) => nameCell("pipelines", pipeline, pipeline.source), "name"],
      ["State", (pipeline) => badge(pipeline.state)],
      [
        "Rows/s",
        (pipeline) => [h("span.value", formatShort(rateOf(pipeline))), sparkline(historyOf(pipeline), "rows")],
        "trend",
      ],
      ["Lag", (pipeline) => [h("span.value", formatLag(pipeline)), sparkline(historyOf(pipeline), "lag")], "trend"],
      ["Rows in", (pipeline) => formatCount(pipeline.rows_in), "number"],
      ["Rejected", rejected, "number"],
      ["Last commit", (pipeline) => ago(pipeline.last_commit), "when"],
      ["Actions", pipelineButtons, "actions"],
    ],
    shown,
    (pipeline) => pipeline.name,
  );
}

function pipelinesPage() {
  return [
    h("div.heading", h("h1", "Pipelines"), h("div.tools", pipelineFilter.box("Filter pipelines"))),
    h("section.card", pipelinesTable(pipelineFilter)),
  ];
}

function shardsPanel({ name }) {
  // One shard with thousands of files must not crowd out the others.
  const sql = `SELECT * FROM (
      SELECT source_table, split, position, count(*) OVER (PARTITION BY source_table) AS splits,
        row_number() OVER (PARTITION BY source_table ORDER BY split DESC) AS place
      FROM system.pipeline_sources WHERE pipeline = $1
    ) WHERE place <= ${SPLITS_PER_SHARD} ORDER BY source_table, split`;
  return liveQuery(sql, [name], (rows) => {
    if (rows.length === 0) return empty("No shards yet", "A shard is listed once something of it has been committed.");
    const shards = [...Map.groupBy(rows, (row) => row.source_table)];
    const splitsCell = ([, splits]) => [
      splits[0].splits > splits.length && h("small", `${formatCount(splits[0].splits - splits.length)} more, and then`),
      splits.map(({ split, position }) => h("div.split", { key: split }, code(split), h("span", position))),
    ];
    return table(
      [
        [plural(shards.length, "shard"), ([shard]) => h("strong", shard)],
        ["Files or partitions, and their positions", splitsCell],
      ],
      shards,
      ([shard]) => shard,
    );
  });
}

function schemaPanel({ sink }) {
  const sql = `SELECT * FROM system.schema_history WHERE table_name = $1 ORDER BY id DESC LIMIT ${HISTORY_ROWS}`;
  return liveQuery(sql, [sink], (rows) => {
    if (rows.length === 0) return empty("No schema changes", "Columns that are added or widened are listed here.");
    return [
      table(
        [
          ["Changed", (row) => ago(row.changed_at), "when"],
          ["Change", (row) => row.change],
          ["Column", (row) => code(row.column_name)],
          ["Old type", (row) => code(row.old_type)],
          ["New type", (row) => code(row.new_type)],
          ["Source", (row) => row.source],
        ],
        rows,
        (row) => row.id,
      ),
      newestOnly(rows),
    ];
  });
}

function rejectedPanel({ sink, sink_catalog, sink_database, sink_table }) {
  const none = empty("No rejected records", "A record that does not parse or fit is set aside, and listed here.");
  // The table of rejected records belongs to the sink, and is created with the first of them.
  if (!daemon.pipelines.some((other) => other.sink === sink && other.rows_rejected > 0)) return none;
  const sql = `SELECT source, position, error, rejected_at, substr(payload, 1, ${PAYLOAD_CHARACTERS}) AS payload_start,
      length(payload) > ${PAYLOAD_CHARACTERS} AS is_cut
    FROM ${quoteName(sink_catalog, sink_database, `${sink_table}__rejected`)} ORDER BY rejected_at DESC, position LIMIT ${HISTORY_ROWS}`;
  return liveQuery(sql, [], (rows) =>
    rows.length === 0
      ? none
      : [
          table(
            [
              ["Rejected", (row) => ago(row.rejected_at), "when"],
              ["Position", (row) => [row.position, h("small", row.source)], "prose"],
              ["Error", (row) => row.error, "prose"],
              ["Payload", (row) => h("pre.payload", row.payload_start, row.is_cut && "…"), "prose"],
            ],
            rows,
            (row) => `${row.rejected_at} ${row.position}`,
          ),
          newestOnly(rows),
        ],
  );
}

function pipelinePage(name, tab) {
  const pipeline = daemon.pipelines.find((pipeline) => pipeline.name === name);
  if (!pipeline) return empty(`There is no pipeline “${name}”`, link("See all pipelines", "pipelines"));
  const [samples, isLagInBytes] = [historyOf(pipeline), pipeline.lag_unit === "bytes"];
  return [
    detailHeader(
      ["Pipelines", "pipelines"],
      name,
      pipeline.state,
      queryButton(pipeline.sink_catalog, pipeline.sink_database, pipeline.sink_table),
      pipelineButtons(pipeline),
    ),
    errorText(pipeline.error),
    h(
      "section.card",
      facts({
        Source: code(pipeline.source),
        Table: code(pipeline.sink),
        "Rows in": formatCount(pipeline.rows_in),
        Rejected: formatCount(pipeline.rows_rejected),
        "Last commit": ago(pipeline.last_commit),
      }),
    ),
    h(
      "div.charts",
      chart({ title: "Throughput", samples, field: "rows", unit: " rows/s" }),
      chart({ title: "Bytes read", samples, field: "bytes", unit: "/s", isBytes: true }),
      chart({ title: "Lag", samples, field: "lag", unit: isLagInBytes ? "" : " records", isBytes: isLagInBytes }),
    ),
    tabs(
      ["pipelines", name],
      {
        shards: ["Matched shards", () => shardsPanel(pipeline)],
        schema: ["Schema history", () => schemaPanel(pipeline)],
        rejected: ["Rejected records", () => rejectedPanel(pipeline)],
        lineage: ["Lineage", () => lineageOf(pipeline.sink)],
      },
      tab,
    ),
  ];
}
