
// The views of figures. The proxy writes each figure, with the code that `agentspec report` uses.

const DECISION_COLOURS = { "go live": "good", "do not go live": "bad", wait: "plain" };

const withMinusSign = (figure) => figure.replace(/^-/, figure === "-" ? "–" : "−");

function headline({ name, title, figure, remark, tone, amounts, notes }) {
  const most = Math.max(...amounts.map((amount) => amount.value)) || 1;
  const bar = ({ label, text, value }) => [
    make("span.dim", label),
    make(".track", segment(label === "With agentspec" || name === "engine" ? tone : "plain", 0, value / most)),
    make("span.end", text),
  ];
  const element = make(
    "section.headline",
    make("h2", title),
    make(`span.figure${tone === "plain" ? "" : `.${tone}`}`, withMinusSign(figure)),
    remark && chip(remark, tone),
    amounts.length > 0 && make(".amounts", amounts.map(bar)),
    notes.map((text) => note(text)),
  );
  element.dataset.name = name;
  return element;
}

function figureTable({ name, title, headings, rows, total, notes, searched_as }) {
  const linked = ([first, ...rest]) => [link(addressOf("requests", { q: `${searched_as}:${first.trim().replace(/\s+/g, "_")}` }), first), ...rest];
  const element = card(
    title,
    rows.length > 0 && table(headings, searched_as ? rows.map(linked) : rows, total),
    notes.map((text) => note(text)),
  );
  element.dataset.name = name;
  return element;
}

function shadowCard({ entry, projections, decision, verdict, change }) {
  return make(
    "section.card.shadow",
    make("h2", `Shadow mode: ${entry} `, chip(decision, DECISION_COLOURS[decision])),
    make(
      ".columns",
      projections.map(headline),
      make("", make("p.verdict", verdict), note("The line to change, to go live:"), make("pre", change)),
    ),
    note("This is a projection, and no part of the savings above. The strong model still answers every turn."),
  );
}

function emptyPage() {
  // init replaces no file, and the proxy that serves this page has a config already.
  const file = `shadow-${new Date().toTimeString().slice(0, 8).replaceAll(":", "")}.toml`;
  const base = location.origin + location.pathname.replace(/(\/v1)?\/dashboard\/*$/, "");
  return make(
    "section.card.narrow.empty",
    make("h2", "No requests in this period"),
    make("p", "Point an agent at this proxy. Its first turn shows here within a few seconds."),
    make("pre", `OPENAI_BASE_URL=${base}/v1\nANTHROPIC_BASE_URL=${base}`),
    make("p", "To see what a cheap model would save while the strong one still answers every turn, write a config for shadow mode. The command says what to run next."),
    make("pre.command", `agentspec init --client claude-code --provider anthropic --shadow --output ${file}`),
  );
}

function overviewView({ is_empty, headlines, shadows, rates, latest, tables }) {
  if (is_empty) return emptyPage();
  return [
    make(".columns.cards.large", headlines.map(headline)),
    shadows.map(shadowCard),
    rates.length > 0 && make(".columns.cards.small", rates.map(headline)),
    latest.length > 0 && card(["Latest requests ", link(addressOf("requests"), "See all")], requestTable(latest)),
    make(".columns.wide", tables.map(figureTable)),
    note(
      "Savings are estimates against the strong model alone, net of wasted drafts, reviews, probes and sampled checks. ",
      make("code", `agentspec report --days ${here().parameters.days}`), " prints the same figures.",
    ),
  ];
}

function speculationView({ tables, direct, legend }) {
  if (!tables.length && !direct) return card("Why turns were not faster", note("No turn has missed a speed-up in this period."));
  return [direct && card("Not under a review or cascade", make("p", direct)), tables.map(figureTable), legend && note(legend)];
}

function cachesView({ tables }) {
  if (tables.length) return tables.map(figureTable);
  return card("Prompt caches", note("No remote model has missed its prompt cache in this period, and no cache has been kept warm."));
}

function modelsView({ tables }) {
  return tables.length ? tables.map(figureTable) : card("Models", note("No model has answered in this period."));
}

function sideBySide({ draft, strong }) {
  const side = (title, text) => make("", make("h3", title), make("pre", text || "(nothing)"));
  return make(".columns.disagreement", side("The draft", draft), side("What the strong model did", strong));
}

function disagreementsView({ rows, is_scoped }) {
  const title = (one) => [`${one.policy} `, link(addressOf("request", { id: one.id }), moment(one.at))];
  return [
    rows.map((one) => card(title(one), sideBySide(one))),
    !rows.length && card("Disagreements", note(
      "None is stored for this period. They are kept for 7 days, by a review or cascade entry that has ",
      make("code", "keep_disagreements = 50"), " or the like.",
    )),
    is_scoped && note(
      "Drafts are users' content, so this page shows only those of requests that were sent with its own key. ",
      make("code", "agentspec report --disagreements"), " shows them all.",
    ),
  ];
}
