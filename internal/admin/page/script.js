"use strict";
// Upstreams write some of this text, so it only ever goes into text nodes.
const STEPS = 60, STEP_SECONDS = 5, POLL_MS = 2000, FIRST_ROWS = 15, FIRST_POOLS = 25;
const WORST_FIRST = ["unhealthy", "ejected", "not_ready", "draining", "drained", "healthy"];
const opened = new Set();
let pools = [];

const $ = id => document.getElementById(id);
const sum = list => list.reduce((a, b) => a + b, 0);
const words = state => state.replace("_", " ");
const count = (n, noun) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;
const round = n => n >= 100 ? Math.round(n).toLocaleString() : String(+n.toPrecision(2));
const upstreamsOf = pool => [...new Map(pool.backends.flatMap(b => b.upstreams).map(u => [u.address, u])).values()];

function el(tag, className, ...children) {
	const node = document.createElement(tag);
	if (className) node.className = className;
	node.append(...children.filter(child => child || child === 0));
	return node;
}

const badge = (className, text) => el("span", "badge " + className, text);

function age(time) {
	const s = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
	const [size, unit] = s < 120 ? [1, "s"] : s < 7200 ? [60, "m"] : s < 172800 ? [3600, "h"] : [86400, "d"];
	return Math.floor(s / size) + unit;
}

// Adds up recent counts. The API leaves out leading empty steps, and its last step is still filling.
function trends(upstreams) {
	const [attempts, failures, micros] = [0, 0, 0].map(() => Array(STEPS).fill(0));
	for (const {recent} of upstreams) {
		recent.attempts.forEach((n, i) => {
			const step = STEPS - recent.attempts.length + i;
			attempts[step] += n;
			failures[step] += recent.failures[i];
			micros[step] += n * recent.latency_us[i];
		});
	}
	const filled = Math.max(1, Date.now() / 1000 % STEP_SECONDS);
	const perSecond = counts => counts.map((n, i) => n / (i === STEPS - 1 ? filled : STEP_SECONDS));
	const lately = counts => sum(counts.slice(-2));
	return {
		traffic: [perSecond(attempts), round(lately(attempts) / (STEP_SECONDS + filled)) + "/s"],
		errors: [perSecond(failures), sum(failures).toLocaleString()],
		latency: [micros.map((t, i) => t / (attempts[i] || 1)), lately(micros) ? round(lately(micros) / lately(attempts) / 1000) + " ms" : "–"],
	};
}

function chart(values, className) {
	const part = (tag, attributes) => {
		const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
		for (const name in attributes) node.setAttribute(name, attributes[name]);
		return node;
	};
	const svg = part("svg", {class: className, viewBox: `0 0 ${STEPS - 1} 100`, preserveAspectRatio: "none", "aria-hidden": true});
	const top = Math.max(...values);
	if (top > 0) {
		const points = values.map((v, i) => `${i},${(98 - 94 * v / top).toFixed(1)}`).join(" ");
		svg.append(part("path", {d: `M0,100 ${points} ${STEPS - 1},100z`}), part("polyline", {points}));
	}
	return svg;
}

function moreButton(key, hidden, noun) {
	const button = el("button", "", `Show ${count(hidden, "more " + noun)}`);
	button.onclick = () => { opened.add(key); render(); };
	return hidden > 0 && button;
}

function why(pool, u) {
	const text = u.reason ? el("span", u.state, u.reason) : u.last_error && el("span", "faint", `${age(u.last_error_at)} ago: ${u.last_error}`);
	if (!u.changes) return text;
	const key = JSON.stringify([pool.name, u.address]);
	const history = u.changes.toReversed().map(c => el("div", "faint", `${age(c.at)} ago: ${words(c.state)}${c.reason ? ", " + c.reason : ""}`));
	const details = el("details", "", el("summary", "", text || el("span", "faint", "history")), ...history);
	details.open = opened.has(key);
	details.ontoggle = () => details.open ? opened.add(key) : opened.delete(key);
	return details;
}

function upstreamRow(pool, u) {
	const t = trends([u]);
	const trend = ([values, label], className) => el("div", "trend", chart(values, className), label);
	const load = u.in_flight + (u.max_requests ? " / " + u.max_requests : "") + (u.limit ? " (limit " + u.limit + ")" : "");
	const cells = [u.address, badge(u.state, words(u.state)), age(u.since), load, u.streams,
		trend(t.traffic, "calm"), trend(t.errors, "bad"), trend(t.latency, "warn"), why(pool, u)];
	return el("tr", "", ...cells.map(cell => el("td", "", cell)));
}

function poolCard(pool, wanted) {
	const all = upstreamsOf(pool), t = trends(all);
	const limit = opened.has(pool.name) ? Infinity : FIRST_ROWS;
	let hidden = 0;
	const bodies = pool.backends.map(b => {
		const rows = b.upstreams.filter(wanted).sort((x, y) =>
			WORST_FIRST.indexOf(x.state) - WORST_FIRST.indexOf(y.state) || sum(y.recent.failures) - sum(x.recent.failures));
		hidden += Math.max(0, rows.length - limit);
		const heading = el("th", "", el("b", "", b.name), " ", badge(b.state, b.state), " ",
			el("span", "faint", [`priority ${b.priority}`, `weight ${b.weight}`, b.reason].filter(Boolean).join(" · ")));
		heading.colSpan = 9;
		return el("tbody", "", el("tr", "", heading), ...rows.slice(0, limit).map(u => upstreamRow(pool, u)));
	});
	const cell = u => Object.assign(el("i", u.state), {title: `${u.address}: ${words(u.state)}`});
	const panel = ([values, label], caption, className) => el("div", "", el("b", "", label), el("span", "faint", " " + caption), chart(values, className));
	const denied = Object.entries(pool.retries_denied).map(([reason, n]) => `${n.toLocaleString()} ${reason}`).join(", ");
	const totals = [count(pool.requests, "request"), `${sum(Object.values(pool.retries)).toLocaleString()} retried`, denied && "not retried: " + denied];
	const headings = ["Upstream", "State", "For", "In flight", "Streams", "Traffic", "Failures", "Latency", "Why"];
	return el("section", "",
		el("div", "title", el("h2", "", pool.name), pool.ready ? badge("healthy", "serving") : badge("bad", "cannot serve"),
			pool.failing_open && badge("warn", "failing open"), pool.overloaded && badge("warn", "overloaded"),
			pool.held > 0 && badge("warn", count(pool.held, "request") + " held"),
			el("span", "faint", totals.filter(Boolean).join(" · "))),
		el("div", "charts", panel(t.traffic, "attempts", "calm"), panel(t.errors, "failures in 5 minutes", "bad"), panel(t.latency, "mean latency", "warn")),
		all.length > FIRST_ROWS && el("div", "cells", ...all.map(cell)),
		el("table", "", el("thead", "", el("tr", "", ...headings.map(h => el("th", "", h)))), ...bodies),
		moreButton(pool.name, hidden, "upstream"));
}

function trouble(pool) {
	const upstreams = upstreamsOf(pool);
	return 8 * !pool.ready + 4 * pool.failing_open + 2 * upstreams.some(u => u.state !== "healthy") + upstreams.some(u => sum(u.recent.failures) > 0);
}

function render() {
	const all = pools.flatMap(upstreamsOf), filter = $("filter").value.trim().toLowerCase();
	const states = WORST_FIRST.map(state => [state, all.filter(u => u.state === state).length]).filter(([, n]) => n > 0);
	$("summary").replaceChildren(el("span", "faint", count(pools.length, "pool") + " "),
		...states.flatMap(([state, n]) => [badge(state, `${n.toLocaleString()} ${words(state)}`), " "]));
	const troubled = all.filter(u => u.state !== "healthy").length;
	document.title = (troubled ? `(${troubled}) ` : "") + "resilient_proxy";

	const wantedIn = pool => u => [pool.name, u.address].some(text => text.toLowerCase().includes(filter)) || words(u.state).startsWith(filter);
	const shown = pools.filter(pool => !filter || upstreamsOf(pool).some(wantedIn(pool))).sort((a, b) => b.trouble - a.trouble);
	const limit = opened.has(null) ? Infinity : FIRST_POOLS;
	$("pools").replaceChildren(el("div", "", ...shown.slice(0, limit).map(pool => poolCard(pool, wantedIn(pool))),
		moreButton(null, shown.length - limit, "pool"),
		!shown.length && el("section", "faint", filter ? "Nothing matches the filter." : "The running config has no resilient_proxy handler.")));
}

async function poll() {
	try {
		const response = await fetch("pools", {signal: AbortSignal.timeout(10000)});
		if (!response.ok) throw new Error("status " + response.status);
		pools = (await response.json()).map(pool => ({...pool, trouble: trouble(pool)}));
		$("offline").hidden = true;
		if (getSelection().isCollapsed) render(); // not while someone is copying an address
	} catch (error) {
		$("offline").textContent = `Caddy does not answer (${error.message}), so this page is out of date.`;
		$("offline").hidden = false;
	}
	setTimeout(poll, POLL_MS);
}

$("filter").oninput = render;
poll();
