"""A process that answers launches: its handle in the notebook, and the loop that it runs."""

import atexit
import contextlib
import faulthandler
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from .launch import KernelError, Outcome

ROOT = Path(__file__).parents[3]
# The last resort, for a hang outside Python. The worker keeps this time itself, so that it lets go
# of the GPU even if the notebook has been restarted meanwhile.
LONGEST_LAUNCH_S = 300


class Worker:
    """Starts when first needed, is kept for the next launch, and is replaced if it dies."""

    def __init__(self, role: str) -> None:
        self.role = role  # the module whose `run` it calls
        self.process: subprocess.Popen[bytes] | None = None
        self.log: IO[bytes]
        atexit.register(self.stop)

    def start(self) -> subprocess.Popen[bytes]:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
            environment = {
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [str(ROOT), *sys.path])),
                "TRITON_INTERPRET": "1" if self.role == "interpreter" else "0",
            }
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, self.role],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env=os.environ | environment,
                start_new_session=True,  # interrupting some other cell must not reach it
            )
        return self.process

    def ask(self, packed_launch: bytes) -> Outcome:
        process = self.start()
        assert process.stdin and process.stdout
        try:
            pickle.dump(packed_launch, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.log.seek(0)
            last_words = self.log.read().decode(errors="replace")[-1000:]
            self.stop()
            fault = f"The {self.role} process ended while it had your kernel. Nothing else is lost."
            return Outcome(faults=[f"{fault}\n{last_words}".strip()])
        except BaseException:  # Interrupted. Its answer must not be taken for the next one.
            self.stop()
            raise

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process, self.log:
                process.kill()


def serve(role: str) -> None:
    # The pipes move out of the way of anything that a kernel or a library reads or prints.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    run = importlib.import_module(f"{__package__}.{role}").run
    while requests.peek(1):
        packed_launch = pickle.load(requests)
        faulthandler.dump_traceback_later(LONGEST_LAUNCH_S, exit=True)
        try:
            outcome = run(pickle.loads(packed_launch))
        except KernelError as error:
            outcome = Outcome(faults=[str(error)])
        except Exception as error:
            # PyTorch follows a CUDA error with advice that is of no use from another process.
            reason = str(error).partition("\n")[0] if "CUDA error" in str(error) else error
            outcome = Outcome(faults=[f"In the {role} process: {type(error).__name__}: {reason}"])
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(outcome, replies)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
