import uvloop

from tailrace.config import Settings
from tailrace.sandbox import Repository
from tailrace.sandbox.git import Git
from tests.support.waiting import eventually


class LateToWrite(Git):
    async def _spawn(self, words, config):
        child = await super()._spawn(words, config)
        await eventually(child.stdin.is_closing)
        return child


def test_git_may_end_before_a_runners_loop_has_written_its_input(tmp_path):
    git = LateToWrite(Settings(), "acme", Repository("/unused"), tmp_path / "git")
    assert uvloop.run(git("--version")).startswith(b"git version")
