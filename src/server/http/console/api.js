// Talks to the daemon, and holds what it last said.

const TOKEN_KEY = "freshet.token";
const STATUS_TIMEOUT_MS = 15_000;

const daemon = {
  pipelines: [],
  dynamicTables: [],
  files: [],
  /** When the lists above were read. */
  seenAt: null,
  /** Why the last poll failed. */
  trouble: null,
  needsPassword: false,
};

async function request(path, { reviver, ...options }) {
  const headers = options.body ? { "Content-Type": "application/json" } : {};
  const token = sessionStorage.getItem(TOKEN_KEY);
  // fetch sends each character of a header as one byte.
  if (token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  let response, text;
  try {
    response = await fetch(`api/v1/${path}`, { ...options, headers, cache: "no-store" });
    text = await response.text();
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The daemon is unreachable.");
  }
  if (response.ok) return JSON.parse(text, reviver);
  if (response.status === 401) {
    daemon.needsPassword = true;
    throw new Error("The password is wrong.");
  }
  // A proxy in between may answer with something else.
  const isJson = response.headers.get("Content-Type")?.includes("json");
  throw new Error((isJson && JSON.parse(text).error) || `The daemon answered with status ${response.status}.`);
}

async function readStatus() {
  const get = (path) => request(path, { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  // Rates need the time of the counters, and not that of the slowest answer.
  const timed = get("pipelines").then((pipelines) => ({ pipelines, seenAt: Date.now() }));
  const answers = await Promise.allSettled([timed, get("dynamic-tables"), get("files")]);
  daemon.trouble = answers.find((answer) => answer.reason)?.reason.message;
  if (daemon.trouble) return;
  const [counters, dynamicTables, files] = answers.map((answer) => answer.value);
  Object.assign(daemon, counters, { dynamicTables, files, needsPassword: false });
}

/** Keeps the digits of a number that a double would change. */
function exactNumber(_key, value, context) {
  return typeof value === "number" && context && context.source !== String(value)
    ? JSON.rawJSON(context.source)
    : value;
}

function runSql(sql, { signal, ...fields } = {}) {
  return request("sql", { method: "POST", body: JSON.stringify({ sql, ...fields }), signal, reviver: exactNumber });
}

const quoteName = (...parts) => parts.map((part) => `\`${part.replaceAll("`", "``")}\``).join(".");
const quoteString = (text) => `'${text.replaceAll("'", "''")}'`;
const recordsOf = ({ columns, rows }) =>
  rows.map((row) => Object.fromEntries(columns.map((name, at) => [name, row[at]])));

/** The query of the open tab. A page has one at most. */
let watched = {};

/** Shows a query's latest records through `view`, and runs it again after each poll. */
function liveQuery(sql, parameters, view) {
  const key = JSON.stringify([sql, parameters]);
  if (watched.key !== key) {
    watched.controller?.abort();
    watched = { key, restsUntil: 0 };
  }
  if (!watched.controller && watched.seenAt !== daemon.seenAt && Date.now() >= watched.restsUntil) {
    runWatched(watched, sql, parameters);
  }
  if (watched.error) return errorText(watched.error);
  return watched.records ? view(watched.records) : h("div.empty", "Loading…");
}

async function runWatched(query, sql, parameters) {
  const startedAt = Date.now();
  Object.assign(query, { controller: new AbortController(), seenAt: daemon.seenAt });
  try {
    query.records = recordsOf(await runSql(sql, { parameters, signal: query.controller.signal }));
    query.error = null;
  } catch (error) {
    query.error = error.message;
  }
  // An open tab must not keep the daemon busy with a slow query.
  Object.assign(query, { controller: null, restsUntil: Date.now() + 3 * (Date.now() - startedAt) });
  render();
}

const pendingActions = new Set();
/** The outcome of the last action. */
let notice = null;

/** Runs a statement that changes something. `describe` words its result. */
async function act(id, sql, parameters, describe) {
  if (pendingActions.has(id)) return;
  pendingActions.add(id);
  showNotice(null);
  try {
    const result = await runSql(sql, { parameters });
    showNotice({ text: [describe(recordsOf(result)), ...(result.warnings ?? [])].join("\n"), tone: "good" });
  } catch (error) {
    showNotice({ text: error.message, tone: "bad" });
  }
  watched.restsUntil = 0;
  await poll();
  pendingActions.delete(id);
  render();
}

function showNotice(shown) {
  notice = shown;
  if (shown?.tone === "good") setTimeout(() => notice === shown && showNotice(null), 6000);
  render();
}

/** Not `disabled` while it waits, since that would drop the focus. */
const actionButton = (id, label, props) => h("button", { "aria-disabled": pendingActions.has(id), ...props }, label);

/** `target` is what follows `ALTER`. */
function suspendButton(target, name, isSuspended) {
  const [label, outcome] = isSuspended ? ["Resume", "Resumed"] : ["Suspend", "Suspended"];
  const onclick = () => act(target, `ALTER ${target} ${label.toUpperCase()}`, [], () => `${outcome} ${name}.`);
  return actionButton(target, label, { onclick });
}
