// Builds elements, and brings the page in line with them. Strings only ever become text nodes.

function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) (element.handlers ??= {})[name] = element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const h = (tag, properties = {}, ...children) => fill(document.createElement(tag), properties, children);

export const svg = (tag, properties = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

export const redraw = () => dispatchEvent(new Event("redraw"));
export const readAgain = () => dispatchEvent(new Event("refresh"));

// Keeps every node that it can, and with it focus, typed text, selection and scroll position.
export function update(root, ...children) {
  const focused = document.activeElement;
  patchChildren(root, h("div", {}, children));
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
}

// Siblings are told apart by tag and `data-key`, and among equals by order.
const identity = (node) => `${node.nodeName} ${node.getAttribute?.("data-key") ?? ""}`;

function patchChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, identity);
  const wanted = [...fresh.childNodes].map((node) => {
    const twin = spare.get(identity(node))?.shift();
    return twin ? patch(twin, node) : node;
  });
  for (const nodes of spare.values()) for (const node of nodes) node.remove();
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
  }
}

function patch(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  // What a field holds is replaced only if the page now wants something else there, as after Back.
  for (const name of ["value", "checked", "selected"]) {
    if (old.getAttribute(name) !== fresh.getAttribute(name) && old[name] !== fresh[name]) old[name] = fresh[name];
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const name of fresh.getAttributeNames()) {
    if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  for (const name in old.handlers) old[name] = null;
  Object.assign(old, (old.handlers = fresh.handlers));
  patchChildren(old, fresh);
  return old;
}
