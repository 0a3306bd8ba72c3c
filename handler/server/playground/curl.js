// The last requests, as commands for a shell.

import {address} from "./api.js";
import {$} from "./dom.js";

// Linux refuses an argument over 128 KiB, and a character takes up to three bytes.
const LONGEST_ARGUMENT = 40_000;
const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
let commands = "";

function command({route, body}, needsKey) {
  const json = JSON.stringify(body), key = needsKey ? ' -H "Authorization: Bearer $MARULA_API_KEY"' : "";
  const data = json.length > LONGEST_ARGUMENT ? `@- <<'BODY'\n${json}\nBODY` : quoted(json);
  return `curl ${quoted(address(route))}${key} -d ${data}`;
}

export function showCurl(requests, needsKey) {
  commands = requests.map(request => command(request, needsKey)).join("\n\n");
  $("curl").textContent = commands.replace(/(;base64,.{20})[\w+/=]+/g, "$1…");
  $("last").hidden = !requests.length;
  $("copy").textContent = "Copy";
}

// navigator.clipboard is missing on plain HTTP, except at localhost.
$("copy").onclick = () => {
  getSelection().selectAllChildren($("curl"));
  if (document.execCommand("copy")) $("copy").textContent = "Copied";
  getSelection().removeAllRanges();
};
// The text that is shown has its files cut short.
$("curl").oncopy = event => {
  if (getSelection().toString().trim() !== $("curl").textContent) return;
  event.preventDefault();
  event.clipboardData.setData("text/plain", `${commands}\n`);
};
