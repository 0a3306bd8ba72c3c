// Talking to the server.

// `status` is 0 when no reply came. `field` is the API's name for the field at fault.
export class Refusal extends Error {
  constructor(status, {message, field} = {}) {
    super(message ?? `the reply was HTTP ${status}`);
    Object.assign(this, {status, field});
  }
}

// Relative, so that it works behind a proxy's prefix, and without the user:key@ that fetch refuses.
export const address = route => new URL(route, location.origin + location.pathname).href;

export async function fetchOk(route, options) {
  const response = await fetch(address(route), options).catch(() => null);
  if (!response) throw new Refusal(0);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error);
}

// Yields a stream's events, or a plain reply as one event.
export async function* post({route, body}, signal) {
  const headers = {"Content-Type": "application/json"};
  const response = await fetchOk(route, {method: "POST", headers, body: JSON.stringify(body), signal});
  if (!response.headers.get("Content-Type").startsWith("text/event-stream")) {
    yield await response.json();
    return;
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  // A lost connection ends the events early, which the caller sees by the missing prediction.
  const read = () => reader.read().catch(() => ({done: true}));
  for (let unread = "", part; !(part = await read()).done;) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.code, event.error);
      yield event;
    }
  }
}
