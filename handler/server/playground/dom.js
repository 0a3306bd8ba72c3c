// Building the page.

export const $ = id => document.getElementById(id);

// Whatever comes from the server or the user enters the page here, as text.
export function add(parent, tag, className = "", text = "", properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), {className, textContent: text}, properties));
}

export function addMedia(parent, {name, url}) {
  if (!/^data:(audio|video)/.test(url)) return add(parent, "img", "", "", {src: url, alt: name});
  add(parent, "span", "note", name);
  return add(parent, "audio", "", "", {src: url, controls: true});
}
