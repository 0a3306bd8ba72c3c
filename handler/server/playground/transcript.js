// Draws the turns: what was asked, and beneath it each lane's answers.

import {$, add, addMedia} from "./dom.js";
import {drawPredictions} from "./predictions.js";

// How near the log's end, in pixels, a reader still counts as following it.
const NEAR_THE_END = 80;
let following = true;

function follow() {
  if (following) $("log").scrollTop = $("log").scrollHeight;
}

function drawCalls(parent, answer, sendResults) {
  const form = add(parent, "form", "calls");
  const fields = answer.predictions[0].tool_calls.map(({function: called}, index) => {
    const call = add(form, "div", "call");
    add(call, "code", "", `${called.name}(${called.arguments})`);
    const value = answer.results?.[index] ?? "";
    return add(call, "input", "", "", {value, required: true, placeholder: "Type the result", ariaLabel: `Result of ${called.name}`});
  });
  add(form, "button", "", fields.length > 1 ? "Send results" : "Send result");
  form.onsubmit = event => {
    event.preventDefault();
    sendResults(fields.map(field => field.value));
  };
}

function tokenFacts({completion_tokens: written, prompt_tokens: read, finish_reason}, seconds, served) {
  if (!written) return [];
  const full = served.task === "text-generation" && read + written >= served.context_length;
  const cut = full ? "cut, because the context is full" : "cut at the token limit";
  return [`${written} tokens`, `${(written / seconds).toFixed(1)} a second`, finish_reason === "length" && cut];
}

// Returns a function that draws the answer again. The reasoning's fold is kept, since it may be open.
export function drawAnswer(lane, answer, turn, served, sendResults) {
  const card = add(lane, "article", "answer");
  if (answer.adapter) add(card, "h2", "", answer.adapter);
  const fold = add(card, "details", "reasoning"), summary = add(fold, "summary"), reasoning = add(fold, "div");
  const body = add(card, "div");

  function redraw() {
    const {predictions, state, seconds} = answer, [prediction] = predictions, running = state === "running";
    card.ariaBusy = String(running);
    fold.hidden = !prediction?.reasoning_content;
    summary.textContent = running && !prediction?.text ? "Thinking…" : "Reasoning";
    reasoning.textContent = prediction?.reasoning_content ?? "";
    body.replaceChildren();
    const facts = drawPredictions(body, predictions, turn);
    if (state === "done" && prediction?.tool_calls?.length) drawCalls(body, answer, sendResults);
    if (answer.error) add(body, "div", "error", answer.error, {role: "alert"});
    else if (!running) {
      const timing = [...tokenFacts(prediction ?? {}, seconds, served), seconds && `${seconds.toFixed(2)} s`];
      add(body, "footer", "", [state === "stopped" && state, ...facts, ...timing].filter(Boolean).join(" · "));
    }
    follow();
  }

  redraw();
  return redraw;
}

// Returns an element for each lane.
export function drawTurn(turn) {
  // Only the last turn's calls can still be answered.
  for (const control of $("log").querySelectorAll(".calls :enabled")) control.disabled = true;
  const section = add($("log"), "section", turn.lanes.length > 1 ? "turn compared" : "turn");
  const asked = add(section, "article", "asked");
  for (const file of turn.files) addMedia(asked, file);
  if (turn.prompt) add(asked, "div", "", turn.prompt);
  if (turn.options.text_pair) add(asked, "div", "note", turn.options.text_pair);
  following = true;
  return turn.lanes.map(() => add(section, "div", "lane"));
}

export function clear(lost) {
  $("log").replaceChildren();
  if (lost) add($("log"), "p", "note", `The browser had no room to keep ${lost} earlier turn${lost > 1 ? "s" : ""}.`);
}

$("log").onscroll = ({target: log}) => {
  following = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
};
// An image has its height only once it has loaded.
$("log").addEventListener("load", follow, {capture: true});
