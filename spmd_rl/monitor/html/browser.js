// The rollout browser. A sample's text reaches the page through textContent alone.
"use strict";
const GROUPS_AT_ONCE = 20;
const byId = (id) => document.getElementById(id);
const number = (value) => (typeof value === "number" ? String(Number(value.toPrecision(3))) : "none");
const hasSignal = (group) => new Set(group.map((sample) => sample.reward).filter((x) => x !== null)).size > 1;
const KINDS = {
  val: (group) => group[0].is_val,
  all: () => true,
  signal: hasSignal,
  equal: (group) => !hasSignal(group),
  cut: (group) => group.some((sample) => sample.finish_reason === "length"),
};
const runs = JSON.parse(byId("samples").textContent).map((samples) => {
  const groups = new Map();
  for (const sample of samples) {
    const key = `${sample.step} ${sample.group} ${sample.row} ${sample.is_val}`;
    groups.has(key) ? groups.get(key).push(sample) : groups.set(key, [sample]);
  }
  return [...groups.values()];
});
let limit = GROUPS_AT_ONCE;

function element(tag, kind, ...children) {
  const made = document.createElement(tag);
  made.className = kind;
  children.forEach((child) => (child instanceof Node ? made.append(child) : (made.textContent = child ?? "")));
  return made;
}

function sampleLine(sample) {
  const facts = element("div", "facts", `reward ${number(sample.reward)}, advantage ${number(sample.advantage)}`);
  facts.append(` · ${sample.tokens ?? "?"} tokens, ${sample.finish_reason}`);
  facts.title = sample.details;
  const kind = sample.advantage > 0 ? "better" : sample.advantage < 0 ? "worse" : "";
  const turns = sample.turns.map(([conversation, role, content, isSampled]) =>
    element("pre", isSampled ? "turn" : "turn given", `${conversation} · ${role}: ${content}`),
  );
  const text = turns.length ? element("div", "", ...turns) : element("pre", "completion", sample.completion);
  return element("div", `sample ${kind}`, facts, text);
}

function card(group) {
  const { step, row, source, is_val, prompt, answer } = group[0];
  const title = `Step ${step}, ${is_val ? "validation " : ""}row ${row + 1}${source ? ` of ${source}` : ""}`; // from 1, as in messages
  const expected = answer ? [element("pre", "answer", `Expected: ${answer}`)] : [];
  return element("article", "", element("b", "", title), element("pre", "prompt", prompt), ...expected, ...group.map(sampleLine));
}

function show() {
  const step = byId("step").value;
  const text = byId("text").value.toLowerCase();
  const found = runs[byId("run").value]
    .filter((group) => step === "all" || String(group[0].step) === step)
    .filter(KINDS[byId("kind").value])
    .filter((group) => group.some((sample) => `${sample.prompt}\n${sample.completion}`.toLowerCase().includes(text)));
  byId("groups").replaceChildren(...found.slice(0, limit).map(card));
  byId("count").textContent = `${found.length} groups`;
  byId("more").hidden = found.length <= limit;
}

function listSteps() {
  const steps = [...new Set(runs[byId("run").value].map((group) => group[0].step))].sort((a, b) => b - a);
  byId("step").replaceChildren(...[...steps, "all"].map((step) => new Option(step)));
}

document.querySelector("form").addEventListener("submit", (event) => event.preventDefault());
document.querySelector("form").addEventListener("input", (event) => {
  if (event.target.id === "run") listSteps();
  limit = GROUPS_AT_ONCE;
  show();
});
byId("more").addEventListener("click", () => {
  limit += GROUPS_AT_ONCE;
  show();
});
listSteps();
show();
