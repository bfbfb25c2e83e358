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

/** A menu of [key, label] pairs. It is hidden where there is only one signature. */
function signatureMenu(options, current, onChoose) {
  const choices = options.map(([key, label]) => element("option", { selected: key === current }, label));
  const made = element("select", { title: "Signature", hidden: options.length < 2 }, ...choices);
  made.onchange = () => onChoose(options[made.selectedIndex][0]);
  return made;
}

/** The outermost element, which keeps its keys from the notebook's shortcuts. */
function frame(...children) {
  const made = element("div", { className: "moco" }, ...children);
  made.dataset.lmSuppressShortcuts = "true";
  return made;
}
