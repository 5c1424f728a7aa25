"""Runs client.py against real servers."""

import signal
import socket
import subprocess
import sys
import unittest

PATIENCE = 60


class KvTest(unittest.TestCase):
    def free_address(self):
        """It refuses connections, and stays reserved for a server, which sets SO_REUSEADDR too."""
        holder = self.enterContext(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return "%s:%d" % holder.getsockname()

    def spawn(self, *command):
        process = self.enterContext(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        self.addCleanup(process.kill)
        return process

    def serve(self, address, *replicas):
        server = self.spawn("examples/kv/kv", address, *replicas)
        self.assertEqual(server.stdout.readline(), f"listening on {address}\n")
        return server

    def start_client(self, *arguments):
        return self.spawn(sys.executable, "examples/kv/client.py", *arguments)

    def finish(self, process):
        output = process.communicate(timeout=PATIENCE)
        return process.returncode, *output

    def client(self, *arguments):
        return self.finish(self.start_client(*arguments))

    def setUp(self):
        self.a, self.b = self.free_address(), self.free_address()
        self.first, self.second = self.serve(self.a, self.b), self.serve(self.b, self.a)

    def test_a_put_is_replicated_each_way(self):
        for to, other, value in (self.a, self.b, "grün"), (self.b, self.a, "dark red"):
            self.assertEqual(self.client(to, "put", "a colour", value), (0, "", ""))
            for address in to, other:
                self.assertEqual(self.client(address, "get", "a colour"), (0, value + "\n", ""))
        missing = self.client(self.a, "get", "shape")
        self.assertEqual(missing, (1, "", "the get failed: there is no shape\n"))

    def test_a_put_fails_with_the_cause_while_a_replica_is_down(self):
        self.second.kill()
        self.second.wait()
        status, _, error = self.client(self.a, "--timeout=2", "put", "key", "lost")
        self.assertEqual(status, 1)
        self.assertRegex(error, f"^the put failed: not replicated: .*{self.b}")
        self.assertIn("there is no key", self.client(self.a, "get", "key")[2])

        self.serve(self.b, self.a)
        self.assertEqual(self.client(self.a, "put", "key", "kept"), (0, "", ""))
        self.assertEqual(self.client(self.b, "get", "key"), (0, "kept\n", ""))

    def test_a_dead_address_is_passed_over(self):
        addresses = f"{self.free_address()},{self.a}"
        self.assertEqual(self.client(addresses, "put", "key", "value"), (0, "", ""))
        self.assertEqual(self.client(addresses, "get", "key"), (0, "value\n", ""))

    def test_sigterm_lets_an_open_put_finish(self):
        # The server replicates in turn: once the second has the put, it waits for the third.
        address, late = self.free_address(), self.free_address()
        server = self.serve(address, self.b, late)
        put = self.start_client(address, f"--timeout={PATIENCE}", "put", "key", "value")
        while self.client(self.b, "get", "key")[0] != 0:
            self.assertIsNone(put.poll())
        server.send_signal(signal.SIGTERM)
        self.serve(late)
        self.assertEqual(self.finish(put), (0, "", ""))
        self.assertEqual(self.finish(server), (0, "", ""))
        self.assertEqual(self.client(late, "get", "key"), (0, "value\n", ""))
