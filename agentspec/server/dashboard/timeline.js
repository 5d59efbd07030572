
// The timeline of a request, and of a conversation.

const BARS = {
  request: ["earlier request", "plain"], chat: ["model call", "strong"], answer: ["answer", "strong"], review: ["review", "strong"],
  draft: ["draft", "weak"], probe: ["probe", "weak"], ahead: ["run-ahead", "weak"], guess: ["early tool", "tool"],
  refresh: ["cache refresh", "good"], attempt: ["try", "strong"], backoff: ["wait before the next try", "plain"],
  queue: ["wait in the queue of", "plain"], prefill: ["prefill", "strong"], decode: ["decode", "strong"],
};
const PHASES = new Set(["attempt", "backoff", "queue", "prefill", "decode"]);
const OF_USE = new Set([undefined, "used", "accepted", "replaced", "unreviewed", "hit"]);
const LONGEST_PAUSE = 0.08; // as a share of the time in which something ran

// Returns where a time lies on the axis, from 0 to 1. Long pauses are drawn short, or the bars would be slivers.
function axisFor(spans) {
  const stretches = [];
  for (const { began, seconds } of [...spans].sort((one, other) => one.began - other.began)) {
    const last = stretches.at(-1);
    if (last && began <= last.to) last.to = Math.max(last.to, began + seconds);
    else stretches.push({ from: began, to: began + seconds });
  }
  const busy = stretches.reduce((total, { from, to }) => total + to - from, 0);
  let length = 0;
  let isShortened = false;
  stretches.forEach((stretch, number) => {
    const pause = number ? stretch.from - stretches[number - 1].to : 0;
    isShortened ||= pause > LONGEST_PAUSE * busy;
    stretch.offset = length + Math.min(pause, LONGEST_PAUSE * busy);
    length = stretch.offset + stretch.to - stretch.from;
  });
  const at = (time) => {
    const stretch = stretches.findLast(({ from }) => from <= time);
    return (stretch.offset + time - stretch.from) / (length || 1);
  };
  return { at, isShortened, seconds: stretches.at(-1).to - stretches[0].from };
}

function timelineRow(classes, label, details, colour, span, axis) {
  return make(
    `.bar.${classes}`,
    make("", label, details && make("small", details)),
    make(".track", segment(colour, axis.at(span.began), axis.at(span.began + span.seconds))),
    make("span.end", duration(span.seconds)),
  );
}

function barRow(bar, axis) {
  const [name, colour] = BARS[bar.kind] ?? [bar.kind, "plain"];
  const failure = bar.cause && `${bar.status}: ${bar.cause}`;
  const details = dotted([
    bar.check && "sampled check", bar.member && `member ${bar.member}`, failure || bar.outcome, bar.source && `by ${bar.source}`,
    bar.input_tokens && `${plural(bar.input_tokens, "token")} in, ${count(bar.cached_tokens ?? 0)} cached`,
    bar.output_tokens && `${count(bar.output_tokens)} out`, bar.steps && plural(bar.steps, "step"), bar.cost && dollars(bar.cost),
    bar.kind === "refresh" && bar.saved_cost > 0 && `saved ${dollars(bar.saved_cost)}`,
  ]);
  const drawn = failure ? "bad" : colour + (OF_USE.has(bar.outcome) ? "" : ".wasted");
  const label = [`${name} `, make("span.dim", bar.label)];
  return timelineRow(`${bar.kind}-bar${PHASES.has(bar.kind) ? ".phase" : ""}`, label, details, drawn, bar, axis);
}

function timelineOf(requests, headOf) {
  const axis = axisFor(requests.flatMap((request) => [request, ...request.bars]));
  const key = (classes, text) => make("span", make(`i.${classes}`), text);
  return make(
    ".timeline",
    requests.map((request) => [
      timelineRow("whole", ...headOf(request), hasFailed(request) ? "bad" : "plain", request, axis),
      request.bars.map((bar) => barRow(bar, axis)),
    ]),
    make(".bar", make("span"), make(".axis.dim", make("span", "0"), axis.isShortened && make("span", "pauses shortened"), make("span", duration(axis.seconds)))),
    make(
      ".legend.dim",
      key("weak", "draft, probe or run-ahead"), key("strong", "review or answer"), key("tool", "early tool"),
      key("good", "cache refresh"), key("plain", "request or wait"), key("bad", "failed"), key("plain.wasted", "wasted"),
    ),
  );
}

function savingsOf({ saved_seconds, saved_cost, spent }) {
  const saving = (amount, format) => amount && `${amount < 0 ? "lost" : "saved"} ${format(Math.abs(amount))}`;
  return [saving(saved_seconds, duration), saving(saved_cost, dollars), spent && `spent ${dollars(spent)}`];
}

function missOf({ cause, place, tokens, cost }) {
  return dotted([`Missed the prompt cache: ${cause}`, place && `first at ${place}`, plural(tokens, "token"), cost && dollars(cost)]);
}

function requestView({ timeline: request, disagreements }) {
  const facts = dotted([
    moment(request.began), request.client && `client ${request.client}`, request.reason, request.tools && `called ${request.tools}`,
    request.input_tokens && `${plural(request.input_tokens, "token")} in and ${count(request.output_tokens)} out reported to the client`,
    savingsOf(request), `id ${request.id}`,
  ]);
  return [
    card(
      [nameOf(request), " ", resultOf(request)],
      note(facts),
      hasFailed(request) && make("p.cause.bad", `Status ${request.status}. ${request.cause ?? ""}`),
      hasFailed(request) && note("The proxy's log has the whole message."),
      request.misses?.map((miss) => make("p.tool", missOf(miss))),
      timelineOf([request], () => ["request", request.url_path ?? request.label]),
      request.conversation && make("p", link(addressOf("conversation", { id: request.conversation }), "The whole conversation")),
    ),
    disagreements.map((one) => card("The disagreement", sideBySide(one))),
  ];
}

function conversationView(found) {
  const { sums } = found;
  const headOf = (request) => [
    [link(addressOf("request", { id: request.id }), moment(request.began)), " ", resultOf(request)],
    dotted([request.cause ?? request.reason, request.tools && `called ${request.tools}`, request.misses?.map(missOf), savingsOf(request)]),
  ];
  return card(
    [`${sums.name} `, make("span.dim", sums.conversation)],
    note(dotted([plural(sums.requests, "request"), `over ${duration(sums.ended - sums.began)}`, savingsOf(sums)])),
    stillReading(found),
    found.rows.length > 0 && timelineOf(found.rows, headOf),
    pager(found),
  );
}
