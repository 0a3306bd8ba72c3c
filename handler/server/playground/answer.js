// Getting one answer from the server.
//
// An answer is {adapter, state, predictions, seconds, error, results}. Its state is "running", "done", "stopped"
// or "failed", and `results` holds what the user typed for its tool calls.

import {post} from "./api.js";
import {explain} from "./errors.js";

export const newAnswer = adapter => ({adapter, state: "running", predictions: [{text: ""}]});

function extend(answer, {text = "", reasoning_content}) {
  const [partial] = answer.predictions;
  partial.text += text;
  if (reasoning_content) partial.reasoning_content = (partial.reasoning_content ?? "") + reasoning_content;
}

// Fills `answer` in, and calls `changed` after each piece.
export async function fill(answer, request, signal, changed) {
  const started = performance.now();
  try {
    let whole = false;
    for await (const event of post(request, signal)) {
      if (event.delta) extend(answer, event.delta);
      else answer.predictions = event.predictions ?? [event.prediction];
      whole = !event.delta;
      changed();
    }
    if (!whole) throw new Error("the reply broke off");
    answer.state = "done";
  } catch (error) {
    answer.state = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) answer.error = explain(error, request.hasHistory);
  }
  answer.seconds = (performance.now() - started) / 1000;
  changed();
}
