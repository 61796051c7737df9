"""Changes files from many kinds of caller. Each file's name says where the trace must place it."""
import asyncio
import os
import pathlib
import sqlite3
import sys
import threading


def here():
    return f"at-{sys._getframe(1).f_lineno}"


def in_thread(barrier, number):
    barrier.wait()
    if number == 0:
        os.mkdir(here())
    else:
        os.mkdir(f"{here()}-{number}")


async def coroutine():
    await asyncio.sleep(0)
    os.mkdir(here())


def généré():
    yield os.mkdir(here())


pathlib.Path(here()).write_text("through the standard library")
barrier = threading.Barrier(3)
threads = [threading.Thread(target=in_thread, args=(barrier, n)) for n in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
if os.fork() == 0:
    os.mkdir(here())
    os._exit(0)
os.wait()
asyncio.run(coroutine())
list(généré())
sqlite3.connect(here()).execute("create table t(x)")
# Each code object is freed, so the next has the same address and another line.
for line in range(1001, 1020):
    exec(compile("\n" * (line - 1) + f"os.mkdir('at-{line}')", "lines.py", "exec"))
