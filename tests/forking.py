"""Starts Python processes by forking a server that has already imported PyTorch and thinwire.

A new interpreter takes several seconds to do that, and the suite starts well over a hundred. With `Popen` from here in
the place of `subprocess.Popen`, any command that runs this interpreter becomes a fork. It is still a process of its
own, with its own id, pipes, environment and exit status. Its own children are forked from it in turn. All other
commands start as usual.
"""

import atexit
import ctypes
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import weakref
from functools import cache
from multiprocessing.reduction import DupFd
from pathlib import Path
from unittest.mock import patch

ON_LOOPBACK = 'ip link set lo up && GLOO_SOCKET_IFNAME=lo exec "$@"'
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", ON_LOOPBACK, "sh"]
"""Put before a command, this runs it in a network namespace of its own."""
NEW_USER_AND_NETWORK = 0x10000000 | 0x40000000

RealPopen = subprocess.Popen
start_method = "forkserver"
draws_reports = True
"""The fixture `no_report` turns this off."""


def skip_report(folders, out, *_, **__):
    return out / "report.html"


@cache
def start_server():
    multiprocessing.set_forkserver_preload(["preloaded"])
    with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent)):
        multiprocessing.forkserver.ensure_running()


class Popen(RealPopen):
    _fork = None

    def __init__(self, args, *others, **options):
        self._options = options
        super().__init__(args, *others, **options)

    def _execute_child(self, args, *settings):
        args = args if isinstance(args, list | tuple) else [args]
        is_isolated = args[: len(ISOLATED)] == ISOLATED
        command = args[len(ISOLATED) :] if is_isolated else args
        if not _can_fork(command):
            return super()._execute_child(args, *settings)
        if start_method == "forkserver":
            start_server()
        pipes = settings[9:15]
        stdin, _, _, stdout, _, stderr = pipes
        streams = {number: number if end == -1 else end for number, end in enumerate([stdin, stdout, stderr])}
        start = Start(command[1:], self._options, is_isolated, streams, others=set(pipes) - {-1, *streams.values()})
        self._fork = multiprocessing.get_context(start_method).Process(target=start.run)
        self._fork.start()
        self.pid = self._fork.pid
        self._close_pipe_fds(*pipes)

    def poll(self):
        if self._fork is None:
            return super().poll()
        self.returncode = self._fork.exitcode
        return self.returncode

    def wait(self, timeout=None):
        if self._fork is None:
            return super().wait(timeout)
        self._fork.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


def _can_fork(args):
    is_python = args[0] == sys.executable
    # `-c` is how tests ask what a fresh interpreter imports.
    return is_python and "-c" not in args[:2]


def _forget_exit_handlers():
    """Those that a fork inherits would clean up after its parent."""
    atexit._clear()
    weakref.finalize._registry.clear()
    weakref.finalize._registered_with_atexit = False


def _isolate():
    """Do for this process what `ISOLATED` does."""
    user, group = os.getuid(), os.getgid()
    assert ctypes.CDLL(None).unshare(NEW_USER_AND_NETWORK) == 0
    for file, text in (("uid_map", f"0 {user} 1"), ("setgroups", "deny"), ("gid_map", f"0 {group} 1")):
        Path("/proc/self", file).write_text(text)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


class Start:
    """Turns a fork into what `python ARGUMENTS` would be."""

    def __init__(self, arguments, options, is_isolated, streams, others):
        self.arguments = [str(argument) for argument in arguments if argument != "-u"]
        self.environment = dict(options.get("env") or os.environ)
        self.folder = options.get("cwd") or os.getcwd()
        self.has_own_group = options.get("process_group") == 0 or options.get("start_new_session")
        self.is_isolated = is_isolated
        self.draws_reports = draws_reports
        self.streams = streams
        self.others = others
        """The parent's ends of the pipes, which a direct fork has inherited."""

    def __getstate__(self):
        return vars(self) | {"streams": {number: DupFd(end) for number, end in self.streams.items()}, "others": ()}

    def __setstate__(self, state):
        vars(self).update(state, streams={number: end.detach() for number, end in state["streams"].items()})

    def run(self):
        global start_method
        start_method = "fork"
        self._take_streams()
        if self.has_own_group:
            os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.folder)
        if self.is_isolated:
            _isolate()
        if not self.draws_reports:
            patch("thinwire.report.write_report", skip_report).start()
        _forget_exit_handlers()
        try:
            self._run_program()
        finally:
            atexit._run_exitfuncs()

    def _take_streams(self):
        for number, end in self.streams.items():
            os.dup2(end, number)
        for end in {*self.streams.values(), *self.others} - {0, 1, 2}:
            os.close(end)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115

    def _run_program(self):
        sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        if self.arguments[0] == "-m":
            sys.argv = self.arguments[1:]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = self.arguments
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
