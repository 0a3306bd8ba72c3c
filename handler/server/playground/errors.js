// Puts the API's errors in the page's words.

import {labelOf} from "./fields.js";

const BY_STATUS = {
  0: "The server cannot be reached. The page reconnects when it is back.",
  401: "The server needs an API key. Reload the page, and give the key as the password.",
  429: "The server is busy. Try again in a moment.",
};
const SUBJECTS = {
  messages: "Your message", prompt: "The text", query: "The query", question: "The question",
  image: "The image", audio: "The recording",
};

const sentence = text => text.charAt(0).toUpperCase() + text.slice(1).replace(/\.?$/, ".");

function subjectOf(field) {
  if (field.endsWith("image_url")) return SUBJECTS.image;
  const [name] = field.split(".");
  return SUBJECTS[name] ?? labelOf(name);
}

export function explain({status, message, field}, hasHistory = false) {
  if (status in BY_STATUS) return BY_STATUS[status];
  // /health gives no reason, and nor does a proxy whose server is gone.
  if (/HTTP 50[24]$/.test(message)) return BY_STATUS[0];
  if (message.endsWith("HTTP 503")) return "The server is not ready: it is loading a model, or stopping.";

  const place = field ? message.indexOf(`${field}: `) : -1;
  const reason = (place < 0 ? message.replace(/^instances\[\d+\]: /, "") : message.slice(place + field.length + 2))
    .replace("set truncate", `tick “${labelOf("truncate")}”`)
    .replace(/(?<= )[a-z]+_[a-z]+\b/g, name => (labelOf(name) ? `“${labelOf(name)}”` : name))
    .replace(/^they hold/, "it holds");
  const context = reason.match(/the context (?:is|of) (\d+)/)?.[1];
  if (hasHistory && (context || status === 413 || reason.includes("images, and the limit"))) {
    const limit = context ? `the model's ${context} tokens` : "what the server takes at once";
    const shorter = field === "max_tokens" ? `lower “${labelOf(field)}”` : "send a shorter message";
    return `The chat is full. Its history is sent with each message, and together they are over ${limit}. `
      + `Press Clear to start anew, or ${shorter}.`;
  }
  const subject = field && subjectOf(field);
  if (!subject) return sentence(reason);
  const pronoun = /^(it|Input) (?=has|is|holds|should|must|can)/;
  return sentence(pronoun.test(reason) ? reason.replace(pronoun, `${subject} `) : `${subject}: ${reason}`);
}
