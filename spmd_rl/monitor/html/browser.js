// The rollout browser. A sample's text reaches the page through textContent alone.
"use strict";

const GROUPS_AT_ONCE = 20;

// By the values of the "Groups" menu. A group is an array of the samples of one prompt.
const GROUP_FILTERS = {
  all: () => true,
  signal: hasSignal,
  equal: (group) => !hasSignal(group),
  cut: (group) => group.some((sample) => sample.finish_reason === "length"),
  val: (group) => group[0].is_val,
  tokens: (group) => group.some((sample) => sample.by_token),
};

// By the values of the "Colour tokens by" menu. A value of `full`, of either sign, gets the strongest colour.
const TOKEN_SCALES = {
  logprob: { full: 5, marks: [0, -1, -2.5, -5], meaning: "the trainer's logprob of the token" },
  entropy: { full: 4, marks: [0, 1, 2, 4], meaning: "the entropy of the distribution that the token came from" },
  advantage: { full: 2, marks: [-2, -1, 0, 1, 2], meaning: "the token's advantage" },
  mismatch: { full: 0.2, marks: [-0.2, -0.1, 0, 0.1, 0.2], meaning: "the trainer's logprob less the generator's" },
};

const groupsByRun = JSON.parse(byId("samples").textContent).map(groupSamples);
const thumbnails = new Map(Object.entries(JSON.parse(byId("thumbnails")?.textContent ?? "{}")));
let shownLimit = GROUPS_AT_ONCE;

function byId(id) {
  return document.getElementById(id);
}

function groupSamples(samples) {
  const groups = new Map();
  for (const sample of samples) {
    const key = `${sample.step} ${sample.group} ${sample.row} ${sample.is_val}`;
    if (!groups.has(key)) {
      groups.set(key, []);
    }
    groups.get(key).push(sample);
  }
  return [...groups.values()];
}

function hasSignal(group) {
  const rewards = group.map((sample) => sample.reward).filter((reward) => reward !== null);
  return new Set(rewards).size > 1;
}

function containsText(group, text) {
  return group.some((sample) => `${sample.prompt}\n${sample.completion}`.toLowerCase().includes(text));
}

function formatNumber(value) {
  if (typeof value !== "number") {
    return "none";
  }
  return String(Number(value.toPrecision(3)));
}

function makeElement(tag, className, text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text ?? "";
  return element;
}

function renderFacts(sample) {
  const numbers = `reward ${formatNumber(sample.reward)}, advantage ${formatNumber(sample.advantage)}`;
  const ending = `${sample.tokens ?? "?"} tokens, ${sample.finish_reason}`;
  const facts = makeElement("div", "facts", `${numbers} · ${ending}`);
  facts.title = sample.details;
  return facts;
}

// Blue is above 0, and orange below.
function renderToken(text, value, scale) {
  const token = makeElement("span", "token", text);
  if (typeof value === "number") {
    const colour = value > 0 ? "59 130 246" : "249 115 22";
    const strength = Math.min(Math.abs(value) / scale.full, 1);
    token.style.background = `rgb(${colour} / ${0.75 * strength})`;
  }
  return token;
}

function renderTokens(byToken, name) {
  const line = makeElement("pre", "completion");
  const names = Object.keys(TOKEN_SCALES).filter((other) => byToken[other]);
  const appendGiven = (place) => {
    if (byToken.given[place]) {
      line.append(makeElement("span", "given", byToken.given[place]));
    }
  };
  byToken.texts.forEach((text, place) => {
    appendGiven(place);
    const token = renderToken(text.replaceAll("\n", "↵\n"), byToken[name]?.[place], TOKEN_SCALES[name]);
    token.title = names.map((other) => `${other} ${formatNumber(byToken[other][place])}`).join(", ");
    line.append(token);
  });
  appendGiven(byToken.texts.length);
  return line;
}

function showLegend() {
  const scale = TOKEN_SCALES[byId("colour").value];
  byId("legend").hidden = !scale;
  if (scale) {
    const marks = scale.marks.map((value) => renderToken(String(value), value, scale));
    const note = "Point at a token for its values. Only a step's first samples have them (--log.token-samples).";
    byId("legend").replaceChildren(...marks, ` ${scale.meaning}. ${note}`);
  }
}

// A conversation shows its turns, and a single turn its completion.
function renderText(sample) {
  if (sample.by_token && byId("colour").value) {
    return renderTokens(sample.by_token, byId("colour").value);
  }
  if (sample.turns.length === 0) {
    return makeElement("pre", "completion", sample.completion);
  }
  const turns = makeElement("div", "");
  for (const turn of sample.turns) {
    const className = turn.is_sampled ? "turn" : "turn given";
    turns.append(makeElement("pre", className, `${turn.conversation} · ${turn.role}: ${turn.content}`));
  }
  return turns;
}

function renderPicture(key) {
  const name = `picture ${key.slice(0, 8)}`;
  if (!thumbnails.has(key)) {
    return makeElement("span", "given", `(${name} is not in this page)`);
  }
  const image = makeElement("img", "");
  image.src = thumbnails.get(key);
  image.alt = name;
  image.title = name;
  return image;
}

// Gives one row of pictures, or none.
function renderPictures(keys) {
  if (keys.length === 0) {
    return [];
  }
  const row = makeElement("div", "pictures");
  row.append(...keys.map(renderPicture));
  return [row];
}

// `shared` are the pictures that all samples of its group have.
function renderSample(sample, shared) {
  const line = makeElement("div", "sample");
  if (sample.advantage > 0) {
    line.classList.add("better");
  } else if (sample.advantage < 0) {
    line.classList.add("worse");
  }
  const facts = renderFacts(sample);
  facts.append(...renderPictures((sample.pictures ?? []).filter((key) => !shared.includes(key))));
  line.append(facts, renderText(sample));
  return line;
}

function renderGroup(group) {
  const { step, row, source, is_val, prompt, answer } = group[0];
  const rowKind = is_val ? "validation row" : "row";
  let title = `Step ${step}, ${rowKind} ${row + 1}`; // rows count from 1, as in messages
  if (source) {
    title += ` of ${source}`;
  }

  const card = makeElement("article", "");
  const shared = (group[0].pictures ?? []).filter((key) => group.every((sample) => sample.pictures?.includes(key)));
  card.append(makeElement("b", "", title), ...renderPictures(shared), makeElement("pre", "prompt", prompt));
  if (answer) {
    card.append(makeElement("pre", "answer", `Expected: ${answer}`));
  }
  card.append(...group.map((sample) => renderSample(sample, shared)));
  return card;
}

function showGroups() {
  const step = byId("step").value;
  const text = byId("text").value.toLowerCase();
  const matching = groupsByRun[byId("run").value]
    .filter((group) => step === "all" || String(group[0].step) === step)
    .filter(GROUP_FILTERS[byId("kind").value])
    .filter((group) => containsText(group, text));
  byId("groups").replaceChildren(...matching.slice(0, shownLimit).map(renderGroup));
  byId("count").textContent = `${matching.length} groups`;
  byId("more").hidden = matching.length <= shownLimit;
  showLegend();
}

function fillStepMenu() {
  const steps = new Set(groupsByRun[byId("run").value].map((group) => group[0].step));
  const latestFirst = [...steps].sort((a, b) => b - a);
  const options = [...latestFirst, "all"].map((step) => new Option(step));
  byId("step").replaceChildren(...options);
}

const form = document.querySelector("form");
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", (event) => {
  if (event.target.id === "run") {
    fillStepMenu();
  }
  shownLimit = GROUPS_AT_ONCE;
  showGroups();
});
byId("more").addEventListener("click", () => {
  shownLimit += GROUPS_AT_ONCE;
  showGroups();
});

fillStepMenu();
showGroups();
