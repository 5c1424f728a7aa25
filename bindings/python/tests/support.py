"""What the tests share."""

import subprocess
import sys
import textwrap
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import neap

PATIENCE = 60
PORT = 4000
SMALL = {
    "listen": "127.0.0.1:0",
    "transports": ["shm", "tcp"],
    "memory.budget": "16MiB",
    "limits.message_size": "1MiB",
}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


class Case(unittest.TestCase):
    def node(self, **settings):
        node = neap.Node(settings=SMALL | settings)
        self.addCleanup(node.close, 0)
        return node

    def background(self, function, *arguments, **options):
        pool = ThreadPoolExecutor(1)
        self.addCleanup(pool.shutdown, wait=False)
        return pool.submit(function, *arguments, **options)

    @contextmanager
    def fails(self, kind, status, text=""):
        with self.assertRaisesRegex(kind, text) as caught:
            yield caught
        self.assertIs(type(caught.exception), kind)
        self.assertEqual(caught.exception.status, status, caught.exception)

    def run_program(self, source):
        """Runs it in an interpreter of its own, which must end well and complain of nothing."""
        command = [sys.executable, "-X", "dev", "-c", textwrap.dedent(source)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout
