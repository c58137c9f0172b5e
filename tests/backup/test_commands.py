import json
import shutil

CONFIG = 'app = "agents"\n[tenants.acme]\n'
AGENTS = """
from tailrace import Agent
from tailrace.models.scripted import ScriptedModel

echo = Agent("echo", model=ScriptedModel(["Hello."]))
"""


def test_a_dev_folder_is_backed_up_running_or_not_and_restored(deployment):
    dev = deployment.write(config=CONFIG, agents=AGENTS).dev(without=["memory"])
    run = json.loads(deployment.cli("run", "echo", "Hi.", "--json").stdout)["run_id"]
    assert "Backed up" in deployment.cli("backup", "live").stdout
    assert "is running here" in deployment.cli("restore", "live", check=False).stderr
    dev.stop()
    assert json.loads(deployment.cli("backup", "cold", "--json").stdout)["streams"] > 4

    assert "is whole" in deployment.cli("restore", "cold", "--check").stdout

    shutil.rmtree(deployment.state)
    said = deployment.cli("restore", "live").stdout
    assert all(word in said for word in ("stopped", "Spend", "Erasures", "Revocations"))
    assert not deployment.survivors()
    deployment.dev(without=["memory"])
    assert "Restored to" in deployment.cli("switches").stdout
    assert "Hello." in deployment.cli("runs", "show", run).stdout
