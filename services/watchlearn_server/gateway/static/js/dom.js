// DOM construction. Strings always become text nodes, so user input is never parsed as HTML.

/** Hyperscript: h("tag.class", { properties }, ...children). The tag and the properties are optional. */
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (content[0]?.constructor === Object) Object.assign(element, content.shift());
  return setChildren(element, ...content);
}

export function setChildren(element, ...content) {
  element.replaceChildren(...content.flat(9).filter((child) => child || child === 0));
  return element;
}

/**
 * Renders if `data` has changed, and updates the existing nodes in place, so that polling does not
 * interrupt a click or move the focus. A node that is kept also keeps its event handlers: give it
 * a `key` property that names whatever they capture.
 */
export function renderIfChanged(element, data, render) {
  const state = JSON.stringify(data);
  if (element.renderedState !== state) patchChildren(element, h("div", render(data)));
  element.renderedState = state;
}

const getIdentity = (node) => `${node.nodeName} ${node.key ?? ""}`;

function patchChildren(parent, newParent) {
  const candidates = Map.groupBy(parent.childNodes, getIdentity);
  const children = [...newParent.childNodes].map((newChild) => {
    const child = candidates.get(getIdentity(newChild))?.shift();
    return child ? patchNode(child, newChild) : newChild;
  });
  for (const unmatched of [...candidates.values()].flat()) unmatched.remove();
  let position = parent.firstChild;
  for (const child of children) {
    if (child === position) position = position.nextSibling;
    else parent.insertBefore(child, position);
  }
}

/** A node with the property `ownsState` updates itself, and is left as it is. */
function patchNode(node, newNode) {
  if (node.ownsState) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== newNode.data) node.data = newNode.data;
    return node;
  }
  for (const name of node.getAttributeNames()) if (!newNode.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of newNode.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patchChildren(node, newNode);
  return node;
}
