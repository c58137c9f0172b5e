import json

from tests.client.stack import stack  # noqa: F401


def test_keys_tokens_and_the_audit_log(stack):  # noqa: F811
    def cli(*arguments, **options):
        return stack.cli(*arguments, "--tenant", "acme", **options)

    made = cli("key", "create", "[b]shop", "--role", "product", "--scope", "a:*", "--expires", "9d")
    as_key = {"TAILRACE_TOKEN": made.stdout.strip()}
    [key] = json.loads(cli("key", "list", "--json").stdout)["keys"]
    assert key["id"] in made.stderr and "a:*" in key["scopes"] and key["expires_at"]

    as_ann = {"TAILRACE_TOKEN": cli("token", "ann", "--agent", "echo", env=as_key).stdout.strip()}
    assert "user ann" in cli("run", "echo", "hi", env=as_ann).stdout
    assert "like 90d" in cli("token", "ann", "--expires", "soon", check=False).stderr

    assert "[b]shop" in cli("key", "revoke", key["id"]).stdout
    assert "revoked" in cli("key", "list", "--revoked").stdout
    assert cli("agents", env=as_ann, check=False).returncode == 1
    assert f"DELETE /v1/keys/{key['id']}" in cli("audit").stdout
    assert "POST /v1/tokens" in stack.cli("audit", "--operator").stdout
