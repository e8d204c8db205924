"use strict";
// A page of tests at a time, because a browser is slow to lay out ten thousand.
const PAGE = 200;
const FAILURES = "failures";

const byId = (id) => document.getElementById(id);
const label = (outcome) => outcome.replace("_", " ");
const data = JSON.parse(byId("data").textContent);
const searchable = data.texts.map((text) => text.toLowerCase());
const tests = data.tests.map(([id, suite, results]) => ({
  id,
  suite,
  results: results.flatMap((result, column) => {
    if (!result) return [];
    const [outcome, message, details, seconds, ranks, fault, place] = result;
    return [{ column, outcome, message, details, seconds, ranks, fault, place }];
  }),
}));
let limit = PAGE;

// Children that are strings become text, so nothing from a report is read as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function selected() {
  const [outcome, suite, column] = ["outcome", "suite", "column"].map((id) => byId(id).value);
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const outcomes = outcome === FAILURES ? data.failures : outcome ? [outcome] : data.outcomes;
  return tests.flatMap((test) => {
    if (suite && test.suite !== suite) return [];
    const id = test.id.toLowerCase();
    const rest = words.filter((word) => !id.includes(word));
    const results = test.results.filter(
      (result) =>
        outcomes.includes(result.outcome) &&
        (!column || result.column === Number(column)) &&
        rest.every((word) => [result.message, result.details].some((t) => searchable[t].includes(word))),
    );
    return results.length ? [{ id: test.id, results }] : [];
  });
}

function describe(result) {
  const ranks = result.ranks && `${result.ranks} rank${result.ranks === 1 ? "" : "s"}`;
  const facts = [data.columns[result.column], ranks, `${result.seconds.toFixed(2)} s`];
  const outcome = label(result.outcome) + (result.fault ? ` (${result.fault})` : "");
  const line = element(
    "div",
    "result",
    element("span", `tag ${result.outcome}`, outcome),
    element("small", "", facts.filter(Boolean).join(" · ")),
    data.texts[result.message],
  );
  if (result.place) line.append(element("pre", "place", data.texts[result.place]));
  if (result.details) {
    const details = element("pre", "", data.texts[result.details]);
    line.append(element("details", "", element("summary", "", "full message"), details));
  }
  return line;
}

function show(count = PAGE) {
  limit = count;
  const found = selected();
  const articles = found
    .slice(0, limit)
    .map((test) => element("article", "", element("h3", "", test.id), ...test.results.map(describe)));
  byId("tests").replaceChildren(...articles);
  byId("count").textContent = `${found.length} of ${tests.length} tests match.`;
  byId("more").hidden = found.length <= limit;
}

function offer(id, choices) {
  byId(id).append(new Option("all", ""), ...choices.map(([text, value]) => new Option(text, value)));
}

offer("outcome", [["any failure", FAILURES], ...data.outcomes.map((name) => [label(name), name])]);
offer("suite", [...new Set(tests.map((test) => test.suite))].map((suite) => [suite, suite]));
offer("column", data.columns.map((name, index) => [name, index]));
if (tests.some((test) => test.results.some((result) => data.failures.includes(result.outcome)))) {
  byId("outcome").value = FAILURES;
}

byId("filter").addEventListener("input", () => show());
byId("more").addEventListener("click", () => show(limit + PAGE));
byId("matrix").addEventListener("click", ({ target }) => {
  if (!target.dataset.outcome) return;
  byId("search").value = "";
  byId("outcome").value = target.dataset.outcome;
  byId("suite").value = target.closest("tr").dataset.suite;
  byId("column").value = target.closest("td").dataset.column;
  show();
  byId("filter").scrollIntoView();
});
show();
