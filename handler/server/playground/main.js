// Ties the page together: it holds the turns, and sends each one to every chosen adapter.

import {fill, newAnswer} from "./answer.js";
import * as composer from "./composer.js";
import {watch} from "./connection.js";
import {showCurl} from "./curl.js";
import {$} from "./dom.js";
import * as fields from "./fields.js";
import {keyOf, recall, remember} from "./memory.js";
import * as transcript from "./transcript.js";
import {requestFor, viewOf} from "./views.js";

let served, turns = [], lost = 0;
// One controller for each piece of work that Stop would end.
const running = new Set();

async function whileRunning(work) {
  const controller = new AbortController();
  running.add(controller);
  composer.showRunning(true);
  try {
    await work(controller.signal);
  } finally {
    running.delete(controller);
    composer.showRunning(running.size > 0);
  }
}

function stop() {
  for (const controller of running) controller.abort();
}

function drawAnswer(turn, lane, element, answer) {
  return transcript.drawAnswer(element, answer, turn, served, results => {
    const answers = turn.lanes[lane];
    if (answers.at(-1).state === "running") return;
    answer.results = results;
    // Other results for the same calls replace what followed them.
    for (const _ of answers.splice(answers.indexOf(answer) + 1)) element.lastChild.remove();
    whileRunning(signal => askLanes(turn, [{lane, element, adapter: answer.adapter}], signal));
  });
}

// A request for each lane, so that one adapter's refusal leaves the other's answer.
async function askLanes(turn, lanes, signal) {
  const requests = lanes.map(({lane, adapter}) => requestFor(served, turns, lane, adapter));
  showCurl(requests, served.needs_key);
  await Promise.all(lanes.map(({lane, element, adapter}, index) => {
    const answer = newAnswer(adapter);
    turn.lanes[lane].push(answer);
    return fill(answer, requests[index], signal, drawAnswer(turn, lane, element, answer));
  }));
}

async function send(signal) {
  const draft = composer.draft(), filled = fields.read(), meantFor = keyOf(served);
  if (!filled) return;
  composer.put();
  composer.focus();
  // Another model may have taken the port since the last look. The prompt then waits for the user.
  await Promise.race([refresh(), new Promise(resolve => signal.addEventListener("abort", resolve))]);
  let answered = false;
  if (keyOf(served) === meantFor && !signal.aborted) {
    const {adapter, compare, ...options} = filled;
    const adapters = compare ? [adapter, compare] : [adapter];
    const turn = {...draft, options, lanes: adapters.map(() => [])};
    turns.push(turn);
    const lanes = transcript.drawTurn(turn).map((element, lane) => ({lane, element, adapter: adapters[lane]}));
    await askLanes(turn, lanes, signal);
    answered = turn.lanes.some(([first]) => first.state !== "failed");
  }
  if (!answered && composer.isEmpty()) composer.put(draft);
}

function show(kept) {
  stop();
  ({turns = [], lost = 0} = kept);
  transcript.clear(lost);
  showCurl([]);
  for (const turn of turns) {
    transcript.drawTurn(turn).forEach((element, lane) => {
      for (const answer of turn.lanes[lane]) {
        if (answer.state === "running") answer.state = "stopped";
        drawAnswer(turn, lane, element, answer);
      }
    });
  }
}

function save() {
  if (served) remember(served, {turns, lost, options: fields.snapshot(), prompt: composer.draft().prompt});
}

const refresh = watch(next => {
  const isFirst = !served, isOther = isFirst || keyOf(served) !== keyOf(next), view = viewOf(next);
  if (isOther) save();
  served = next;
  fields.fit(served, view.fields);
  composer.fit(view);
  composer.showRunning(running.size > 0);
  $("log").dataset.hint = view.hint;
  if (!isOther) return;
  const kept = recall(served);
  fields.restore(kept.options);
  if (isFirst && kept.prompt && composer.isEmpty()) composer.put({prompt: kept.prompt, files: []});
  show(kept);
});

$("ask").onsubmit = event => {
  event.preventDefault();
  if (served && !running.size && !composer.isEmpty()) whileRunning(send);
};
$("stop").onclick = () => {
  stop();
  composer.focus();
};
$("clear").onclick = () => {
  show({});
  save();
};
addEventListener("pagehide", save);
// A hidden tab may be discarded without a pagehide.
document.addEventListener("visibilitychange", save);
