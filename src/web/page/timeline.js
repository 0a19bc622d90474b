// Draws the timeline: the axis, a row for each job, and the lines from skips and waits to the runs that caused them.

// The steps between ticks, in seconds, and the pixels that a label needs.
const TICK_STEPS = [1, 5, 15, 30, 60, 300, 600, 900, 1800, 3600, 10800, 21600, 43200, 86400, 172800, 432000, 1296000, 5184000];
const TICK_WIDTH = 72, LABEL_WIDTH = 84;

// Where an instant lies in the period, in percent.
const across = time => (time - data.period.from) / (data.period.until - data.period.from) * 100;
const isInPeriod = mark => across(mark.to) >= 0 && across(mark.from) <= 100;
const clamped = percent => Math.max(0, Math.min(100, percent));

function lossOf({ skips, latest, missed }) {
  if (skips && latest.reason === "lock_error") return "lock error";
  if (skips > 1) return `${skips} ${missed ? "slots lost" : "skips"} in a row`;
  return skips ? "last slot lost" : "often skipped";
}

// A job's state in a few words.
function noteOf(job) {
  const now = ms(data.now), last = job.last_exit, [run] = job.running, words = [];
  if (job.blocked) words.push(lossOf(job.blocked));
  if (run) words.push(`running ${toAge(now - ms(run.since))}${onHost(run.host ?? data.host, job)}`);
  if (job.started_by_cron) words.push(`running ${toAge(now - ms(job.started_by_cron.since))}, started by cron`);
  if (job.is_slow) words.push("longer than its warn_after");
  if (last && (!run || (job.in_trouble && last.outcome !== "success"))) {
    const status = last.outcome !== "failure" ? "" : "code" in last ? ` (exit ${last.code})` : ` (signal ${last.signal})`;
    words.push(`${outcomeOf(last)}${status} ${toAge(now - ms(last.time))} ago${onHost(last.host, job)}`);
  }
  if (job.queued > 1) words.push(`${job.queued} queued`);
  if (job.waiting.length) words.push(job.waiting[0].reason);
  if (job.pause) words.push(job.pause.by ? job.pause_text : "paused");
  else if (job.state === "disabled") words.push("disabled");
  else if (job.next) words.push(`next in ${toAge(ms(job.next) - now)}`);
  return words.join(" · ") || "not run yet";
}

const scheduleOf = job => job.removed ? "no longer in the table" : job.schedule_text ?? "manual";

// The open run is drawn even where its neighbours are only counted.
function marksInRow(job) {
  const marks = marksOf(job, job), keys = new Set(marks.map(mark => mark.key));
  const chosen = opened?.job === job.job ? marksOfOpened().filter(mark => !keys.has(mark.key)) : [];
  return [...marks, ...chosen].filter(isInPeriod).sort((a, b) => a.from - b.from);
}

// The numbers of missed slots, above their marks. Those that are too close for a label each are added up.
function drawMissed(parent, marks, width) {
  const labels = [];
  for (const mark of marks.filter(mark => mark.kind === "missed")) {
    const middle = (clamped(across(mark.from)) + clamped(across(mark.to))) / 200 * width;
    const x = Math.max(LABEL_WIDTH / 2, Math.min(width - LABEL_WIDTH / 2, middle));
    if (labels.length && x - labels.at(-1).x < LABEL_WIDTH) labels.at(-1).count += mark.count;
    else labels.push({ key: mark.key, x, count: mark.count });
  }
  sync(parent, labels, "span", (label, { x, count }) => {
    say(label, `${count.toLocaleString()} missed`);
    label.style.left = x + "px";
  });
}

function drawRow(row, job, width) {
  if (!row.firstChild) row.append($("row-template").content.cloneNode(true));
  const part = name => row.querySelector("." + name), marks = marksInRow(job);
  row.className = job.in_trouble ? "row trouble" : "row";
  say(part("name"), job.job);
  part("name").href = linkTo({ ...viewOfJob(job.job), ...NO_RUN });
  say(part("schedule"), scheduleOf(job));
  part("schedule").title = job.timezone;
  // A schedule in another zone would seem to disagree with the axis.
  const hasTimes = job.schedule.some(schedule => !["@always", "@reboot"].includes(schedule));
  say(part("zone"), hasTimes && job.is_in_other_zone ? job.timezone : "");
  say(part("description"), job.description ?? "");
  part("description").title = job.description ?? "";
  say(part("note"), noteOf(job));
  part("note").className = "note " + (job.in_trouble ? "bad" : job.state === "running" ? "busy" : "");
  drawMissed(part("labels"), marks, width);
  drawTrack(part("marks"), marks, job.job, (button, mark) => {
    const left = clamped(across(mark.from)), length = clamped(across(mark.to)) - left;
    button.style.left = left + "%";
    if (mark.kind !== "skip") button.style.width = length + "%";
    const fitsHost = job.has_store && mark.attempt && length / 100 * width > 7 * mark.host.length + 8;
    if (fitsHost || button.firstChild) say(button, fitsHost ? mark.host : "");
  });
}

// Round times, as many as there is room to label.
function ticksOf(width) {
  const step = TICK_STEPS.find(step => step / view.span * width >= TICK_WIDTH) ?? TICK_STEPS.at(-1);
  const times = roundTimes(data.period.from, data.period.until, step * 1000);
  const hasRoom = time => Math.min(across(time), 100 - across(time)) / 100 * width > 22;
  return times.filter(hasRoom).map(time => {
    const format = toSecond(time) === "00:00:00" ? toDay : step < 60 ? toSecond : toMinute;
    return { key: time, time, text: format(time) };
  });
}

// The grid, and a line from each skip or wait to the run that held the lock.
function drawLines(ticks) {
  const chart = $("chart").getBoundingClientRect(), axis = $("axis").getBoundingClientRect();
  const x = time => axis.left - chart.left + across(time) / 100 * axis.width;
  const y = button => {
    const box = button.getBoundingClientRect();
    return box.top + box.height / 2 - chart.top;
  };
  const lines = ticks.map(({ key, time }) => ({ key, kind: "grid", x: x(time), top: 0, height: chart.height }));
  const buttons = [...$("rows").querySelectorAll(".mark")];
  const bars = new Map(buttons.filter(bar => bar.mark.attempt).map(bar => [bar.mark.run, bar]));
  for (const button of buttons) {
    const { key, holder, from } = button.mark, bar = bars.get(holder);
    if (!bar || across(from) < 0) continue;
    const kind = bar.parentElement === button.parentElement ? "" : "far";
    lines.push({ key, kind, x: x(from), top: Math.min(y(button), y(bar)), height: Math.abs(y(button) - y(bar)) });
  }
  sync($("links"), lines, "div", (line, { kind, x, top, height }) => {
    line.className = kind;
    Object.assign(line.style, { left: x + "px", top: top + "px", height: height + "px" });
  });
}

function describeEmptyList() {
  if (view.job) return `The table has no job named ${view.job}.`;
  if (data.total > 0) return view.filter ? "None of these jobs is in trouble." : "No job is in trouble.";
  return view.filter ? "No job has that in its name or description." : "The table has no jobs.";
}

function drawTimeline() {
  const width = $("axis").clientWidth, ticks = ticksOf(width);
  const { from, until } = data.period;
  const days = toDay(from) === toDay(until) ? toDay(until) : `${toDay(from)} – ${toDay(until)}`;
  say($("day"), `${days}, ${toZone(until)}`);
  sync($("axis"), ticks, "span", (label, { time, text }) => {
    say(label, text);
    label.style.left = across(time) + "%";
  });
  sync($("rows"), data.jobs.map(job => ({ key: job.job, job })), "div", (row, { job }) => drawRow(row, job, width));
  say($("empty"), describeEmptyList());
  $("empty").hidden = data.jobs.length > 0;
  drawLines(ticks);
}
