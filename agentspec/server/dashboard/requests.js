
// The lists of requests and of conversations.

const PATH_COLOURS = { read: "weak", skipped: "weak", accepted: "good", replaced: "tool", enhanced: "tool", strong: "strong" };

const hasFailed = ({ status }) => Boolean(status) && status !== 200 && status !== 499;

function nameOf({ entry, agent, model, url_path }) {
  const name = entry ?? agent;
  return [name ?? model ?? url_path ?? "(no model named)", name && model && model !== name && make("span.dim", ` ${model}`)];
}

function resultOf(request) {
  let path = chip(request.path, PATH_COLOURS[request.path]);
  if (request.status === 499) path = chip("abandoned");
  if (hasFailed(request)) path = chip(`failed ${request.status}`, "bad");
  return make(
    "span.chips",
    path,
    request.ahead && chip(`ran ahead, ${request.ahead}`, "weak"),
    request.rejected && chip("draft rejected", "bad"),
    request.troubled && !hasFailed(request) && chip("a call failed", "tool"),
    request.missed && chip("cache miss", "tool"),
  );
}

function requestTable(requests) {
  const row = (request) => [
    link(addressOf("request", { id: request.id }), moment(request.began)),
    make("span", nameOf(request)),
    resultOf(request),
    dotted([request.cause ?? request.reason, request.tools]),
    duration(request.seconds),
    change(request.saved_seconds, duration),
    request.spent && dollars(request.spent),
  ];
  const element = table(["When", "Model", "Result", "Details", "Took", "Saved", "Spent"], requests.map(row));
  element.classList.add("requests");
  return element;
}

function requestsView(found) {
  const none = note("No request in this period matches.");
  return card(plural(found.count, "request"), stillReading(found), found.count ? requestTable(found.rows) : none, pager(found));
}

function conversationsView(found) {
  const row = (one) => [
    link(addressOf("conversation", { id: one.conversation }), moment(one.began)),
    make("span", one.name, make("span.dim", ` ${one.conversation}`)),
    make("span.chips", count(one.requests), one.failed && chip(`${one.failed} failed`, "bad"), one.rejected && chip(`${one.rejected} rejected`, "bad")),
    duration(one.ended - one.began),
    change(one.saved_seconds, duration),
    one.spent && dollars(one.spent),
  ];
  const headings = ["Began", "Conversation", "Requests", "Lasted", "Saved", "Spent"];
  const none = note("No conversation went on in this period.");
  return card(plural(found.count, "conversation"), stillReading(found), found.count ? table(headings, found.rows.map(row)) : none, pager(found));
}
