// Draws predictions by their shape, since a hook or another package's task may return anything.
// Each function returns facts for the answer's last line.

import {add} from "./dom.js";
import {lines} from "./fields.js";

const MOST_BARS = 12;
const MOST_DIMENSIONS = 96;
// The golden angle keeps any number of labels' hues apart.
const HUE_STEP = 137.5;

// `scored` is a list of [name, score].
function bars(parent, scored, top) {
  const grid = add(parent, "div", "scores"), scores = scored.map(([, score]) => score);
  // A logit or a regression's output is not a share of anything, so its bar starts at the lowest value or at zero.
  const low = Math.min(0, ...scores), high = Math.max(1, ...scores);
  for (const [name, score] of scored) {
    add(grid, "span", name === top ? "top" : "", name);
    add(add(grid, "div", "bar"), "div").style.width = `${100 * (score - low) / (high - low)}%`;
    add(grid, "output", "", score.toFixed(3));
  }
}

const ranked = scored => scored.toSorted((a, b) => b[1] - a[1]);

function labels(parent, [{scores, label}]) {
  const scored = ranked(Object.entries(scores));
  bars(parent, scored.slice(0, MOST_BARS), label);
  return scored.length > MOST_BARS ? [`top ${MOST_BARS} of ${scored.length} labels`] : [];
}

function ranking(parent, predictions, {options}) {
  const scored = ranked(predictions.map((each, index) => [options.documents[index], each.relevance_score]));
  bars(parent, scored, scored[0][0]);
  return ["most relevant first"];
}

// The server counts code points, where a string's indexes count UTF-16 units.
function marked(parent, text, spans) {
  const points = [...text], shown = add(parent, "div", "marked"), kinds = [...new Set(spans.map(span => span.label))];
  let done = 0;
  for (const {start, end, label, score} of spans) {
    shown.append(points.slice(done, start).join(""));
    const mark = add(shown, "mark", "", points.slice(Math.max(start, done), end).join(""), {title: `score ${score.toFixed(3)}`});
    if (label) mark.dataset.label = label;
    mark.style.setProperty("--hue", 70 + HUE_STEP * kinds.indexOf(label));
    done = Math.max(done, end);
  }
  shown.append(points.slice(done).join(""));
}

function entities(parent, [{entities: found}], {prompt}) {
  marked(parent, prompt, found);
  return [found.length === 1 ? "1 entity" : `${found.length} entities`];
}

function span(parent, [found], {options}) {
  add(parent, "div", "found", found.answer || "No answer");
  marked(parent, options.context, found.answer ? [found] : []);
  return [`score ${found.score.toFixed(3)}`];
}

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

function embeddings(parent, predictions, {prompt}) {
  const [first, ...others] = predictions.map(each => each.embedding), texts = lines(prompt);
  const shown = first.slice(0, MOST_DIMENSIONS), peak = Math.max(...shown.map(Math.abs));
  const strip = add(parent, "div", "vector", "", {role: "img", ariaLabel: `The first ${shown.length} values of the first vector`});
  for (const value of shown) {
    add(strip, "div", value < 0 ? "negative" : "", "", {title: value}).style.height = `${50 * Math.abs(value) / peak}%`;
  }
  if (others.length) {
    add(parent, "div", "note", `Cosine similarity to “${texts[0]}”`);
    bars(parent, ranked(others.map((other, index) => [texts[index + 1], cosine(first, other)])));
  }
  return [`${first.length} dimensions`];
}

function image(parent, [{image: data, mime_type, seed}], {prompt}) {
  add(parent, "img", "", "", {src: `data:${mime_type};base64,${data}`, alt: prompt});
  return [`seed ${seed}`];
}

const clock = seconds => `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;

function text(parent, [{text: whole, segments, duration, language}]) {
  const shown = add(parent, "div", segments ? "segments" : "text", segments ? "" : whole);
  for (const segment of segments ?? []) {
    add(shown, "span", "note", clock(segment.start));
    add(shown, "span", "", segment.text.trim());
  }
  return [language, duration && `${duration.toFixed(1)} s of audio`];
}

const BY_KEY = {scores: labels, relevance_score: ranking, entities, answer: span, embedding: embeddings, image, text};

export function drawPredictions(parent, predictions, turn) {
  try {
    return BY_KEY[Object.keys(BY_KEY).find(key => key in predictions[0])](parent, predictions, turn);
  } catch {
    // No known key, or a known key with another shape under it.
    parent.replaceChildren();
    add(parent, "pre", "text", JSON.stringify(predictions.length > 1 ? predictions : predictions[0], null, 2));
    return [];
  }
}
