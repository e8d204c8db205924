"""An IDE's breakpoint, through the real debugpy, stops the clock."""

import json
import socket
import time

import pytest
from inner_run import PATIENCE, wait_for
from needs import needs_sim

TESTS = """
    import pathlib, pytest, debugpy, torch.distributed as dist

    @pytest.fixture(scope="module")
    def attached(world):
        if world.rank == 1:
            _, port = debugpy.listen(("127.0.0.1", 0))
            pathlib.Path("port.tmp").write_text(str(port))
            pathlib.Path("port.tmp").rename("port")
            debugpy.wait_for_client()
            debugpy.breakpoint()
        dist.barrier()

    def test_it(attached):
        pass

    def test_deadlock(attached, world):
        if world.rank == 1:
            dist.barrier()
"""
DEADLINE = 8


class Ide:
    """As much of the Debug Adapter Protocol as it takes to stop and go on."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.replies, self.sent = self.socket.makefile("rb"), 0

    def ask(self, command, **arguments):
        self.sent += 1
        request = {"seq": self.sent, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(request).encode()
        self.socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))

    def wait_for(self, event):
        while True:
            length = int(self.replies.readline().partition(b":")[2])
            message = json.loads(self.replies.read(length + 2))
            if message.get("event") == event:
                return message.get("body")


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("sim", marks=[needs_sim, pytest.mark.slow])]
)
def test_the_deadline_waits_at_a_breakpoint_and_deadlocks_are_still_proved(project, device):
    project.write(test_it=TESTS)
    run = project.start(
        f"--dist-device={device}", "--dist-world-size=2", f"--dist-timeout={DEADLINE}"
    )
    try:
        wait_for(lambda: (project.folder / "port").exists() or run.process.poll() is not None)
        ide = Ide(int((project.folder / "port").read_text()))
        with ide.socket, ide.replies:
            ide.ask("initialize", adapterID="tests", pathFormat="path")
            ide.ask("attach", justMyCode=True)
            ide.wait_for("initialized")
            ide.ask("configurationDone")
            thread = ide.wait_for("stopped")["threadId"]
            time.sleep(DEADLINE + 1)
            ide.ask("continue", threadId=thread)
            run.process.wait(PATIENCE)
    finally:
        run.finish()
    assert run.cases["test_it"].outcome == "passed"
    assert run.cases["test_it"].seconds > DEADLINE
    assert run.cases["test_deadlock"].message.startswith("deadlock")
