"use strict";
// The page is described as plain objects, and changed only where it differs from them. That keeps the focus, the scroll and a
// click under way. Upstreams write some of its text, so that only ever goes into text nodes and attributes.
const SVG_TAGS = new Set(["svg", "path", "polyline"]);

// h describes an element. A child that is false keeps its place as empty text, so that its siblings keep theirs.
const h = (tag, attributes, ...children) => ({tag, attributes: typeof attributes === "string" ? {class: attributes} : attributes, children});

function create(wanted) {
	if (!wanted?.tag) return document.createTextNode("");
	return SVG_TAGS.has(wanted.tag) ? document.createElementNS("http://www.w3.org/2000/svg", wanted.tag) : document.createElement(wanted.tag);
}

function update(node, wanted) {
	if (!wanted?.tag) {
		const text = wanted || wanted === 0 ? String(wanted) : "";
		if (node.data !== text) node.data = text;
		return;
	}
	for (const name in wanted.attributes) {
		const value = wanted.attributes[name];
		if (name === "onclick") node.onclick = value;
		else if (name !== "key" && value !== node.described?.[name]) node.setAttribute(name, value);
	}
	node.described = wanted.attributes;
	patchChildren(node, wanted.children);
}

function patchChildren(parent, children) {
	const keys = children.map((child, i) => `${child?.tag} ${child?.attributes?.key ?? i}`), wanted = new Set(keys), existing = new Map();
	for (const node of [...parent.childNodes]) {
		if (wanted.has(node.key)) existing.set(node.key, node);
		else node.remove();
	}
	let next = parent.firstChild;
	children.forEach((child, i) => {
		const node = existing.get(keys[i]) ?? Object.assign(create(child), {key: keys[i]});
		existing.delete(keys[i]);
		update(node, child);
		if (node === next) next = next.nextSibling;
		else parent.insertBefore(node, next);
	});
	while (next) {
		const extra = next;
		next = next.nextSibling;
		extra.remove();
	}
}

// patch also keeps a selection that ends in text which it changes.
function patch(parent, ...children) {
	const s = getSelection(), selected = !s.isCollapsed;
	const ends = [[s.anchorNode, s.anchorOffset], [s.focusNode, s.focusOffset]].map(([node, offset]) => ({node, offset, text: node?.data}));
	patchChildren(parent, children);
	if (selected && ends.every(end => end.node.isConnected) && ends.some(end => end.node.data !== end.text)) {
		s.setBaseAndExtent(...ends.flatMap(({node, offset, text}) =>
			[node, text === undefined ? offset : offset === text.length ? node.length : Math.min(offset, node.length)]));
	}
}
