"""Python child processes that skip the import of torch, which takes longer than most commands under test.

They are forked from a server with the imports that `conftest.py` lists. Our packages and `huggingface_hub` are still
imported by each child, so they read its environment variables.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")


class PythonProcess:
    """Runs `python *arguments` with `environment`, like `subprocess.Popen` with text pipes for both outputs.

    `arguments` starts with `-m` or `-c`.
    """

    def __init__(self, arguments, environment=None):
        readers, writers = zip(_CONTEXT.Pipe(duplex=False), _CONTEXT.Pipe(duplex=False), strict=True)
        self._process = _CONTEXT.Process(target=_run_child, args=(arguments, dict(environment or os.environ), writers))
        self._process.start()
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader in readers)
        for connection in (*readers, *writers):
            connection.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            self._process.terminate()
        self.stdout.close()
        self.stderr.close()
        self._process.join()


def run_python(arguments, environment=None):
    """Run `python *arguments`, and return its `CompletedProcess`. Its standard output must fit in a pipe buffer."""
    with PythonProcess(arguments, environment) as process:
        stderr = process.stderr.read()
        stdout = process.stdout.read()
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def _run_child(arguments, environment, writers):
    gc.freeze()  # a collection would copy every page of the server that holds an object
    for descriptor, writer in enumerate(writers, 1):
        os.dup2(writer.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    option, *sys.argv = map(str, arguments)
    if option == "-c":
        exec(sys.argv[0], {"__name__": "__main__"})
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
