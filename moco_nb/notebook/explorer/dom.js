/** An element. Children that are strings become text, so a model's names are never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function block(name, ...children) {
  return element("div", { className: `moco-${name}` }, ...children);
}

function button(label, title, onclick) {
  const made = element("button", { type: "button", title, onclick }, label);
  made.setAttribute("aria-label", title);
  return made;
}

/** The outermost element, which keeps its keys from the notebook's shortcuts. */
function frame(...children) {
  const made = element("div", { className: "moco" }, ...children);
  made.dataset.lmSuppressShortcuts = "true";
  return made;
}
