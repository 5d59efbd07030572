"""Is it saving, and should I go live? Each test looks at desktop width and at a phone's."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from playwright.sync_api import expect

from agentspec.config import load_config
from agentspec.telemetry.dollars import dollars
from tests.dashboard.conftest import assert_readable, figure, id_of, listed, open_tab
from tests.policies.conftest import calling, post, reject
from tests.policies.test_cascade import CAT
from tests.support.providers import Say
from tests.support.proxy import COMMAND, serving
from tests.telemetry.conftest import figures
from tests.telemetry.test_figures import STRONG, WEAK

REVIEW = {"kind": "review", "weak": "weak", "strong": "strong", "read_only": ["cat"], "governor": False, "sample": 0}
TABS = ("Overview", "Requests", "Conversations", "Why not faster", "Caches", "Disagreements", "Models and pools")


def rehearse(proxy, model, turns):
    """Send turns in shadow mode, each once the last has been checked, so that all are in the sample."""
    for turn in range(1, turns + 1):
        post(proxy, tools=CAT, model=model)
        figures(proxy, lambda data, turn=turn: sum(row["judged"] for row in data["drafts"]) >= turn)


def test_a_new_entry_does_not_blank_the_saving_so_far(start, models, screens):
    unpriced = {"kind": "openai", "model": "weak", "base_url": models.server.url}
    proxy = start(more={"unpriced": unpriced, "second": REVIEW | {"weak": "unpriced"}})
    models.weak = Say("")
    for _ in range(3):  # these time the strong model
        post(proxy)
    models.weak = calling(("cat", {"p": "a"}))
    for _ in range(5):
        post(proxy, tools=CAT)
    before = figures(proxy, lambda data: data["live"] and data["live"]["turns"] == 8)["live"]
    post(proxy, tools=CAT, model="second")
    after = figures(proxy, lambda data: data["live"]["turns"] == 9)["live"]
    assert (after["seconds"], after["cost"]) == (before["seconds"], before["cost"])
    for page in screens(proxy):
        expect(figure(page, "time").locator(".figure")).to_have_text(re.compile(r"\d m?s"))
        expect(figure(page, "money").locator(".figure")).to_contain_text(dollars(abs(before["cost"]["net"])))
        expect(figure(page, "time")).to_contain_text("second (1 turn) will count once its strong model has been timed")
        expect(figure(page, "money")).to_contain_text("second (1 turn) will count once it answers with a price")


def test_real_and_projected_savings_stand_apart_and_the_spend_is_the_reports(start, models, screens, printed, tmp_path):
    proxy = start(more={"trial": REVIEW | {"mode": "shadow", "sample": 1, "daily_budget": 100}})
    models.weak = models.strong = calling(("cat", {"p": "a"}))
    rehearse(proxy, "trial", 1)
    post(proxy, tools=CAT)
    post(proxy, model="strong")
    figures(proxy, lambda data: data["live"] and sum(row["calls"] for row in data["models"]) == 4)
    summaries = {one["policy"]: one for one in json.loads(printed(tmp_path, as_json=True))}
    real = summaries["agent"]["all"]["cost"]["saved"]
    spent = dollars(2 * WEAK + 2 * STRONG)
    assert f"{spent} was spent in all" in printed(tmp_path)
    for page in screens(proxy):
        money = figure(page, "money")
        expect(money.locator(".figure")).to_have_text(dollars(real))
        expect(money.locator(".amounts")).to_have_text(
            f"Strong alone{dollars(WEAK + 2 * STRONG + real)}With agentspec{spent}Of that, shadow checks{dollars(WEAK)}"
        )
        expect(money).to_contain_text(f"Both sums include {dollars(2 * STRONG)}")
        projected = page.locator(".shadow").locator('[data-name="projected-money"] .figure')
        expect(projected).to_have_text(f"{summaries['trial']['all']['cost']['value']:.0%}")
        expect(page.locator('[data-name="savings"]')).not_to_contain_text("trial")


def test_shadow_mode_gives_an_interval_a_verdict_and_a_line_that_works(models, screens, printed, tmp_path, start):
    shadow = REVIEW | {"mode": "shadow", "sample": 1, "optimize": "cost", "daily_budget": 100}
    proxy = start(more={"gpt-4.1": shadow})
    models.weak = models.strong = calling(("cat", {"p": "a"}))
    rehearse(proxy, "gpt-4.1", 20)
    (summary,) = json.loads(printed(tmp_path, as_json=True))
    cost = summary["all"]["cost"]
    for page in screens(proxy):
        card = page.locator(".shadow")
        expect(card).to_contain_text(
            f"From 20 sampled turns. The 95% interval is {cost['low']:.0%} to {cost['high']:.0%}."
        )
        expect(card.locator(".verdict")).to_contain_text("Go live: it surely saves money")
        expect(figure(page, "money").locator(".figure")).to_have_text("\N{EN DASH}")
        rest = '\nkind = "review"\nweak = "m"\nstrong = "n"\n[models.m]\nkind = "openai"\n[models.n]\nkind = "openai"'
        (tmp_path / "live.toml").write_text(card.locator("pre").inner_text() + rest)
        assert load_config(tmp_path / "live.toml").models["gpt-4.1"].mode == "live"


def test_the_empty_pages_command_works_beside_the_proxys_config(screens, tmp_path):
    with serving(tmp_path, '[models.m]\nkind = "openai"\nbase_url = "http://127.0.0.1:9"') as proxy:
        for page in screens(proxy):
            expect(page.locator(".empty")).to_contain_text(f"OPENAI_BASE_URL={proxy.url}/v1")
            command = shlex.split(page.locator(".command").inner_text())
            subprocess.run(command, cwd=tmp_path, env={"PATH": str(Path(COMMAND[0]).parent)}, check=True, timeout=60)
            assert load_config(tmp_path / command[-1]).models["steps"].mode == "shadow"
            (tmp_path / command[-1]).unlink()


def test_every_view_is_readable_and_keeps_users_text_as_text(start, models, screens):
    name = '<img src=x onerror="alert(1)">' + "w" * 30
    text = f"</pre><script>alert(2)</script>{name}"
    proxy = start(top={"default": "agent"}, strong_model=name, keep_disagreements=5)
    models.weak = calling((name, {"p": text}))
    models.judge = reject(text)
    reply = post(proxy, tools=[{"type": "function", "function": {"name": name}}], model=name * 3)
    listed(proxy, 1)
    for page in screens(proxy):
        for tab in TABS:
            open_tab(page, tab)
            if tab not in ("Conversations", "Caches"):
                expect(page.locator("main")).to_contain_text(name)
            assert_readable(page)
        page.goto(f"{proxy.url}/dashboard#request?id={id_of(reply)}")
        draft, strong = (page.locator(".disagreement pre").nth(side) for side in range(2))
        expect(draft).to_have_text(f"{name}({json.dumps({'p': text})})")
        expect(strong).to_have_text(text)
        assert (draft.bounding_box()["y"] == strong.bounding_box()["y"]) == (page.viewport_size["width"] > 375)
        assert page.locator("main img, main script").count() == 0


def test_why_turns_were_not_faster_and_what_the_governor_stopped(start, models, screens):
    proxy = start(governor=True, optimize="cost")
    models.weak = Say("")
    for _ in range(12):
        post(proxy)
    for page in screens(proxy, "speculation"):
        expect(page.locator('[data-name="stops"]')).to_contain_text("Drafting in 'agent': without tools")
        expect(page.locator('[data-name="stops"]')).to_contain_text(f"It lost ${WEAK:.4f} a try")
        expect(page.locator('[data-name="reasons"]')).to_contain_text(
            re.compile(r"draft empty\d+%The weak model wrote")
        )


def test_the_theme_follows_the_system_until_it_is_switched(start, look):
    page = look(start())
    colours = []
    for change in (lambda: None, lambda: page.emulate_media(color_scheme="dark"), page.locator("#theme").click):
        change()
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours[0] == colours[2] != colours[1]


def test_selected_text_is_left_alone_and_the_page_says_so(start, look):
    proxy = start()
    page = look(proxy)
    page.locator(".command").select_text()
    post(proxy)
    listed(proxy, 1)
    expect(page.locator("#state")).to_have_text("Paused while text is selected")
    assert page.evaluate("getSelection().toString()").startswith("agentspec init")
    page.locator("h1").click()
    expect(page.locator(".requests")).to_contain_text("accepted")
