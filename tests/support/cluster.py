"""A real Slurm cluster of two nodes on loopback, with its own configuration and no accounting.

It has no authentication, so it suits only a machine that is thrown away, such as CI's.
"""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest

from support.boards import wait_for

NODES = ("node1", "node2")


class Cluster:
    """Each node has a core of its own. Neither can see what is in `hidden`.

    A third node has GPUs and never starts, so its jobs stay queued, where a test can read what
    they asked for. `settings` are further lines of slurm.conf.
    """

    def __init__(self, folder, **settings):
        if os.getuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))):
            pytest.skip("needs root, and Debian's slurmctld, slurmd and slurm-client")
        self.folder, self.hidden = folder, folder / "hidden"
        self.hidden.mkdir(parents=True)
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "slurm.conf").write_text(self._configuration(settings))
        self._daemons = [self._start("slurmctld", "-D")]
        cores = sorted(os.sched_getaffinity(0))
        hiding = 'mount -t tmpfs none "$0" && exec "$@"'
        for number, node in enumerate(NODES):
            pinned = "taskset", "-c", str(cores[number % len(cores)])
            unshared = "unshare", "--mount", "sh", "-c", hiding, self.hidden
            self._daemons.append(self._start(*pinned, *unshared, "slurmd", "-D", "-N", node))
        try:
            self.wait_until_idle()
        except BaseException:
            self.stop()
            raise

    def ask(self, *command):
        """Runs one of Slurm's commands, unaffected by the variables that a test has set."""
        environment = {"PATH": os.environ["PATH"], **self.environment}
        done = subprocess.run(command, env=environment, capture_output=True)
        return done.stdout.decode()

    def jobs(self, state="all"):
        """The ID and the node of each."""
        chosen = [] if state == "all" else [f"--states={state}"]
        lines = self.ask("squeue", "--noheader", "--array", "--format=%i %N", *chosen).splitlines()
        return [line.split() for line in lines]

    def describe(self, job):
        """What `scontrol show job` says, by field."""
        words = self.ask("scontrol", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_until_idle(self):
        command = "sinfo", "--noheader", "--Node", "--partition=main", "--format=%t"
        wait_for(lambda: self.ask(*command).split() == ["idle"] * len(NODES))

    def stop(self):
        for job, *_ in self.jobs():
            self.ask("scancel", "--signal=KILL", "--full", job)
        with suppress(AssertionError):
            wait_for(lambda: not self.jobs(), within_s=10)
        for daemon in self._daemons:
            daemon.kill()  # Saving its state would take the controller seconds.
        for daemon in self._daemons:
            daemon.wait()

    def _start(self, *command):
        with (self.folder / "log").open("a") as log:
            environment = os.environ | self.environment
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def _configuration(self, further_settings):
        with ExitStack() as probes:
            servers = [
                probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)
            ]
            controller, unused_port, *ports = (server.getsockname()[1] for server in servers)
        settings = {
            "ClusterName": "tests",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": controller,
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "SlurmUser": "root",
            **{"AuthType": "auth/none", "CredType": "cred/none", "MpiDefault": "none"},
            **{"ProctrackType": "proctrack/linuxproc", "TaskPlugin": "task/none"},
            "MailProg": "/bin/true",
            "SlurmdParameters": "config_overrides",
            # Or a job would wait seconds for its turn.
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
            "ReturnToService": 2,
            **{"PreemptType": "preempt/partition_prio", "PreemptMode": "CANCEL"},
            "StateSaveLocation": self.folder,
            "SlurmdSpoolDir": self.folder / "%n",
            "SlurmctldPidFile": self.folder / "controller.pid",
            "SlurmdPidFile": self.folder / "%n.pid",
            **{"SelectType": "select/cons_tres", "SelectTypeParameters": "CR_CPU_Memory"},
            **{"GresTypes": "gpu,scratch", "DefMemPerNode": 1000},
            **further_settings,
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=1 "
            "RealMemory=8000"
            for node, port in zip(NODES, ports, strict=True)
        ]
        both = ",".join(NODES)
        lines += [
            f"NodeName=gpunode NodeHostname=localhost NodeAddr=127.0.0.1 Port={unused_port} "
            "CPUs=32 RealMemory=100000 Gres=gpu:h100:4,scratch:10 State=DRAIN",
            f"PartitionName=main Nodes={both} Default=YES",
            f"PartitionName=one Nodes={NODES[0]} MaxTime=60",
            f"PartitionName=urgent Nodes={both} PriorityTier=2",
            f"PartitionName=unlisted Nodes={both} Hidden=YES",
            f"PartitionName=small Nodes={both} MaxMemPerNode=2000",
            "PartitionName=gpu Nodes=gpunode",
            "PartitionName=capped Nodes=gpunode MaxMemPerNode=2000",
            "PartitionName=by-cpu Nodes=gpunode MaxMemPerCPU=2000",
            "PartitionName=by-gpu Nodes=gpunode DefMemPerGPU=5000",
        ]
        return "".join(f"{line}\n" for line in lines)
