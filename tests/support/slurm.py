"""A real Slurm cluster of two nodes, both on this machine's loopback address, from Debian's packages."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

_PATH = f"{os.environ['PATH']}:/usr/sbin"
# slurmd starts jobs only as root.
AVAILABLE = os.geteuid() == 0 and all(shutil.which(x, path=_PATH) for x in ("munged", "slurmctld", "slurmd", "sbatch"))


def wait_for(condition, seconds, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return result


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _configuration(folder):
    host, (controller, *ports) = socket.gethostname().partition(".")[0], _free_ports(3)
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller,
        "SlurmUser": getpass.getuser(),
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",  # a requeued job waits that long
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
    }
    nodes = [f"NodeName=n{i} NodeHostname={host} NodeAddr=127.0.0.1 Port={port}" for i, port in enumerate(ports, 1)]
    lines = [*(f"{key}={value}" for key, value in settings.items()), *nodes]
    return "\n".join([*lines, "PartitionName=all Nodes=n1,n2 Default=YES State=UP\n"])


@contextlib.contextmanager
def cluster():
    """Gives a function that runs a Slurm command against it and returns the output."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}

        def start(*command):
            daemon = subprocess.Popen(command, env=environment)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def run(*command, **options):
            return subprocess.check_output(list(map(str, command)), env=environment, text=True, **options).strip()

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        wait_for((folder / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: run("sinfo", "--noheader", "--format", "%D %t") == "2 idle", 60)
        try:
            yield run
        finally:
            run("scancel", "--partition", "all")
            wait_for(lambda: not run("squeue", "--noheader"), 60)
