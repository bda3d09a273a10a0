// Builds and updates the page. A string only ever becomes text, and what has not changed is not touched, so that
// focus and selections outlive each poll.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export function setText(element, text) {
  if (element.textContent !== (text ?? "")) element.textContent = text ?? "";
}

// Unlike a disabled button, it keeps the focus. Its handler must check for itself.
export const setEnabled = (button, enabled) => button.setAttribute("aria-disabled", !enabled);
export const isEnabled = (button) => button.getAttribute("aria-disabled") !== "true";

// A view is `{element, update(data)}`. This one is drawn anew, but only when its data changes.
export function redrawn(element, draw) {
  let drawn;
  return {
    element,
    update(data) {
      const text = JSON.stringify(data);
      if (text !== drawn) element.replaceChildren(...draw(data).filter(Boolean));
      drawn = text;
    },
  };
}

// A view of a list, in which each item keeps its own view for as long as it is there.
export function keyed(element, keyOf, create) {
  const views = new Map();
  return {
    element,
    update(items, context) {
      const wanted = new Map(items.map((item) => [keyOf(item), item]));
      for (const [key, view] of views) {
        if (wanted.has(key)) continue;
        view.element.remove();
        views.delete(key);
      }
      [...wanted].forEach(([key, item], index) => {
        if (!views.has(key)) views.set(key, create(item, context));
        const view = views.get(key);
        if (element.children[index] !== view.element) element.insertBefore(view.element, element.children[index] ?? null);
        view.update(item, context);
      });
    },
  };
}

export function badge(element = html("span")) {
  return {
    element,
    update([text, tone]) {
      setText(element, text);
      element.className = `badge ${tone}`;
    },
  };
}
