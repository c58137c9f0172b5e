"""Reading each sender's requests, the rules, and what replies are made of. No network."""

import json
import re
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from html.parser import HTMLParser
from pathlib import Path
from tomllib import loads

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from pydantic import ValidationError
from standardwebhooks.webhooks import WebhookAsymmetricSigner

from tailrace.config import Settings
from tailrace.config.webhooks import ApproverConfig, EndpointConfig, RuleConfig, SenderConfig
from tailrace.errors import AccessDenied, ConfigError, RequestError
from tailrace_gateway.webhooks import rules, slack_blocks
from tailrace_gateway.webhooks.sender import Handshake, Happening, Note, Unhandled, require_hmac
from tailrace_gateway.webhooks.senders import senders_in
from tailrace_schemas.approvals import Approval, Decision
from tailrace_schemas.errors import Invalid
from tailrace_schemas.task import task_from
from tests.support.fake_trackers import SIGNING_SECRET, slack_refusal, words_in
from tests.webhooks import kit
from tests.webhooks.kit import account, from_github, from_plane, from_slack, github_comment

MONTH = timedelta(days=30)
MANUAL = Path(__file__).parents[2] / "docs" / "webhooks.md"


def sender(kind, table=None, **rule):
    config = kit.sender_tables("http://127.0.0.1", **rule)[kind] | (table or {})
    models = {alias: {"api": "scripted", "model": "a:b"} for alias in ("opus", "kimi")}
    return senders_in(Settings(webhooks={"senders": {kind: config}}, models=models))[kind]


def read(by, request, secret=SIGNING_SECRET):
    return by.read(request[1], request[0], secret)


def chosen(by, request):
    return rules.choose(by.config, read(by, request), MONTH)


def test_the_published_examples_of_signatures_hold():
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    request = b"Hello, World!", {"x-hub-signature-256": signature, "x-github-event": "ping"}
    assert read(sender("github"), request, "It's a Secret to Everybody") == Handshake()

    challenge = b"", {"webhook-challenge": "0njH7N3kV5eXPB+/eh+eoA2Ahvz2JgNp0iC/BLOl6yM="}
    answer = read(sender("standard"), challenge, "whsec_" + "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    assert [*answer.headers.values()] == ["v1,2WoO4Z1kjgoudcvk4PX/8LDD6FNJDEUHMtYqZpNx/FA="]
    verification = {"type": "url_verification", "challenge": "c"}
    assert read(sender("slack"), from_slack(verification)).body == {"challenge": "c"}
    with pytest.raises(AccessDenied):
        require_hmac("é\udc80", "", "secret", b"")


def test_slacks_published_example_holds_in_its_own_time(monkeypatch):
    body = (
        b"token=xyzz0WbapA4vBCDEFasx0q6G&team_id=T1DC2JH3J&team_domain=testteamnow"
        b"&channel_id=G8PSS9T3V&channel_name=foobar&user_id=U2CERLKJA&user_name=roadrunner"
        b"&command=%2Fwebhook-collect&text=&response_url=https%3A%2F%2Fhooks.slack.com%2Fcommands"
        b"%2FT1DC2JH3J%2F397700885554%2F96rGlfmibIGlgcZRskXaIFfN"
        b"&trigger_id=398738663015.47445629121.803a0bc887a14d10d2c447fce8b6703c"
    )
    signature = "v0=a2114d57b48eac39b9ad189dd8316235a7b4a8d21a10bd27519666489c69b503"
    request = body, {"x-slack-request-timestamp": "1531420618", "x-slack-signature": signature}
    with pytest.raises(AccessDenied):
        read(sender("slack"), request, "8f742231b10e8888abcd99yyyzzz85a5")
    monkeypatch.setattr("tailrace_gateway.webhooks.slack._TOLERANCE_SECONDS", 1e10)
    with pytest.raises(Invalid):  # Past the signature: a slash command is not one of our events.
        read(sender("slack"), request, "8f742231b10e8888abcd99yyyzzz85a5")


def test_a_standard_sender_may_sign_with_a_private_key():
    signer, by = WebhookAsymmetricSigner("whsk_" + "A" * 43 + "="), {"endpoint_id": "ep_1"}
    body, headers = kit.from_standard(kit.ticket("Hi."))
    sent = datetime.fromtimestamp(int(headers["webhook-timestamp"]), UTC)
    headers["webhook-signature"] = signer.sign("ep_1", headers["webhook-id"], sent, body)
    assert read(sender("standard", by), (body, headers), signer.public_key()).text == "Hi."
    with pytest.raises(AccessDenied):
        read(sender("standard", {"endpoint_id": "ep_2"}), (body, headers), signer.public_key())
    with pytest.raises(ConfigError, match="whpk_"):
        read(sender("standard", by), (body, headers))


@pytest.mark.parametrize(
    ("rule", "comment", "expected"),
    [
        ({"allow": [f"id:{account()['id']}"]}, {}, 0),
        ({"allow": ["association:MEMBER"]}, {"association": "MEMBER"}, 0),
        ({"allow": ["association:MEMBER"]}, {"association": "CONTRIBUTOR"}, "not_allowed"),
        ({"allow": ["*", "association:NONE"]}, {"by": account("x[bot]", "Bot")}, "not_allowed"),
        ({"allow": ["x[bot]"]}, {"by": account("x[bot]", "Bot")}, 0),
        ({"allow": ["*"]}, {"by": account("Our-Bot")}, "own_message"),
        ({"places": ["Acme/Shop"], "labels": ["bug"], "mention": "@helper"}, {}, 0),
        ({"places": ["acme/other"]}, {}, "no_rule"),
        ({"labels": ["feature"]}, {}, "no_rule"),
        ({"mention": "@help"}, {}, "no_rule"),
        ({"mention": "drips"}, {}, "no_rule"),
        ({"on": ["issues.*"]}, {}, "no_rule"),
    ],
)
def test_a_rule_says_who_may_start_a_run_and_where(rule, comment, expected):
    by = sender("github", {"bot": ["our-bot"]}, **rule)
    assert chosen(by, from_github(github_comment("@Helper, why?", **comment))) == expected


def test_whoever_labels_an_issue_takes_on_neither_its_authors_standing_nor_its_tags():
    payload = github_comment("") | {"action": "labeled", "label": {"name": "triage"}}
    del payload["comment"]
    payload["issue"] |= {"author_association": "OWNER", "body": "[opus]"}
    request, on = from_github(payload, event="issues"), ["issues.labeled"]
    assert chosen(sender("github", on=on, allow=["association:OWNER"]), request) == "not_allowed"
    assert chosen(sender("github", on=on, labels=["bug"]), request) == "no_rule"
    by = sender("github", on=on, labels=["triage"], tags=["opus"])
    assert chosen(by, request) == 0
    assert rules.task_for(by, by.config.rules[0], read(by, request))["models"] == []


def test_githubs_unsigned_header_cannot_turn_one_event_into_another():
    assert read(sender("github"), from_github(github_comment(""), event="issues")) == Unhandled(
        "issues"
    )


def test_a_review_comment_is_answered_in_its_own_thread():
    payload = github_comment("Why?")
    payload["pull_request"] = payload.pop("issue")
    payload["comment"] |= {"in_reply_to_id": 7, "path": "a.py", "diff_hunk": "+x"}
    by = sender("github")
    happening = read(by, from_github(payload, event="pull_request_review_comment"))
    assert happening.text.endswith("a.py\n\n+x\n\nWhy?")
    assert by.post(happening.thread, Note("", ""), "").url.endswith("/pulls/12/comments/7/replies")


def test_what_a_sender_tells_twice_is_one_event():
    mention = kit.slack_message("<@UBOT> a &lt; b &amp;amp;")
    message = deepcopy(mention) | {"event_id": "Ev2"}
    message["event"] |= {"type": "message", "channel_type": "channel"}
    first, second = (read(sender("slack"), from_slack(each)) for each in (mention, message))
    assert (first.id, first.text, second.event) == (second.id, "a < b &amp;", "message.channels")
    assert "token" not in first.payload
    edit = kit.slack_message("", kind="message", subtype="message_changed")
    assert read(sender("slack"), from_slack(edit)) == Unhandled("message.message_changed")

    update = kit.plane_comment("") | {"event": "issue", "action": "updated"}
    other_field = update | {"activity": update["activity"] | {"field": "priority"}}
    assert len({read(sender("plane"), from_plane(each)).id for each in (update, other_field)}) == 1


def test_planes_markup_becomes_text_with_its_mentions():
    mention = f'<mention-component entity_identifier="{kit.ANN}"></mention-component>'
    comment = kit.plane_comment(f'<p class="a">{mention} 1 &lt; 2</p><p>Why?<br>So.</p>')
    assert read(sender("plane"), from_plane(comment)).text == f"@{kit.ANN} 1 < 2\nWhy?\nSo."


def test_a_rule_shapes_the_task():
    fields = {"subject": "/issue/title", "tag": "/issue/labels/0/name", "absent": "/issue/x/y"}
    by = sender(
        "github",
        {"user_prefix": "gh-"},
        input=fields,
        session="place",
        budget_usd="0.25",
        models=["opus"],
        tags=["kimi"],
    )
    happening = read(by, from_github(github_comment("[kimi][KIMI][other]")))
    task = task_from(rules.task_for(by, by.config.rules[0], happening))
    assert (task.input, task.models) == ({"subject": "Leak", "tag": "bug"}, ("opus", "kimi"))
    assert (task.user, task.session) == (f"gh-{account()['id']}", "github:acme/shop")
    assert task.untrusted and float(task.budget.usd) == 0.25
    assert rules.models_for(by.config.rules[0], "[kimi](https://example.com)") == ["opus"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)
SAMPLES = [
    (sender("github", allow=["*"]), from_github, github_comment("Hi.")),
    (sender("slack", allow=["*"]), from_slack, kit.slack_message("Hi.")),
    (sender("plane", allow=["*"]), from_plane, kit.plane_comment("Hi.")),
    (sender("standard", allow=["*"]), kit.from_standard, kit.ticket("Hi.")),
]


@settings(max_examples=200)
@given(st.sampled_from(SAMPLES), st.data())
def test_any_signed_payload_is_refused_or_makes_a_valid_task(sample, data):
    by, signed, payload = sample
    inner = payload = deepcopy(payload)
    while isinstance(inner[key := data.draw(st.sampled_from(sorted(inner)))], dict):
        inner = inner[key]
    inner[key] = data.draw(JSON)
    with suppress(RequestError):
        try:
            happening = read(by, signed(payload))
        except Invalid:
            return
        if isinstance(happening, Happening) and rules.choose(by.config, happening, MONTH) == 0:
            assert task_from(rules.task_for(by, by.config.rules[0], happening)).untrusted


PIECES = [
    "@ann",
    "\n",
    "\r",
    "\r\n",
    "```",
    "<img src=x>",
    "<!here>",
    "![](x)",
    " ",
    "\t",
    "\0",
    "#1",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=60).map("".join)
GITHUB, SLACK, PLANE, _ = (each[0] for each in SAMPLES)


class Tags(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.seen = set()
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.seen.add((tag, *attrs))


@given(TEXTS, TEXTS)
@example("a", "a" + "\n" * 100_000 + "a")
@example("a", "<&" * 100_000)
def test_a_models_text_stays_text_and_fits_wherever_it_is_posted(label, text):
    note, thread = Note(f"a{label}", text), {"repository": "a/b", "number": "1"}
    comment = json.loads(GITHUB.post(thread, note, "id").body)["body"]
    tokens = MarkdownIt().parse(comment)
    kinds = ["html_block", "paragraph_open", "inline", "paragraph_close", "code_block"]
    assert [token.type for token in tokens] == kinds and len(comment) <= 65_536
    assert [child.type for child in tokens[2].children] == ["code_inline"]

    item = PLANE.post({"project": "a", "work_item": "b"}, note, "id")
    markup = json.loads(item.body)["comment_html"]
    assert Tags(markup).seen <= {("p",), ("strong",), ("br",)} and "\0" not in markup

    message = json.loads(SLACK.post({"channel": "C1"}, note, "id").body)
    assert slack_refusal("chat.postMessage", message) is None
    assert not re.search("[<@]", message["text"]) and message["unfurl_links"] is False


def approval(kind, **arguments):
    now = datetime.now(UTC)
    return Approval(
        **dict.fromkeys(["user", "untrusted_source", "escalate_to", "remind_at", "escalate_at"]),
        **dict.fromkeys(["run_id", "root", "agent", "tool", "why", "scope"], "x"),
        id=f"apr_{'0' * 32}_1",
        kind=kind,
        call=0,
        arguments=arguments,
        by_user=False,
        requested_at=now,
        expires_at=now,
    )


def test_slack_offers_to_approve_only_what_it_shows_whole():
    shown = words_in(slack_blocks.for_approval(approval("approval", to="a\u202eb"))["blocks"])
    assert '"a\\u202eb"' in shown and shown.endswith("Approve\nDeny")
    long = slack_blocks.for_approval(approval("approval", to="a" * 9000))
    assert [button["action_id"] for button in long["blocks"][-1]["elements"]] == ["deny"]


@pytest.mark.parametrize("options", [[], ["a" * 76], [str(n) for n in range(50)]])
def test_a_question_whose_options_fit_no_buttons_takes_typed_text(options):
    asked = approval("question", question="?" * 10_000, options=options)
    message = json.loads(SLACK.post_approval({"channel": "C1"}, asked, "id").body)
    assert slack_refusal("chat.postMessage", message) is None
    click = read(SLACK, from_slack(kit.slack_click(message, "answer", "UANN", "So.")))
    assert (click.approval, click.decision) == (asked.id, Decision("answer", answer="So."))


def test_an_issue_is_told_of_an_approval_without_its_arguments():
    thread = {"repository": "a/b", "number": "1"}
    body = GITHUB.post_approval(thread, approval("approval", to="private"), "id").body
    assert b"Waiting for approval of x" in body and b"private" not in body


@pytest.mark.parametrize(
    ("kind", "table", "rule", "message"),
    [
        ("github", {}, {"allow": []}, "at least 1"),
        ("github", {}, {"on": ["issue.opened"]}, "not one of github's events"),
        ("github", {"token": None}, {}, "replies need token"),
        ("github", {"approvals_channel": "C1"}, {}, "takes no approvals_channel"),
        ("github", {}, {"tags": ["absent"]}, "not an alias"),
        ("plane", {"workspace": None}, {}, "need workspace"),
        ("standard", {"actor_at": None}, {}, "nobody has a name"),
    ],
)
def test_a_mistake_in_a_sender_is_explained(kind, table, rule, message):
    with pytest.raises((ValidationError, ConfigError), match=message):
        sender(kind, table, **rule)


def test_the_manual_has_every_key_and_its_examples_load():
    manual = MANUAL.read_text()
    for section in (EndpointConfig, SenderConfig, RuleConfig, ApproverConfig):
        assert [key for key in section.model_fields if f"`{key}`" not in manual] == []
    for each in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL):
        assert Settings.model_validate(loads(each)) != Settings()
