"use strict";
// The rows stay in typed arrays, and only one page of them is ever in the document.
const PAGE = 50;
const columns = JSON.parse(document.getElementById("rows").textContent).map((column) => {
  const text = atob(column.data), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return { ...column, data: null, values: new Float32Array(bytes.buffer) };
});
const table = document.getElementById("results"), everything = Uint32Array.from(columns[0].values.keys());
let order = everything, shown = everything, page = 0, sorted = null, reversed = false;

function cellText(column, value) {
  if (column.kind === "text") return column.names[value];
  if (Number.isNaN(value)) return "-";
  if (column.kind === "number") return Number.isInteger(value) ? String(value) : String(Number(value.toPrecision(4)));
  if (value === Infinity) return "<1e-300";
  if (value < 300) return value < 3 ? (10 ** -value).toPrecision(3) : (10 ** -value).toExponential(2);
  return `1e-${Math.round(value)}`;
}

// Text matches any part, or the whole after "=". Numbers take <, <=, >, >= or =; a bare p is an upper limit.
function test(column) {
  const query = column.input.value.trim().toLowerCase();
  column.input.setCustomValidity("");
  if (!query) return null;
  if (column.kind === "text") {
    const passes = column.names.map((name) => "=" + name.toLowerCase() === query || name.toLowerCase().includes(query));
    return (value) => passes[value];
  }
  const [, given, digits] = query.match(/^([<>]=?|=)?(.*)$/), sign = given ?? (column.kind === "p" ? "<=" : "=");
  if (!digits.trim() || Number.isNaN(Number(digits))) {
    column.input.setCustomValidity("Write a number, such as <0.05");
    return () => false;
  }
  const turn = column.kind === "p" ? -1 : 1, limit = Math.fround(turn < 0 ? Math.log10(digits) : Number(digits));
  const [below, above, equal] = ["<", ">", "="].map((mark) => sign.includes(mark));
  return (value) => (below && turn * value < limit) || (above && turn * value > limit) || (equal && turn * value === limit);
}

function filter() {
  shown = order;
  for (const column of columns) {
    const passes = test(column);
    if (passes) shown = shown.filter((row) => passes(column.values[row]));
  }
  show(0);
}

function sort(column) {
  reversed = sorted === column && !reversed;
  sorted = column;
  const sign = (column.kind === "p") === reversed ? 1 : -1;
  const keys = Float64Array.from(column.values, (value) => (Number.isNaN(value) ? 1e301 : Math.max(-1e300, Math.min(1e300, sign * value))));
  order = everything.slice().sort((a, b) => keys[a] - keys[b] || a - b);
  for (const each of columns) each.heading.ariaSort = each !== column ? null : reversed ? "descending" : "ascending";
  filter();
}

function show(wanted) {
  page = Math.max(0, Math.min(wanted, Math.ceil(shown.length / PAGE) - 1));
  const rows = shown.subarray(page * PAGE, (page + 1) * PAGE);
  table.tBodies[0].replaceChildren();
  for (const row of rows) {
    const line = table.tBodies[0].insertRow();
    for (const column of columns) line.insertCell().textContent = cellText(column, column.values[row]);
  }
  const range = rows.length ? `${page * PAGE + 1} to ${page * PAGE + rows.length} of ` : "";
  document.getElementById("place").textContent = `${range}${shown.length.toLocaleString("en")} rows`;
}

const headings = table.tHead.insertRow(), filters = table.tHead.insertRow();
for (const column of columns) {
  column.heading = headings.appendChild(document.createElement("th"));
  const button = column.heading.appendChild(document.createElement("button"));
  button.textContent = column.name;
  button.addEventListener("click", () => sort(column));
  column.input = filters.insertCell().appendChild(document.createElement("input"));
  column.input.ariaLabel = `Filter ${column.name}`;
  column.input.placeholder = { text: "contains", number: "> 0", p: "< 0.05" }[column.kind];
  column.input.addEventListener("input", filter);
}
document.getElementById("previous").addEventListener("click", () => show(page - 1));
document.getElementById("next").addEventListener("click", () => show(page + 1));
sort(columns.find((column) => column.name === "p"));
