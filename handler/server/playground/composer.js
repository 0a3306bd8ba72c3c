// The box in which a prompt is written and files are attached.

import {$, add, addMedia} from "./dom.js";

let view = {}, files = [];

function showFiles() {
  $("attached").replaceChildren();
  for (const file of files) {
    const chip = add($("attached"), "div", "chip");
    addMedia(chip, file);
    add(chip, "button", "", "×", {type: "button", ariaLabel: `Remove ${file.name}`}).onclick = () => {
      files = files.filter(each => each !== file);
      showFiles();
    };
  }
}

const dataUrl = file => new Promise((resolve, reject) => {
  Object.assign(new FileReader(), {onload: event => resolve(event.target.result), onerror: reject}).readAsDataURL(file);
});

async function attach(chosen) {
  for (const file of chosen) {
    const attached = {name: file.name, url: await dataUrl(file)};
    files = view.fileOnly ? [attached] : [...files, attached];
  }
  showFiles();
  focus();
}

function attachFrom(event, {files: offered}) {
  if (!view.attaches || !offered.length) return;
  event.preventDefault();
  attach([...offered]);
}

export const focus = () => $(view.fileOnly ? "send" : "prompt").focus();
export const draft = () => ({prompt: view.fileOnly ? "" : $("prompt").value, files});
export const isEmpty = () => !draft().prompt.trim() && !files.length;

export function put(next = {prompt: "", files: []}) {
  $("prompt").value = next.prompt;
  files = view.attaches ? next.files : [];
  showFiles();
}

export function fit(next) {
  if (next.attaches !== view.attaches) put({...draft(), files: []});
  view = next;
  Object.assign($("prompt"), {hidden: Boolean(view.fileOnly), placeholder: view.placeholder ?? ""});
  Object.assign($("file"), {accept: `${view.attaches}/*`, multiple: !view.fileOnly});
  Object.assign($("attach"), {hidden: !view.attaches, textContent: view.attaches === "audio" ? "Attach a recording" : "Attach an image"});
  $("tip").textContent = view.fileOnly ? "Or drop it on the page." : "Enter sends. Shift+Enter starts a new line.";
}

// Stop is a button of its own, so that a second press of Send cannot land on it.
export function showRunning(running) {
  $("send").disabled = running;
  $("stop").hidden = !running;
}

$("attach").onclick = () => $("file").click();
$("file").onchange = () => {
  attach([...$("file").files]);
  $("file").value = "";
};
document.onpaste = event => event.clipboardData.types.includes("text/plain") || attachFrom(event, event.clipboardData);
document.ondrop = event => attachFrom(event, event.dataTransfer);
document.ondragover = event => {
  if (view.attaches && event.dataTransfer.types.includes("Files")) event.preventDefault();
};
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
