import asyncio
import os
import re
import shutil
import sys
import textwrap

import psutil
import pytest

from tests.support.deployment import REPOSITORY
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_provider import HttpError, call
from tests.support.fake_responses import FakeResponses

TURNS = [
    call("find_order", order_id="A-1001"),
    call("refund", order_id="A-1001"),
    {"outcome": "refunded", "order_id": "A-1001", "reply": "Refunded in full."},
]


async def demo(tmp_path, **variables):
    """Its exit code and output. It must leave no file and no process behind."""
    own = {k: v for k, v in os.environ.items() if not k.startswith(("ANTHROPIC_", "OPENAI_"))}
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        REPOSITORY / "examples/support/demo.py",
        env=own | {"TMPDIR": str(tmp_path), "TAILRACE_TOKEN": "not-the-demos"} | variables,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    print(output)
    folders = (each.info["cwd"] or "" for each in psutil.process_iter(["cwd"]))
    assert not any(folder.startswith(str(tmp_path)) for folder in folders)
    assert not os.listdir(tmp_path)  # noqa: PTH208
    return process.returncode, output


def assert_refunded_once(output):
    assert re.findall(r"refund A-1001: (.*\S)", output) == [
        "done",
        "done by an earlier call, not repeated",
    ]
    assert "redacted: card" in output
    assert "4242 4242" not in output


async def test_without_a_key_it_is_scripted_and_says_so(tmp_path):
    exit_code, output = await demo(tmp_path)

    assert exit_code == 0
    assert "Model: scripted" in output
    assert_refunded_once(output)
    assert re.search(r"Cost\n +\$0\.0\d+ · 3 model calls", output)


@pytest.mark.parametrize(
    ("fake", "vendor"), [(FakeAnthropic, "ANTHROPIC"), (FakeResponses, "OPENAI")]
)
async def test_with_a_key_it_uses_that_provider(tmp_path, fake, vendor):
    async with fake(TURNS, api_key="sk-test") as server:
        variables = {f"{vendor}_API_KEY": "sk-test", f"{vendor}_BASE_URL": server.base_url}
        exit_code, output = await demo(tmp_path, **variables)

    assert (exit_code, server.rejections, server.bill.calls) == (0, [], 6)
    assert f"because {vendor}_API_KEY is set" in output
    assert_refunded_once(output)
    assert "4242 4242" not in str([request.body for request in server.requests])


async def test_a_failure_is_shown_and_still_stops_everything(tmp_path):
    async with FakeResponses([HttpError(401, "Incorrect API key.")]) as server:
        exit_code, output = await demo(
            tmp_path, OPENAI_API_KEY="x", OPENAI_BASE_URL=server.base_url
        )

    assert exit_code == 1
    assert "model_rejected" in output


def test_the_examples_refund_is_reconciled_after_a_lost_answer(deployment):
    shutil.copytree(
        REPOSITORY / "examples/support",
        deployment.folder,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".tailrace", "shop.db"),
    )
    deployment.write(
        unlucky=textwrap.dedent("""
            from agents import refund, support
            from shop import Shop

            def pay_then_drop(*arguments, pay=Shop.refund, **options):
                pay(*arguments, **options)
                raise ConnectionError

            Shop.refund, refund.timeout = pay_then_drop, 1
        """)
    ).dev(env={"TAILRACE_APP": "unlucky", "TAILRACE_SECRET_PAYMENTS": "test-token"})

    shown = deployment.cli("run", "support", "@ticket.json", "--user", "ada").stdout

    assert re.search(r'(?s)· unknown.*ok · learnt by reconcile\s+{"number":1,.*A-1001: done', shown)
