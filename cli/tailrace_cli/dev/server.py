"""What the private NATS and Postgres servers have in common."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, Self

from tailrace_cli.dev.process import Process


class Server(ABC):
    """Keeps its data in `folder`, so it can be stopped or killed and then started again."""

    ready_line: ClassVar[str]
    process: Process

    def __init__(self, folder: Path, port: int, log: Path | None) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder = folder.absolute()
        self.port = port
        self.log = log or self.folder / "server.log"

    @abstractmethod
    def launch(self) -> Process:
        """Start it without waiting, as `self.process`."""

    def wait_until_ready(self) -> None:
        self.process.wait_for(self.ready_line)

    def start(self) -> None:
        process = self.launch()
        try:
            self.wait_until_ready()
        except BaseException:
            process.stop()
            raise

    def stop(self) -> None:
        self.process.stop()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
