// Keeps the header true: which model the server has, or why it does not answer.

import {fetchOk} from "./api.js";
import {$, add} from "./dom.js";
import {explain} from "./errors.js";

const POLL_MILLISECONDS = 2000;
const json = async route => (await fetchOk(route)).json();

function showStatus(error) {
  $("status").hidden = !error;
  $("status").textContent = error ? explain(error) : "";
  document.body.classList.toggle("away", Boolean(error));
}

function showModel(served) {
  $("model").textContent = $("model").title = served.model;
  $("facts").replaceChildren();
  for (const fact of [served.task, served.quantization ?? served.precision, served.device]) add($("facts"), "span", "", fact);
}

// Calls `follow` with what /info says, at first and whenever that changes. Returns a function that looks at once.
export function watch(follow) {
  let known, stale = true;

  function fail(error) {
    // Asking again does not bring a key.
    stale = error.status !== 401;
    showStatus(error);
  }

  async function refresh() {
    let served;
    try {
      served = Object.assign(...await Promise.all([json("info"), json("playground/access.json")]));
    } catch (error) {
      return fail(error);
    }
    stale = false;
    showStatus(null);
    if (known === JSON.stringify(served)) return;
    known = JSON.stringify(served);
    showModel(served);
    follow(served);
  }

  // A live server is only asked for its health, which stays out of its log and its metrics.
  async function poll() {
    if (!document.hidden) await fetchOk("health").then(() => stale && refresh(), fail);
    setTimeout(poll, POLL_MILLISECONDS);
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  refresh().finally(() => setTimeout(poll, POLL_MILLISECONDS));
  return refresh;
}
