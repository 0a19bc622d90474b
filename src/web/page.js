// Draws the status page. Whatever comes from jobs is set as text, never as markup.
"use strict";

const REFRESH = 2000;
const token = new URLSearchParams(location.search).get("token");
const $ = id => document.getElementById(id);
const ms = time => Date.parse(time);

// What is shown is kept after the `#`, so that a link or a reload shows the same.
const saved = new URLSearchParams(location.hash.slice(1));
const view = {
  span: Number(saved.get("span")) || 3600,
  until: Number(saved.get("until")) || null,
  filter: saved.get("filter") || "",
  skip: Number(saved.get("skip")) || 0,
  run: saved.get("run"),
};
let data = null;

function length(millis) {
  const seconds = Math.max(0, Math.round(millis / 1000));
  const pair = (large, unit, small, smaller) => {
    const rest = Math.floor(seconds % large / small);
    return Math.floor(seconds / large) + unit + (rest ? rest + smaller : "");
  };
  if (seconds < 60) return seconds + "s";
  return seconds < 3600 ? pair(60, "m", 1, "s") : seconds < 86400 ? pair(3600, "h", 60, "m") : pair(86400, "d", 3600, "h");
}

const format = options => new Intl.DateTimeFormat(undefined, options).format;
const toSecond = format({ hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
const toMinute = format({ hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const toDay = format({ month: "short", day: "numeric" });
const toDate = format({ weekday: "short", month: "short", day: "numeric", timeZoneName: "short" });

// Text that only grows is appended to. Replacing it would drop a selection in it, and make a screen reader repeat it.
function say(element, text) {
  const old = element.textContent;
  if (old === text) return;
  if (old && text.startsWith(old)) element.lastChild.appendData(text.slice(old.length));
  else element.textContent = text;
}

// Makes a parent's children match `items`. Elements are kept by key, so a refresh loses no click and no focus.
function sync(parent, items, tag, draw) {
  const old = new Map([...parent.children].map(child => [child.dataset.key, child]));
  const wanted = new Map(items.map(item => [String(item.key), item]));
  old.forEach((child, key) => wanted.has(key) || child.remove());
  let place = parent.firstElementChild;
  wanted.forEach((item, key) => {
    const child = old.get(key) || document.createElement(tag);
    child.dataset.key = key;
    if (child === place) place = place.nextElementSibling;
    else parent.insertBefore(child, place);
    draw(child, item);
  });
}

function add(parent, tag, className) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

// Where an instant lies in the view, in percent.
const across = time => (time - ms(data.from)) / (ms(data.until) - ms(data.from)) * 100;

const outcomeOf = exit => exit.oom_killed ? "out of memory" : exit.replaced ? "replaced" : exit.outcome.replace("_", " ");

// What one job's track shows: runs as bars, and below them the skips and waits, each with the holder that caused it.
function marksOf(job) {
  const marks = [], now = ms(data.now);
  // A run can have several attempts and waits, so an event is paired with its neighbours in the same run.
  const beside = (event, step) => {
    const own = job.events.filter(other => other.run === event.run);
    return own[own.indexOf(event) + step];
  };
  const running = new Map(job.running.map(run => [run.run, ms(run.since)]));
  const on = host => host && host !== data.host ? ` on ${host}` : "";
  for (const event of job.events) {
    const { run, holder } = event, time = ms(event.time);
    const mark = (kind, from, to, text, more) => marks.push({ key: run + kind + from, run, kind, from, to, text: text + on(event.host), ...more });
    if (event.event === "exit") {
      const text = `${outcomeOf(event)} after ${length(event.duration_ms)}`;
      const start = event.outcome === "lost" && beside(event, -1)?.event === "start" && beside(event, -1);
      mark(event.outcome === "success" ? "success" : "failed", start ? ms(start.time) : time - event.duration_ms, time, text);
      if (running.get(run) <= time) running.delete(run);
    } else if (event.event === "skip") {
      const isCalm = ["paused", "claimed", "superseded"].includes(event.reason) || event.stopped || event.upstream?.paused;
      const tone = isCalm ? " calm" : event.reason === "lock_error" ? " broken" : "";
      mark("skip" + tone, time, time, `skipped: ${event.reason.replace("_", " ")}`, { holder });
    } else if (event.event === "missed") {
      mark("missed", ms(event.first), ms(event.last), `${event.count} missed${event.uncertain ? ", which may have run" : ""}`);
    } else if (event.event === "queue") {
      const end = beside(event, 1), to = end ? ms(end.time) : job.queued ? now : time;
      const reason = !end && job.waiting.find(other => other.run === run)?.reason;
      mark("wait", time, to, `waited ${length(to - time)}${reason ? "; " + reason : ""}`, { holder });
    } else if (event.waited_ms >= 1000 && event.attempt === 1 && beside(event, -1)?.event !== "queue") {
      mark("wait", time - event.waited_ms, time, `waited ${length(event.waited_ms)}`);
    }
  }
  for (const { run, host } of job.running.filter(({ run }) => running.has(run))) {
    marks.push({ key: run, run, kind: "running", from: running.get(run), to: now, text: "running" + on(host) });
  }
  const step = (ms(data.until) - ms(data.from)) / data.parts;
  for (const { part, class: kind, count } of job.density) {
    const from = ms(data.from) + part * step, text = `${count} ${kind === "success" ? "succeeded" : kind}; click to zoom in`;
    marks.push({ key: kind + part, kind: "many " + kind, from, to: from + step, text });
  }
  return marks.filter(mark => across(mark.to) >= 0 && across(mark.from) <= 100).sort((a, b) => a.from - b.from);
}

function drawMark(button, mark, job) {
  const left = Math.max(0, across(mark.from));
  button.className = "mark " + mark.kind + (mark.run && mark.run === view.run ? " chosen" : "");
  button.style.left = left + "%";
  if (!mark.kind.startsWith("skip")) button.style.width = Math.min(100, across(mark.to)) - left + "%";
  button.title = button.ariaLabel = `${job.job}, ${toDay(mark.from)} ${toSecond(mark.from)}: ${mark.text}`;
  button.mark = mark;
}

function lossOf({ skips, latest, missed }) {
  if (skips && latest.reason === "lock_error") return "lock error";
  if (skips > 1) return `${skips} ${missed ? "slots lost" : "skips"} in a row`;
  return skips ? "last slot lost" : "often skipped";
}

// A job's state in a few words, and whether it is bad, busy or neither.
function noteOf(job) {
  const now = ms(data.now), last = job.last_exit, words = [];
  const [run] = job.running;
  if (run) words.push(`running ${length(now - ms(run.since))}${run.host ? " on " + run.host : ""}`);
  else if (last) words.push(`${outcomeOf(last)} ${length(now - ms(last.time))} ago`);
  if (job.queued > 1) words.push(`${job.queued} queued`);
  if (job.waiting.length) words.push(job.waiting[0].reason);
  if (job.blocked) words.push(lossOf(job.blocked));
  if (job.pause) words.push(job.pause.by ? job.pause_text : "paused");
  else if (job.state === "disabled") words.push("disabled");
  else if (job.next) words.push(`next in ${length(ms(job.next) - now)}`);
  const tone = job.in_trouble ? "bad" : job.running.length ? "busy" : "";
  return { text: words.join(" · ") || "not run yet", tone };
}

function drawRow(row, job) {
  if (!row.className) {
    row.className = "row";
    const about = add(row, "div", "about");
    row.parts = [add(about, "span", "name"), add(about, "span", "schedule"), add(about, "div", "note"), add(row, "div", "track")];
  }
  const [name, schedule, note, track] = row.parts, { text, tone } = noteOf(job);
  say(name, job.job);
  say(schedule, job.removed ? "no longer in the table" : job.schedule_text || "manual");
  say(note, text);
  note.title = text;
  name.title = job.description || "";
  schedule.title = job.timezone;
  note.className = "note " + tone;
  sync(track, marksOf(job), "button", (button, mark) => drawMark(button, mark, job));
}

// The ticks of the time axis: round local times, as many as there is room to label.
function ticks() {
  const steps = [1, 5, 15, 30, 60, 300, 600, 900, 1800, 3600, 10800, 21600, 43200, 86400, 172800, 432000, 1296000, 5184000];
  const step = steps.find(step => step / view.span * $("axis").clientWidth >= 72) || steps.at(-1);
  const found = [], day = new Date(ms(data.from));
  day.setHours(0, 0, 0, 0);
  while (day <= ms(data.until)) {
    const start = day.getTime();
    day.setDate(day.getDate() + Math.ceil(step / 86400));
    for (let second = 0; second < 86400; second += step) {
      const time = new Date(start).setSeconds(second);
      const name = second === 0 ? toDay : step < 60 ? toSecond : toMinute;
      if (across(time) > 4 && across(time) < 96) found.push({ key: time, text: name(time) });
    }
  }
  return found;
}

const barsOf = run => [...document.querySelectorAll(".mark:not(.wait, .skip)")].filter(bar => run && bar.mark.run === run);

// The grid, and a line from each skip or wait to the run that held the lock.
function drawLinks(times) {
  const chart = $("chart").getBoundingClientRect(), axis = $("axis").getBoundingClientRect();
  const x = time => axis.left - chart.left + across(time) / 100 * axis.width;
  const lines = times.map(({ key }) => ({ key, kind: "grid", x: x(key), top: 0, height: chart.height }));
  const marks = [...document.querySelectorAll(".mark")];
  const bars = new Map(marks.filter(bar => bar.matches(".success, .failed, .running")).map(bar => [bar.mark.run, bar]));
  for (const element of marks) {
    const { key, holder, from } = element.mark, bar = holder?.run && bars.get(holder.run);
    if (!bar || across(from) < 0) continue;
    const [a, b] = [element, bar].map(end => end.getBoundingClientRect()).map(box => box.top + box.height / 2 - chart.top);
    const kind = bar.parentElement === element.parentElement ? "" : "far";
    lines.push({ key, kind, x: x(from), top: Math.min(a, b), height: Math.abs(a - b) });
  }
  sync($("links"), lines, "div", (line, { kind, x, top, height }) => {
    line.className = kind;
    Object.assign(line.style, { left: x + "px", top: top + "px", height: height + "px" });
  });
}

function draw() {
  const times = ticks(), troubled = data.in_trouble;
  const shown = data.total > data.jobs.length ? `${view.skip + 1}–${view.skip + data.jobs.length} of ` : "";
  const jobs = `${shown}${data.total} ${data.total === 1 ? "job" : "jobs"}`;
  document.title = `${troubled ? `(${troubled}) ` : ""}solocron on ${data.host}`;
  say($("host"), "on " + data.host);
  say($("summary"), `${jobs}${troubled ? ` · ${troubled} in trouble` : ""} · up since ${toDay(ms(data.since))} ${toMinute(ms(data.since))}`);
  say($("day"), toDate(ms(data.until)));
  say($("empty"), view.filter ? "No job has that in its name." : "The table has no jobs.");
  $("empty").hidden = data.total > 0;
  $("pages").hidden = data.total <= data.rows;
  $("previous").disabled = view.skip === 0;
  $("next").disabled = view.skip + data.rows >= data.total;
  $("later").disabled = $("live").ariaPressed = !view.until;
  for (const button of $("spans").children) button.ariaPressed = Number(button.dataset.span) === view.span;
  sync($("axis"), times, "span", (label, { key, text }) => {
    say(label, text);
    label.style.left = across(key) + "%";
  });
  sync($("rows"), data.jobs.map(job => ({ key: job.job, ...job })), "div", drawRow);
  drawLinks(times);
}

function drawRun({ job, run, host, answer, holder, output }) {
  const pre = $("output"), atEnd = pre.scrollTop + pre.clientHeight >= pre.scrollHeight - 4;
  const gap = output?.omitted_bytes ? `\n[${output.omitted_bytes.toLocaleString()} bytes left out]\n` : "";
  const printed = answer.events.some(event => event.output_bytes > 0);
  const absent = host ? `Any output is on ${host}. \`store_output\` keeps it in the store when a run ends.`
    : printed ? "Its output is not kept." : "It has printed nothing.";
  const text = output ? output.head + gap + output.tail : absent;
  say($("title"), `${job} · run ${run}`);
  say($("story"), answer.explanation.join(" "));
  // Removes the terminal's escape sequences for colours and cursor movement.
  say(pre, text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, ""));
  pre.hidden = !answer.events.some(event => event.event === "start");
  if (atEnd) pre.scrollTop = pre.scrollHeight;
  $("holder").hidden = !holder;
  $("holder").onclick = () => change({ run: holder });
  barsOf(holder).forEach(bar => bar.classList.add("culprit"));
}

async function get(path, query) {
  const given = Object.entries(query).filter(([, value]) => value);
  const options = { headers: { Authorization: "Bearer " + token }, signal: AbortSignal.timeout(30000) };
  const response = await fetch(`${path}?${new URLSearchParams(given)}`, options);
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}

let timer, latest = 0;
async function refresh() {
  const turn = ++latest, { run, ...timeline } = view;
  clearTimeout(timer);
  let errors;
  try {
    const details = run && get("api/run", { id: run }).catch(error => error);
    const [fresh, opened] = await Promise.all([get("api/timeline", timeline), details]);
    if (turn !== latest) return;
    if (view.skip && view.skip >= fresh.total) return change({ skip: 0 });
    data = fresh;
    draw();
    $("panel").hidden = !run;
    document.body.className = run ? "open" : "";
    if (opened instanceof Error) drawRun({ job: "?", run, answer: { explanation: [opened.message], events: [] } });
    else if (opened) drawRun(opened);
    errors = data.errors;
  } catch (error) {
    if (turn !== latest) return;
    document.body.classList.add("stale");
    errors = [`The daemon does not answer${data ? `, so this is as of ${toSecond(ms(data.now))}` : ""}: ${error.message}`];
  }
  sync($("errors"), errors.map(key => ({ key })), "p", (line, { key }) => say(line, key));
  // A hidden tab sends no requests, so that it does not wake the daemon.
  if (!document.hidden) timer = setTimeout(refresh, view.span > 21600 && !run ? 5 * REFRESH : REFRESH);
}

function change(changes) {
  Object.assign(view, changes);
  if (data && view.until * 1000 >= ms(data.now)) view.until = null;
  history.replaceState(null, "", "#" + new URLSearchParams(Object.entries(view).filter(([, value]) => value)));
  return refresh();
}

const pan = halves => change({ until: Math.round(ms(data.until) / 1000 + halves * view.span / 2) });
$("earlier").onclick = () => pan(-1);
$("later").onclick = () => pan(1);
$("live").onclick = () => change({ until: null });
$("spans").onclick = ({ target }) => target.dataset.span && change({ span: Number(target.dataset.span) });
$("previous").onclick = () => change({ skip: Math.max(0, view.skip - data.rows) });
$("next").onclick = () => change({ skip: view.skip + data.rows });
$("filter").value = view.filter;
$("filter").oninput = () => change({ filter: $("filter").value, skip: 0 });
$("close").onclick = () => change({ run: null });
$("rows").onclick = ({ target: { mark } }) => {
  if (mark?.run) return change({ run: mark.run }).then(() => $("panel").focus());
  if (!mark) return;
  const span = Math.max(10, Math.round(view.span / 20));
  change({ span, until: Math.round((mark.from + mark.to) / 2000 + span / 2) });
};
// Not `onkeydown`: a handler of that kind cancels the key whenever it returns false.
document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && view.run) change({ run: null });
});
document.onvisibilitychange = () => document.hidden || refresh();
window.onresize = () => data && draw();
refresh();
