"""Jobs that download from the mock hub, and the cache that they fill."""

from pathlib import Path

from hub import REPOSITORY, Hub
from program import FAILED_JOB, Requant, contents

MODEL = f"hf:{REPOSITORY}"
WEIGHTS = "model.safetensors"
TEMPLATE = "chat_template.jinja"
FOLDER = "hub/models--acme--Tiny-chat"


def cached(home: Path, hub: Hub) -> dict[str, bytes]:
    return contents(home / FOLDER / "snapshots" / hub.commit)


def fetch(requant: Requant, model: str = MODEL) -> str:
    """Runs a job that needs the weights, and returns its warnings."""
    return requant.run(f"{model} copy.gguf F32 --backend cpu --quiet").stderr


def refuse(requant: Requant, model: str = MODEL, status: int = FAILED_JOB) -> str:
    return requant.refuse("Q8_0", status, paths=f"{model} out.gguf")
