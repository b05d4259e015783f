// Changes the page into a newer rendering of itself.
//
// It compares what the service sent last with what it sends now, and changes only what differs between those two. So
// whatever a person or a script has done to the page stays: typed text, open details, focus, scrolling, a graph's view.

const onPage = new WeakMap(); // From each node as it was sent, to the node that shows it.
const editedForms = new WeakSet();

document.addEventListener("input", ({ target }) => target.form && editedForms.add(target.form));

function link(sent, node) {
  onPage.set(sent, node);
  sent.childNodes.forEach((child, index) => link(child, node.childNodes[index]));
  return sent;
}

const sentBody = link(document.body.cloneNode(true), document.body);

// Whether removing the element would take an open dialog, or what was typed and not yet sent.
export function holdsWork(element) {
  const forms = [element, ...element.querySelectorAll("form")].filter((form) => form.matches("[data-url]:not(dialog *)"));
  return element.matches("dialog[open], :has(dialog[open])") || forms.some((form) => editedForms.has(form));
}

// Siblings with the same key are taken for the same thing. A row is known by its first link or form.
function keyOf(node) {
  if (!(node instanceof Element)) return node.nodeName;
  const telling = node.matches("tr, li") ? (node.querySelector("a[href], [data-url]") ?? node) : node;
  const facts = ["href", "data-url", "data-load", "name", "value"].map((name) => telling.getAttribute(name));
  return [node.nodeName, node.getAttribute("id") ?? node.getAttribute("class"), ...facts].join("\n");
}

function countKeys(nodes) {
  const counts = new Map();
  for (const key of nodes.map(keyOf)) counts.set(key, (counts.get(key) ?? 0) + 1);
  return counts;
}

function remove(sent) {
  const node = onPage.get(sent);
  if (node instanceof Element && holdsWork(node)) return; // A later patch removes it.
  node.remove();
  sent.remove();
}

function insert(parent, fresh, before) {
  const [sent, node] = [document.importNode(fresh, true), document.importNode(fresh, true)];
  parent.insertBefore(link(sent, node), before ?? null);
  onPage.get(parent).insertBefore(node, onPage.get(before) ?? null);
}

function patchChildren(sent, fresh) {
  const [olds, news] = [[...sent.childNodes], [...fresh.childNodes]];
  const [oldsLeft, newsLeft] = [countKeys(olds), countKeys(news)];
  const take = (nodes, left) => {
    const key = keyOf(nodes[0]);
    left.set(key, left.get(key) - 1);
    return nodes.shift();
  };
  // Text gives way to elements, so that white space never displaces one.
  const isGone = (old, next) =>
    !(old instanceof Element) || (next instanceof Element && oldsLeft.get(keyOf(old)) > (newsLeft.get(keyOf(old)) ?? 0));
  while (news.length) {
    if (olds.length && keyOf(olds[0]) === keyOf(news[0])) patch(take(olds, oldsLeft), take(news, newsLeft));
    else if (olds.length && isGone(olds[0], news[0])) remove(take(olds, oldsLeft));
    else insert(sent, take(news, newsLeft), olds[0]);
  }
  olds.forEach(remove);
}

function patch(sent, fresh) {
  const node = onPage.get(sent);
  if (sent.isEqualNode(fresh)) return;
  if (!(node instanceof Element)) {
    sent.data = node.data = fresh.data;
    return;
  }
  // A form in use also keeps the revision that it was begun on, so that it cannot overwrite someone else's edit.
  if (node.matches("dialog[open]") || editedForms.has(node)) return;
  for (const name of new Set([...sent.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === sent.getAttribute(name)) continue;
    for (const each of [sent, node]) {
      if (value === null) each.removeAttribute(name);
      else each.setAttribute(name, value);
    }
  }
  patchChildren(sent, fresh);
}

export function patchBody(fresh) {
  // A table's radio buttons stand outside their form, and a new row may come with its own checked.
  const chosen = [...document.querySelectorAll("[type=radio]:checked")].filter((radio) => editedForms.has(radio.form));
  const field = document.querySelector("textarea:focus, input:focus");
  const top = field?.getBoundingClientRect().top;
  patch(sentBody, fresh);
  for (const radio of chosen) radio.checked = true;
  // What grows above a field must not move it while someone types.
  if (field?.isConnected && top >= 0 && top < innerHeight) scrollBy(0, field.getBoundingClientRect().top - top);
}
