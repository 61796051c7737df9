# flake8: noqa
# pylint: skip-file
# mypy: ignore-errors
# fmt: off
"""A crash test for `brownout run`. Keep all data in the working directory."""

import os
import sys
from pathlib import Path

# This lets you import your own modules.
PROJECT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(PROJECT), str(PROJECT / "src")]


def save(count):
    # YOUR CODE: save a version of the data that depends on `count`.
    with open("draft", "w", encoding="utf-8") as file:
        file.write(f"count {count}\n")
        file.flush()
        os.fsync(file.fileno())
    os.replace("draft", "state")
    directory = os.open(".", os.O_RDONLY)
    os.fsync(directory)  # Remove this line to see a finding.
    os.close(directory)


def load():
    # YOUR CODE: open the data as your program does after a restart, and return all of it.
    return Path("state").read_text(encoding="utf-8")


def main(step):
    if step == "setup":
        save(0)
    elif step == "write":
        for count in (1, 2):
            save(count)
            print(f"saved {count}", flush=True)
    else:
        print(load())


if __name__ == "__main__":
    main(sys.argv[1])
