
const STEPS = 60, STEP_SECONDS = 5, POLL_MS = 2000, FIRST_ROWS = 15, FIRST_POOLS = 25;
const FAULTS = ["failing", "unhealthy", "ejected"], WORST_FIRST = [...FAULTS, "not_ready", "draining", "drained", "healthy"];
let pools = [], loadedAt, now; // the last is by Caddy's clock
let lists = new Map(); // what each list shows, until the filter or the button has it sorted again

const $ = id => document.getElementById(id);
const sum = list => list.reduce((a, b) => a + b, 0);
const words = state => state.replaceAll("_", " ");
const count = (n, noun) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;
const round = n => n >= 100 ? Math.round(n).toLocaleString() : String(+n.toPrecision(2));
const brief = n => n.toLocaleString(undefined, {notation: n < 1e5 ? "standard" : "compact"});
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const counts = byName => Object.entries(byName).map(([name, n]) => `${n.toLocaleString()} ${words(name)}`).join(", ");
const upstreamsOf = pool => pool.backends.flatMap(b => b.upstreams);
const siteText = site => `${site.address} ${site.path ?? ""}`.trim();
const badge = (className, text) => h("span", "badge " + className, text);
const [clock, calendar] = [{timeStyle: "medium"}, {dateStyle: "medium", timeStyle: "short"}].map(style => new Intl.DateTimeFormat(undefined, style));

function duration(ms) {
	const s = Math.max(0, ms / 1000);
	const [size, unit] = s < 120 ? [1, "s"] : s < 7200 ? [60, "m"] : s < 172800 ? [3600, "h"] : [86400, "d"];
	return Math.floor(s / size) + unit;
}

const moment = time => (now - Date.parse(time) < 12 * 3600e3 ? clock : calendar).format(Date.parse(time));
const ago = time => `${moment(time)} (${duration(now - Date.parse(time))} ago)`;

// The API leaves out leading empty steps, and its last step is still filling.
const padded = list => [...Array(STEPS - list.length).fill(0), ...list];
const filled = () => Math.max(1, now / 1000 % STEP_SECONDS);
const perSecond = list => padded(list).map((n, i) => n / (i === STEPS - 1 ? filled() : STEP_SECONDS));
const rate = list => round(sum(list.slice(-2)) / (STEP_SECONDS + filled())) + "/s";

function mean(micros, weights) {
	const lately = sum(weights.slice(-2));
	return lately ? round(sum(micros.map((t, i) => t * weights[i]).slice(-2)) / lately / 1000) + " ms" : "–";
}

function chart(values, className) {
	const top = Math.max(...values), points = top > 0 && values.map((v, i) => `${i},${(98 - 94 * v / top).toFixed(1)}`).join(" ");
	return h("svg", {class: className, viewBox: `0 0 ${STEPS - 1} 100`, preserveAspectRatio: "none", "aria-hidden": true},
		points && h("path", {d: `M0,100 ${points} ${STEPS - 1},100z`}), points && h("polyline", {points}));
}

// steady picks the items of a list to show. The worst come first, but only at first: an item then keeps its place, whatever
// becomes of it. One that runs into trouble later is added at the end, as long as the list has few that are in trouble.
function steady(key, items, {name, trouble, matches, limit, noun}) {
	if (!lists.has(key)) lists.set(key, {names: new Set(), expanded: false});
	const list = lists.get(key), byName = new Map(items.map(item => [name(item), item]));
	const shown = [...list.names].filter(n => byName.has(n)).map(n => byName.get(n));
	const others = items.filter(item => !list.names.has(name(item)) && matches(item)).sort((a, b) => trouble(b) - trouble(a));
	let troubled = shown.filter(item => trouble(item) >= 1).length, hidden = 0;
	for (const item of others) {
		if (list.expanded || shown.length < limit || trouble(item) >= 1 && troubled < limit) {
			shown.push(item);
			troubled += trouble(item) >= 1;
		} else hidden++;
	}
	list.names = new Set(shown.map(name));
	const onclick = () => { list.expanded = true; render(); };
	return [shown, hidden > 0 && h("button", {key: "more", onclick}, `Show ${count(hidden, "more " + noun)}`)];
}

// From 1 up it is a fault. A drain is deliberate, and comes after any.
function upstreamTrouble(u) {
	const failures = sum(u.recent.failures);
	return FAULTS.includes(u.state) ? 4 - FAULTS.indexOf(u.state) : failures ? 2 - 1 / failures : u.state === "healthy" ? 0 : 0.5;
}

function poolTrouble(pool) {
	return 64 * (!pool.ready || pool.failing) + 32 * (sum(pool.results.recent.failed) > 0) + 16 * (pool.failing_open || pool.overloaded) +
		Math.max(0, ...new Set(upstreamsOf(pool).map(upstreamTrouble)));
}

function why(u) {
	const text = u.reason ? h("span", u.state, u.reason) : h("span", "faint", u.last_error ? `${ago(u.last_error_at)}: ${u.last_error}` : "");
	const history = (u.changes ?? []).toReversed().map(c => h("div", {class: "faint", key: c.at + c.state}, `${ago(c.at)}: ${words(c.state)}${c.reason ? ", " + c.reason : ""}`));
	return h("div", "why", text, history.length > 0 && h("details", {}, h("summary", "faint", "history"), ...history));
}

function upstreamRow(u) {
	const r = u.recent, trend = (values, className, label) => h("td", "trend", h("div", {}, chart(values, className), label));
	const load = u.in_flight + (u.max_requests ? " / " + u.max_requests : "") + (u.limit ? ` (limit ${u.limit})` : "");
	return h("tr", {key: u.address}, h("td", "address", u.address), h("td", {}, badge(u.state, words(u.state))), h("td", "reason", why(u)),
		h("td", {"data-label": "since"}, moment(u.since), h("span", "faint", " " + duration(now - Date.parse(u.since)))),
		h("td", {"data-label": "in flight"}, load), h("td", {"data-label": "streams"}, u.streams),
		trend(perSecond(r.attempts), "calm", rate(r.attempts)), trend(perSecond(r.failures), "bad", brief(sum(r.failures))),
		trend(padded(r.latency_us), "warn", mean(r.latency_us, r.responses)));
}

function backendRows(pool, b, filter) {
	const [rows, more] = steady(JSON.stringify([pool.name, b.name]), b.upstreams, {
		name: u => u.address, trouble: upstreamTrouble, limit: FIRST_ROWS, noun: "upstream",
		matches: u => filter.pool(pool) || filter.backend(b) || filter.upstream(u),
	});
	const wide = (tag, key, ...children) => h("tr", {key, class: "wide"}, h(tag, {colspan: 9}, ...children));
	const state = b.drained ? "drained" : b.state;
	return h("tbody", {key: b.name},
		wide("th", "heading", h("b", {}, b.name), " ", badge(state, state), " ", h("span", "faint", joined(`priority ${b.priority}`, `weight ${b.weight}`, b.reason))),
		...rows.map(upstreamRow), more && wide("td", "more", more));
}

function switchText({backend, state, share}) {
	return state === "switching" ? `switching to ${backend}: ${Math.round(100 * share)}%` : state === "switched" ? `switched to ${backend}` : `rolled back from ${backend}`;
}

function poolCard(pool, filter) {
	const all = upstreamsOf(pool), r = pool.results.recent, failed = sum(r.failed), s = pool.switch;
	const ended = r.served.map((n, i) => n + r.rescued[i] + r.failed[i] + r.left[i]);
	const panel = (label, caption, values, className) => h("div", {}, h("b", {}, label), h("span", "faint", " " + caption), chart(values, className));
	const result = (name, className) => panel(brief(sum(r[name])), name, perSecond(r[name]), className);
	const failsNow = sum(r.failed.slice(-3)) > 0;
	const [className, state] = !pool.ready ? ["bad", "cannot serve"] : pool.failing ? ["bad", "failing"] : failsNow ? ["bad", "failing some requests"] : ["healthy", "serving"];
	const headings = ["Upstream", "State", "Why", "Since", "In flight", "Streams", "Attempts", "Failures", "Latency"];
	return h("section", {key: pool.name},
		h("div", "title", h("h2", {}, pool.name), badge(className, state),
			pool.failing_open && badge("warn", "failing open"), pool.overloaded && badge("warn", "overloaded"),
			pool.held > 0 && badge("warn", count(pool.held, "request") + " waiting" + (pool.queue.length ? `, ${pool.queue.length.toLocaleString()} for a place (${round(pool.queue.wait_ms / 1000)} s)` : "")),
			s && h("span", {class: "badge " + (s.state === "rolled_back" ? "warn" : "calm")}, switchText(s))),
		h("div", "faint sites", pool.sites.map(siteText).join(", ")),
		h("div", "charts", result("served", "healthy"), result("rescued", "calm"), result("failed", "bad"), result("left", "faint"),
			panel(mean(r.wait_us, ended), "wait", padded(r.wait_us), "warn")),
		h("div", "faint", joined("Requests in the last 5 minutes", failed > 0 && "“caddy resilient-proxy failures” lists those that failed",
			pool.results.rescued > 0 && "rescued in all: " + counts(pool.results.rescued_by), counts(pool.retries_denied) && "not retried: " + counts(pool.retries_denied))),
		s?.reason && h("div", "faint", `Switch of ${ago(s.since)}: ${s.reason}`),
		all.length > FIRST_ROWS && h("div", "cells", ...all.map(u => h("i", {class: u.state, title: `${u.address}: ${words(u.state)}`}))),
		h("table", {}, h("thead", {}, h("tr", {}, ...headings.map(text => h("th", {}, text)))), ...pool.backends.map(b => backendRows(pool, b, filter))));
}

function newFilter(text) {
	const wanted = words(text.trim().toLowerCase()), has = (...texts) => texts.some(t => words(t ?? "").toLowerCase().includes(wanted));
	const isState = state => words(state).startsWith(wanted); // "healthy" is not to find "unhealthy"
	return {
		pool: pool => has(pool.name, ...pool.sites.map(siteText)),
		backend: b => has(b.name) || !WORST_FIRST.some(state => words(state) === wanted) && (has(b.reason) || isState(b.state)),
		upstream: u => has(u.address, u.reason) || isState(u.state),
	};
}

function render() {
	const worst = new Map(); // an address counts once, however many pools have it
	for (const u of pools.flatMap(upstreamsOf)) worst.set(u.address, Math.min(worst.get(u.address) ?? Infinity, WORST_FIRST.indexOf(u.state)));
	const ranks = [...worst.values()], failingPools = pools.filter(pool => sum(pool.results.recent.failed) > 0).length;
	patch($("summary"), h("span", "faint", count(pools.length, "pool")), failingPools > 0 && badge("bad", `${failingPools.toLocaleString()} with failed requests`),
		...WORST_FIRST.map((state, rank) => ranks.includes(rank) && badge(state, `${ranks.filter(r => r === rank).length.toLocaleString()} ${words(state)}`)));
	const faults = ranks.filter(rank => rank < FAULTS.length).length;
	document.title = (faults ? `(${faults}) ` : "") + "resilient_proxy";

	const filter = newFilter($("filter").value);
	const [shown, more] = steady("pools", pools, {
		name: pool => pool.name, trouble: pool => pool.trouble, limit: FIRST_POOLS, noun: "pool",
		matches: pool => filter.pool(pool) || pool.backends.some(b => filter.backend(b) || b.upstreams.some(filter.upstream)),
	});
	patch($("pools"), ...shown.map(pool => poolCard(pool, filter)), more,
		!shown.length && h("section", "faint", pools.length ? "Nothing matches the filter." : "The running config has no resilient_proxy handler."));
}

// Caddy serves the page under /resilient_proxy/. The page command serves it at the root, and answers 502 when Caddy does not.
function whyStale(error) {
	if (error.status) return error.status === 502 ? "Caddy does not answer." : `Caddy answers with status ${error.status}.`;
	if (error.name !== "TypeError") return "Caddy is slow to answer.";
	return location.pathname === "/" ? "The page command has ended. Run it again." : "Caddy does not answer.";
}

async function poll() {
	let cause;
	try {
		const response = await fetch("pools", {signal: AbortSignal.timeout(10000)});
		if (!response.ok) throw {status: response.status};
		pools = (await response.json()).map(pool => ({...pool, trouble: poolTrouble(pool)}));
		[loadedAt, now] = [Date.now(), Date.parse(pools[0]?.now)];
	} catch (error) {
		cause = whyStale(error);
	}
	setTimeout(poll, POLL_MS);
	$("stale").hidden = !cause;
	document.body.classList.toggle("stale", !!cause);
	patch($("cause"), cause);
	patch($("age"), cause && loadedAt && `What you see is ${duration(Date.now() - loadedAt)} old.`);
	if (!cause) render();
}

$("filter").oninput = $("sort").onclick = () => {
	lists = new Map();
	render();
};
poll();
