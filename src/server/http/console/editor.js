// The SQL editor. Its texts stay in memory, since a statement can hold a password.

const RESULT_ROWS = 1000;
const RECENT_STATEMENTS = 12;
const EXAMPLES = ["SHOW TABLES", "SHOW CATALOGS", "SELECT * FROM system.pipelines", "SHOW DYNAMIC TABLES"];

const editor = {
  text: "",
  recent: [],
  /** Cancels the running statement. */
  controller: null,
  /** Built once for each run, so that polls pass over a large result. */
  outcome: empty("Results appear here", "Each run is a session of its own, and shows the rows of its last statement."),
};

const isNumber = (cell) => typeof cell === "number" || JSON.isRawJSON?.(cell);

function cellView(cell) {
  if (cell === null) return h("span.null", "NULL");
  return h("div.cell", typeof cell === "string" ? cell : JSON.stringify(cell));
}

function resultView({ columns, rows, warnings = [], truncated }, elapsedMs) {
  const column = (name, at) => [
    name,
    (row) => cellView(row[at]),
    rows.some((row) => isNumber(row[at])) ? "number" : null,
  ];
  const summary = columns.length === 0 ? "Done" : `${truncated ? "The first " : ""}${plural(rows.length, "row")}`;
  return [
    warnings.map((warning) => message(warning, "warning")),
    columns.length > 0 && table(columns.map(column), rows),
    h("p.footnote", { role: "status" }, `${summary} in ${formatDuration(elapsedMs)}`),
  ];
}

function remember(sql) {
  if (sql) editor.recent = [...new Set([sql, ...editor.recent])].slice(0, RECENT_STATEMENTS);
}

async function runInEditor(sql) {
  if (editor.controller || !sql.trim()) return;
  remember(sql.trim());
  editor.controller = new AbortController();
  editor.outcome = h("div.empty", "Running…");
  render();
  const startedAt = Date.now();
  try {
    const result = await runSql(sql, { max_rows: RESULT_ROWS, signal: editor.controller.signal });
    editor.outcome = resultView(result, Date.now() - startedAt);
  } catch (error) {
    editor.outcome =
      error.name === "AbortError" ? empty("Cancelled") : h("div", { role: "alert" }, errorText(error.message));
  }
  editor.controller = null;
  render();
}

function runSelection() {
  const { value, selectionStart, selectionEnd } = document.querySelector("textarea");
  runInEditor(value.slice(selectionStart, selectionEnd) || value);
}

/** Replaces the editor's text, which stays at hand among the recent statements. */
function loadInEditor(sql) {
  remember(editor.text.trim());
  editor.text = sql;
  render();
  document.querySelector("textarea")?.focus();
}

function queryButton(...name) {
  const onclick = () => {
    loadInEditor(`SELECT * FROM ${quoteName(...name)} LIMIT 100`);
    location.hash = routeTo("sql");
    runInEditor(editor.text);
  };
  return h("button", { onclick }, "Query");
}

function editorPage() {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    runSelection();
  };
  const oninput = (event) => (editor.text = event.target.value);
  const snippet = (sql) => h("button.snippet", { key: sql, title: sql, onclick: () => loadInEditor(sql) }, sql);
  const snippets = (title, statements) => statements.length > 0 && card(title, null, statements.map(snippet));
  return [
    h("div.heading", h("h1", "SQL")),
    h(
      "div.workbench",
      h(
        "div.stack",
        h(
          "section.card.editor",
          h("textarea", {
            "aria-label": "SQL",
            placeholder: "SELECT ..",
            spellcheck: "false",
            value: editor.text,
            oninput,
            onkeydown,
          }),
          h(
            "footer",
            h("button.primary", { onclick: runSelection, "aria-disabled": editor.controller !== null }, "Run"),
            editor.controller && h("button", { onclick: () => editor.controller.abort() }, "Cancel"),
            h("span.label", h("kbd", "Ctrl"), " ", h("kbd", "Enter"), " runs the selection, or else everything"),
          ),
        ),
        h("section.card.result", { "aria-label": "Result" }, editor.outcome),
      ),
      h("aside.stack", snippets("Examples", EXAMPLES), snippets("Recent", editor.recent)),
    ),
  ];
}
