"""Real git repositories, in the working folder."""

import subprocess

from support.commands import write


def git(*arguments):
    who = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    return subprocess.run(["git", *who, *arguments], check=True, capture_output=True).stdout


def commit(files):
    for name, text in files.items():
        write(name, text)
    git("add", *files)
    git("commit", "-m", "A change")
