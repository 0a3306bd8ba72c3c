// The fields for a request's options: which of them the model takes, and what they hold.

import {$} from "./dom.js";

const EXAMPLE_TOOL = {
  name: "weather",
  description: "The weather in a city.",
  parameters: {type: "object", properties: {city: {type: "string"}}, required: ["city"]},
};
const all = () => [...document.querySelectorAll("label > [name]")];
const named = name => all().find(field => field.name === name);
const options = names => names.map(name => new Option(name, name));
const typed = field => (field.type === "checkbox" ? field.checked : field.value);

export const labelOf = name => named(name)?.parentNode.querySelector("span").textContent;
export const lines = text => text.split("\n").map(line => line.trim()).filter(Boolean);

// One function or a list, bare or in OpenAI's wrapper.
function tools(text) {
  return [JSON.parse(text)].flat().map(tool => (tool.function ? tool : {type: "function", function: tool}));
}
const PARSERS = {tools, documents: lines, candidate_labels: text => lines(text.replaceAll(",", "\n"))};

// The server does not list its adapter root, so with one a picker takes any path and suggests the known names.
function fitAdapters(served) {
  const usual = served.adapters.filter(name => name === "default");
  const names = [...new Set([...usual, ...(served.serves_base ? ["base"] : []), ...served.adapters, ...served.root_adapters])];
  $("adapters").replaceChildren(...options(names));
  for (const name of ["adapter", "compare"]) {
    const old = named(name), kind = served.adapter_root ? "input" : "select";
    const picker = old.localName === kind ? old : Object.assign(document.createElement(kind), {name});
    const chosen = old.value;
    if (served.adapter_root) {
      picker.setAttribute("list", "adapters");
      picker.placeholder = name === "adapter" && names.length ? `${names[0]}, or a path in the root` : "A name, or a path in the root";
    } else {
      picker.replaceChildren(...(name === "compare" ? [new Option("nothing", "")] : []), ...options(names));
    }
    if (picker !== old) old.replaceWith(picker);
    put(picker, chosen);
  }
  return {adapter: served.adapter_root || names.some(name => name !== "base"), compare: served.adapter_root || names.length > 1};
}

function put(field, value) {
  if (field.type === "checkbox") field.checked = Boolean(value);
  else field.value = value ?? "";
  if (field.selectedIndex === -1) field.selectedIndex = 0;
}

// `own` is the view's say on some fields. The rest are shown if they are among the task's options.
export function fit(served, own = {}) {
  const takes = name => served.options.includes(name);
  const applies = {
    ...fitAdapters(served),
    system: Boolean(served.chat),
    tools: Boolean(served.chat && served.tools),
    reasoning_effort: Boolean(served.chat && served.reasoning),
    source_lang: Boolean(served.takes_source_lang),
    target_lang: takes("target_lang") && served.languages?.length > 0,
    ...own,
  };
  for (const field of all()) {
    field.parentNode.hidden = field.disabled = !(applies[field.name] ?? takes(field.name));
    if (field.type === "number") field.placeholder = served[field.name] ?? (field.name === "seed" ? "random" : "auto");
  }
  $("example-tool").hidden = !applies.tools;
  $("languages").replaceChildren(...options(served.languages ?? []));
  $("prompt-names").replaceChildren(...options(served.prompt_names ?? []));
}

// What was typed, to be restored later.
export const snapshot = () => Object.fromEntries(all().map(field => [field.name, typed(field)]));

export function restore(values = {}) {
  for (const field of all()) put(field, values[field.name]);
}

// The filled fields as the API takes them, or null after pointing at one that is wrong.
export function read() {
  const values = {};
  for (const field of all().filter(each => !each.disabled)) {
    field.setCustomValidity("");
    try {
      const parse = PARSERS[field.name] ?? (field.type === "number" ? Number : value => value);
      if (field.type === "checkbox" ? field.checked : field.value.trim()) values[field.name] = parse(typed(field));
    } catch (error) {
      field.setCustomValidity(`This must be JSON: ${error.message}`);
    }
    if (!field.reportValidity()) return null;
  }
  return values;
}

$("settings").onsubmit = event => event.preventDefault();
$("settings").oninput = event => event.target.setCustomValidity("");
$("example-tool").onclick = () => Object.assign(named("tools"), {value: JSON.stringify([EXAMPLE_TOOL]), rows: 7});
