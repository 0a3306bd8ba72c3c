// Keeps each model's turns and options across a reload, until the tab is closed.

export const keyOf = served => JSON.stringify([served.model, served.version, served.task]);

export function recall(served) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(served))) ?? {};
  } catch {
    return {};  // The browser's settings may forbid storage.
  }
}

// A browser keeps about 5 MB, which images soon fill. The oldest turns then give way, and `lost` counts them.
export function remember(served, {turns, lost, ...rest}) {
  for (let first = 0; first <= turns.length; first++) {
    try {
      return sessionStorage.setItem(keyOf(served), JSON.stringify({turns: turns.slice(first), lost: lost + first, ...rest}));
    } catch {
      continue;
    }
  }
}
